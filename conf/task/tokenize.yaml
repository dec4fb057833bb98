# @package _global_
# Write preference pairs as one array of ids, masks and labels.
task: tokenize
