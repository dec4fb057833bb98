# @package _global_
# Optimize against a proxy, and draw proxy and gold reward against KL.
task: curve
