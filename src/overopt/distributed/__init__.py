"""Launching and joining ranks."""
