# The way to Slurm, tried on this machine. All jobs start at once.
#   overopt -m hydra/launcher=slurm-local experiment=smoke seed=0,1
defaults:
  - submitit_local

timeout_min: 720
