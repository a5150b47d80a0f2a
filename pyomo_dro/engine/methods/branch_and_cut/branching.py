"""Where to split a node: pseudo-costs, scored by their product (Achterberg, 2007)."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.matrices import Bounds

_LEAST_DISTANCE = 0.01  # a shorter move would make its rise per unit mostly noise
_LEAST_COST = 1e-3  # of the usual pseudo-cost, so that a product with a free side still ranks


class Move(NamedTuple):
    column: int  # among the integers
    side: int  # 0 for down, and 1 for up
    distance: float  # from the parent's value


class Subproblem(NamedTuple):
    bound: float
    box: Bounds  # of the integers
    branch: Move | None = None  # that made the node, until it has been solved


class PseudoCosts:
    """The bound's mean rise for each unit of branching, by side and column."""

    def __init__(self, count: int) -> None:
        self.rises, self.branchings = np.zeros((2, 2, count))

    def learn(self, node: Subproblem, bound: float) -> None:
        """`node` still has its parent's bound."""
        if node.branch is not None and math.isfinite(bound - node.bound):
            column, side, distance = node.branch
            rise = max(bound - node.bound, 0.0)
            self.rises[side, column] += rise / max(distance, _LEAST_DISTANCE)
            self.branchings[side, column] += 1

    def split(self, node: Subproblem, values: Floats) -> tuple[Subproblem, Subproblem]:
        """The two sides of the fraction that promises most, the nearer one first.

        Rounding in the master can leave it short at a whole point, which is split off in steps.
        """
        box, known = node.box, self.branchings > 0
        floors = np.minimum(np.floor(values), box.upper - 1)
        distances = np.array([values - floors, floors + 1 - values])
        costs = self.rises / np.maximum(self.branchings, 1)
        usual = costs[known].mean() if costs.any() else 1.0
        costs = np.where(known, np.maximum(costs, _LEAST_COST * usual), usual)
        k = int(np.where(box.lower < box.upper, (costs * distances).prod(axis=0), -1.0).argmax())
        upper, lower = box.upper.copy(), box.lower.copy()
        upper[k], lower[k] = floors[k], floors[k] + 1
        below = Subproblem(node.bound, Bounds(box.lower, upper), Move(k, 0, distances[0, k]))
        above = Subproblem(node.bound, Bounds(lower, box.upper), Move(k, 1, distances[1, k]))
        return (below, above) if distances[0, k] < 0.5 else (above, below)
