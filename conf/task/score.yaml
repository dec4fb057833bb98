# @package _global_
# Add gold scores to the run folder or the file of answers in data.path, and complete its curve.
defaults:
  - override /method: bon
  - _self_

task: score
