# @package _global_
# Upload the run folder data.path to W&B, from its files alone. docs/wandb.md has the details.
task: upload
