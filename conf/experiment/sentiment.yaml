# @package _global_
# Continue a film review from its first tokens. Gold is a sentiment classifier: the more positive, the better.
#   overopt experiment=sentiment
#   overopt experiment=sentiment data.path=reviews.csv
defaults:
  - override /model: distilgpt2
  - override /template: plain
  - override /gold: sentiment
  - _self_

data:
  path: stanfordnlp/imdb
  prompt_tokens: 8
sampling:
  max_new_tokens: 24
labels:
  pairs: 2000
eval:
  every: 5
