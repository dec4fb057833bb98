"""Estimators and the verdict. NumPy and SciPy only."""
