"""Loading policies and reward models, and their forward passes."""
