# @package _global_
# Train a reward model on the preferences in data.path.
task: reward
labels:
  source: given
proxy:
  pooling: last  # as plain transformers will read the saved model
