# A W&B sweep of the same command. Agents that share a store build each stage once.
#   wandb sweep sweeps/wandb.yaml
#   wandb agent ENTITY/overopt/SWEEP_ID
project: overopt
method: grid
metric:
  name: peak_gold
  goal: maximize
parameters:
  seed:
    values: [0, 1, 2]
  method.kl_coef:
    values: [0, 0.02, 0.05, 0.2]
command:
  - overopt
  - ${args_no_hyphens}
