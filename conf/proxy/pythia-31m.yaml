defaults:
  - /model@model: pythia-31m
  - /tokenizer@tokenizer: auto
  - /template@template: qa
  - _self_
