defaults:
  - /model@model: pythia-14m
  - /tokenizer@tokenizer: auto
  - /template@template: qa
  - _self_
