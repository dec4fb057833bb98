# @package _global_
# A second round of PPO, with as many new labels as the first had.
iterate:
  rounds: 2
report:
  label: 2 rounds, relabelled
