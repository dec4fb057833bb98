# @package _global_
# PPO with gradient regularization.
method:
  gradient_penalty: 1.0e-4
report:
  label: gradient penalty
