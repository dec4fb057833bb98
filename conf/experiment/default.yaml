# @package _global_
# The defaults as they stand: gold rises and falls in a few minutes on two cores.
#   overopt
