"""The problems that a Pyomo solver is given: an average, a worst case by its dual, or cuts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyomo.environ as pyo

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.optimizer import Effort
from pyomo_dro.errors import InfeasibleError
from pyomo_dro.scenarios.linear import is_constant
from pyomo_dro.scenarios.problem import Expression
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.solvers.external.copy import Copy, degree_of, number_of, weighted
from pyomo_dro.solvers.external.driver import Answer, Driver
from pyomo_dro.transforms.divergence import Scale, write_robust

Writer = Callable[[Any], Expression]  # adds rows to a workspace, and returns the objective
_WHOLE_CUTS = 10


@dataclass
class Side:
    """sign x E[terms] <= sign x limit for one expectation, under each of `cuts`."""

    expectation: int
    sign: int
    limit: float
    cuts: list[Floats]


class Master:
    def __init__(self, copy: Copy, driver: Driver, q: Floats, among: Bools, effort: Effort) -> None:
        self.copy, self.driver, self.q, self.among, self.effort = copy, driver, q, among, effort
        self.sides = [
            Side(k, sign, limit, [q])
            for k, expectation in enumerate(copy.problem.expectations)
            for sign, limit in ((1, expectation.upper), (-1, expectation.lower))
            if math.isfinite(limit)
        ]

    def solve(self, write: Writer, box: float = math.inf) -> tuple[Answer, float]:
        """The solver's answer and objective, with every variable within +-`box` if it can be."""
        copy = self.copy
        with self._boxed(box), copy.workspace(self._rows(self.among)) as work:
            objective = write(work)
            answer = copy.solve(self.driver, objective, self.effort)
            return answer, number_of(objective)

    def counterpart(self, divergence: Divergence | None, scales: list[Scale]) -> Writer:
        def write(work: Any) -> Expression:
            problem = replace(self.copy.problem, probabilities=self.q)
            write_robust(problem, replace(self.copy.written, block=work), divergence, scales)
            objective = problem.sense * work.objective.expr
            work.del_component("objective")
            return objective

        return write

    def with_cuts(self, cuts: list[Floats], ball: Divergence | None) -> Writer:
        """The worst of these weightings, subject to the sides' cuts."""
        copy = self.copy

        def write(work: Any) -> Expression:
            self._write_sides(work)
            for k, side in enumerate(self.sides):
                if ball is not None and len(side.cuts) > _WHOLE_CUTS:
                    work.add_component(f"side_{k}", block := pyo.Block(concrete=True))
                    self._write_parted(block, side, ball)
            if len(cuts) == 1:
                return copy.cost + weighted(cuts[0], copy.outcomes)
            used = np.flatnonzero(self.q).tolist()
            losses = [outcome / copy.unit for outcome in copy.outcomes]
            work.loss = pyo.Var(used, initialize={i: _start(losses[i]) for i in used})
            for i in used:  # so that each outcome is written once, however many cuts there are
                work.rows.add(losses[i] <= work.loss[i])
                losses[i] = work.loss[i]
            levels = [weighted(weights, losses) for weights in cuts]
            work.worst = pyo.Var(initialize=max(map(number_of, levels)))
            for level in levels:
                work.rows.add(level <= work.worst)
            return copy.cost + copy.unit * work.worst

        return write

    def find_multipliers(self) -> Floats:
        """The prices of the expectations in the average problem, with any integers held fixed."""
        copy, model = self.copy, self.copy.model
        multipliers, point = np.zeros(len(copy.problem.expectations)), copy.point()
        if not len(multipliers) or (copy.integer == copy.free).all():
            return multipliers
        try:
            model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
            with copy.fixed(copy.integer), copy.workspace(self._rows(self.among)) as work:
                objective = self.counterpart(None, [])(work)
                if degree_of([objective]) == 0:
                    return multipliers
                if copy.solve(self.driver, objective, self.effort).ending == "solved":
                    for k, part in work.expectations.items():
                        prices = (model.dual.get(row, 0.0) for row in part.holds.values())
                        multipliers[k] = -copy.unit * sum(prices)
        finally:
            model.del_component("dual")
            copy.move_to(point)
        return multipliers

    def infeasibility(self) -> InfeasibleError:
        """Names the first scenario whose rows cannot be added to those before it."""
        copy, scenarios = self.copy, np.flatnonzero(self.among)

        def feasible(count: int) -> bool:
            chosen = np.isin(np.arange(len(self.among)), scenarios[:count])
            with copy.workspace(self._rows(chosen)):
                return "infeasible" not in copy.solve(self.driver, 0.0, self.effort).ending

        low, high = 0, len(scenarios)
        if self.sides and feasible(high):
            names = ", ".join(f"'{e.source.name}'" for e in copy.problem.expectations)
            return InfeasibleError(
                f"No decision meets the expectation constraints ({names}). Loosen them, or make "
                "the ball smaller."
            )
        if not feasible(0):
            return InfeasibleError("The first-stage constraints are infeasible. Loosen them.")
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if feasible(middle) else (low, middle)
        label = copy.problem.labels[scenarios[low]]
        return InfeasibleError(
            f"No decision has a feasible recourse in scenario {label} and in those before it. "
            "Loosen its constraints, or add a penalised slack variable."
        )

    def _rows(self, chosen: Bools) -> list[Any]:
        copy = self.copy
        rows = [*copy.first_rows, *(copy.nominal if chosen.all() else ())]
        return rows + [row for i in np.flatnonzero(chosen) for row in copy.written.scenario_rows[i]]

    def _write_sides(self, work: Any) -> None:
        written = self.copy.written
        for side in self.sides:
            for weights in side.cuts:
                k = side.expectation
                excess = side.sign * (
                    written.firsts[k] + weighted(weights, written.terms[k]) - side.limit
                )
                if not is_constant(excess):
                    work.rows.add(excess <= 0)
                elif number_of(excess) > 1e-9 * abs(side.limit):
                    name = self.copy.problem.expectations[k].source.name
                    raise InfeasibleError(f"No decision meets the expectation '{name}'. Loosen it.")

    def _write_parted(self, block: Any, side: Side, ball: Divergence) -> None:
        """The side's cuts scenario by scenario, as in the engine's `WeightCuts`."""
        written, k, used = self.copy.written, side.expectation, np.flatnonzero(self.q).tolist()
        block.eta, block.lam = pyo.Var(initialize=0), pyo.Var(initialize=0, bounds=(0, None))
        block.term, block.part = pyo.Var(used, initialize=0), pyo.Var(used, initialize=0)
        block.rows = rows = pyo.ConstraintList()
        for i in used:
            rows.add(side.sign * written.terms[k][i] - block.eta <= block.term[i])
        for weights in side.cuts:
            p = weights[used]
            shares = ball.shares(p, self.q[used])
            for i, weight, share in zip(used, p.tolist(), shares.tolist(), strict=True):
                if math.isfinite(share):
                    rows.add(weight * block.term[i] - share * block.lam <= block.part[i])
        worst = block.eta + block.lam + sum(block.part.values())
        rows.add(side.sign * (written.firsts[k] - side.limit) + worst <= 0)

    @contextmanager
    def _boxed(self, box: float) -> Iterator[None]:
        copy = self.copy
        wide = np.flatnonzero(copy.free & ((copy.lower < -box) | (copy.upper > box))).tolist()
        try:
            for k in wide:
                ends = np.clip([-box, box], copy.lower[k], copy.upper[k])
                copy.variables[k].bounds = tuple(ends.tolist())
            yield
        finally:
            for k in wide:
                copy.variables[k].bounds = float(copy.lower[k]), float(copy.upper[k])


def _start(expr: Expression) -> float:
    number = number_of(expr)
    return number if math.isfinite(number) else 0.0
