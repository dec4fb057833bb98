# @package _global_
# Draw the curve of another trainer's run from the rollouts in data.path. docs/audit.md has the details.
#   overopt task=audit data.path=trl-output audit.proxy=my_reward audit.gold=my_check
defaults:
  - override /gold: logged
  - _self_

task: audit
