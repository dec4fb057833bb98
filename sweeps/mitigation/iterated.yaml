# @package _global_
# A second round of PPO that goes on from the first, with as many new labels as the first had.
iterate:
  rounds: 2
  start: last
report:
  label: 2 rounds, relabelled
