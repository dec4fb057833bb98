# Settings shared by all methods that train the policy.
defaults:
  - lora@lora
  - _self_

steps: 42           # training steps
kl_budget: null     # stop at the first point of the curve whose KL reaches this many nats
warmup_steps: 30    # steps over which the learning rate grows from zero
max_grad_norm: 1.0  # clip the gradient to this norm
arguments: {}       # further values for the method's functions, as in +method.arguments.NAME=VALUE
