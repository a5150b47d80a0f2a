"""The problems that a Pyomo solver is given: an average, a worst case by its dual, or cuts.

With cuts, the ball is relaxed to the weightings p found so far:

    min cost + t   subject to   p @ outcomes <= t,   first + p @ terms within its limits.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo
from pyomo.common.modeling import unique_component_name

from pyomo_dro.arrays import Floats, Ints, positions_by_group
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.methods.infeasibility import across_scenarios, check_feasible
from pyomo_dro.engine.methods.search import Task
from pyomo_dro.engine.methods.worst_case_rows import WorstCaseRows
from pyomo_dro.errors import InfeasibleError, SolverError
from pyomo_dro.expressions.walker import degree_of, is_constant, number_of
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.matrices import Bounds, Rows
from pyomo_dro.scenarios.problem import Expression
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.solvers.external.checked import CheckedSolver, PyomoProblem
from pyomo_dro.solvers.external.copy import Copy
from pyomo_dro.solvers.external.values import numbers_of
from pyomo_dro.transforms.bulk_components import add_variables, indexed_rows
from pyomo_dro.transforms.divergence import Scale, write_robust
from pyomo_dro.transforms.write_out import ROUNDING


class PyomoCuts:
    """Keeps what `WorstCaseRows` writes, since a Pyomo solver is given all its rows each time.

    The columns are t, one for each scenario, and then those of the dual.
    """

    t, unit = 0, 1.0

    def __init__(self, task: Task, weights: Floats, *, by_scenario: bool = False) -> None:
        self.lower = [-math.inf] * (1 + len(weights))
        self.rows: list[tuple[Ints, Floats, float]] = []
        columns = 1 + np.arange(len(weights))
        self.worst_case = WorstCaseRows(self, task, columns, by_scenario=by_scenario)
        self.weightings = self.worst_case.weightings
        self.add(weights)

    def add(self, weights: Floats) -> None:
        if not any(np.array_equal(weights, known) for known in self.weightings):
            self.worst_case.add(weights)

    def minimise_t(self) -> None:
        """The caller of `relations` decides what becomes of t."""

    def add_columns(self, bounds: Bounds) -> Ints:
        self.lower += bounds.lower.tolist()
        return np.arange(len(self.lower) - len(bounds.lower), len(self.lower))

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None:
        self.rows.append((columns, coefs, upper))

    def add_rows(self, rows: Rows) -> None:
        entries, uppers = rows.entries, rows.limits.upper.tolist()
        for at, upper in zip(positions_by_group(entries.row, len(uppers)), uppers, strict=False):
            self.add_row(entries.col[at], entries.weight[at], upper)

    def excesses(self, work: Any, terms: list[Expression], t: Expression) -> list[Expression]:
        """Expressions that are all at most zero if t is at least the worst case of `terms`."""
        columns = [t, *terms]
        for lower in self.lower[len(columns) :]:
            columns.append(variable := work.columns.add())
            variable.lower, variable.value = lower, 0.0
        return [weighted_sum(a, [columns[k] for k in at]) - upper for at, a, upper in self.rows]


class ExpectationSide(NamedTuple):
    """sign x E[first + terms] <= sign x limit for one expectation, under each of `cuts`."""

    expectation: int
    sign: int
    copy: Copy
    cuts: PyomoCuts

    @property
    def limit(self) -> float:
        """In the expectation's present unit."""
        item = self.copy.problem.expectations[self.expectation]
        return item.upper if self.sign > 0 else item.lower


