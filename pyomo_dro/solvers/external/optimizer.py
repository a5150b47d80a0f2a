"""An `Optimizer` on any Pyomo solver. It works on a copy, and never touches the user's model."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.backends import ipopt
from pyomo_dro.backends.highs_driver import driver_for
from pyomo_dro.backends.pyomo_solver import Driver
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimizer, Optimum, ScenarioValues
from pyomo_dro.engine.methods.search import Search, Task
from pyomo_dro.errors import (
    InfeasibleError,
    LimitError,
    SolverError,
    TimeLimitError,
    UnsupportedError,
)
from pyomo_dro.expressions.walker import degree_of
from pyomo_dro.garbage import building_to_last
from pyomo_dro.scenarios.convexity import has_integers, is_convex
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import Divergence, RiskMeasure
from pyomo_dro.solvers.external.checked import CheckedSolver
from pyomo_dro.solvers.external.copy import Copy
from pyomo_dro.solvers.external.cutting_planes import CuttingPlanes
from pyomo_dro.solvers.external.recourse import PyomoRecourse
from pyomo_dro.solvers.external.relaxation import Relaxation

_ROUGH_TOL, _SECONDS_FOR_A_RAY = 0.5, 5.0  # any finite gap shows that there is no ray


class ExternalOptimizer:
    def __init__(
        self,
        problem: Problem,
        solver: Any = None,
        engine: Callable[[], Optimizer | None] = lambda: None,
    ) -> None:
        """`solver` is a name or an object. The default is HiGHS, Ipopt or SCIP, as needed.

        `engine` builds the optimizer that is asked whether a linear model is unbounded.
        """
        self.problem, self.engine = problem, engine
        given = None if solver is None else _installed(driver_for(solver))
        with building_to_last():
            self.copy = copy = Copy(problem)
        integer = has_integers(problem)
        degree = max(copy.outcome_degree, degree_of([copy.cost]))
        linear_rows = copy.has_linear_rows()
        linear = linear_rows and degree <= 1
        convex = linear or is_convex(problem, relaxed=True)
        suits_highs = linear or (linear_rows and degree == 2 and convex and not integer)

        self.driver = given or _default_driver(linear, integer, suits_highs)
        if self.driver.family == "ipopt" and integer:
            raise UnsupportedError(
                f"Variable '{self._integer_name()}' is integer, and Ipopt would treat it as "
                "continuous. Leave solver= out, or pass a mixed-integer solver."
            )
        if self.driver.family == "highs" and not suits_highs:
            raise UnsupportedError(
                "HiGHS takes linear and mixed-integer linear models, and continuous ones with "
                "linear constraints and a convex quadratic objective. This model is none of "
                "those. Leave solver= out, or pass a nonlinear solver."
            )
        if self.driver.is_interior:  # its tolerances are absolute
            copy.largest_objective = 1e5
        self.solver = CheckedSolver(copy, self.driver, convex)
        self._is_linear = linear
        self.proven = convex or self.driver.conventions.is_global
        self._leave_zero()

    def _leave_zero(self) -> None:
        """By symmetry zero is often a saddle point, which traps a local solver."""
        if not self.proven:
            self.copy.nudge(self.copy.free & ~self.copy.integer & (self.copy.point() == 0), 0.01)

    def minimise(
        self,
        risk: RiskMeasure | None,
        probabilities: Floats,
        control: Control,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        among = np.ones(self.problem.size, dtype=bool) if among is None else among
        q = probabilities if among.all() else probabilities * among / probabilities[among].sum()
        if isinstance(risk, Divergence) and risk.is_point:
            risk = None
        if start is not None:
            self.copy.move_to(self.copy.tidied(self._with_decision(start)))
            self._leave_zero()
        planes = self._run(Task(risk, q, among), control)
        copy, search, relaxation = self.copy, planes.search, planes.relaxation
        method = f"{planes.method} on {self.driver.name}"
        logger.info("ran %s", method)
        if (best := search.best) is None:
            control.stop()

        copy.move_to(best.x)
        multipliers: Floats = np.zeros(len(self.problem.expectations))
        infeasible, point, last = ~among, best.x, control.with_grace()
        with control.stoppable() as stop:
            if risk is None and len(multipliers):
                multipliers = relaxation.multipliers(self._pricing_solvers(), last)
            idle = ~among if copy.nominal else q == 0
            infeasible = PyomoRecourse(self.solver).alone(idle, np.nan_to_num(multipliers), last)
            point = copy.point()
        copy.move_to(point)
        found, status = self._evaluation(infeasible), stop.reason or search.status
        return Optimum(
            x=(best.x * copy.lengths)[: len(self.problem.decisions)],
            value=best.value,
            bound=min(planes.level, best.value) if planes.proven else -math.inf,
            gap=search.gap if planes.proven else math.inf,
            status="locally_optimal" if status == "optimal" and not planes.proven else status,
            losses=found.losses,
            weights=best.worst.weights,
            terms=found.terms,
            multipliers=multipliers / copy.term_units,
            method=method,
            point=point * copy.lengths,
            constant=search.constant,
        )

    def _run(self, task: Task, control: Control) -> CuttingPlanes:
        """Again in finer units, if those of the copy prove too large for a curved loss.

        One large limit sets the unit of every variable in its row. If one of them stays small,
        the loss is so steep in that unit that the solver stalls, or takes the loss for zero.
        """
        copy, search = self.copy, Search(task, control, unit=0.0)
        mix = self.driver.family == "highs" and copy.outcome_degree > 1
        planes = CuttingPlanes(Relaxation(self.solver, task), search, proven=self.proven, mix=mix)
        planes.run(partial(self._check_bounded, task, control))
        is_doubtful = copy.scale.noise > 0 or search.status != "optimal"
        if self._is_linear or not is_doubtful or search.stopped or (best := search.best) is None:
            return planes
        if not (small := copy.far_below_their_units(best.x)).any():
            return planes
        logger.info("some variables are far smaller than the data, so they keep their own units")
        with building_to_last():
            self.copy = Copy(self.problem, small | (copy.lengths == 1))
        self.copy.largest_objective = copy.largest_objective
        self.solver = CheckedSolver(self.copy, self.driver, self.solver.is_convex)
        best = replace(best, x=best.x * copy.lengths / self.copy.lengths)
        self.copy.move_to(best.x)
        planes = self._run(task, control)
        if planes.search.best is None:  # it was stopped
            planes.search.keep(best)
        return planes

    def _check_bounded(self, task: Task, control: Control) -> None:
        """The engine finds a ray, where a solver would search ever larger boxes of integers."""
        if self._is_linear and self.copy.integer.any() and (engine := self.engine()) is not None:
            brief = control.inner(_ROUGH_TOL).for_at_most(_SECONDS_FOR_A_RAY)
            with suppress(InfeasibleError, LimitError, SolverError, TimeLimitError):
                engine.minimise(task.risk, task.probabilities, brief, among=task.among)

    def evaluate(
        self, x: Floats, control: Control, multipliers: Floats | None = None
    ) -> ScenarioValues:
        if multipliers is not None and np.isnan(multipliers).any():
            raise UnsupportedError(
                f"Solver '{self.driver.name}' returned no duals, and this needs the prices of the "
                "expectation constraints. Leave solver= out, or install Ipopt to supply them."
            )
        if multipliers is not None and len(multipliers):
            multipliers = multipliers * self.copy.term_units
        self.copy.move_to(self._with_decision(x))
        everywhere = np.ones(self.problem.size, dtype=bool)
        return self._evaluation(PyomoRecourse(self.solver).alone(everywhere, multipliers, control))

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        if (point := optimum.point) is None or (point[: len(optimum.x)] != optimum.x).any():
            self.evaluate(optimum.x, control)
            point = self.copy.point() * self.copy.lengths
        return self.problem.recourse_tables(point[len(self.problem.decisions) :])

    def _pricing_solvers(self) -> list[CheckedSolver]:
        """SCIP returns no duals, nor does Gurobi for quadratic rows. These two may stand in."""
        spare = driver_for("highs" if self._is_linear else "dro.ipopt")
        if spare.family == self.driver.family or not spare.available:
            return [self.solver]
        return [self.solver, CheckedSolver(self.copy, spare, self.solver.is_convex)]

    def _with_decision(self, x: Floats) -> Floats:
        point = self.copy.point()
        point[: len(x)] = np.where(
            self.copy.free[: len(x)], x / self.copy.lengths[: len(x)], point[: len(x)]
        )
        return point

    def _evaluation(self, infeasible: Bools) -> ScenarioValues:
        found = self.copy.evaluation()
        return ScenarioValues(
            np.where(infeasible, np.inf, found.losses), found.terms * self.copy.term_units[:, None]
        )

    def _integer_name(self) -> str:
        problem = self.problem
        originals = [*problem.decisions]
        for template in problem.templates:
            originals += template.variables
        return next(str(v.name) for v in originals if not (v.is_continuous() or v.fixed))


def _installed(driver: Driver) -> Driver:
    if driver.available:
        return driver
    if driver.name == "dro.ipopt":
        raise SolverError(ipopt.MISSING)
    if driver.name == "scip_direct":
        raise SolverError(
            "SCIP was not found. Run 'pip install pyscipopt', or pass another solver=."
        )
    hint = " solver='dro.ipopt' finds Ipopt in more places." if driver.family == "ipopt" else ""
    raise SolverError(
        f"Solver '{driver.name}' is not available. Check its name and licence, install it, or "
        f"leave solver= out.{hint}"
    )


def _default_driver(linear: bool, integer: bool, suits_highs: bool) -> Driver:
    if linear or (suits_highs and not ipopt.available()):
        name, kind = "highs", "linear" if linear else "quadratic, and Ipopt is missing"
    elif integer:
        name, kind = "scip_direct", "nonlinear, with integers"
    else:
        name, kind = "dro.ipopt", "nonlinear and continuous"
    logger.info("the solver is %s: the model is %s", name, kind)
    return _installed(driver_for(name))
