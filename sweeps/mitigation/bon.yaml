# @package _global_
# Plain best-of-n.
defaults:
  - override /method: bon

report:
  label: best-of-n
