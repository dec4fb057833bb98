"""Stages, the store that keeps them, and the ranks that build them."""
