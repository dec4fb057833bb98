defaults:
  - /keys/direct@_here_
  - _self_

name: dpo                 # direct preference optimization
loss: overopt.losses.dpo  # a function of (chosen, rejected, beta) that gives a loss per pair
