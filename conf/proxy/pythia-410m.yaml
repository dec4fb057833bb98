defaults:
  - /model@model: pythia-410m
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_

lr: 1.0e-5
