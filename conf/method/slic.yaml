defaults:
  - /keys/direct@_here_
  - _self_

name: slic                 # sequence likelihood calibration, with a hinge on log-ratios
loss: overopt.losses.slic  # a function of (chosen, rejected, beta) that gives a loss per pair
