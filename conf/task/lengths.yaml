# @package _global_
# Count tokens, and what the limits would cut.
task: lengths
