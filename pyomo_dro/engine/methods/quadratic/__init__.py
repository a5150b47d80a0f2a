"""Methods for recourse with quadratic costs."""
