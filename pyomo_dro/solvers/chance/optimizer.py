"""The `Optimizer` for a problem with chance constraints."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace

import numpy as np
from pyomo.common.gc_manager import PauseGC

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimizer, Optimum, ScenarioValues, relative_gap
from pyomo_dro.errors import InfeasibleError, TimeLimitError, UnboundedError, UnsupportedError
from pyomo_dro.expressions.walker import leaves_in
from pyomo_dro.quantiles import ROUNDING
from pyomo_dro.scenarios.first_stage_bounds import columns_of_decisions
from pyomo_dro.scenarios.problem import Problem, Row
from pyomo_dro.sets.ball import Divergence, RiskMeasure
from pyomo_dro.solvers.chance.guarantee import Guarantee
from pyomo_dro.solvers.chance.policy import RecoursePolicy
from pyomo_dro.solvers.chance.reliability import ChanceOptimum
from pyomo_dro.transforms.chance.counterpart import ChanceCounterpart
from pyomo_dro.transforms.chance.sides import ChanceRows

_FIRST_DECISION_SHARE = 0.3  # of a time limit, for the CVaR approximation
_MANY_BINARIES = 100  # from which the exact form may find no good decision in time
GUARANTEED = "confidence= adds a margin for the noise in the samples"


class ChanceOptimizer:
    """The counterpart depends on the ball, so each solve writes its own. `choose` solves that."""

    def __init__(self, problem: Problem, choose: Callable[[Problem], Optimizer]) -> None:
        self.problem, self.choose = problem, choose
        self.policy = RecoursePolicy(problem, choose)

    def minimise(
        self,
        risk: RiskMeasure | None,
        probabilities: Floats,
        control: Control,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> ChanceOptimum:
        if not (risk is None or isinstance(risk, Divergence)):
            raise UnsupportedError("Chance constraints take only a divergence here.")
        guarantee = self.guarantee(risk, probabilities, control)
        if guarantee is not None and not guarantee.has_boxes:
            return self._best_passing(guarantee, risk, probabilities, control)
        levels = guarantee.levels() if guarantee else None
        counterpart = ChanceCounterpart(self.policy.rows, probabilities, risk, levels=levels)
        with PauseGC():
            plain = counterpart.write()
        first = None
        if control.deadline < math.inf and sum(map(len, counterpart.fails)) >= _MANY_BINARIES:
            first = self._first_decision(risk, probabilities, control)
        try:
            with control.stoppable() as stop:
                found = self._minimise_plain(plain, risk, probabilities, control, among)
        except InfeasibleError:
            raise guarantee.failure() if guarantee else self.infeasible(counterpart) from None
        if stop.reason:
            if first is None:
                control.stop()
            return replace(first, status=stop.reason)
        if first is not None and first.value < found.value and found.status != "optimal":
            gap = relative_gap(first.value, found.bound, first)
            return replace(
                first, bound=found.bound, gap=gap, status=found.status, approximations=[]
            )
        x, control = found.x[: len(self.problem.decisions)], control.with_grace()
        holds = self.policy.holds(x, control, counterpart.enforced(found.x), found.losses)
        if counterpart.approximations and self.policy.has_recourse.any():
            # Recourse that misses a constraint by a little is better off giving it up.
            with suppress(InfeasibleError):
                fixed = self.policy.fixed_at(x, holds, risk, probabilities, control)[1]
                found = replace(fixed, status=found.status, method=found.method)
        reasons = [*counterpart.approximations, *([GUARANTEED] if guarantee else [])]
        return self.result(replace(found, x=x), holds, reasons, risk, probabilities)

    def guarantee(self, ball: Divergence | None, q: Floats, control: Control) -> Guarantee | None:
        def minimise(part: Problem, tol: float | None = None) -> Optimum:
            found = self.choose(part).minimise(ball, part.probabilities, control.inner(tol))
            if found.status == "interrupted":
                control.stop()
            return found

        if all(chance.confidence is None for chance in self.problem.chances):
            return None
        return Guarantee(self.policy, q > 0, minimise)

    def _minimise_plain(
        self,
        plain: Problem,
        ball: Divergence | None,
        q: Floats,
        control: Control,
        among: Bools | None,
    ) -> Optimum:
        if not _is_deterministic(plain):
            return self.choose(plain).minimise(ball, q, control, among=among)
        one = replace(plain.subset(np.zeros(1, int)), risk=None, probabilities=np.ones(1))
        found = self.choose(one).minimise(None, np.ones(1), control)
        return replace(
            found, losses=np.repeat(found.losses, len(q)), weights=q, terms=np.empty((0, len(q)))
        )

    def _first_decision(
        self, ball: Divergence | None, q: Floats, control: Control
    ) -> ChanceOptimum | None:
        logger.info("taking a first decision from the CVaR approximation")
        chances = [replace(chance, method="cvar") for chance in self.problem.chances]
        safe = ChanceOptimizer(replace(self.problem, chances=chances), self.choose)
        with suppress(InfeasibleError, TimeLimitError, UnboundedError, UnsupportedError):
            return safe.minimise(ball, q, control.inner(share=_FIRST_DECISION_SHARE))
        return None

    def _best_passing(
        self, guarantee: Guarantee, ball: Divergence | None, q: Floats, control: Control
    ) -> ChanceOptimum:
        """All that pass are safe at once, so any of them may be picked."""
        for x, holds in reversed(guarantee.passing(control)):
            levels = [1 - chance.probability for chance in self.problem.chances]
            if (~holds @ q <= np.array(levels) + ROUNDING).all():
                with suppress(InfeasibleError):
                    found = self.policy.fixed_at(x, holds, ball, q, control)[1]
                    return self.result(found, holds, [GUARANTEED], ball, q)
        raise guarantee.failure()

    def result(
        self, found: Optimum, holds: Bools, reasons: list[str], ball: Divergence | None, q: Floats
    ) -> ChanceOptimum:
        """An optimum of a counterpart, in the terms of the original problem."""
        count = len(self.problem.expectations)
        found = replace(
            found, terms=found.terms[:count], multipliers=found.multipliers[:count], point=None
        )
        if reasons:  # a safe counterpart's bound says nothing about the true optimum
            is_done = found.status in ("optimal", "locally_optimal")
            status = "safe_bound" if is_done else found.status
            found = replace(found, bound=-math.inf, gap=math.inf, status=status)
        return ChanceOptimum(
            **{field.name: getattr(found, field.name) for field in fields(Optimum)},
            holds=holds,
            supports=supports_of(self.policy.rows),
            approximations=reasons,
            task=(ball, q),
        )

    def infeasible(self, counterpart: ChanceCounterpart) -> Exception:
        """Names the chance constraints, unless the model is infeasible without them."""
        problem = self.problem
        free = self.policy.rows.enforcing(np.zeros((len(problem.chances), problem.size), bool))
        with suppress(UnboundedError, TimeLimitError):
            try:
                self.choose(free).minimise(None, problem.probabilities, Control.within(5.0, 1.0))
            except InfeasibleError as own:
                return own
        names = ", ".join(f"'{chance.name}'" for chance in problem.chances[:5])
        if counterpart.approximations:
            return UnsupportedError(
                f"No decision is known to be safe: {counterpart.approximations[0]}, and then none "
                "is feasible. Use method='exact', a smaller set, or a lower probability."
            )
        error = InfeasibleError(
            f"No decision meets {names} often enough: it has to hold in "
            f"{1 - counterpart.alphas[0]:.1%} of the samples. Lower the probability, use a smaller "
            "set, or relax the constraints that limit the decision."
        )
        error.rows = [chance.name for chance in problem.chances]
        return error

    def evaluate(
        self, x: Floats, control: Control, multipliers: Floats | None = None
    ) -> ScenarioValues:
        return self.policy.optimizer(self.policy.holds(x, control)).evaluate(
            x, control, multipliers
        )

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        if isinstance(optimum, ChanceOptimum):
            return self.recourse_at(optimum.x, optimum.holds, *optimum.task, control)
        holds = self.policy.holds(optimum.x, control)
        return self.recourse_at(optimum.x, holds, None, self.problem.probabilities, control)

    def recourse_at(
        self, x: Floats, holds: Bools, ball: RiskMeasure | None, q: Floats, control: Control
    ) -> list[Floats]:
        """The best recourse that meets the constraints where `holds` says so."""
        problem, policy = self.problem, self.policy
        optimizer, plain = None, Optimum.at(x, q)
        if problem.expectations or problem.nominal:
            optimizer, plain = policy.fixed_at(x, holds, ball, q, control)
        found = (optimizer or policy.optimizer(holds)).recourse(plain, control)
        members = (
            s for template in policy.plain(holds).templates for s in template.members.tolist()
        )
        by_sample = dict(zip(members, (row for values in found for row in values), strict=True))
        return [np.array([by_sample[s] for s in t.members.tolist()]) for t in problem.templates]


def _is_deterministic(problem: Problem) -> bool:
    """Whether all that differed between the samples was in the chance constraints."""
    first, *others = problem.templates
    params = {id(column.param) for column in first.columns}
    return not (
        others or first.variables or first.rows or problem.expectations
    ) and params.isdisjoint(map(id, leaves_in([first.outcome])))


def supports_of(rows: ChanceRows) -> list[int]:
    """A separable side rests on one sample. Otherwise each decision that the rows hold may."""
    column_of = columns_of_decisions(rows.problem)

    def decisions_in(lists: list[list[Row]]) -> int:
        leaves = leaves_in(row.expr for own in lists for row in own)
        return len({column_of[id(leaf)] for leaf in leaves if id(leaf) in column_of})

    return [
        len(own.places)
        if own.is_separable
        else decisions_in(own.rows + rows.hard if own.has_recourse else own.rows)
        for own in rows.chances
    ]
