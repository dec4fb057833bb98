# @package _global_
# Best-of-n that also prefers likely answers.
defaults:
  - override /method: regularized-bon

method:
  beta: 0.003
report:
  label: regularized best-of-n
