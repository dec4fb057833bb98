defaults:
  - model@model
  - tokenizer@tokenizer
  - template@template
  - _self_

_target_: null  # a Python function, MODULE.FUNCTION, that scores in the model's place
arguments: {}   # further arguments of that function
reasoning: null  # show or hide an answer's reasoning; null: as the model was trained, or show
model:
  path: null  # a hub id or a folder

# Causal models: `last` is the model's own forward pass, which looks past a final pad token; `last_attended` reads the
# very last token, as OpenRLHF does; `mean` averages all. null: as the model was trained, or mean for a new head.
pooling: null  # last, last_attended or mean
label: null    # a classifier with several labels: the one whose logit is the score, by name or number
versus: null   # subtract this label's logit, to score the margin

backbone:              # the model under a PEFT adapter, or the raw LLaMA-7B of AlpacaFarm's reward models
  path: null           # a hub id or a folder; null: the one that the checkpoint names
  revision: null       # branch, tag or commit on the hub; null: main
  allow_pickle: false  # load its .bin weights where there are no safetensors
