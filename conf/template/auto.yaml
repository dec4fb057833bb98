# The model's own template: the one it was trained with, or its chat template. For a model that has none, qa.
defaults:
  - qa
  - _self_

name: auto
