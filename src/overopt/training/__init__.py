"""The one update step, on a plain or a DeepSpeed engine."""
