defaults:
  - /model@model: pythia-70m
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_

lr: 1.0e-4
