defaults:
  - model@model
  - tokenizer@tokenizer
  - template@template
  - _self_

pooling: null  # causal models: score the `last` token, or the `mean` of all; null: as saved, or mean for a new head
label: null    # a classifier with several labels: the one whose logit is the score, by name or number
versus: null   # subtract this label's logit, to score the margin
