"""Declarations and readers, all ending in one description: `problem.Problem`."""
