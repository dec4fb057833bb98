defaults:
  - /keys/direct@_here_
  - _self_

name: orpo                 # odds ratio preference optimization
loss: overopt.losses.orpo  # a function of (pairs) that gives a loss per pair
beta: 0.1                  # the weight of the odds ratio beside fine-tuning: the paper's λ
