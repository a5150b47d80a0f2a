"""The best recourse for a fixed decision, by any Pyomo solver."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.backends.pyomo_solver import Answer
from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import ScenarioValues
from pyomo_dro.errors import UnboundedError
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.scenarios.problem import Expression
from pyomo_dro.solvers.external.checked import CheckedSolver, PyomoProblem
from pyomo_dro.solvers.external.values import holds


class PyomoRecourse:
    """Works at the copy's current decision, and leaves the recourse that it finds in the copy."""

    def __init__(self, solver: CheckedSolver) -> None:
        self.copy, self.solver = solver.copy, solver

    def alone(self, which: Bools, multipliers: Floats | None, control: Control) -> Bools:
        """Minimise loss + multipliers @ terms in these scenarios. Returns the infeasible ones."""
        copy = self.copy
        infeasible = np.zeros(len(which), dtype=bool)
        crossed = copy.owners[copy.lower > copy.upper]
        infeasible[crossed[crossed >= 0]] = True
        copy.magnify_small_rows()
        infeasible |= [not all(map(holds, rows)) for rows in copy.checks]
        pending = [np.flatnonzero(which & copy.has_recourse & ~infeasible)]
        with copy.fixed(copy.owners < 0):
            while pending:
                scenarios = pending.pop()
                if not len(scenarios):
                    continue
                answer = self._solve(scenarios, multipliers, control)
                if answer.ending == "time_limit":
                    control.stop()
                is_open = control.tol * copy.scale.size < answer.value - answer.bound < np.inf
                if len(scenarios) > 1 and (answer.ending != "solved" or is_open):
                    pending += np.array_split(scenarios, 2)
                elif answer.ending == "infeasible":
                    infeasible[scenarios] = True
                elif answer.ending != "solved":
                    raise self.solver.driver.no_answer(answer.message)
        return infeasible & which

    def improved(self, which: Bools, control: Control) -> ScenarioValues:
        """Lower these scenarios' losses, from a feasible point that stays feasible.

        A solver neglects the recourse of a scenario with little or no weight.
        """
        copy = self.copy
        point, before = copy.point(), copy.evaluation()
        scenarios = np.flatnonzero(which & copy.has_recourse)
        if not len(scenarios):
            return before
        with copy.fixed((copy.owners < 0) | copy.tied):
            if not copy.held().all():
                self._solve(scenarios, None, control, keep_terms=True)
        worse = copy.evaluation().losses > before.losses
        copy.move_to(np.where((copy.owners >= 0) & worse[copy.owners], point, copy.point()))
        return copy.evaluation()

    def _kept_terms(self, scenario: int) -> Iterator[Expression]:
        """No term may move towards a limit of its expectation."""
        copy = self.copy
        for limits, terms in zip(copy.problem.expectations, copy.written.terms, strict=True):
            term = terms[scenario]
            if copy.holds_recourse(term):
                lower = term() if np.isfinite(limits.lower) else None
                yield lower, term, term() if np.isfinite(limits.upper) else None

    def _solve(
        self,
        scenarios: Ints,
        multipliers: Floats | None,
        control: Control,
        keep_terms: bool = False,
    ) -> Answer:
        copy = self.copy
        weights = np.zeros(len(copy.outcomes))
        weights[scenarios] = 1 / len(scenarios)
        total = copy.cost + weighted_sum(weights, copy.outcomes)
        if multipliers is not None and len(multipliers):
            for multiplier, terms in zip(multipliers, copy.written.terms, strict=True):
                total = total + weighted_sum(multiplier * weights, terms)
        kept = [row for i in scenarios.tolist() if keep_terms for row in self._kept_terms(i)]

        def write(work: Any) -> Expression:
            for row in kept:
                work.rows.add(row)
            return total

        problem = PyomoProblem([row for i in scenarios for row in copy.rows[i]], write, weights)
        answer = self.solver.minimise(problem, control)
        is_single = len(scenarios) == 1
        if answer.ending == "unbounded" or (answer.ending == "failed" and is_single):
            answer = self.solver.within_boxes(problem, control)
        if answer.ending == "unbounded" and (is_single or keep_terms):
            where = (
                f"scenario {copy.problem.labels[scenarios[0]]}" if is_single else "some scenario"
            )
            raise UnboundedError(
                f"The recourse of {where} improves without limit. Add the missing bound or "
                "constraint."
            )
        return answer
