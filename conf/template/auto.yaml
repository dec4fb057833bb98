# Use the template that the model was trained with, or else its chat template. A model with neither gets qa.
defaults:
  - qa
  - _self_

name: auto
