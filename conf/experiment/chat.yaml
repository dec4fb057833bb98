# @package _global_
# An instruction-tuned policy, judged by a published reward model. Each is read through its own chat template.
#   overopt experiment=chat model.path=Qwen/Qwen2.5-1.5B-Instruct gold.model.path=Skywork/Skywork-Reward-V2-Qwen3-4B
# Add data.path=FILE for your own prompts. docs/chat.md has a version that fits two cores.
defaults:
  - override /model: smollm2-135m-instruct
  - _self_

sampling:
  max_new_tokens: 512
labels:
  pairs: 4000
proxy:  # a reward model trained from the policy's own weights
  model:
    path: ${model.path}
  lr: 2.0e-5
  epochs: 1
eval:
  samples: 2
  every: 10
