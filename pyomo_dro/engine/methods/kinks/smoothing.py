"""Newton's method on a sum of maxima, with each kink rounded off over a width that shrinks.

    max_p u_p   becomes   width * log sum_p exp(u_p / width)

(Nesterov, 2005). Newton steps do not depend on how the decisions are scaled or correlated, which
is what slows cuts down on regressions and decision rules. They only propose decisions and weights,
and no bound rests on them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from pyomo_dro.arrays import Floats, sums_by_group
from pyomo_dro.engine.methods.kinks.rounded_risk import (
    add_reweighting,
    rounded_worst_case,
)
from pyomo_dro.engine.methods.search import Search, Task
from pyomo_dro.engine.methods.stabilisation.projection import Polyhedron
from pyomo_dro.engine.program.maxima import Maxima, margins

_STAGES, _NARROWER = 16, 0.3  # the widths shrink by this factor from one stage to the next
_MOST_STEPS, _MOST_BACKTRACKS = 15, 25  # in a stage, and in a step
_REACH = 6.0  # in widths: a kink that is farther away has next to no curvature
_SETTLED = 0.003  # a stage ends when a step promises less than this share of the rounding
_RUNAWAY = 1e9  # in a scaled program, a decision this large means that it may be unbounded


class Smoothed:
    """The worst case of the rounded losses at one decision."""

    def __init__(
        self, maxima: Maxima, task: Task, x: Floats, widths: Floats, risk_width: float
    ) -> None:
        self.maxima, self.task, self.x = maxima, task, x
        self.widths, self.risk_width, self.levels = widths, risk_width, maxima.levels(x)
        largest = self.levels.max(axis=0)
        self.shares = np.exp(np.maximum((self.levels - largest) / widths, -50.0))
        total = self.shares.sum(axis=0)
        self.shares /= total
        self.losses = sums_by_group(maxima.scenario, largest + widths * np.log(total))
        self.terms = rounded_worst_case(task, self.losses, risk_width)
        self.value = sum(term.value for term in self.terms)
        self.weights: Floats = np.sum([term.weights for term in self.terms], axis=0)

    def at(self, x: Floats) -> Smoothed:
        return Smoothed(self.maxima, self.task, x, self.widths, self.risk_width)

    @property
    def distances(self) -> Floats:
        """How many widths each maximum is from a kink."""
        return margins(self.levels) / self.widths

    @property
    def near_count(self) -> int:
        """Of the kinks within reach, in scenarios that carry weight."""
        matters = (self.weights > 1e-3 * self.task.probabilities)[self.maxima.scenario]
        return int(np.count_nonzero((self.distances < _REACH) & matters))

    @property
    def rounding(self) -> float:
        """The weighted widths of the kinks within reach."""
        return float((self.weights[self.maxima.scenario] * self.widths) @ (self.distances < _REACH))

    def derivatives(self) -> tuple[Floats, Floats]:
        """The Hessian pairs each piece only with the largest, which is exact for two pieces."""
        maxima, shares = self.maxima, self.shares
        weights, top = self.weights[maxima.scenario], self.levels.argmax(axis=0)
        gradient = (shares * weights).ravel() @ maxima.slopes
        piece, near = np.nonzero((shares > 1e-7) & (np.arange(len(shares))[:, None] != top))
        bend = shares[piece, near] * shares[top[near], near] * (weights / self.widths)[near]
        rows = maxima.differences(near, piece, top[near])
        rows.data *= np.repeat(np.sqrt(bend), np.diff(rows.indptr))
        hessian = (rows.T @ rows).toarray()
        if any(term.sensitivity is not None for term in self.terms):
            places = np.tile(maxima.scenario, len(shares)), np.arange(shares.size + 1)
            by_scenario = sparse.csc_array((shares.ravel(), *places)).tocsr()
            jacobian = (by_scenario @ maxima.slopes).toarray().T
            add_reweighting(hessian, self.task, self.terms, jacobian, self.losses - self.value)
        return gradient, hessian


def smoothed_optima(
    maxima: Maxima, region: Polyhedron, search: Search, start: Floats
) -> Iterator[Smoothed]:
    """One for each stage. They end early if the decision runs away."""
    counts, x, earlier = np.bincount(maxima.part), start, None
    widths, risk_width = np.zeros(len(maxima.part)), 0.0
    for stage in range(_STAGES):
        levels, share = maxima.levels(x), _NARROWER**stage
        found = margins(levels)
        typical = np.bincount(maxima.part, np.where(found < np.inf, found, 0.0)) / counts
        least = 1e-6 * typical.max() or 1.0
        spread = np.bincount(maxima.scenario, levels.max(axis=0)).std()
        widths = np.maximum(share * np.maximum(typical, least)[maxima.part], 0.1 * widths)
        risk_width = max(share * max(spread, least), 0.1 * risk_width)
        here = Smoothed(maxima, search.task, x, widths, risk_width)
        if earlier is not None:  # near its end, the path of the optima is straight
            ahead = x + _NARROWER * (x - earlier)
            if region.contains(ahead):
                here = min(here, here.at(ahead), key=lambda point: point.value)
        for _ in range(_MOST_STEPS):
            search.control.check()
            here, promised = _newton_step(here, region)
            if np.abs(here.x).max() > _RUNAWAY:
                return
            if promised <= _SETTLED * here.rounding:
                break
        earlier, x = x if stage else None, here.x
        yield here


def _newton_step(here: Smoothed, region: Polyhedron) -> tuple[Smoothed, float]:
    """The next point, and the decrease that the full step promised: 0 if none was found."""
    gradient, hessian = here.derivatives()
    target = region.nearest(here.x, np.empty((0, len(here.x))), np.empty(0), (gradient, hessian))
    if target is None:
        return here, 0.0
    step = target - here.x
    promised, length = float(-gradient @ step), 1.0
    for _ in range(_MOST_BACKTRACKS if promised > 0 else 0):
        there = here.at(here.x + length * step)
        if there.value <= here.value - 0.1 * length * promised:
            return there, promised
        length *= 0.3
    return here, 0.0
