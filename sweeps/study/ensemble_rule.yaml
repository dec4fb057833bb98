# @package _global_
# Which way of combining five proxies holds out longest? The members are trained once per seed.
#   overopt --config-dir sweeps +study=ensemble_rule
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      proxy.members: 5
      proxy.combine: mean,worst,uncertainty,weights
