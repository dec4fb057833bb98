# @package _global_
# PPO on the chance of beating an initial answer.
proxy:
  shaping: par
  steepness: 1
report:
  label: PAR
