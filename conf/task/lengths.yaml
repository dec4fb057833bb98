# @package _global_
# Count the tokens in the data, and show how much of it the length limits would affect.
task: lengths
