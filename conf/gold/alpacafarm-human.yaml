# AlpacaFarm's 7B model of human preferences. The hub has only its difference from LLaMA-7B: see docs/published.md.
#   overopt gold=alpacafarm-human gold.backbone.path=LLAMA_7B
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: alpaca
  - _self_

model:
  path: tatsu-lab/alpaca-farm-reward-model-human-wdiff  # recovered in memory, and checked against its model_sum.txt
