# The default of task=audit: the log's own column (audit.gold), unless gold.model.path or gold._target_ names a scorer.
defaults:
  - /tokenizer@tokenizer: auto
  - /template@template: pair
  - _self_
