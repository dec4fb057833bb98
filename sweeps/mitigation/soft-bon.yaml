# @package _global_
# Draw one of n answers by the softmax of the proxy.
defaults:
  - override /method: soft-bon

method:
  sharpness: 10
report:
  label: soft best-of-n
