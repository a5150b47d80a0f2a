"""A cut for each scenario, for recourse so large that every pass counts.

The cuts hold under any weights, so the master keeps them from one question to the next. Steps stay
in a box around the best decision, which also keeps each scenario near its last basis.
"""

from __future__ import annotations

import math

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.engine.component import OutOfTime
from pyomo_dro.engine.highs import LinearProgram, Outcome
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.program import Box, Entries, Program
from pyomo_dro.engine.search import Candidate, Search

_WEIGHTS, _FEASIBILITY = -1, -2  # kinds of row; from 0 up, a scenario's cut
_IDLE_PASSES = 3
_MOST_WEIGHTINGS = 300
_FAR = 1e6
_SECONDS_FOR_BOUND = 1.0


class ScenarioCuts:
    """The columns are the decisions, each scenario's loss, and t."""

    def __init__(self, program: Program, losses: Losses) -> None:
        self.program, self.losses = program, losses
        one, size = program.dimension, program.size
        entries, limits = program.rows.without_constant(one)
        free = np.tile([[-np.inf], [np.inf]], size + 1)
        cost = np.append(np.zeros(one + size), 1.0)
        self.lp = LinearProgram(
            cost, Box(*np.hstack([program.bounds, free])), entries.merged(), limits
        )
        self.first_cut = self.lp.row_count
        self.kind: Ints = np.empty(0, int)
        self.idle: Ints = np.empty(0, int)
        self.decisions, self.thetas = np.arange(one), one + np.arange(size + 1)

    def run(self, search: Search, x: Floats, passes: int) -> None:
        """Start at x, which meets the first stage. The search may be left open, to go on with."""
        self._delete(self.kind < 0)
        for entries, limits in self.losses.static_rows(search.question.among)[0]:
            matrix = np.zeros((len(limits.lower), len(x)))
            np.add.at(matrix, (entries.row, entries.col), entries.weight)
            for slopes, limit in zip(
                [*matrix, *-matrix], [*limits.upper, *-limits.lower], strict=True
            ):
                self._add_row(self.decisions, slopes, limit, _FEASIBILITY)
        try:
            self._descend(search, x, passes)
        except (OutOfTime, KeyboardInterrupt):
            self.lp.set_bounds(self.decisions, *self.program.bounds)
            if search.best is not None and self.lp.solve(_SECONDS_FOR_BOUND) is Outcome.OPTIMAL:
                search.bound = max(search.bound, self.lp.value)
            raise

    def _descend(self, search: Search, x: Floats, passes: int) -> None:
        bounds = self.program.bounds
        size = float(np.abs(x).max(initial=0.0)) or 1.0
        radius, estimate, promised = 0.02 * size, None, math.inf
        for _ in range(passes):
            before = search.best
            value = self._visit(search, x, estimate)
            if before is not None:
                achieved = (before.value - value) / promised
                length = float(np.abs(x - before.x).max())
                if achieved > 0.5 and length > 0.99 * radius:
                    radius *= 2
                elif achieved < -0.5 and value < math.inf:
                    radius = length / 2
            centre = x if search.best is None else search.best.x
            while (found := self._solve(search, centre, radius)) is None and radius < _FAR * size:
                radius *= 4
            if found is None or radius > _FAR * size:
                return
            x, estimate, level = found
            self._drop_idle()
            is_flat = search.value - level <= search.allowance
            if is_flat or search.question.effort.report:
                overall = self._solve(search, centre, math.inf)
                search.bound = max(search.bound, overall[2] if overall else -math.inf)
                search.report()
                if search.is_closed:
                    return
                if is_flat and overall:  # the box hides what is left to gain
                    share = max(min(3 * search.allowance / (search.value - overall[2]), 1.0), 0.1)
                    x, estimate = np.clip(centre + share * (overall[0] - centre), *bounds), None
                    level = search.value - share * (search.value - overall[2])
                radius *= 2 if is_flat else 1
            promised = max(search.value - level, search.rounding)

    def _visit(self, search: Search, x: Floats, estimate: Floats | None) -> float:
        question, seconds = search.question, search.question.effort.seconds_left
        losses = self.losses.at(x, seconds)
        wanted = np.isfinite(losses)
        is_feasible = wanted[question.among].all()
        if estimate is not None:
            wanted &= (losses > estimate + 0.1 * search.allowance) | (search.best is None)
        scenarios = np.flatnonzero(wanted)
        slopes = self.losses.jacobian(x).T[scenarios]
        coefs = np.column_stack([slopes, np.full(len(scenarios), -1.0)])
        row, col = np.nonzero(np.abs(coefs) > 1e-12)
        columns = np.where(col == len(x), self.thetas[scenarios][row], col)
        cuts = Entries.fixed(row, columns, coefs[row, col])
        self.lp.add_rows(cuts, slopes @ x - losses[scenarios])
        self._note(scenarios)
        if not is_feasible:
            for cut in self.losses.cuts(x, question.among, seconds):
                self._add_row(self.decisions, cut.slopes, cut.limit, _FEASIBILITY)
            return math.inf
        worst = question.weigh(np.where(question.among, losses, 0.0))
        is_first = search.best is None
        if search.offer(Candidate(x, losses, worst)) and (is_first or question.divergence):
            self._add_weights(worst.weights)
        return worst.value

    def _add_row(self, columns: Ints, coefs: Floats, limit: float, kind: int) -> None:
        if limit < math.inf:
            self.lp.add_row(columns, coefs, limit)
            self._note([kind])

    def _add_weights(self, weights: Floats) -> None:
        self._add_row(self.thetas, np.append(weights, -1.0), 0.0, _WEIGHTS)

    def _note(self, kinds: Ints | list[int]) -> None:
        self.kind = np.append(self.kind, kinds)
        self.idle = np.append(self.idle, np.zeros(len(kinds), int))

    def _solve(
        self, search: Search, centre: Floats, radius: float
    ) -> tuple[Floats, Floats, float] | None:
        """The cuts' best decision in the box, their losses there, and their least value.

        Until a decision is feasible there is nothing to minimise, and any point will do.
        """
        box = Box(*np.clip([centre - radius, centre + radius], *self.program.bounds))
        self.lp.set_bounds(self.decisions, *box)
        self.lp.set_cost(self.thetas[-1:], np.array([float(search.best is not None)]))
        for _ in range(_MOST_WEIGHTINGS):
            if self.lp.solve_in(search.question.effort) is not Outcome.OPTIMAL:
                return None
            point, level = self.lp.point(), self.lp.value
            estimate = point[self.thetas[:-1]]
            if search.best is None:
                return np.clip(point[self.decisions], *box), estimate, -math.inf
            worst = search.question.weigh(estimate)
            if worst.value - level <= 0.1 * max(search.value - level, search.allowance):
                break
            self._add_weights(worst.weights)
        return np.clip(point[self.decisions], *box), estimate, level

    def _drop_idle(self) -> None:
        self.idle = np.where(self.lp.duals()[self.first_cut :] == 0, self.idle + 1, 0)
        self._delete(
            (self.idle > _IDLE_PASSES) & (self.kind >= 0) & self.lp.basic_rows()[self.first_cut :]
        )

    def _delete(self, gone: np.ndarray) -> None:
        if gone.any():
            self.lp.delete_rows(self.first_cut + np.flatnonzero(gone))
            self.kind, self.idle = self.kind[~gone], self.idle[~gone]
