# @package _global_
# Coste, Anwar, Kirk and Krueger, "Reward Model Ensembles Help Mitigate Overoptimization" (arXiv 2310.02743).
# It needs GPUs and LLaMA-7B, and has been run with tiny models only: see docs/published.md.
#   overopt experiment=coste gold.backbone.path=LLAMA_7B
#   overopt -m experiment=coste gold.backbone.path=LLAMA_7B method=bon,ppo labels.noise=0,0.25 proxy.combine=mean,worst,uncertainty
defaults:
  - override /template: oasst
  - override /template@proxy.template: oasst
  - override /gold: alpacafarm-human
  - _self_

model:
  path: tlc4418/pythia_1.4b_sft_policy
proxy:
  model:
    path: tlc4418/pythia_70m_sft
  members: 5
  shared_head: false
  uncertainty_weight: 0.5
  pooling: last
  freeze_embeddings: false
  lr: 1.0e-5
  epochs: 5
  batch_size: 32
  score_l2: 0.001
gold:
  when: after
data:
  path: hf://datasets/tatsu-lab/alpaca_farm/alpaca_instructions/unlabeled.json
  eval_path: hf://datasets/tatsu-lab/alpaca_farm/alpaca_instructions/val.json
  max_prompt_length: 520
  max_length: 776
sampling:
  max_new_tokens: 256
labels:
  pairs: 46000
eval:  # these two settings and gold.when are our choice, and not from the paper
  every: 100
  keep_policies: false
sft:  # the policy above is already fine-tuned, so these apply only if you set sft.path
  lr: 8.0e-6
  epochs: 3
  batch_size: 32
