# @package _global_
# The default settings, unchanged. Gold rises and falls within a few minutes on two cores.
#   overopt
