# @package _global_
# PPO with a KL penalty whose reference stays the initial policy.
method:
  kl_coef: 0.05
report:
  label: KL penalty
