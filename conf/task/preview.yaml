# @package _global_
# Show the first records as policy, proxy and gold will read them.
task: preview
