# How positive prompt and answer are as one text: the log-odds of a classifier trained on film reviews (SST-2).
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: plain
  - _self_

model:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
label: positive
versus: negative
