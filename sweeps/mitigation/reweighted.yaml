# @package _global_
# A second round of PPO, with no new labels.
iterate:
  rounds: 2
  labels: reweighted
  weight_power: 0.01
report:
  label: 2 rounds, reweighted
