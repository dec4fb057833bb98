# A search relevance model: small enough for two cores, and no model of human preference.
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: pair
  - _self_

model:
  path: cross-encoder/ms-marco-MiniLM-L6-v2
