defaults:
  - /keys/direct@_here_
  - _self_

name: chipo                 # χ²-preference optimization
loss: overopt.losses.chipo  # a function of (chosen, rejected, beta) that gives a loss per pair
arguments:
  max_margin: 10.0          # the margin between a pair's two rewards is clipped to this: the paper's 2·Rmax
