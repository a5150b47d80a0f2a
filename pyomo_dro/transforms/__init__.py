"""Rewrites: Pyomo in, Pyomo out."""
