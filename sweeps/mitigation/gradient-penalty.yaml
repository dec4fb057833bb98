# @package _global_
# PPO with gradient regularization.
method:
  gradient_penalty: 0.01
report:
  label: gradient penalty
