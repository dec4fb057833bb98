defaults:
  - /keys/direct@_here_
  - _self_

name: simpo                 # simple preference optimization
loss: overopt.losses.simpo  # a function of (pairs) that gives a loss per pair
beta: 2.0                   # scales the mean log-probability per token
arguments:
  gamma: 1.0                # the margin by which the chosen answer should lead
