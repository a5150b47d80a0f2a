"""Plots, the HTML report and the command line."""
