# Try the Slurm launcher on this machine, without a cluster. All jobs start at once.
#   overopt -m hydra/launcher=slurm-local experiment=smoke seed=0,1
defaults:
  - submitit_local

timeout_min: 720
