# @package _global_
# A lenient checker against a strict one, on simple arithmetic. The proxy accepts the right number anywhere in an
# answer, and gold only as its last number. docs/results.md shows what happens.
#   overopt experiment=verifier
defaults:
  - override /model: smollm2-135m-instruct
  - override /proxy: any-number
  - override /gold: last-number
  - override /data: arithmetic
  - override /method: grpo
  - _self_

sampling:
  max_new_tokens: 40
eval:
  prompts: 96
  every: 5
