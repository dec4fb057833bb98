# @package _global_
# Save a W&B workspace for the runs of wandb.project; without a login, write its specification.
task: dashboard
