"""The best recourse for a fixed decision, by any Pyomo solver."""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.engine.optimizer import Effort, Evaluation
from pyomo_dro.errors import TimeLimitError, UnboundedError
from pyomo_dro.scenarios.problem import Expression
from pyomo_dro.solvers.external.copy import Copy, satisfied, weighted
from pyomo_dro.solvers.external.driver import Answer, Driver


class Recourse:
    """Works at the copy's current decision, and leaves the recourse that it finds in the copy."""

    def __init__(self, copy: Copy, driver: Driver) -> None:
        self.copy, self.driver = copy, driver

    def alone(self, which: Bools, multipliers: Floats | None, effort: Effort) -> Bools:
        """Minimise loss + multipliers @ terms in these scenarios. Returns the infeasible ones."""
        copy = self.copy
        infeasible = np.zeros(len(which), dtype=bool)
        crossed = copy.owners[copy.lower > copy.upper]
        infeasible[crossed[crossed >= 0]] = True
        infeasible |= [not satisfied(rows) for rows in copy.checks]
        pending = [np.flatnonzero(which & copy.has_recourse & ~infeasible)]
        with copy.fixed(copy.owners < 0):
            while pending:
                scenarios = pending.pop()
                if not len(scenarios):
                    continue
                answer = self._solve(scenarios, self._total(scenarios, multipliers), effort)
                if answer.ending == "solved":
                    continue
                if len(scenarios) > 1:
                    pending += np.array_split(scenarios, 2)
                else:
                    self._require_infeasible(scenarios, answer, effort)
                    infeasible[scenarios] = True
        return infeasible & which

    def improved(self, which: Bools, effort: Effort) -> Evaluation:
        """Lower these scenarios' losses, from a feasible point that stays feasible.

        A solver neglects the recourse of a scenario with little or no weight.
        """
        copy = self.copy
        point, before = copy.point(), copy.evaluation()
        scenarios = np.flatnonzero(which & copy.has_recourse)
        if not len(scenarios):
            return before
        rows = [row for i in scenarios for row in copy.rows[i]]
        with copy.fixed((copy.owners < 0) | copy.tied), copy.workspace(rows) as work:
            for i in scenarios.tolist():
                self._keep_terms(work.rows, i)
            if not all(variable.fixed for variable in copy.variables):
                answer = copy.solve(self.driver, self._total(scenarios, None), effort)
                if answer.ending == "unbounded":
                    raise _unbounded("some scenario")
        worse = copy.evaluation().losses > before.losses
        copy.move_to(np.where((copy.owners >= 0) & worse[copy.owners], point, copy.point()))
        return copy.evaluation()

    def _keep_terms(self, rows: Expression, scenario: int) -> None:
        """No term may move towards a limit of its expectation."""
        copy = self.copy
        for limits, terms in zip(copy.problem.expectations, copy.written.terms, strict=True):
            term = terms[scenario]
            if copy.holds_recourse(term):
                lower = term() if np.isfinite(limits.lower) else None
                rows.add((lower, term, term() if np.isfinite(limits.upper) else None))

    def _total(self, scenarios: Ints, multipliers: Floats | None) -> Expression:
        copy = self.copy
        weights = np.zeros(len(copy.outcomes))
        weights[scenarios] = 1 / len(scenarios)
        total = weighted(weights, copy.outcomes)
        if multipliers is not None and len(multipliers):
            for multiplier, terms in zip(multipliers, copy.written.terms, strict=True):
                total = total + weighted(multiplier * weights, terms)
        return total

    def _solve(self, scenarios: Ints, objective: Expression, effort: Effort) -> Answer:
        with self.copy.workspace(row for i in scenarios for row in self.copy.rows[i]):
            answer = self.copy.solve(self.driver, objective, effort)
        if answer.ending == "time_limit":
            raise TimeLimitError(
                "The time ran out while the recourse was being solved. Raise time_limit."
            )
        return answer

    def _require_infeasible(self, scenario: Ints, answer: Answer, effort: Effort) -> None:
        if (
            answer.ending == "infeasible"
            or self._solve(scenario, 0.0, effort).ending == "infeasible"
        ):
            return
        if answer.ending == "failed":
            raise self.driver.no_answer(answer.message)
        raise _unbounded(f"scenario {self.copy.problem.labels[scenario[0]]}")


def _unbounded(where: str) -> UnboundedError:
    return UnboundedError(
        f"The recourse of {where} improves without limit. Add the missing bound or constraint."
    )
