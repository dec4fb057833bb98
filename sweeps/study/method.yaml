# @package _global_
# Which optimizer spends KL best?
#   overopt --config-dir sweeps +study=method
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      method: bon,ppo,grpo,rloo,dpo,ipo,slic
