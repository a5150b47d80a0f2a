"""Intervals, evaluation, tuning and coverage, built on the `Optimizer` protocol alone."""
