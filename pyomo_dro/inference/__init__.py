"""Intervals, evaluation, tuning and coverage, built on `Optimizer` alone."""
