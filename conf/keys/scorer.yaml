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

pooling: null  # causal models: score the `last` token, or the `mean` of all; null: as saved, or mean for a new head
label: null    # a classifier with several labels: the one whose logit is the score, by name or number
versus: null   # subtract this label's logit, to score the margin

backbone:              # only for AlpacaFarm's reward models: the raw LLaMA-7B that they were trained from
  path: null           # a hub id or a folder; null: the folder that the checkpoint names, if it exists
  revision: null       # branch, tag or commit on the hub; null: main
  allow_pickle: false  # load its .bin weights where there are no safetensors
