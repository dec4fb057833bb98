# @package _global_
# PPO with a KL penalty whose reference follows the policy.
method:
  kl_coef: 0.2
  reset_reference_every: 10
report:
  label: reference resets
