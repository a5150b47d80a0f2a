"""Gives HiGHS a linear Pyomo model in one piece. Pyomo's interface takes six times as long."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import Termination
from pyomo_dro.backends.pyomo_solver import Answer, Driver
from pyomo_dro.control import Control
from pyomo_dro.errors import SolverError
from pyomo_dro.expressions.linear import LinearRows, ids_of, read_rows
from pyomo_dro.expressions.private import set_values
from pyomo_dro.expressions.walker import bounds_of
from pyomo_dro.matrices import Bounds, Entries, Rows
from pyomo_dro.scenarios.problem import Model, Variable

# HiGHS's own defaults, where `LinearProgram` has others.
_DEFAULTS = {
    "presolve": "choose",
    "primal_feasibility_tolerance": 1e-7,
    "dual_feasibility_tolerance": 1e-7,
    "mip_feasibility_tolerance": 1e-6,
    "mip_abs_gap": 1e-6,
}


def driver_for(solver: Any) -> Driver:
    """A solver object has settings of its own, so it always runs as it is."""
    return HighsDriver(solver) if isinstance(solver, str) and solver == "highs" else Driver(solver)


class HighsDriver(Driver):
    """Quadratic models, calls for duals and HiGHS's failures are left to Pyomo's interface."""

    def attempt(self, model: Model, options: dict[str, Any], control: Control) -> Answer:
        (objective,) = model.component_data_objects(pyo.Objective, active=True)
        rows = list(model.component_data_objects(pyo.Constraint, active=True))
        read = read_rows(rows, [objective.expr])
        is_plain = not read.nonlinear and np.isfinite(read.coefs + read.constants).all()
        if is_plain and model.component("dual") is None:
            try:
                with control.stoppable():
                    return _solve(read, options, control)
                return Answer("time_limit")
            except SolverError:
                pass
        return super().attempt(model, options, control)


def _solve(read: LinearRows, options: dict[str, Any], control: Control) -> Answer:
    """The last of the rows is the objective, and is minimised."""
    column, _ = pd.factorize(ids_of(read.variables))
    variables: list[Variable] = list({id(v): v for v in read.variables}.values())
    lower, upper, integer = map(np.array, bounds_of(variables, {}))
    count, constants = len(read.constants) - 1, np.array(read.constants, float)
    entries = Entries.fixed(read.row_of_term, column, np.array(read.coefs, float)).merged()
    costs = entries.where(entries.row == count)
    limits = Bounds(*((side - constants)[:count] for side in (read.lowers, read.uppers)))
    program = LinearProgram(
        np.bincount(costs.col, costs.weight, len(variables)).astype(float),
        Bounds(lower.astype(float), upper.astype(float)),
        Rows(entries.where(entries.row < count), limits),
    )
    if integer.any():
        program.set_integer(np.flatnonzero(integer))
    program.highs.changeObjectiveOffset(constants[-1])  # the relative gap is of the whole value
    program.set_options(**_DEFAULTS | options)

    termination = program.solve(control)
    if termination is Termination.INFEASIBLE:
        return Answer("infeasible")
    if termination is Termination.UNBOUNDED:
        return Answer("unbounded")
    is_solved = termination is Termination.OPTIMAL
    if not (is_solved or program.has_point):
        return Answer("time_limit")
    set_values(variables, program.point().tolist())
    bound = program.bound if abs(program.bound) < 1e20 else -math.inf
    return Answer("solved" if is_solved else "time_limit", True, bound, value=program.value)
