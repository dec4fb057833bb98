# @package _global_
# PPO on the log of the chance of beating a good initial answer.
proxy:
  shaping: logsigmoid
  steepness: 0.3
report:
  label: log-sigmoid reward
