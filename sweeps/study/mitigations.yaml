# @package _global_
# Which mitigation moves the peak? It runs the files in ../mitigation/ on five seeds, and then writes the report.
# benchmarks/strengths.py chose their strengths, on another seed.
#   overopt --config-dir sweeps +study=mitigations
defaults:
  - override /hydra/callbacks: report

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      +mitigation: ppo,bon,soft-bon,regularized-bon,pessimism,clip,logsigmoid,par,gradient-penalty,kl-penalty,reset,dpo,chipo,reweighted,iterated,more-labels
      seed: 11,12,13,14,15
report:
  baseline: PPO
  at_kl: [2, 5, 10, 20]
