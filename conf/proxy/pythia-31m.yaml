defaults:
  - /model@model: pythia-31m
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_
