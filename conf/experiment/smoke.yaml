# @package _global_
# The whole pipeline in about a minute. Too small to show anything but that it works.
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
