"""HiGHS, with every return code checked."""

from __future__ import annotations

import enum
import math
import threading
from typing import Any

import highspy
import numpy as np
from highspy import HighsModelStatus, HighsStatus

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.engine.component import OutOfTime
from pyomo_dro.engine.optimizer import Effort
from pyomo_dro.engine.program import Box, Entries
from pyomo_dro.errors import SolverError

# A master must hold its cuts more tightly than a scenario tests them, or the two would never agree.
MASTER_TOLERANCE = 1e-9
RECOURSE_TOLERANCE = 1e-8
_INTEGER_TOLERANCE = 1e-7  # with any less, HiGHS's presolve cuts off feasible points
_LONG_RUN = 20_000  # nonzeros from which a run is worth a thread that Ctrl-C can stop


class Outcome(enum.Enum):
    OPTIMAL = enum.auto()
    INFEASIBLE = enum.auto()
    UNBOUNDED = enum.auto()
    OUT_OF_TIME = enum.auto()
    INTERRUPTED = enum.auto()


_OUTCOMES = {
    HighsModelStatus.kOptimal: Outcome.OPTIMAL,
    HighsModelStatus.kModelEmpty: Outcome.OPTIMAL,
    HighsModelStatus.kInfeasible: Outcome.INFEASIBLE,
    HighsModelStatus.kUnbounded: Outcome.UNBOUNDED,
    HighsModelStatus.kTimeLimit: Outcome.OUT_OF_TIME,
    HighsModelStatus.kInterrupt: Outcome.INTERRUPTED,
}
_NO_OPTIMUM = (
    HighsModelStatus.kUnboundedOrInfeasible,
    HighsModelStatus.kUnbounded,
    HighsModelStatus.kInfeasible,
)
_RETRIES: tuple[dict[str, Any], ...] = (
    {"presolve": "off"},
    {"presolve": "off", "simplex_strategy": 4},
    {"presolve": "off", "simplex_scale_strategy": 4},
    {"presolve": "on", "solver": "ipm"},
    {"primal_feasibility_tolerance": 1e-7, "dual_feasibility_tolerance": 1e-7},
)


