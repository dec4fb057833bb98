# @package _global_
# Plain PPO with all the labels of two rounds.
labels:
  pairs: 2000
report:
  label: PPO, twice the labels
