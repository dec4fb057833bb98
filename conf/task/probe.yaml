# @package _global_
# Change one thing in real answers, and show how the proxy's score moves.
task: probe
