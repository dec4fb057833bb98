# A search relevance model. It is small enough for two cores, but says nothing about what people prefer.
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: pair
  - _self_

model:
  path: cross-encoder/ms-marco-MiniLM-L6-v2
