# @package _global_
# Does a larger proxy hold out for longer?
#   overopt --config-dir sweeps +study=proxy_size
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      proxy: pythia-14m,pythia-31m,pythia-70m,pythia-160m
