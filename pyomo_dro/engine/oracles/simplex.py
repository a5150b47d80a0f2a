"""Recourse that HiGHS solves scenario by scenario, each from a nearby optimal basis."""

from __future__ import annotations

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import ClassVar

import numpy as np
from highspy import HighsBasis, HighsSolution

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.backends.highs import INTEGER_TOLERANCE, LinearProgram
from pyomo_dro.backends.interface import RECOURSE_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.component import Component, Solved, UnboundedRecourse
from pyomo_dro.matrices import Bounds, Entries, Rows, add_up

_BLOCK_SIZE = 600  # rows and columns: below this, calling HiGHS costs more than its work
_KEPT_SIZE = 600_000  # rows and columns of all solvers kept alive; each takes about 1 kB
_THREADED_SIZE = 10_000  # rows and columns of all scenarios, from which threads repay their start
_FEW_SOLVERS = 4  # more fall out of the cache, and are slower than one that is given each basis
_NEIGHBOURS = 256  # groups that are compared with each other, to find the nearest
_SHORT_SOLVE_ROWS = 1000  # up to here, solves are 10 to 25% quicker by the plainest pivoting rule
_PIVOTS_PER_LINE = 20  # for each row and column; more mean that plain pivoting has stalled


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Simplex:
    """Several small scenarios share one block-diagonal LP."""

    fewest_scenarios: ClassVar[int] = 1
    is_costly: ClassVar[bool] = True

    @staticmethod
    def suits(component: Component) -> bool:
        return True

    def __init__(self, component: Component, threads: int | None = None) -> None:
        self.component = component
        self.rows, self.columns = component.shape
        matrix, size = component.matrix, component.values.shape[1]
        places, self.place = np.unique(matrix.row * self.columns + matrix.col, return_inverse=True)
        self.row, self.col = np.divmod(places, self.columns)
        self.is_fixed = component.is_fixed
        self.is_integer = bool(component.integer.any())
        self.largest = np.zeros(self.columns)  # coefficient of each integer variable
        if self.is_integer:
            sizes = np.abs(matrix.weight) * np.abs(component.values).max(axis=1)[matrix.source]
            np.maximum.at(self.largest, matrix.col, sizes)
        extent = self.rows + self.columns
        width = 1 if self.is_integer else max(_BLOCK_SIZE // extent, 1)
        self.groups = [np.arange(k, min(k + width, size)) for k in range(0, size, width)]
        self.shares_solver = self.is_fixed and (self.is_integer or len(self.groups) > _FEW_SOLVERS)
        is_small = extent * size <= _KEPT_SIZE and not self.is_integer
        self.keeps_solvers = is_small and not self.shares_solver
        self.solvers: dict[int, LinearProgram] = {}  # by group, or by a thread's first group
        self.bases: dict[int, HighsBasis] = {}
        self.activity: Floats | None = None  # at which those are optimal
        is_heavy = self.is_integer or extent * size > _THREADED_SIZE
        self.threads = min((threads or usable_cores()) if is_heavy else 1, len(self.groups))

    def solve(self, activity: Floats, wanted: Bools | None, control: Control) -> Solved:
        """Solves every scenario, wanted or not: an infeasible one costs no more than another."""
        size = activity.shape[1]
        stop = threading.Event()
        by_scenario = np.ascontiguousarray(activity.T)
        lower, upper = (side - by_scenario for side in self.component.limits)
        values, duals = np.full(size, np.inf), np.zeros((size, self.rows))
        points: list[tuple[Ints, Floats | HighsSolution]] = []  # copying one out is slow

        def run(lp: LinearProgram, group: Ints) -> None:
            span = slice(group[0], group[-1] + 1)
            rows = np.arange(len(group) * self.rows, dtype=np.int32)
            lp.set_limits(rows, Bounds(lower[span].ravel(), upper[span].ravel()))
            if self.is_integer:
                ending, point = self._whole_optimum(lp, self.component.bounds, control)
            else:
                ending = lp.solve(control)
            if ending is Termination.OPTIMAL and self.is_integer:
                values[span] = point @ lp.cost
                points.append((group, point))
            elif ending is Termination.OPTIMAL:
                solution = lp.highs.getSolution()
                duals[span].ravel()[:] = solution.row_dual
                if len(group) == 1:
                    values[span] = lp.value
                    points.append((group, solution))
                else:
                    point = np.array(solution.col_value)
                    values[span] = (point * lp.cost).reshape(len(group), -1).sum(axis=1)
                    points.append((group, point))
            elif len(group) > 1:
                for half in np.array_split(group, 2):
                    run(self._program(half), half)
            elif ending is Termination.UNBOUNDED:
                raise UnboundedRecourse(int(group[0]))

        def work(numbers: Ints) -> None:
            starts = self._starts(numbers, by_scenario)
            for number, start in zip(numbers.tolist(), starts.tolist(), strict=True):
                if stop.is_set():
                    return
                lp = self._solver(number, int(numbers[0]), start)
                run(lp, self.groups[number])
                if not self.is_integer:
                    self.bases[number] = lp.highs.getBasis()

        @cache
        def recourse() -> Floats:
            table = np.zeros((size, self.columns))
            for group, point in points:
                flat = point.col_value if isinstance(point, HighsSolution) else point
                table[group] = np.reshape(flat, (len(group), -1))
            return table.T

        shares = np.array_split(np.arange(len(self.groups)), self.threads)
        if self.threads == 1:
            work(shares[0])
        else:
            with ThreadPoolExecutor(self.threads) as pool:
                try:
                    with control.stoppable() as stopped:  # so that the threads hear of Ctrl-C
                        list(pool.map(work, shares))
                finally:
                    stop.set()
            if stopped.reason:
                control.stop()
        self.activity = by_scenario
        return Solved(values, -duals.T, recourse)

    def _starts(self, numbers: Ints, activity: Floats) -> Ints:
        """Whose basis each of these groups starts from, if they are solved in this order.

        It is the group's own, unless an earlier one's right-hand sides are nearer than its last.
        """
        if not self.shares_solver or len(self.groups[0]) > 1:
            return numbers - (self.activity is None) * (numbers > numbers[0])
        starts = numbers.copy()
        for first in range(0, len(numbers), _NEIGHBOURS - 1):
            some = numbers[first : first + _NEIGHBOURS]
            sides = activity[some] - activity[some[0]]
            squares = (sides**2).sum(axis=1)
            distances = squares[:, None] + squares - 2 * sides @ sides.T
            distances[np.triu_indices(len(some))] = np.inf
            if self.activity is not None:
                moves = activity[some] - self.activity[some]
                np.fill_diagonal(distances, (moves**2).sum(axis=1))
            starts[first + 1 : first + _NEIGHBOURS] = some[distances[1:].argmin(axis=1)]
        return starts

    def _whole_optimum(
        self, lp: LinearProgram, box: Bounds, control: Control
    ) -> tuple[Termination, Floats]:
        """HiGHS takes 1e-8 for 0. Where a big M makes something of that, branch on it."""
        integer = self.component.integer
        lp.set_bounds(np.arange(self.columns), box)
        ending, point = lp.solve(control), np.clip(lp.point(), *box)
        if ending is Termination.STOPPED:
            control.stop()
        leaks = np.abs(point - np.round(point)) * integer * self.largest
        if ending is not Termination.OPTIMAL or leaks.max() <= 10 * INTEGER_TOLERANCE:
            return ending, np.where(integer, np.round(point), point)
        split = np.arange(self.columns) == leaks.argmax()
        below = Bounds(box.lower, np.where(split, np.floor(point), box.upper))
        above = Bounds(np.where(split, np.ceil(point), box.lower), box.upper)
        sides = [self._whole_optimum(lp, side, control) for side in (below, above)]
        return min(sides, key=lambda s: lp.cost @ s[1] if s[0] is Termination.OPTIMAL else np.inf)

    def _solver(self, number: int, first: int, start: int) -> LinearProgram:
        """`first` is the thread's first group, and `start` the one whose basis to take."""
        if self.keeps_solvers and number in self.solvers:
            return self.solvers[number]
        group = self.groups[number]
        key = first if self.shares_solver and len(group) == len(self.groups[first]) else number
        lp = self.solvers.get(key) or self._program(group)
        if self.keeps_solvers or self.shares_solver:
            self.solvers[key] = lp
        basis = self.bases.get(start)
        if basis is not None and basis.valid and len(group) == len(self.groups[start]):
            lp.highs.setBasis(basis)
        return lp

    def _program(self, group: Ints) -> LinearProgram:
        component, copies = self.component, np.arange(len(group))[:, None]

        _, _, source, weight = component.matrix
        coefs = add_up(self.place, len(self.row), source, weight, component.values[:, group])
        matrix = Entries.fixed(
            (self.row + copies * self.rows).ravel(),
            (self.col + copies * self.columns).ravel(),
            np.broadcast_to(coefs.T, (len(group), len(self.row))).ravel(),
        )
        bounds, limits = (
            Bounds(*np.tile(box, len(group))) for box in (component.bounds, component.limits)
        )
        cost = component.cost.take(group, axis=1, mode="clip").T.ravel()
        lp = LinearProgram(cost, bounds, Rows(matrix, limits), tolerance=RECOURSE_TOLERANCE)
        # The program is scaled already, and a re-solve is too short to repay exact edge weights.
        lp.set_options(simplex_scale_strategy=0, simplex_dual_edge_weight_strategy=1)
        if self.is_integer:
            lp.set_integer(np.flatnonzero(np.tile(component.integer, len(group))))
        elif self.rows <= _SHORT_SOLVE_ROWS:
            lp.set_options(
                simplex_dual_edge_weight_strategy=0,
                dual_simplex_cost_perturbation_multiplier=0.0,
                simplex_iteration_limit=_PIVOTS_PER_LINE * (lp.row_count + len(cost)),
            )
        return lp
