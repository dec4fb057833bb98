# @package _global_
# How many members does it take?
#   overopt --config-dir sweeps +study=ensemble_size
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      proxy.combine: worst
      proxy.members: 1,2,3,5
