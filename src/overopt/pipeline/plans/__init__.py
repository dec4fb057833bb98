"""Which stages a run needs, and the inputs of each. All checks happen here, before any long work.

Stage functions that import torch are imported where they are planned: a scored file needs none of them.
"""
