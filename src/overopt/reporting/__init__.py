"""What a person reads: W&B, plots and tables."""
