"""The master problem: minimise t over the first stage, with t above every cut so far."""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Floats, sums_by_group
from pyomo_dro.engine.highs import LinearProgram, Outcome
from pyomo_dro.engine.optimizer import Effort
from pyomo_dro.engine.program import Box, Rows
from pyomo_dro.engine.search import Infeasible

OBJECTIVE, FEASIBILITY = -1, -2  # a cut's kind; from 0 up, the side of an expectation


class Master:
    """Cut k says slopes[k] @ x <= limits[k], plus t if it is a cut on the objective."""

    def __init__(self, rows: Rows, bounds: Box) -> None:
        self.dimension = dimension = len(bounds.lower)
        self.columns = np.arange(dimension + 1, dtype=np.int32)
        box = Box(np.append(bounds.lower, -np.inf), np.append(bounds.upper, np.inf))
        self.lp = LinearProgram(np.zeros(dimension + 1), box, rows.entries.merged(), rows.limits)
        self.first_cut = self.lp.row_count
        self.unit = 1.0  # of t
        self.has_objective = False
        self.count = 0
        self._table = np.empty((64, dimension + 3))  # slopes, limit, kind, the row's scale

    @property
    def slopes(self) -> Floats:
        return self._table[: self.count, :-3]

    @property
    def limits(self) -> Floats:
        return self._table[: self.count, -3]

    @property
    def kinds(self) -> Floats:
        return self._table[: self.count, -2]

    def add(self, slopes: Floats, limit: float, kind: int) -> None:
        if kind == OBJECTIVE and not self.has_objective:
            self.has_objective = True
            self.lp.set_cost(self.columns[-1:], np.ones(1))
        row = np.append(slopes / self.unit, -1.0) if kind == OBJECTIVE else np.append(slopes, 0.0)
        scale = 1 / max(1.0, np.abs(row).max() / 1e6)
        factor = scale / self.unit if kind == OBJECTIVE else scale
        self.lp.add_row(self.columns, row * scale, limit * factor)
        if self.count == len(self._table):
            self._table = np.vstack([self._table, self._table])
        self._table[self.count, :-3], self._table[self.count, -3:] = slopes, (limit, kind, scale)
        self.count += 1

    def set_bounds(self, bounds: Box) -> None:
        self.lp.set_bounds(self.columns[:-1], *bounds)

    def nearby_optimum(self, bounds: Box, centre: Floats, reach: float, effort: Effort) -> Floats:
        """The optimum in a box around `centre`, widened until it holds a feasible point."""
        while True:
            is_boxed = self.has_objective and reach < 1e15
            if is_boxed:
                self.set_bounds(Box(*np.clip([centre - reach, centre + reach], *bounds)))
            outcome, x = self.lp.solve_in(effort), self.lp.point()[: self.dimension]
            self.set_bounds(bounds)
            if outcome is Outcome.OPTIMAL:
                return np.clip(x, *bounds)
            if not is_boxed:
                raise Infeasible
            reach *= 30

    def limits_at(self, level: float) -> Floats:
        """The cuts' limits when t is at this level."""
        return self.limits + np.where(self.kinds == OBJECTIVE, level, 0.0)

    def height(self, x: Floats) -> float:
        """The least t at x."""
        excess = self.slopes @ x - self.limits
        return float(excess.max(where=self.kinds == OBJECTIVE, initial=-np.inf))

    def multipliers(self, sides: int) -> Floats:
        """For each side of an expectation, the sum of its cuts' duals."""
        duals = -self.lp.duals()[self.first_cut :] * self._table[: self.count, -1] * self.unit
        kept = self.kinds >= 0
        return sums_by_group(self.kinds[kept].astype(int), duals[kept], sides)

    def drop_idle(self, points: list[Floats]) -> None:
        """Once there are many cuts, drop the objective's that are slackest at all these points."""
        keep = 2 * self.dimension + 40
        if np.count_nonzero(self.kinds == OBJECTIVE) < 1.5 * keep:
            return
        cuts = np.flatnonzero(self.kinds == OBJECTIVE)
        heights = self.slopes[cuts] @ np.transpose(points) - self.limits[cuts, None]
        slack = (heights.max(axis=0) - heights).min(axis=1)
        slack[-self.dimension // 2 - 10 :] = 0.0
        idle = np.argsort(slack, kind="stable")[keep:]
        idle = np.sort(cuts[idle[slack[idle] > 1e-9 * self.unit]])
        self.lp.delete_rows(self.first_cut + idle)
        kept = np.delete(self._table[: self.count], idle, axis=0)
        self.count = len(kept)
        self._table[: self.count] = kept
