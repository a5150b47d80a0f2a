"""An integer variable that shares no row with another: a binary under a big M, or whole trucks.

Each row bounds it, and its cost takes it to the first whole number inside the tightest bound.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.backends.highs import INTEGER_TOLERANCE
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.component import Component, Solved, UnsuitedRecourse

_NOISE = float(np.finfo(float).eps)  # a row that holds M (1 - z) has lost its last digit to M


class Rounding:
    fewest_scenarios: ClassVar[int] = 1
    is_costly: ClassVar[bool] = False

    @staticmethod
    def suits(component: Component) -> bool:
        is_fixed = not component.matrix.source.any()
        return component.shape[1] == 1 and bool(component.integer[0]) and is_fixed

    def __init__(self, component: Component) -> None:
        self.component = component

    def solve(self, activity: Floats, wanted: Bools | None, control: Control) -> Solved:
        component, (row, _, _, weight) = self.component, self.component.matrix
        # The tolerance is on the rows and not on the variable, so that no big M can magnify it.
        limits = np.array(component.limits.where(row)) + np.array([[-1], [1]]) * INTEGER_TOLERANCE
        ends = (limits[:, :, None] - activity[row]) / weight[:, None]
        own = component.bounds
        lower = ends.min(axis=0).max(axis=0, initial=own.lower[0] - INTEGER_TOLERANCE)
        upper = ends.max(axis=0).min(axis=0, initial=own.upper[0] + INTEGER_TOLERANCE)
        lower, upper = np.ceil(lower - _NOISE * abs(lower)), np.floor(upper + _NOISE * abs(upper))
        cost = component.cost[0]
        best = np.where(cost > 0, lower, np.where(cost < 0, upper, np.clip(0.0, lower, upper)))
        if np.isinf(best).any():
            raise UnsuitedRecourse("its cost falls without limit")
        values = np.where(lower <= upper, cost * best, np.inf)
        return Solved(values, np.zeros_like(activity), lambda: best[None] + 0.0)
