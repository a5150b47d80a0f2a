"""Divergence balls and perturbation sets. NumPy only."""
