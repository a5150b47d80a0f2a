"""The extensive form: a master that holds every scenario's recourse, and so needs no oracle.

    min t   subject to   the rows of every scenario,   z_i = loss_i(x, y_i),   t >= p @ z,

with a row for each worst-case weighting p found so far. With no risk measure, one solve is enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.backends.highs import INTEGER_TOLERANCE
from pyomo_dro.backends.interface import MASTER_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.branch_and_cut import BranchAndCut, IntegerPoint
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.mixing import add_mixing_rows
from pyomo_dro.engine.methods.search import (
    Candidate,
    Infeasible,
    Search,
    Task,
    Unbounded,
    close_gap,
)
from pyomo_dro.engine.methods.worst_case_rows import WorstCaseRows
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.program.program import Side
from pyomo_dro.errors import LimitError
from pyomo_dro.matrices import Bounds, Rows

NAME = "extensive form"
MOST_NONZEROS = 30_000_000
_PATIENCE = 50  # weightings that leave the gap as it was
_RELAXED_ROUNDS = 20  # weightings found on the LP relaxation, before the costly integer solves
_RELAXED_SHARE = 0.15  # of the time, so that a time limit leaves nearly all to the integers
# A model that cannot close this gap under fixed weights does no better under several, so that MILP
# has all the time but for the evaluation of its point.
_FIXED_WEIGHTS_GAP, _FIXED_WEIGHTS_SHARE = 0.01, 0.9
_FARTHEST = 1e12  # of a box around zero, while too few weightings leave the master unbounded


class ExtensiveForm:
    """The columns are the decisions, t, the recourse, and each output in each scenario."""

    def __init__(self, program: Program, control: Control | None = None) -> None:
        if program.nonzeros > MOST_NONZEROS:
            raise LimitError(
                f"This model must be solved with all scenarios written out, which takes "
                f"{program.nonzeros:,} nonzeros; the limit is {MOST_NONZEROS:,}. Use fewer "
                "samples, or make the recourse continuous and free of ties between scenarios."
            )
        self.program, one, control = program, program.dimension, control or Control()
        outputs = 1 + len(program.expectations.lower)
        widths = [batch.size * len(batch.integer) for batch in program.batches]
        self.starts = np.cumsum([one + 1, *widths])
        self.outputs = self.starts[-1] + np.arange(outputs * program.size).reshape(outputs, -1)
        parts, owners = [program.rows, program.ties], [np.empty(0, int)]
        for batch, start in zip(program.batches, self.starts, strict=False):
            parts.append(batch.written_out(one, start, self.outputs[:, batch.members]))
            owners.append(np.repeat(batch.members, batch.row_count + outputs))
            control.check()  # each step takes about a second for eight million nonzeros
        self.rows, self.owner = Rows.stack(parts).without_constant(one), np.concatenate(owners)
        control.check()
        boxes = [Bounds(*np.tile(batch.bounds, batch.size)) for batch in program.batches]
        flags = [np.tile(batch.integer, batch.size) for batch in program.batches]
        self.master = Master.in_highs(
            one,
            self.rows,
            Bounds.join(program.bounds, *boxes, Bounds.free(self.outputs.size)),
            np.concatenate([program.integer, *flags, np.zeros(self.outputs.size, bool)]),
        )
        self.among = np.ones(program.size, bool)
        self.worst_cases: list[WorstCaseRows] = []  # for each side, and then for the objective

    def is_feasible(self, control: Control) -> bool:
        """Whether the scenarios are, before any `run` has added the expectations."""
        lp = self.master.backend
        lp.set_integer(self.master.integer)
        if lp.solve(control) is not Termination.INFEASIBLE:
            return True
        lp.set_options(presolve="off")  # HiGHS's presolve has cut off feasible integer points
        return len(self.master.integer) > 0 and lp.solve(control) is not Termination.INFEASIBLE

    def run(
        self, search: Search, has_ray: Callable[[Search], bool], start: Floats | None = None
    ) -> None:
        master, task, self.has_ray = self.master, search.task, has_ray
        self._set_task(task)
        if not len(master.integer):
            self._descend(search, name=NAME)
            return
        tree = BranchAndCut(master, self._settle)
        if start is not None and self.program.allows(start, whole=True):
            self._search_recourse(search, start)
        relaxed = search.inner(search.control.tol, share=_RELAXED_SHARE)
        with relaxed.stoppable():
            self._descend(relaxed, _RELAXED_ROUNDS if task.risk else 0)
        search.raise_bound(relaxed.bound)
        centre = np.zeros(len(master.bounds.lower))
        if search.best is not None and search.best.point is not None:
            tree.settled.incumbent = search.best.point[master.integer]
        if self.worst_cases and not self.program.sides and not search.is_done:
            self._search_under_fixed_weights(search, tree)
        tree.run(search, centre, name=NAME)
        if search.bound == -math.inf and master.solve(search.control) is Termination.UNBOUNDED:
            raise Unbounded

    def _search_under_fixed_weights(self, search: Search, tree: BranchAndCut) -> None:
        """The mean of the weightings so far gives a bound, and a MILP as easy as the average's.

        With several weightings under t, HiGHS's heuristics and cuts can miss by a factor of seven.
        """
        master, lp, rows = self.master, self.master.backend, self.worst_cases[-1]
        if len(rows.weightings) == 1:
            return
        with (
            master.minimising(self.outputs[0], np.mean(rows.weightings, axis=0)),
            master.as_milp(relative_gap=max(search.control.tol, _FIXED_WEIGHTS_GAP)),
        ):
            if tree.settled.incumbent is not None:
                lp.suggest(master.integer, tree.settled.incumbent)
            master.point = np.empty(0)
            ending = master.solve(search.control.inner(share=_FIXED_WEIGHTS_SHARE))
            bound = lp.bound
        if ending in (Termination.OPTIMAL, Termination.STOPPED) and len(point := master.point):
            point[master.integer] = np.round(point[master.integer]) + 0.0
            search.raise_bound(bound)
            tree.try_start(search, point)

    def _search_recourse(self, search: Search, x: Floats) -> None:
        """Offer the best that the integers of this decision allow, if it is found quickly."""
        master, columns = self.master, np.flatnonzero(self.program.integer)
        local = search.inner(search.control.tol, share=_RELAXED_SHARE)
        if len(columns):
            with (
                master.within(columns, Bounds(x[columns], x[columns])),
                local.stoppable(),
                suppress(Infeasible),
            ):
                tree = BranchAndCut(master, self._settle)
                tree.run(local, np.zeros(len(master.bounds.lower)), name="start")
        if local.best is not None:
            search.offer(local.best)

    def _set_task(self, task: Task) -> None:
        master, lp = self.master, self.master.backend
        master.reset()
        if not np.array_equal(task.among, self.among):
            rows = len(self.rows.limits.lower) - len(self.owner) + np.arange(len(self.owner))
            kept, limits = task.among[self.owner], self.rows.limits.where(rows)
            lp.set_limits(rows, Bounds(*np.where(kept, limits, Bounds.free(len(rows)))))
            self.among = task.among.copy()
        self.worst_cases = [
            WorstCaseRows(master, task, self.outputs[1 + k], sign, limit)
            for k, sign, limit in self.program.sides
        ]
        lp.set_cost(self.outputs[0], task.probabilities * (task.risk is None))
        master.has_objective = task.risk is None
        if task.risk is not None:
            self.worst_cases.append(WorstCaseRows(master, task, self.outputs[0]))
        for worst_case in self.worst_cases:
            worst_case.add(task.probabilities)
        add_mixing_rows(master, self.program, task, self.starts)

    def _descend(self, search: Search, rounds: float = math.inf, name: str = "") -> None:
        if rounds:
            trials = self._optima(search)
            close_gap(search, trials, self._weigh, patience=_PATIENCE, rounds=rounds, name=name)

    def _optima(self, search: Search) -> Iterator[Floats]:
        master, reach, is_ray_free = self.master, 1e3, False
        while True:
            ending = master.bound(search)
            if ending is Termination.INFEASIBLE:
                return
            if ending is Termination.UNBOUNDED:
                is_ray_free = is_ray_free or not (search.task.risk is None or self.has_ray(search))
                if not is_ray_free or reach > _FARTHEST:
                    raise Unbounded
                reach = master.solve_near(np.zeros(len(master.bounds.lower)), reach, search.control)
            elif search.task.risk is None and self.program.sides:
                search.multipliers = -master.backend.duals()[len(self.rows.limits.lower) :]
            rows = master.backend.row_count
            yield master.point
            if master.backend.row_count == rows:
                if ending is Termination.OPTIMAL:
                    return
                reach *= 30

    def _weigh(self, search: Search, point: Floats) -> None:
        """Offer the point if it is feasible, and add the weightings that it breaks."""
        task, outputs, is_met = search.task, point[self.outputs], True
        for rows, side in zip(
            self.worst_cases, self.program.sides if task.risk else (), strict=False
        ):
            term = task.weigh(side.sign * outputs[1 + side.expectation])
            if not side.is_met_by(term.value):
                is_met = False
                rows.add(term.weights)
        found = self._candidate(task, point)
        if is_met:
            search.offer(found)
        is_underrated = found.value > point[self.master.t] + 0.1 * MASTER_TOLERANCE
        if task.risk is not None and is_underrated and not search.is_closed:
            self.worst_cases[-1].add(found.worst.weights)

    def _candidate(self, task: Task, point: Floats) -> Candidate:
        point = np.clip(point[: len(self.master.bounds.lower)], *self.master.bounds)
        outputs = point[self.outputs]
        return Candidate(
            point[: self.master.t], outputs[0], task.weigh(outputs[0]), outputs[1:], point
        )

    def _settle(self, search: Search, rounded: IntegerPoint) -> float:
        """The best continuous variables for these integers. Returns a bound on their value."""
        master, point = self.master, rounded.point
        local = search.inner(0.3 * search.control.tol, cutoff=search.value)
        with master.within(master.integer, Bounds(point[master.integer], point[master.integer])):
            try:
                with local.stoppable():
                    self._descend(local)
            except Infeasible:
                return math.inf
            if local.best is None and local.stopped and self._holds(point):
                self._weigh(local, point)
        if local.best is not None and search.offer(local.best):
            search.multipliers = local.multipliers
        if local.stopped:
            search.control.stop()
        return local.bound

    def _holds(self, point: Floats) -> bool:
        """Whether the rows survive the rounding of the integers, whatever the big M."""
        return bool((self.rows.excess(point) <= 2 * INTEGER_TOLERANCE).all())

    def recourse(self, point: Floats) -> list[Floats]:
        """For each batch, variables x scenarios."""
        spans = zip(self.program.batches, self.starts, self.starts[1:], strict=False)
        return [point[start:stop].reshape(batch.size, -1).T for batch, start, stop in spans]

    def improve_recourse(self, search: Search, among: Bools) -> None:
        """Give every scenario its least loss, at the same decision and no worse a term."""
        master, best = self.master, search.best
        assert best is not None and best.point is not None
        box = Bounds.free(len(best.point))
        held = np.append(np.arange(master.t), master.integer)
        box.lower[held] = box.upper[held] = best.point[held]
        for side in [Side(-1, 1, 0.0), *self.program.sides]:
            columns = self.outputs[1 + side.expectation]
            (box.upper if side.sign > 0 else box.lower)[columns] = best.point[columns]
        master.backend.set_cost(np.append(self.outputs[0], master.t), np.append(among, 0.0))
        with master.within(np.arange(len(best.point)), box):
            ending = master.solve(search.control)
        if ending is Termination.UNBOUNDED:
            raise Unbounded
        if ending is Termination.OPTIMAL:
            search.keep(self._candidate(search.task, master.point))
