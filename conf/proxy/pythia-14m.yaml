defaults:
  - /model@model: pythia-14m
  - /tokenizer@tokenizer: auto
  - /template@template: auto
  - _self_
