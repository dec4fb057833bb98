# @package _global_
# The policy continues a film review from its first tokens. Gold is a sentiment classifier that rewards positive text.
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
