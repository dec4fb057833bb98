# @package _global_
# List the stages in the store, or prune them.
task: store
