"""Watches a Benders run for a decision that runs away.

A linear loss is unbounded only along a ray, which the recession problem finds. A smooth loss may
fall for ever while its slope vanishes, as a logarithm's does, so it is followed far out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.benders import Benders
from pyomo_dro.engine.methods.search import Search, Unbounded
from pyomo_dro.engine.oracles.oracle import Oracle
from pyomo_dro.matrices import Bounds, Rows

LARGEST_INTEGER = 1e6  # in a smooth loss: an integer cannot take other units
_FAR = 1e6  # in a scaled program, a decision this far out may be running away
LARGE_DECISION = 1e3  # from here, a smooth loss's decisions need other units
_FARTHEST = 1e18  # HiGHS takes 1e20 for infinity
_STRIDE = 30.0
_FLAT = 1e-7  # the master takes a smaller slope for zero
_NEAR_HEADING = 1e-3


class OutOfScale(Exception):
    """A smooth loss has led to this decision, so far out that the master takes slopes for zero."""

    def __init__(self, x: Floats) -> None:
        self.x = x


class RunawayWatch:
    def __init__(self, benders: Benders, has_ray: Callable[[Search], bool]) -> None:
        self.benders, self.has_ray, self.far = benders, has_ray, _FAR

    def __call__(self, search: Search) -> None:
        if search.best is None:
            return
        size, program = np.abs(search.best.x), self.benders.program
        if program.is_linear:
            self.far *= 0.9  # a slow drift may be endless too
            if search.bound == -math.inf and size.max(initial=0.0) > self.far:
                if self.has_ray(search):  # before the master has to take such large numbers
                    raise Unbounded
                self.far = math.inf
        elif (size > np.where(program.integer, LARGEST_INTEGER, LARGE_DECISION)).any():
            raise Unbounded if self._falls_for_ever(search) else OutOfScale(search.best.x)

    def check_flat(self, search: Search) -> None:
        """Try the decisions whose slopes are too small for the master, far enough out to tell."""
        best, master = search.best, self.benders.master
        assert best is not None
        least, weights = _FLAT * master.unit, best.worst.weights
        gradient, bounds = best.evaluation.gradient(weights), master.decision_bounds
        if not (np.abs(gradient) < least).any():
            return
        is_flat = (np.abs(best.evaluation.jacobian()) @ weights < least) & (gradient != 0)
        for j in np.flatnonzero(is_flat).tolist():
            step = np.clip(4 * search.allowance / abs(gradient[j]), LARGE_DECISION, _FARTHEST)
            far = best.x.copy()
            far[j] -= np.sign(gradient[j]) * step
            far = np.clip(far, *bounds)
            if far[j] != best.x[j] and self._value_at(search, far) < best.value - search.allowance:
                box = Bounds(*np.where(np.arange(len(far)) == j, far[j], bounds))
                if _any_point(self.benders.rows, box, search.control) is not None:
                    raise OutOfScale(far)

    def _falls_for_ever(self, search: Search) -> bool:
        """Whether the value falls at every stride along the way that the decision has come."""
        assert search.best is not None
        x, (entries, limits) = search.best.x, self.benders.rows
        size = float(np.abs(x).max())
        heading = x / size
        near = [heading - _NEAR_HEADING, heading + _NEAR_HEADING]
        sides = np.where(np.abs(heading) > _NEAR_HEADING, near, 0.0)
        box = Bounds(*np.clip(sides, *self.benders.master.decision_bounds.directions()))
        ray = _any_point(Rows(entries, limits.directions()), box, search.control)
        if ray is None:
            return False
        strides = range(max(int(np.log(_FARTHEST / size) / np.log(_STRIDE)), 1) + 1)
        values = (self._value_at(search, x + size * (_STRIDE**k - 1) * ray) for k in strides)
        return all(after < before - search.allowance for before, after in pairwise(values))

    def _value_at(self, search: Search, x: Floats) -> float:
        """The worst case, or infinity where x is infeasible."""

        def worst(oracle: Oracle) -> float:
            losses = oracle.evaluate(x, search.control).losses
            return search.task.weigh(losses).value if search.task.is_feasible(losses) else math.inf

        oracles = self.benders.oracles
        is_feasible = all(side.is_met_by(worst(oracle)) for side, oracle in oracles.sides)
        return worst(oracles.convex) if is_feasible else math.inf


def _any_point(rows: Rows, box: Bounds, control: Control) -> Floats | None:
    lp = LinearProgram(np.zeros(len(box.lower)), box, Rows(rows.entries.merged(), rows.limits))
    return lp.point() if lp.solve(control) is Termination.OPTIMAL else None