class LinearProgram:
    """Minimise cost @ z within `bounds`, with `limits` on the rows of a matrix."""

    def __init__(
        self,
        cost: Floats,
        bounds: Box,
        matrix: Entries,
        limits: Box,
        *,
        tolerance: float = MASTER_TOLERANCE,
    ) -> None:
        """`matrix` is sorted by row, with one entry at each place."""
        self.highs = highspy.Highs()
        self.is_integer = False
        self.cost = cost.astype(float)
        self.set_options(
            output_flag=False,
            presolve="off",
            primal_feasibility_tolerance=tolerance,
            dual_feasibility_tolerance=MASTER_TOLERANCE,
            small_matrix_value=1e-12,
            ipm_iteration_limit=1000,  # on an ill-scaled LP it can go round for ever
        )
        rows, columns = len(limits.lower), len(cost)
        starts = np.searchsorted(matrix.row, np.arange(rows + 1))
        row_wise, minimise = 2, 1
        self._check(
            self.highs.passModel(
                *(columns, rows, len(matrix.row), row_wise, minimise, 0.0, cost, *bounds, *limits),
                *(starts, matrix.col, matrix.weight, np.zeros(columns, np.int32)),
            )
        )

    @staticmethod
    def _check(status: HighsStatus) -> None:
        if status == HighsStatus.kError:
            raise SolverError(
                "HiGHS refused the model's numbers: they span too many orders of magnitude. Remove "
                "huge coefficients, or pass another solver in solver=."
            )

    def set_options(self, **options: Any) -> None:
        for name, value in options.items():
            self._check(self.highs.setOptionValue(name, value))

    @property
    def row_count(self) -> int:
        return int(self.highs.getNumRow())

    def set_integer(self, integer: Bools, gap: float = 0.0) -> None:
        self.is_integer = bool(integer.any())
        count = len(integer)
        self._check(
            self.highs.changeColsIntegrality(count, np.arange(count), integer.astype(np.uint8))
        )
        self.set_options(
            presolve="on" if self.is_integer else "off",
            mip_rel_gap=gap,
            mip_abs_gap=1e-10,
            mip_feasibility_tolerance=_INTEGER_TOLERANCE,
        )

    def set_cost(self, columns: Ints, cost: Floats) -> None:
        self.cost[columns] = cost
        self._check(self.highs.changeColsCost(len(columns), columns, cost))

    def set_bounds(self, columns: Ints, lower: Floats, upper: Floats) -> None:
        self._check(self.highs.changeColsBounds(len(columns), columns, lower, upper))

    def set_limits(self, rows: Ints, lower: Floats, upper: Floats) -> None:
        self._check(self.highs.changeRowsBounds(len(rows), rows, lower, upper))

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None:
        self._check(self.highs.addRow(-math.inf, upper, len(columns), columns, coefs))

    def add_rows(self, matrix: Entries, upper: Floats) -> None:
        """`matrix` is sorted by row."""
        row, col, _, weight = matrix
        starts, lower = np.searchsorted(row, np.arange(len(upper))), np.full(len(upper), -math.inf)
        self._check(self.highs.addRows(len(upper), lower, upper, len(row), starts, col, weight))

    def add_columns(self, bounds: Box) -> Ints:
        first, count = len(self.cost), len(bounds.lower)
        self._check(self.highs.addVars(count, *bounds))
        self.cost = np.append(self.cost, np.zeros(count))
        return first + np.arange(count)

    def truncate(self, rows: int, columns: int) -> None:
        """Delete all that was added after this many."""
        if rows < self.row_count:
            self.delete_rows(np.arange(rows, self.row_count))
        if extra := len(self.cost) - columns:
            self._check(self.highs.deleteCols(extra, columns + np.arange(extra)))
            self.cost = self.cost[:columns]

    def basic_rows(self) -> Bools:
        basic, variables = np.zeros(self.row_count, bool), self.highs.getBasicVariables()[1]
        basic[-1 - variables[variables < 0]] = True
        return basic

    def solve_in(self, effort: Effort) -> Outcome:
        """Like `solve`, but being stopped early is an exception."""
        outcome = self.solve(effort.seconds_left)
        if outcome is Outcome.INTERRUPTED:
            raise KeyboardInterrupt
        if outcome is Outcome.OUT_OF_TIME:
            raise OutOfTime
        return outcome

    def delete_rows(self, rows: Ints) -> None:
        self._check(self.highs.deleteRows(len(rows), rows))

    def solve(self, seconds: float = math.inf) -> Outcome:
        highs = self.highs
        # The limit counts from the object's first run.
        highs.setOptionValue("time_limit", highs.getRunTime() + seconds)
        outcome = self._run()
        for options in _RETRIES:
            if outcome is not None or self._has_no_optimum:
                break
            outcome = self._run_afresh(options)
        if outcome is None and not self._has_no_optimum:
            # Simplex can break down on an unbounded LP. This gives a verdict, but no basis.
            self._run_afresh({"presolve": "off", "solver": "ipm", "run_crossover": "off"})
        if outcome is None and self._has_no_optimum:
            return self._unbounded_or_infeasible()
        if outcome is None and self.cost.any() and self._without_cost() is Outcome.INFEASIBLE:
            return Outcome.INFEASIBLE
        if outcome is None:
            raise SolverError(
                "HiGHS could not solve a linear program. Rescale the model's largest and smallest "
                "numbers, or pass another solver in solver=."
            )
        return outcome

    @property
    def _has_no_optimum(self) -> bool:
        return self.highs.getModelStatus() in _NO_OPTIMUM

    def _run_afresh(self, options: dict[str, Any]) -> Outcome | None:
        usual = {name: self.highs.getOptionValue(name)[1] for name in options}
        self.highs.clearSolver()
        self.set_options(**options)
        try:
            return self._run()
        finally:
            self.set_options(**usual)

    def _unbounded_or_infeasible(self) -> Outcome:
        outcome = self._without_cost() if self.cost.any() else Outcome.INFEASIBLE
        return Outcome.UNBOUNDED if outcome is Outcome.OPTIMAL else outcome

    def _without_cost(self) -> Outcome:
        cost, columns = self.cost.copy(), np.arange(len(self.cost))
        self.set_cost(columns, np.zeros(len(cost)))
        try:
            return self.solve()
        finally:
            self.set_cost(columns, cost)

    def _run(self) -> Outcome | None:
        is_long = self.is_integer or self.highs.getNumNz() > _LONG_RUN
        if is_long and threading.current_thread() is threading.main_thread():
            self._run_interruptibly()
        else:
            self.highs.run()
        return _OUTCOMES.get(self.highs.getModelStatus())

    def _run_interruptibly(self) -> None:
        """Python handles Ctrl-C only in the main thread, and only while HiGHS is not on it."""
        highs, stop, done = self.highs, threading.Event(), threading.Event()
        hook = highs.cbMipInterrupt if self.is_integer else highs.cbSimplexInterrupt

        def poll(event: Any) -> None:
            event.interrupt(stop.is_set())

        def run() -> None:
            try:
                highs.run()
            finally:
                done.set()

        hook.subscribe(poll)
        threading.Thread(target=run, daemon=True).start()
        try:
            done.wait()
        except KeyboardInterrupt:
            stop.set()
            done.wait()
            if not (self.is_integer and highs.getModelStatus() == HighsModelStatus.kInterrupt):
                raise
        finally:
            hook.unsubscribe(poll)

    @property
    def value(self) -> float:
        return float(self.highs.getObjectiveValue())

    @property
    def bound(self) -> float:
        return (
            float(self.highs.getInfoValue("mip_dual_bound")[1]) if self.is_integer else self.value
        )

    @property
    def has_point(self) -> bool:
        return bool(self.highs.getInfoValue("primal_solution_status")[1] == 2)

    def point(self) -> Floats:
        return np.array(self.highs.getSolution().col_value)

    def duals(self) -> Floats:
        """The change in value for each unit that a row's limits rise."""
        return np.array(self.highs.getSolution().row_dual)
