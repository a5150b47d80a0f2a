"""Optimisation on arrays with HiGHS. Knows no Pyomo."""
