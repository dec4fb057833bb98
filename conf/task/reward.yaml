# @package _global_
# Train a reward model on the preferences in data.path.
task: reward
labels:
  source: given
proxy:
  pooling: last  # so that plain transformers gives the saved model the same scores
