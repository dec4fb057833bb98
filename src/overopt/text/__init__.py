"""Templates, tokenizers and the one encoder."""
