# @package _global_
# How much preference data does the proxy need?
#   overopt --config-dir sweeps +study=pairs
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      labels.pairs: 250,1000,4000,16000
