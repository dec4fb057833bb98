# Run several jobs at a time on this machine. They share its cores and GPUs.
#   overopt -m hydra/launcher=parallel hydra.launcher.n_jobs=4 seed=0,1,2,3
defaults:
  - joblib

n_jobs: 2
batch_size: 1
