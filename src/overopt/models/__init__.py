"""Loading, sampling, log-probabilities and scoring."""
