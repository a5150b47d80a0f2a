"""A stand-alone copy of a problem, and the solves on it that every method needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr.visitor import identify_variables

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.optimizer import Effort, Evaluation
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.scenarios.linear import is_constant, read_rows
from pyomo_dro.scenarios.problem import Expression, Problem, Variable
from pyomo_dro.scenarios.values import bounds_of, evaluate
from pyomo_dro.solvers.external.driver import Answer, Driver
from pyomo_dro.transforms.write_out import stand_alone

FEASIBLE = 1e-6  # how far a row may be violated, relative to its sides
TARGET = 100.0  # the size that objectives and their coefficients are scaled to


class Copy:
    """Everything here minimises. A point is the values of `variables`, the decisions first."""

    def __init__(self, problem: Problem) -> None:
        written = stand_alone(problem)
        self.problem, self.written, self.model = problem, written, written.block
        for variable in self.model.component_data_objects(pyo.Var):
            if variable.fixed:  # or a solver takes the model for an integer one, and gives no duals
                variable.domain = pyo.Reals
        self.cost = problem.sense * written.cost
        self.outcomes = written.outcomes if problem.sense > 0 else [-o for o in written.outcomes]

        self.variables: list[Variable] = list(written.decisions)
        owners = [-1] * len(self.variables)
        for template, members in zip(problem.templates, written.recourse, strict=True):
            for scenario, variables in zip(template.members.tolist(), members, strict=True):
                self.variables += variables
                owners += [scenario] * len(variables)
        self.owners = np.array(owners, dtype=int)
        self.free = np.array([not variable.fixed for variable in self.variables], dtype=bool)
        lowers, uppers, integers = bounds_of(self.variables, {})
        self.lower = np.where(self.free, np.array(lowers, dtype=float), -np.inf)
        self.upper = np.where(self.free, np.array(uppers, dtype=float), np.inf)
        self.integer = self.free & np.array(integers, dtype=bool)
        self.move_to(self.tidied(np.nan_to_num(self.point())))

        self._recourse = {
            id(self.variables[k]) for k in np.flatnonzero(self.free & (self.owners >= 0))
        }
        own = {id(row) for rows in written.scenario_rows for row in rows}
        shared = [
            row for row in self.model.component_data_objects(pyo.Constraint) if id(row) not in own
        ]
        self.first_rows, self.nominal = self._split(shared)
        tied = {id(variable) for row in self.nominal for variable in identify_variables(row.expr)}
        self.tied = np.array([id(variable) in tied for variable in self.variables], dtype=bool)
        # Rows that a fixed decision settles, and rows that the recourse must meet.
        self.checks, self.rows = zip(*map(self._split, written.scenario_rows), strict=True)
        self.has_recourse = np.array(
            [
                bool(rows) or any(map(self.holds_recourse, parts))
                for rows, *parts in zip(self.rows, self.outcomes, *written.terms, strict=True)
            ]
        )
        self.all_rows = [*shared, *(row for rows in written.scenario_rows for row in rows)]
        self.inequalities = 1 + len(self.all_rows) + 2 * len(self.variables)
        self.slope = self._typical_slope()
        self.size = self.slope  # of the objective, as far as it is known
        self.largest_objective = math.inf  # that the solver copes with

    def holds_recourse(self, expr: Expression) -> bool:
        return any(id(variable) in self._recourse for variable in identify_variables(expr))

    def _split(self, rows: list[Any]) -> tuple[list[Any], list[Any]]:
        parts: tuple[list[Any], list[Any]] = ([], [])
        for row in rows:
            parts[self.holds_recourse(row.expr)].append(row)
        return parts

    def has_linear_rows(self) -> bool:
        written = self.written
        terms = [term for terms in written.terms for term in terms]
        return not read_rows(self.all_rows, [*written.firsts, *terms]).nonlinear

    def _typical_slope(self) -> float:
        """How much a loss changes when every variable moves by about 1."""
        start, losses = self.point(), []
        for seed in range(2):
            self.nudge(self.free, 0.5, seed)
            losses.append(self.evaluation().losses)
        self.move_to(start)
        known = np.isfinite(losses).all(axis=0)
        change = np.abs(losses[1][known] - losses[0][known])
        return float(change.mean()) if change.any() else 1.0

    @property
    def unit(self) -> float:
        """What objectives are divided by, so that neither they nor their slopes are small."""
        unit = max(min(self.size, self.slope), 1e-9 * self.slope) / TARGET
        return max(unit, self.size / self.largest_objective)

    def point(self) -> Floats:
        return np.array([variable.value for variable in self.variables], dtype=float)

    def move_to(self, point: Floats) -> None:
        for variable, number in zip(self.variables, point.tolist(), strict=True):
            variable.set_value(number, skip_validation=True)

    def nudge(self, which: Bools, step: float, seed: int = 0) -> None:
        """Move these variables by unequal amounts of up to `step`, away from their bounds."""
        point = self.point()
        way = np.where(self.upper - point >= point - self.lower, 1.0, -1.0)
        room = np.clip((self.upper - self.lower) / 2, 0.0, 1.0)
        shares = np.random.default_rng(seed).uniform(0.25, 1.0, len(point))
        self.move_to(point + step * which * way * room * shares)

    def tidied(self, point: Floats) -> Floats:
        point = np.clip(point, self.lower, self.upper)
        return np.where(self.integer, np.round(point), point) + 0.0

    def evaluation(self) -> Evaluation:
        """At the current point, whether or not it is feasible."""
        losses = number_of(self.cost) + numbers_of(self.outcomes)
        pairs = zip(self.written.firsts, self.written.terms, strict=True)
        terms = np.array([number_of(first) + numbers_of(terms) for first, terms in pairs])
        losses[~np.isfinite(losses)] = np.inf
        return Evaluation(losses, terms.reshape(-1, len(losses)))

    @contextmanager
    def workspace(self, rows: Iterable[Any]) -> Iterator[Any]:
        """A block for one solve's own components, beside `rows` and no others."""
        for row in self.all_rows:
            row.deactivate()
        for row in rows:
            row.activate()
        try:
            work = self.model.work = pyo.Block()
            work.rows = pyo.ConstraintList()
            yield work
        finally:
            self.model.del_component("work")

    @contextmanager
    def fixed(self, which: Bools) -> Iterator[None]:
        """Hold these variables at their values. Held integers leave the model continuous."""
        held = [self.variables[k] for k in np.flatnonzero(which & self.free)]
        domains = [variable.domain for variable in held]
        try:
            for variable in held:
                variable.fixed, variable.domain = True, pyo.Reals
            yield
        finally:
            for variable, domain in zip(held, domains, strict=True):
                variable.fixed, variable.domain = False, domain

    def solve(self, driver: Driver, objective: Expression, effort: Effort) -> Answer:
        """Minimise in the workspace. Only a feasible point is kept; the bound is in loss units."""
        work, unit, before = self.model.work, self.unit, self.point()
        if is_constant(objective):  # some solvers refuse a model that has no objective
            work.spare = pyo.Var(bounds=(0, 0), initialize=0.0)
            objective = objective + unit * work.spare
        work.objective = pyo.Objective(expr=objective / unit)
        # Each inequality adds its complementarity to an interior-point solver's error.
        slack = 0.01 * effort.tol * max(self.size / unit, 1.0) / self.inequalities
        answer = driver.run(self.model, effort, slack)
        if answer.ending == "failed" and driver.family == "ipopt":
            # A norm or a logarithm has no derivative at the usual start, zero.
            self.move_to(before)
            self.nudge(np.array([not variable.fixed for variable in self.variables]), 1.0)
            answer = driver.run(self.model, effort, slack)
        if answer.loaded and (answer.ending == "solved" or self._usable()):
            found = self.point()
            found = np.where(np.isnan(found), before, found)
            self._require_whole(found, driver)
            self.move_to(np.where([v.fixed for v in self.variables], before, self.tidied(found)))
        else:
            self.move_to(before)
            answer = answer._replace(loaded=False)
        return answer if answer.bound is None else answer._replace(bound=answer.bound * unit)

    def _usable(self) -> bool:
        """Whether the point of a solver that stopped early is feasible."""
        point = self.point()
        near = np.allclose(point, self.tidied(point), rtol=FEASIBLE, atol=FEASIBLE)
        return near and satisfied(self.model.component_data_objects(pyo.Constraint, active=True))

    def _require_whole(self, point: Floats, driver: Driver) -> None:
        if np.any(self.integer & (np.abs(point - np.round(point)) > 1e-4)):
            raise UnsupportedError(
                f"Solver '{driver.name}' returned fractions for integer variables. Pass a "
                "mixed-integer solver as solver=."
            )


def weighted(weights: Floats, expressions: list[Expression]) -> Expression:
    pairs = zip(weights.tolist(), expressions, strict=True)
    return pyo.quicksum(weight * expr for weight, expr in pairs if weight)


def degree_of(expressions: list[Expression]) -> float:
    """The highest degree as a polynomial; infinite for any other function."""
    degrees = (0 if is_constant(expr) else expr.polynomial_degree() for expr in expressions)
    return max(math.inf if degree is None else degree for degree in degrees)


def satisfied(rows: Iterable[Any]) -> bool:
    for row in rows:
        sides = [number_of(side) for side in row.expr.args if side is not None]
        if row.equality:
            sides.append(sides[0])
        room = FEASIBLE * max([1.0, *(abs(side) for side in sides if math.isfinite(side))])
        if not all(sides[k] <= sides[k + 1] + room for k in range(len(sides) - 1)):
            return False
    return True


def number_of(expr: Expression) -> float:
    number = evaluate(expr, {})
    return math.nan if isinstance(number, complex) else float(number)


def numbers_of(expressions: list[Expression]) -> Floats:
    return np.array([number_of(expr) for expr in expressions])
