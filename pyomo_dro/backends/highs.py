"""HiGHS on arrays, with every return code checked."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import highspy
import numpy as np
from highspy import HighsModelStatus, HighsStatus

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.backends.highs_runs import AbandonedRun, run_aside, run_in_place
from pyomo_dro.backends.interface import MASTER_TOLERANCE, Termination
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import SolverError
from pyomo_dro.matrices import Bounds, Rows

INTEGER_TOLERANCE = 1e-7  # with any less, HiGHS's presolve cuts off feasible points
# A row that must reach a huge level cannot meet that, so it may go up to HiGHS's own default.
_ROUNDING, _LOOSEST = 1e-12, 1e-6
_LONG_LP, _LONG_MILP = 20_000, 1000  # nonzeros from which one run can keep a stop waiting
_PRESOLVE_ROWS = 1000  # a first solve with more rows repays presolve; a re-solve has its basis
_INTERIOR_POINT_ROWS = 20_000  # a first solve with more rows is quicker by interior point

_TERMINATIONS = {
    HighsModelStatus.kOptimal: Termination.OPTIMAL,
    HighsModelStatus.kModelEmpty: Termination.OPTIMAL,
    HighsModelStatus.kInfeasible: Termination.INFEASIBLE,
    HighsModelStatus.kUnbounded: Termination.UNBOUNDED,
    HighsModelStatus.kObjectiveBound: Termination.CUT_OFF,
    HighsModelStatus.kTimeLimit: Termination.STOPPED,
    HighsModelStatus.kInterrupt: Termination.STOPPED,
}
_NO_OPTIMUM = (
    HighsModelStatus.kUnboundedOrInfeasible,
    HighsModelStatus.kUnbounded,
    HighsModelStatus.kInfeasible,
)
_RETRIES: dict[str, dict[str, Any]] = {
    "from no basis": {"presolve": "off"},
    "by interior point": {"presolve": "on", "solver": "ipm"},
}
# These take 11 of the 12 ms of a MILP with a few variables, so only long ones get them.
_COSTLY_TO_START = ("mip_heuristic_run_feasibility_jump", "mip_find_analytic_centre")
_ITERATIONS_PER_LINE = 100  # of a retry, for each row and column: a troubled simplex can cycle


class LinearProgram:
    """Minimise cost @ z within `bounds` and `rows`. It may be changed between solves."""

    def __init__(
        self, cost: Floats, bounds: Bounds, rows: Rows, *, tolerance: float = MASTER_TOLERANCE
    ) -> None:
        """The rows' entries are sorted by row, with one at each place."""
        self.highs = highspy.Highs()
        self.integer: Ints = np.empty(0, int)
        self.cost = cost.astype(float)
        self.set_options(
            output_flag=False,
            presolve="off",
            primal_feasibility_tolerance=tolerance,
            dual_feasibility_tolerance=MASTER_TOLERANCE,
            small_matrix_value=1e-12,
            ipm_iteration_limit=1000,  # on an ill-scaled LP it can go round for ever
        )
        matrix, limits = rows
        height, width = len(limits.lower), len(cost)
        starts = np.searchsorted(matrix.row, np.arange(height + 1))
        row_wise, minimise = 2, 1
        _check(
            self.highs.passModel(
                *(width, height, len(matrix.row), row_wise, minimise, 0.0, cost, *bounds, *limits),
                *(starts, matrix.col, matrix.weight, np.zeros(width, np.int32)),
            )
        )
        forced = np.maximum(limits.lower, -limits.upper).max(initial=0.0)
        self._integer_tolerance = min(max(_ROUNDING * forced, INTEGER_TOLERANCE), _LOOSEST)
        self._first_options: dict[str, Any] = {}
        self._abandoned: AbandonedRun | None = None  # the latest run, if it was too slow to stop

    def set_options(self, **options: Any) -> None:
        for name, value in options.items():
            _check(self.highs.setOptionValue(name, value))

    def presolve_first(self) -> None:
        """Give the first solve of a large LP the methods that need no basis."""
        if self.row_count > _PRESOLVE_ROWS:
            is_large = self.row_count > _INTERIOR_POINT_ROWS
            self._first_options = {"presolve": "on", "solver": "ipm" if is_large else "choose"}

    @property
    def row_count(self) -> int:
        return int(self.highs.getNumRow())

    def set_integer(self, columns: Ints, relative_gap: float = 0, absolute_gap: float = 0) -> None:
        """Make these columns integer, and all others continuous."""
        for chosen, kind in ((self.integer, 0), (columns, 1)):
            if len(chosen):
                kinds = np.full(len(chosen), kind, np.uint8)
                _check(self.highs.changeColsIntegrality(len(chosen), chosen, kinds))
        self.integer = columns
        self.set_options(
            presolve="on" if len(columns) else "off",
            mip_rel_gap=float(relative_gap),
            mip_abs_gap=max(absolute_gap, 0.1 * MASTER_TOLERANCE),
            mip_feasibility_tolerance=float(self._integer_tolerance),
        )
        for name in _COSTLY_TO_START:  # unchecked, since an older HiGHS lacks one
            self.highs.setOptionValue(name, self.highs.getNumNz() > _LONG_MILP)

    def suggest(self, columns: Ints, values: Floats) -> None:
        """Integer values from which the next integer search may start."""
        _check(self.highs.setSolution(len(columns), columns.astype(np.int32), values))

    def set_cost(self, columns: Ints, cost: Floats) -> None:
        self.cost[columns] = cost
        _check(self.highs.changeColsCost(len(columns), columns, cost))

    def set_bounds(self, columns: Ints, bounds: Bounds) -> None:
        _check(self.highs.changeColsBounds(len(columns), columns, *bounds))

    def set_limits(self, rows: Ints, limits: Bounds) -> None:
        _check(self.highs.changeRowsBounds(len(rows), rows, *limits))

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None:
        _check(self.highs.addRow(-math.inf, upper, len(columns), columns, coefs))

    def add_rows(self, rows: Rows) -> None:
        """The entries are sorted by row, with one at each place."""
        (row, col, _, weight), limits = rows
        starts = np.searchsorted(row, np.arange(len(limits.lower)))
        _check(self.highs.addRows(len(starts), *limits, len(row), starts, col, weight))

    def add_columns(self, bounds: Bounds) -> Ints:
        first, count = len(self.cost), len(bounds.lower)
        _check(self.highs.addVars(count, *bounds))
        self.cost = np.append(self.cost, np.zeros(count))
        return first + np.arange(count)

    def delete(self, rows: Ints, columns_from: int | None = None) -> None:
        if len(rows):
            _check(self.highs.deleteRows(len(rows), rows))
        if columns_from is not None and (extra := len(self.cost) - columns_from):
            _check(self.highs.deleteCols(extra, columns_from + np.arange(extra)))
            self.cost = self.cost[:columns_from]

    def solve(self, control: Control) -> Termination:
        """Only an integer search returns when it is stopped: an LP then has nothing to show."""
        if self._first_options and not len(self.integer):
            options, self._first_options = self._first_options, {}
            ending = self._run_afresh(options, control)
        else:
            ending = self._run(control)
        if ending is None:
            ending = self._retry(control)
        if ending is Termination.STOPPED and not len(self.integer):
            control.stop()
        return ending

    def quadratic_guess(self, curvature: Floats, control: Control) -> Floats | None:
        """Near the optimum with curvature @ z**2 / 2 added to the cost, if one is found soon."""
        columns, triangular = np.flatnonzero(curvature), 1
        starts = np.searchsorted(columns, np.arange(len(curvature) + 1))
        sizes = len(curvature), len(columns), triangular
        if self.highs.passHessian(*sizes, starts, columns, curvature[columns]) != HighsStatus.kOk:
            return None
        self.set_options(qp_iteration_limit=2 * len(curvature))
        self._run(control)
        return self.point() if self.has_point else None

    def _retry(self, control: Control) -> Termination:
        limit = {
            "simplex_iteration_limit": _ITERATIONS_PER_LINE * (self.row_count + len(self.cost))
        }
        for name, options in _RETRIES.items():
            if self._has_no_optimum:
                break
            logger.info("HiGHS gave no answer, so it tries again %s", name)
            if (ending := self._run_afresh(options | limit, control)) is not None:
                return ending
        has_no_optimum = self._has_no_optimum
        feasibility = self._without_cost(control) if self.cost.any() else None
        if feasibility is Termination.OPTIMAL and has_no_optimum:
            return Termination.UNBOUNDED
        if feasibility is Termination.STOPPED:
            control.stop()
        if feasibility is Termination.INFEASIBLE or has_no_optimum:
            return Termination.INFEASIBLE
        raise SolverError(
            "HiGHS could not solve a linear program. Rescale the model's largest and smallest "
            "numbers, or pass another solver in solver=."
        )

    @property
    def _has_no_optimum(self) -> bool:
        return self.highs.getModelStatus() in _NO_OPTIMUM

    def _run_afresh(self, options: dict[str, Any], control: Control) -> Termination | None:
        usual = {name: self.highs.getOptionValue(name)[1] for name in options}
        self.highs.clearSolver()
        self.set_options(**options)
        try:
            return self._run(control, is_afresh=True)
        finally:
            self.set_options(**usual)

    def _without_cost(self, control: Control) -> Termination:
        cost, columns = self.cost.copy(), np.arange(len(self.cost))
        self.set_cost(columns, np.zeros(len(cost)))
        try:
            return self.solve(control)
        finally:
            self.set_cost(columns, cost)

    def _run(self, control: Control, is_afresh: bool = False) -> Termination | None:
        control.check()
        highs, is_integer, self._abandoned = self.highs, len(self.integer) > 0, None
        # An LP's limit counts from the object's first run, and a MIP's from this one.
        elapsed = 0.0 if is_integer else highs.getRunTime()
        highs.setOptionValue("time_limit", elapsed + control.seconds_left)
        is_long = highs.getNumNz() > (_LONG_MILP if is_integer else _LONG_LP)
        if is_long and (is_integer or is_afresh):
            self._abandoned = run_aside(highs, is_integer, control)
        elif is_long or is_integer:
            run_in_place(highs, is_integer, control)
        else:
            highs.run()
        if self._abandoned:
            self.highs = self._abandoned.successor
            return Termination.STOPPED
        return _TERMINATIONS.get(highs.getModelStatus())

    @property
    def value(self) -> float:
        return self._abandoned.value if self._abandoned else float(self.highs.getObjectiveValue())

    @property
    def bound(self) -> float:
        """Proven by the latest solve; minus infinity if it proved none."""
        if self._abandoned:
            return self._abandoned.bound
        if len(self.integer):
            return float(self.highs.getInfoValue("mip_dual_bound")[1])
        return self.value

    @property
    def has_point(self) -> bool:
        if self._abandoned:
            return self._abandoned.point is not None
        feasible = 2
        return bool(self.highs.getInfoValue("primal_solution_status")[1] == feasible)

    def point(self) -> Floats:
        """Meaningless unless it `has_point`."""
        if self._abandoned:
            found = self._abandoned.point
            return np.zeros(len(self.cost)) if found is None else found
        return np.array(self.highs.getSolution().col_value)

    def basic_rows(self) -> Bools:
        basic, variables = np.zeros(self.row_count, bool), self.highs.getBasicVariables()[1]
        basic[-1 - variables[variables < 0]] = True
        return basic

    def duals(self) -> Floats:
        """The change in value for each unit that a row's limits rise."""
        return np.array(self.highs.getSolution().row_dual)

    def reduced_costs(self, columns: Ints) -> Floats:
        return np.array(self.highs.getSolution().col_dual[: columns.max(initial=0) + 1])[columns]

    def conflict(self, control: Control) -> tuple[list[int], list[int]]:
        """The rows and bounded columns of an irreducible infeasible subsystem, or none."""
        if self.solve(control) is not Termination.INFEASIBLE:
            return [], []
        strategy = highspy.IisStrategy
        self.set_options(
            iis_strategy=int(strategy.kIisStrategyFromLp) + int(strategy.kIisStrategyIrreducible),
            iis_time_limit=control.seconds_left,
        )
        _, iis = self.highs.getIis()
        is_free = int(highspy.IisBoundStatus.kIisBoundStatusFree)
        pairs = zip(iis.col_index_, iis.col_bound_, strict=True)
        return sorted(iis.row_index_), sorted(k for k, side in pairs if side > is_free)


def _check(status: HighsStatus) -> None:
    if status == HighsStatus.kError:
        raise SolverError(
            "HiGHS refused the model's numbers: they span too many orders of magnitude. Remove "
            "huge coefficients, or pass another solver in solver=."
        )


@contextmanager
def releasing_highs() -> Iterator[None]:
    """Leave HiGHS's thread count open for others in the process to choose.

    A thread's first run of HiGHS fixes the count, and a later run that asks for another fails.
    Undoing that takes as long as a small solve, so it is done around public calls only.
    """
    probe = highspy.Highs()
    probe.silent()
    probe.setOptionValue("threads", 1)
    if probe.run() != highspy.HighsStatus.kOk:  # someone has fixed a count, which must stand
        yield
        return
    probe.resetGlobalScheduler(True)
    try:
        yield
    finally:
        probe.resetGlobalScheduler(True)
