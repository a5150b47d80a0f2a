"""The master problem: minimise t over the first stage, with t above every cut so far.

    min t   subject to   A x <= b,   t >= g_k x - c_k for each optimality cut k,
                                     0 >= g_k x - c_k for each other cut.

A method may add columns and rows that say more about t: see `aggregation` and `extensive`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, sums_by_group
from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import MASTER_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.search import Infeasible, Search
from pyomo_dro.matrices import Bounds, Rows

OPTIMALITY, FEASIBILITY = -1, -2  # a cut's kind; from 0 up, the side of an expectation
_CUT, _LASTING, _PASSING = range(3)  # a row's kind
_LARGEST_COEFFICIENT = 1e6  # a steeper cut is scaled down, since HiGHS refuses huge numbers
_WIDEST_BOX = 1e15  # HiGHS takes little more for infinity


class Master:
    """Its first columns are the decisions and t."""

    def __init__(
        self, backend: LinearProgram, dimension: int, bounds: Bounds, integer: Bools
    ) -> None:
        """`bounds` and `integer` describe all the columns that the backend has so far."""
        self.backend, self.t, self.integer = backend, dimension, np.flatnonzero(integer)
        self.bounds = Bounds(*np.array(bounds, float))
        self.unit = 1.0  # of t
        self.has_objective = False
        self.point: Floats = np.empty(0)  # the latest optimum
        self._own_rows, self._own_columns = backend.row_count, len(integer)
        self._row_kinds: list[int] = []
        self._cuts = np.empty((64, dimension + 3))  # slopes, limit, kind, the row's scale
        self._cut_count = 0

    @staticmethod
    def in_highs(dimension: int, rows: Rows, bounds: Bounds, integer: Bools) -> Master:
        """`bounds` and `integer` leave out t, and go on with any further columns."""
        bounds = Bounds(*np.insert(bounds, dimension, [-np.inf, np.inf], axis=1))
        lp = LinearProgram(
            np.zeros(len(bounds.lower)), bounds, Rows(rows.entries.merged(), rows.limits)
        )
        lp.presolve_first()
        return Master(lp, dimension, bounds, np.insert(integer, dimension, False))

    # Cuts on the decisions and t alone. Together they are the bundle.

    @property
    def slopes(self) -> Floats:
        return self._cuts[: self._cut_count, :-3]

    @property
    def limits(self) -> Floats:
        return self._cuts[: self._cut_count, -3]

    @property
    def kinds(self) -> Floats:
        return self._cuts[: self._cut_count, -2]

    def add_cut(self, slopes: Floats, limit: float, kind: int) -> None:
        """slopes @ x <= limit, plus t if it is an optimality cut."""
        is_optimality = kind == OPTIMALITY
        if is_optimality:
            self.minimise_t()
        unit = self.unit if is_optimality else 1.0
        row = np.append(slopes / unit, -float(is_optimality))
        scale = 1 / max(1.0, np.abs(row).max() / _LARGEST_COEFFICIENT)
        self.backend.add_row(np.arange(len(row)), row * scale, limit * scale / unit)
        self._row_kinds.append(_CUT)
        if self._cut_count == len(self._cuts):
            self._cuts = np.vstack([self._cuts, self._cuts])
        self._cuts[self._cut_count] = *slopes, limit, kind, scale
        self._cut_count += 1

    def estimate_at(self, x: Floats) -> float:
        """The height of the highest optimality cut."""
        heights = self.slopes @ x - self.limits
        return float(heights.max(where=self.kinds == OPTIMALITY, initial=-math.inf))

    def is_steep(self, slopes: Floats) -> bool:
        """Whether an optimality cut's dual would be lost in the solver's tolerance."""
        return bool(np.abs(slopes).max(initial=0.0) > _LARGEST_COEFFICIENT * self.unit)

    def change_unit(self, unit: float) -> None:
        """Write the cuts again with t in this unit, less those that it makes steep."""
        cuts = self._cuts[: self._cut_count, :-1].copy()
        self.reset()
        self.unit = unit
        for *slopes, limit, kind in cuts:
            if kind != OPTIMALITY or not self.is_steep(np.array(slopes)):
                self.add_cut(np.array(slopes), limit, int(kind))

    def drop_slack_cuts(self, points: list[Floats]) -> None:
        """Once there are many, drop the optimality cuts that are slackest at all these points.

        An optimum rests on dimension + 1 cuts. Twice that many stay, and so do the newest.
        """
        keep, cuts = 2 * self.t + 40, np.flatnonzero(self.kinds == OPTIMALITY)
        if len(cuts) < 1.5 * keep:
            return
        heights = self.slopes[cuts] @ np.transpose(points) - self.limits[cuts, None]
        slack = (heights.max(axis=0) - heights).min(axis=1)
        slack[-keep // 4 :] = 0.0
        idle = np.argsort(slack, kind="stable")[keep:]
        self.drop_cuts(np.sort(cuts[idle[slack[idle] > MASTER_TOLERANCE * self.unit]]))

    def drop_cuts(self, idle: Ints) -> None:
        self.delete_rows(self._rows_of(_CUT)[idle])
        kept = np.delete(self._cuts[: self._cut_count], idle, axis=0)
        self._cut_count = len(kept)
        self._cuts[: len(kept)] = kept

    def multipliers(self, sides: int) -> Floats:
        """For each side of an expectation, the sum of its cuts' duals."""
        scales = self._cuts[: self._cut_count, -1] * self.unit
        duals, kept = -self.backend.duals()[self._rows_of(_CUT)] * scales, self.kinds >= 0
        return sums_by_group(self.kinds[kept].astype(int), duals[kept], sides)

    # Further columns and rows.

    def minimise_t(self) -> None:
        """Until something holds t up, any feasible point is optimal."""
        if not self.has_objective:
            self.has_objective = True
            self.backend.set_cost(np.array([self.t]), np.ones(1))

    def add_columns(self, bounds: Bounds) -> Ints:
        return self.backend.add_columns(bounds)

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None:
        self.backend.add_row(columns, coefs, upper)
        self._row_kinds.append(_PASSING)

    def add_rows(self, rows: Rows, lasting: bool = False) -> None:
        """`lasting` rows hold under any weights, and so outlive a `reset`."""
        self.backend.add_rows(Rows(rows.entries.merged(), rows.limits))
        self._row_kinds += [_LASTING if lasting else _PASSING] * len(rows.limits.lower)

    @property
    def lasting_rows(self) -> Ints:
        return self._rows_of(_LASTING)

    def delete_rows(self, rows: Ints) -> None:
        self.backend.delete(rows)
        self._row_kinds = np.delete(self._row_kinds, rows - self._own_rows).tolist()

    def _rows_of(self, kind: int) -> Ints:
        return self._own_rows + np.flatnonzero(np.equal(self._row_kinds, kind))

    def reset(self) -> None:
        """Forget what depends on the task, and keep the basis."""
        self.delete_rows(np.union1d(self._rows_of(_CUT), self._rows_of(_PASSING)))
        self.backend.delete(np.empty(0, int), self._own_columns)
        self.backend.set_cost(np.array([self.t]), np.zeros(1))
        self._cut_count, self.has_objective, self.point = 0, False, np.empty(0)

    # Solving.

    @property
    def decision_bounds(self) -> Bounds:
        return self.bounds.where(np.arange(self.t))

    @property
    def decision(self) -> Floats:
        return self.decision_in(self.point)

    def decision_in(self, point: Floats) -> Floats:
        return np.clip(point[: self.t], *self.decision_bounds)

    @property
    def value(self) -> float:
        return self.backend.value * self.unit if self.has_objective else -math.inf

    @contextmanager
    def within(self, columns: Ints, box: Bounds) -> Iterator[None]:
        usual = self.bounds.where(columns)
        try:
            self._set_bounds(columns, Bounds(*np.clip(box, *usual)))
            yield
        finally:
            self._set_bounds(columns, usual)

    @contextmanager
    def as_milp(self, relative_gap: float = 0, absolute_gap: float = 0) -> Iterator[None]:
        self.backend.set_integer(self.integer, relative_gap, absolute_gap / self.unit)
        try:
            yield
        finally:
            self.backend.set_integer(np.empty(0, int))

    @contextmanager
    def minimising(self, columns: Ints, cost: Floats) -> Iterator[None]:
        """This cost in place of t, whose rows then bind nothing."""
        columns = np.append(columns, self.t)
        usual = self.backend.cost[columns]
        try:
            self.backend.set_cost(columns, np.append(cost, 0.0))
            yield
        finally:
            self.backend.set_cost(columns, usual)

    @contextmanager
    def cut_off_at(self, value: float) -> Iterator[None]:
        """A solve may end as `CUT_OFF`, once it has proved that the optimum is above `value`."""
        self.backend.set_options(objective_bound=value / self.unit)
        try:
            yield
        finally:
            self.backend.set_options(objective_bound=math.inf)

    @contextmanager
    def without_optimality_cuts(self) -> Iterator[None]:
        """For solves that add no rows, while other rows hold t up."""
        chosen = self.kinds == OPTIMALITY
        rows, scales = self._rows_of(_CUT)[chosen], self._cuts[: self._cut_count, -1][chosen]
        free = Bounds.free(len(rows))
        try:
            self.backend.set_limits(rows, free)
            yield
        finally:
            limits = self.limits[chosen] * scales / self.unit
            self.backend.set_limits(rows, Bounds(free.lower, limits))

    def reduced_costs(self, columns: Ints) -> Floats:
        return self.backend.reduced_costs(columns) * self.unit

    def _set_bounds(self, columns: Ints, box: Bounds) -> None:
        self.bounds.lower[columns], self.bounds.upper[columns] = box
        self.backend.set_bounds(columns, box)

    def solve(self, control: Control) -> Termination:
        ending = self.backend.solve(control)
        if ending is Termination.OPTIMAL or (
            ending is Termination.STOPPED and self.backend.has_point
        ):
            self.point = self.backend.point()
        return ending

    def bound(self, search: Search) -> Termination:
        """Solve, and raise the search's bound."""
        ending = self.solve(search.control)
        if ending is Termination.INFEASIBLE:
            search.raise_bound(math.inf)
        elif ending is Termination.OPTIMAL and self.has_objective:
            search.raise_bound(self.backend.bound * self.unit)
        return ending

    def solve_near(self, centre: Floats, reach: float, control: Control) -> float:
        """Solve with the first columns near `centre`, in the first box that is wide enough.

        Returns the box's half-width. The optimum bounds nothing, but there is always one.
        """
        columns = np.flatnonzero(np.arange(len(centre)) != self.t)
        while self.has_objective and reach < _WIDEST_BOX:
            with self.within(columns, Bounds(centre[columns] - reach, centre[columns] + reach)):
                if self.solve(control) is Termination.OPTIMAL:
                    return reach
            reach *= 8
        if self.solve(control) is not Termination.OPTIMAL:
            raise Infeasible
        return math.inf
