# @package _global_
# Plain DPO, which tells what χPO's loss adds.
defaults:
  - override /method: dpo

method:
  beta: 0.1
report:
  label: DPO