class Relaxation:
    def __init__(self, solver: CheckedSolver, task: Task) -> None:
        self.solver, self.copy, self.task, self.q = solver, solver.copy, task, task.probabilities
        self.sides = [
            ExpectationSide(k, sign, self.copy, PyomoCuts(task, self.q, by_scenario=True))
            for k, expectation in enumerate(self.copy.problem.expectations)
            for sign, limit in ((1, expectation.upper), (-1, expectation.lower))
            if math.isfinite(limit)
        ]
        self.rows = self._rows(np.flatnonzero(task.among), nominal=bool(task.among.all()))

    def counterpart(self, divergence: Divergence | None = None) -> PyomoProblem:
        """The whole dual, or with no divergence the average."""
        copy = self.copy
        scales = [] if divergence is None else self._scales()

        def write(work: Any) -> Expression:
            problem = replace(copy.problem, probabilities=self.q)
            write_robust(problem, replace(copy.written, block=work), divergence, scales)
            objective = problem.sense * work.objective.expr
            work.del_component("objective")
            return objective

        return PyomoProblem(self.rows, write, self.q)

    def _scales(self) -> list[Scale]:
        written = self.copy.written
        terms = [Scale.of(numbers_of(terms), self.q) for terms in written.terms]
        return [Scale.of(numbers_of(written.outcomes), self.q, self.copy.scale.slope), *terms]

    def with_cuts(self, cuts: PyomoCuts) -> PyomoProblem:
        """The worst of these weightings, subject to the sides' cuts."""
        copy = self.copy

        def write(work: Any) -> Expression:
            work.columns = pyo.VarList()
            for side in self.sides:
                self._write_side(work, side)
            if len(cuts.weightings) == 1:
                return copy.cost + weighted_sum(cuts.weightings[0], copy.outcomes)
            constant, factor = float(self.q @ copy.constants), 1 / copy.unit
            scaled = [factor * (each - constant) for each in copy.outcomes]
            losses = self._above(work, scaled, factor * (copy.outcome_values() - constant))
            work.worst = pyo.Var(initialize=float(np.max(cuts.weightings @ numbers_of(losses))))
            for excess in cuts.excesses(work, losses, work.worst):
                work.rows.add(excess <= 0)
            return copy.cost + constant + copy.unit * work.worst

        return PyomoProblem(self.rows, write, self.q)

    def _write_side(self, work: Any, side: ExpectationSide) -> None:
        written, k = self.copy.written, side.expectation
        terms = [side.sign * term for term in written.terms[k]]
        if len(side.cuts.rows) > len(side.cuts.weightings):  # it has rows for each scenario
            terms = self._above(work, terms, numbers_of(terms))
        for excess in side.cuts.excesses(work, terms, side.sign * (side.limit - written.firsts[k])):
            if not is_constant(excess):
                work.rows.add(excess <= 0)
            elif number_of(excess) > ROUNDING * abs(side.limit):
                name = self.copy.problem.expectations[k].source.name
                raise InfeasibleError(f"No decision meets the expectation '{name}'. Loosen it.")

    def _above(self, work: Any, terms: list[Expression], starts: Floats) -> list[Expression]:
        """Epigraph variables, so that each term is written once however many cuts there are."""
        used, name = np.flatnonzero(self.q).tolist(), unique_component_name(work, "above")
        variables: list[Expression] = [0.0] * len(terms)
        values = np.where(np.isfinite(starts), starts, 0.0).tolist()
        for i, variable in zip(used, add_variables(work, name, used, 0.0), strict=True):
            variable.set_value(values[i], skip_validation=True)
            variables[i] = variable
        rows = indexed_rows(used, (terms[i] <= variables[i] for i in used))
        work.add_component(f"{name}_rows", rows)
        return variables

    def multipliers(self, solvers: list[CheckedSolver], control: Control) -> Floats:
        """The prices of the expectations in the average problem, with any integers held fixed.

        They come from the first of these solvers that returns duals, and are NaN if none does.
        """
        copy, model = self.copy, self.copy.model
        count, point = len(copy.problem.expectations), copy.point()
        if (copy.integer == copy.free).all():
            return np.zeros(count)
        for solver in solvers:
            try:
                model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
                with copy.fixed(copy.integer), copy.workspace(self.rows) as work:
                    objective = self.counterpart().write(work)
                    if degree_of([objective]) == 0:
                        return np.zeros(count)
                    if solver.in_workspace(objective, control).ending == "solved" and model.dual:
                        prices = [
                            sum(model.dual.get(row, 0.0) for row in part.holds.values())
                            for part in work.expectations.values()
                        ]
                        return -copy.unit * np.array(prices, dtype=float)
            except SolverError:  # some raise when asked for duals that they lack
                pass
            finally:
                model.del_component("dual")
                copy.move_to(point)
            control.check()
            logger.info("%s returned no duals", solver.driver.name)
        return np.full(count, np.nan)

    def infeasibility(self, control: Control) -> InfeasibleError:
        def are_feasible(scenarios: Ints) -> bool:
            rows = PyomoProblem(self._rows(scenarios, nominal=False), lambda _: 0.0, self.q)
            return self.solver.feasible_point(rows, control).ending != "infeasible"

        problem = self.copy.problem
        names = [expectation.source.name for expectation in problem.expectations]
        suspects = np.flatnonzero(self.task.among)
        check_feasible(suspects, are_feasible, lambda i: str(problem.labels[i]))
        return InfeasibleError(
            across_scenarios(names, bool(self.copy.nominal))
            or "No decision is feasible in every scenario. Give the recourse a penalised slack."
        )

    def _rows(self, scenarios: Ints, nominal: bool) -> list[Any]:
        copy = self.copy
        rows = [*copy.first_rows, *(copy.nominal if nominal else ())]
        return rows + [row for i in scenarios for row in copy.written.scenario_rows[i]]
