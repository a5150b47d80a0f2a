"""A given decision's loss in every scenario."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pyomo.core.expr.relational_expr import EqualityExpression

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.optimizer import Effort, Evaluation, Optimizer
from pyomo_dro.errors import InfeasibleError, ModelError, OptionError
from pyomo_dro.inference.calibration import spread, supported
from pyomo_dro.inference.fitting import finished
from pyomo_dro.scenarios import values
from pyomo_dro.scenarios.problem import Problem, Row
from pyomo_dro.sets.divergences import CVaR
from pyomo_dro.solvers.choose import optimizer_for

SLACK = 1e-5  # by which a decision may break a constraint, relative to the terms' size


class Summary(NamedTuple):
    """Of the losses where the decision has feasible recourse; NaN if it has none."""

    mean: float
    std: float
    cvar: float
    infeasible: float  # the probability of the other scenarios


def summarise(losses: Floats, weights: Floats, tail: float) -> Summary:
    feasible, infeasible = np.isfinite(losses), 0.0
    if not feasible.all():
        if not weights[feasible].any():
            return Summary(math.nan, math.nan, math.nan, 1.0)
        infeasible = float(weights[~feasible].sum())
        losses, weights = supported(losses, weights * feasible / weights[feasible].sum())
    cvar = CVaR(tail).worst(losses, weights).value
    return Summary(float(weights @ losses), spread(losses, weights), cvar, infeasible)


def expectation_levels(
    problem: Problem, found: Evaluation, weights: Floats
) -> tuple[Floats, Floats]:
    """Each expectation over the feasible scenarios, and its violation over its terms' mean size."""
    used = (weights > 0) & np.isfinite(found.losses)
    if not used.any():
        return np.full(len(found.terms), math.nan), np.zeros(len(found.terms))
    terms, shares = found.terms[:, used], weights[used] / weights[used].sum()
    levels = terms @ shares
    lower, upper = np.reshape([(e.lower, e.upper) for e in problem.expectations], (-1, 2)).T
    excess = np.abs(levels - np.clip(levels, lower, upper))
    sizes = np.abs(terms) @ shares + excess
    violations = excess / np.where(sizes > 0, sizes, 1)
    return levels, np.where(violations > SLACK, violations, 0.0)


class Scorer:
    """Compiles the problem once, for any number of decisions."""

    def __init__(self, problem: Problem, solver: Any) -> None:
        self.problem = problem
        self.solver = solver

    @cached_property
    def optimizer(self) -> Optimizer:
        return optimizer_for(self.problem, self.solver)

    def score(self, x: Floats) -> Evaluation:
        """With the best recourse that meets the constraints across scenarios, if any does."""
        problem = self.problem
        if not problem.expectations and not problem.nominal:
            return self.optimizer.evaluate(x)
        pairs = zip(problem.decisions, x.tolist(), strict=True)
        pins = [Row(variable.name, variable == value) for variable, value in pairs]
        pinned = optimizer_for(replace(problem, rows=pins), self.solver)
        try:
            optimum = finished(pinned.minimise(None, problem.probabilities, Effort(), start=x))
        except InfeasibleError:
            # A small price keeps the recourse from wasting slack that costs it nothing.
            sides = [
                int(e.upper < math.inf) - int(e.lower > -math.inf) for e in problem.expectations
            ]
            return self.optimizer.evaluate(x, SLACK * np.array(sides, dtype=float))
        return Evaluation(optimum.losses, optimum.terms)


def named_values(problem: Problem, decision: Any) -> Mapping[str, Any]:
    """The values in a Solution or a mapping; with neither, those loaded in the model."""
    if decision is None:
        return {variable.name: variable.value for variable in problem.decisions}
    if not isinstance(decision, pd.Series):
        decision = getattr(decision, "decision", decision)
    if not isinstance(decision, Mapping | pd.Series):
        raise OptionError(
            "decision must be a Solution, or a mapping such as {'order[fish]': 12}, not "
            f"{type(decision).__name__}."
        )
    return dict(decision.items())


def decision_vector(problem: Problem, named: Mapping[str, Any]) -> Floats:
    """The first-stage values in the problem's order, once they are seen to be feasible."""
    x = np.empty(len(problem.decisions))
    for k, variable in enumerate(problem.decisions):
        value = named.get(variable.name)
        if value is None and variable.fixed:
            value = variable.value
        if value is None:
            raise ModelError(
                f"First-stage variable '{variable.name}' has no value. Solve the model first, or "
                "pass decision= with a value for each first-stage variable."
            )
        try:
            x[k] = value
        except (TypeError, ValueError):
            x[k] = math.nan
        if not math.isfinite(x[k]):
            raise OptionError(f"The decision gives '{variable.name}' {value!r}. Give a number.")
    if broken := _first_broken(problem, x):
        raise InfeasibleError(f"The decision breaks {broken}. Change it, or solve the model again.")
    return x


def _first_broken(problem: Problem, x: Floats) -> str | None:
    limits = values.bounds_of(problem.decisions, {})
    for variable, value, lower, upper, integer in zip(problem.decisions, x, *limits, strict=True):
        slack = SLACK * max(abs(value), 1)
        if not lower - slack <= value <= upper + slack:
            return f"the bounds of '{variable.name}'"
        if integer and abs(value - round(value)) > SLACK:
            return f"the integrality of '{variable.name}'"
    given = {id(variable): x[k : k + 1] for k, variable in enumerate(problem.decisions)}
    given |= {id(copy): given[id(variable)] for copy, variable in problem.copies}
    size = float(np.abs(x).max(initial=1))
    for row in problem.rows:
        sides = [float(np.squeeze(values.evaluate(side, given))) for side in row.expr.args]
        if isinstance(row.expr, EqualityExpression):
            sides.append(sides[0])
        if any(a - b > SLACK * max(abs(a), abs(b), size) for a, b in pairwise(sides)):
            return f"constraint '{row.name}'"
    return None
