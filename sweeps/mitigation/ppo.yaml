# @package _global_
# Plain PPO, which the others are compared with.
report:
  label: PPO
