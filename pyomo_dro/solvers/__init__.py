"""Compiles a problem for the engine, or drives a Pyomo solver."""
