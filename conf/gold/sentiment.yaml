# A sentiment classifier for film reviews (SST-2). It reads prompt and answer as one text.
# The score is the log-odds that this text is positive.
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: plain
  - _self_

model:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
label: positive
versus: negative
