defaults:
  - /model@model: pythia-160m
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_

lr: 3.0e-5
