# @package _global_
# Save a W&B workspace for the runs of wandb.project. If you are not logged in, only write its specification.
task: dashboard
