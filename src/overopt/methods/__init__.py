"""One module per way to train: what to sample, and which loss."""
