"""Optimizers for a mean-CVaR objective, which has two forms.

In the implicit form the losses are the model's own, and the CVaR is part of the risk measure. That
leaves the recourse as it is, so the engine keeps its closed forms and bunching. In the explicit
form of `with_threshold` the objective is a plain mean, which intervals and Pyomo solvers need.
Each class here offers one form on top of an optimizer of the other.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import Optimizer, Optimum, ScenarioValues
from pyomo_dro.expressions.walker import evaluate
from pyomo_dro.scenarios.first_stage_bounds import decision_by_id
from pyomo_dro.scenarios.problem import Problem, columns_of
from pyomo_dro.scenarios.risk import with_threshold
from pyomo_dro.sets.ball import RiskMeasure
from pyomo_dro.sets.risk import Risk


@dataclass
class ThresholdHidden:
    """The implicit form, by solving the explicit one."""

    problem: Problem
    risk: Risk
    optimizer_for: Callable[[Problem], Optimizer]

    @cached_property
    def plain(self) -> Optimizer:
        return self.optimizer_for(replace(self.problem, risk=None))

    @cached_property
    def explicit(self) -> Optimizer:
        return self.optimizer_for(with_threshold(self.problem))

    @cached_property
    def is_tied(self) -> bool:
        """Whether a scenario's recourse may differ from the best for that scenario alone."""
        return bool(self.problem.nominal) or bool(self.problem.terms_with_recourse().any())

    def minimise(
        self,
        risk: RiskMeasure | None,
        probabilities: Floats,
        control: Control,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        found = self.explicit.minimise(risk, probabilities, control, among=among)
        x, point, last = found.x[:-1], None, control.with_grace()
        if self.is_tied:
            recourse = [values[:, :-1] for values in self.explicit.recourse(found, last)]
            losses = np.where(np.isfinite(found.losses), self._losses(x, recourse), np.inf)
            point = np.concatenate([values.ravel() for values in recourse])
        else:  # below the threshold, a pure CVaR accepts any recourse
            losses = self.plain.evaluate(x, last).losses
        worst = self.risk.under(risk).worst(losses, probabilities)
        return replace(
            found,
            x=x,
            value=worst.value,
            bound=min(found.bound, worst.value),
            losses=losses,
            weights=worst.weights,
            point=point,
        )

    def _losses(self, x: Floats, recourse: list[Floats]) -> Floats:
        problem, losses = self.problem, np.empty(self.problem.size)
        decision = decision_by_id(problem, x)
        for template, values in zip(problem.templates, recourse, strict=True):
            own = dict(zip(map(id, template.variables), values.T, strict=True))
            known = decision | columns_of(template) | own
            losses[template.members] = evaluate(problem.cost + template.outcome, known)
        return problem.sense * losses

    def evaluate(
        self, x: Floats, control: Control, multipliers: Floats | None = None
    ) -> ScenarioValues:
        return self.plain.evaluate(x, control, multipliers)

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        if not self.is_tied or optimum.point is None:
            return self.plain.recourse(replace(optimum, point=None), control)
        return self.problem.recourse_tables(optimum.point)


@dataclass
class ThresholdShown:
    """The explicit form, by solving the implicit one."""

    implicit: Optimizer
    problem: Problem  # in the implicit form
    risk: Risk

    def minimise(
        self,
        risk: RiskMeasure | None,
        probabilities: Floats,
        control: Control,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        start = None if start is None else start[:-1]
        found = self.implicit.minimise(risk, probabilities, control, start=start, among=among)
        threshold, weights, _ = self.risk.under(risk).saddle(found.losses, probabilities)
        if risk is None:  # of the tied thresholds, new samples exceed this one nearest to `tail`
            threshold = self.risk.threshold(found.losses, probabilities, highest=True)
        x = np.append(found.x, self.problem.sense * threshold - self._cost(found.x))
        return replace(
            found, x=x, losses=self.risk.adjusted(found.losses, threshold), weights=weights
        )

    def _cost(self, x: Floats) -> float:
        return float(evaluate(self.problem.cost, decision_by_id(self.problem, x)))

    def _threshold(self, x: Floats) -> float:
        """On the whole loss."""
        return self.problem.sense * (float(x[-1]) + self._cost(x[:-1]))

    def evaluate(
        self, x: Floats, control: Control, multipliers: Floats | None = None
    ) -> ScenarioValues:
        found = self.implicit.evaluate(x[:-1], control, multipliers)
        return replace(found, losses=self.risk.adjusted(found.losses, self._threshold(x)))

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        x = optimum.x[:-1]
        losses = self.implicit.evaluate(x, control).losses
        excess = np.maximum(losses - self._threshold(optimum.x), 0)
        found = self.implicit.recourse(replace(optimum, x=x, losses=losses), control)
        pairs = zip(self.problem.templates, found, strict=True)
        return [np.column_stack([values, excess[t.members]]) for t, values in pairs]
