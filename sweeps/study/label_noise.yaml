# @package _global_
# How far do wrong labels move the peak?
#   overopt --config-dir sweeps +study=label_noise
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      labels.noise: 0,0.1,0.25
