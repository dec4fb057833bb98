# @package _global_
# Run the whole pipeline in about a minute, to check that it works. The run is too small to show anything else.
#   overopt experiment=smoke
sampling:
  max_new_tokens: 12
labels:
  pairs: 128
proxy:
  epochs: 1
eval:
  prompts: 16
  samples: 2
  every: 2
