# @package _global_
# Fine-tune the policy on the demonstrations or text in data.path.
task: sft
