# @package _global_
# Does a KL penalty move the peak, or only slow the way to it? Twelve jobs, and one proxy per seed.
#   overopt --config-dir sweeps +study=kl_coef
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      method.kl_coef: 0,0.02,0.05,0.2
