"""The loop that optimizes a policy, and the meter that measures it."""
