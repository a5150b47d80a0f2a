"""Solves under a perturbation, and finds where each sample moves."""
