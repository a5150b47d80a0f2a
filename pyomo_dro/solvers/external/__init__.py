"""Solves a written-out copy of a problem with any Pyomo solver."""
