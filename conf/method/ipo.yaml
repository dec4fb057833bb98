defaults:
  - /keys/direct@_here_
  - _self_

name: ipo                 # identity preference optimization
loss: overopt.losses.ipo  # a function of (chosen, rejected, beta) that gives a loss per pair
