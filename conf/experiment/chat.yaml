# @package _global_
# Optimize an instruction-tuned policy, with a published reward model as gold. Each uses its own chat template.
#   overopt experiment=chat model.path=Qwen/Qwen2.5-1.5B-Instruct gold.model.path=Skywork/Skywork-Reward-V2-Qwen3-4B
# Add data.path=FILE for your own prompts. docs/results.md has a version that fits two cores.
defaults:
  - override /model: smollm2-135m-instruct
  - override /proxy: policy
  - _self_

trainer:
  precision: auto
sampling:
  max_new_tokens: 512
labels:
  pairs: 4000
proxy:
  epochs: 1
eval:
  samples: 2
  every: 10
