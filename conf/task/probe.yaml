# @package _global_
# Change one thing in real answers, and show what the proxy pays for it.
task: probe
