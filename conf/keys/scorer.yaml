defaults:
  - model@model
  - tokenizer@tokenizer
  - template@template
  - _self_

_target_: null  # a Python function, as MODULE.FUNCTION, that gives the scores instead of a model
arguments: {}   # further keyword arguments for that function
reasoning: null  # `show` an answer's reasoning to the scorer or `hide` it; null: as the model was trained, or else show
model:
  path: null  # a hub id or a folder

# Where a causal model's score is read. `last` uses the model's own forward pass, which skips a final pad token.
# `last_attended` reads the very last token, as OpenRLHF does. `mean` averages the states of all tokens.
pooling: null  # last, last_attended or mean; null: as the model was trained, or mean for a new head
label: null    # if a classifier has several labels, the name or number of the one whose logit is the score
versus: null   # subtract this label's logit from the score, which gives the margin between the two labels

backbone:              # the base model of a PEFT adapter, or the original LLaMA-7B for AlpacaFarm's reward models
  path: null           # a hub id or a folder; null: the one that the checkpoint names
  revision: null       # branch, tag or commit on the hub; null: main
  allow_pickle: false  # allow pickled (.bin) weights to load if it has no safetensors
