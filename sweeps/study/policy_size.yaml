# @package _global_
# Does a larger policy overoptimize sooner? Each size has its answers labelled, and its own proxy.
#   overopt --config-dir sweeps +study=policy_size
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      model: pythia-14m,pythia-31m,pythia-70m,pythia-160m
