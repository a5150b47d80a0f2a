"""Branch-and-Benders-cut: one tree over the master's integers, which is kept while cuts arrive."""

from pyomo_dro.engine.methods.branch_and_cut.method import BranchAndCut
from pyomo_dro.engine.methods.branch_and_cut.points import IntegerPoint

__all__ = ["BranchAndCut", "IntegerPoint"]
