"""Measure reward model overoptimization: proxy and gold reward against KL."""
