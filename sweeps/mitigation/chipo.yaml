# @package _global_
# A direct method that is built to resist overoptimization.
defaults:
  - override /method: chipo

method:
  beta: 0.1
report:
  label: χPO
