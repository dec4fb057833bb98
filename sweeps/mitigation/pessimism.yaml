# @package _global_
# Its curve runs over its one setting, so there is nothing to choose.
defaults:
  - override /method: pessimism

report:
  label: χ² pessimism
