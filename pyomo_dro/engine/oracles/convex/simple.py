"""Simple recourse with a convex cost c: min c(y) subject to l(x) <= y <= u(x).

The best y is c's own minimiser, clipped to the bounds. That minimiser does not depend on x, so one
root search finds it for good. The bound that clips it has the price |c'(y)|.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, compact
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.closed_form import SimpleRecourse
from pyomo_dro.engine.oracles.terms import CostOverflow, FeasibilityCut, TermValue, tangents_of
from pyomo_dro.engine.program import Batch
from pyomo_dro.engine.program.affine import AffineRows
from pyomo_dro.engine.program.curves import CurvedCost
from pyomo_dro.errors import SolverError
from pyomo_dro.matrices import Bounds, Rows

_ENDLESS = 1e30  # a cost that still falls here has no minimiser
_BOTTOMLESS = 1e12  # and if it has fallen this far by then, no lower bound


class ConvexSimpleRecourse:
    is_costly = False

    def __init__(self, batch: Batch, simple: SimpleRecourse, cost: Floats) -> None:
        self.simple, self.part_count = simple, len(simple.variables)
        self.curved = CurvedCost(batch.curves, simple.variables, batch.values)
        self.cost = compact(cost[simple.variables].T).T
        self.owner = np.searchsorted(simple.variables, simple.variable)
        self.bounds = AffineRows(simple.bounds, simple.count, batch.values, simple.one)
        self.own_bounds = Bounds(*np.array(batch.bounds.where(simple.variables))[:, :, None])
        self.minimiser = self._minimiser()
        falls = (np.abs(self.minimiser) >= _ENDLESS) & (self._costs(self.minimiser) < -_BOTTOMLESS)
        push = np.zeros((len(batch.integer), falls.shape[1]))
        push[simple.variables] = -self.minimiser * falls
        self.unbounded = simple.unbounded_in(push)

    def _costs(self, y: Floats) -> Floats:
        return self.cost * y + self.curved.at(y)

    def slopes(self, y: Floats) -> Floats:
        return self.cost + self.curved.at(y, 1)

    def _minimiser(self) -> Floats:
        """The one nearest to zero. Positive floats are in the order of their bits, so bisecting
        those finds it to the last digit at any size."""
        start = np.clip(0.0, *self.own_bounds)
        way = -np.sign(self.slopes(start))
        end = np.clip(way * _ENDLESS, *self.own_bounds)
        falls, rises = (np.abs(y + 0 * way).view(np.int64) for y in (start, end))
        side = np.sign(end)
        while (rises - falls > 1).any():
            middle = falls + (rises - falls + 1) // 2
            is_falling = way * self.slopes(side * middle.view(float)) < 0
            falls, rises = np.where(is_falling, middle, falls), np.where(is_falling, rises, middle)
        return side * rises.view(float)

    def evaluate(self, x: Floats, control: Control) -> TermValue:
        levels, signs = self.bounds.at(x), self.simple.sign
        y = np.broadcast_to(self.minimiser, (self.part_count, levels.shape[1])).copy()
        binding = np.full(y.shape, -1)
        for rows in self.simple.layers:
            owner, sign = self.owner[rows], signs[rows, None]
            clips = levels[rows] > sign * y[owner]
            y[owner] = np.where(clips, sign * levels[rows], y[owner])
            binding[owner] = np.where(clips, rows[:, None], binding[owner])
        costs = self._costs(y)
        if not (((np.abs(y) < _ENDLESS) & np.isfinite(costs)) | self.unbounded).all():
            if ((costs == np.inf) & (np.abs(y) < _ENDLESS) & ~self.unbounded).any():
                raise CostOverflow(
                    "A recourse variable's cost is infinite, or too large for a float. Tighten the "
                    "bounds of the decisions, or rescale the model."
                )
            raise SolverError(
                "A recourse variable's cost has no finite least value. Give that variable bounds."
            )
        return _ConvexValue(self, x, y, costs, binding)


class _ConvexValue(NamedTuple):
    term: ConvexSimpleRecourse
    x: Floats
    y: Floats
    costs: Floats
    binding: Ints  # the bound that each variable rests on, or -1

    @property
    def values(self) -> Floats:
        return self.costs.sum(axis=0)

    def duals(self) -> list[tuple[AffineRows, Floats]]:
        term = self.term
        is_binding = self.binding[term.owner] == np.arange(len(term.owner))[:, None]
        prices = term.simple.sign[:, None] * term.slopes(self.y)[term.owner]
        return [(term.bounds, np.where(is_binding, np.maximum(prices, 0.0), 0.0))]

    def tangents(self, weights: Floats) -> Rows:
        ((bounds, duals),) = self.duals()
        slopes = bounds.weighted(duals, weights)
        slopes = slopes._replace(row=self.term.owner[slopes.row])
        return tangents_of(slopes, self.costs @ weights, self.x)

    def feasibility_cuts(self, among: Bools, control: Control) -> list[FeasibilityCut]:
        return []

    def fill(self, recourse: Floats) -> None:
        recourse[self.term.simple.variables] = self.y
