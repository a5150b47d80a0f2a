"""A given decision's loss in every scenario, with the best recourse."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.interfaces import ScenarioValues
from pyomo_dro.errors import InfeasibleError, UnboundedError
from pyomo_dro.inference.means.bounds import supported
from pyomo_dro.inference.scoring.decisions import decision_vector
from pyomo_dro.inference.scoring.tied_recourse import Score, TiedRecourse, with_objective
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.scenarios.builder.limits import with_written_limits
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.divergences import CVaR
from pyomo_dro.sets.mean_bounds import spread
from pyomo_dro.sets.risk import Risk
from pyomo_dro.solvers.answers.solved import SolvedModel
from pyomo_dro.solvers.chance.optimizer import ChanceOptimizer


class Summary(NamedTuple):
    """Of the losses where the decision has feasible recourse; NaN if it has none."""

    mean: float  # with a declared risk, its blend of the mean and the CVaR
    std: float
    cvar: float
    infeasible: float  # the probability of the other scenarios


def summarise(losses: Floats, weights: Floats, tail: float, risk: Risk | None = None) -> Summary:
    feasible, infeasible = np.isfinite(losses), 0.0
    if not feasible.all():
        if not weights[feasible].any():
            return Summary(math.nan, math.nan, math.nan, 1.0)
        infeasible = float(weights[~feasible].sum())
        losses, weights = supported(losses, weights * feasible / weights[feasible].sum())
    cvar = CVaR(tail).worst(losses, weights).value
    scores = losses if risk is None else risk.scores(losses, weights)
    return Summary(float(weights @ scores), spread(losses, weights), cvar, infeasible)


def no_recourse(problem: Problem) -> Score:
    unknown = np.full((4, len(problem.expectations)), math.nan)
    losses = np.full(problem.size, math.inf)
    holds = np.zeros((len(problem.chances), problem.size), bool)
    return Score(losses, losses, unknown[0], unknown[1], unknown[2:], holds)


class Scorer:
    """Scores any number of decisions. Scenarios that stand alone are compiled once.

    A builder's expectations get their levels as it wrote them, or without `restate` as they are in
    the solver's problem.
    """

    def __init__(self, solver: ProblemSolver, *, restate: bool = True) -> None:
        self.problem = with_written_limits(solver.problem) if restate else solver.problem
        self.solver = solver.on(self.problem)

    @cached_property
    def holds_recourse(self) -> Bools:
        return self.problem.terms_with_recourse()

    def score_named(
        self, named: Mapping[str, float], declared: Problem, *, priced: bool = False
    ) -> Score:
        """`declared` is the problem on the model's own samples.

        A builder may turn data that all the new samples share into a first-stage limit. A decision
        that breaks only such a limit has no recourse in them, and is not itself invalid.
        """
        try:
            x = decision_vector(self.problem, named)
        except InfeasibleError:
            decision_vector(declared, named)
            return no_recourse(self.problem)
        return self.score(x, priced=priced)

    def score(self, x: Floats, *, priced: bool = False) -> Score:
        """A declared risk's threshold is chosen on these samples, and is no part of `x`."""
        found, risk = replace(self._score(x, priced), x=x), self.problem.risk
        if risk is None:
            return found
        influence = risk.scores(found.losses, self.problem.probabilities).copy()
        feasible = np.isfinite(found.losses)
        influence[feasible] += found.influence[feasible] - found.losses[feasible]
        return replace(found, influence=influence)

    def _score(self, x: Floats, priced: bool) -> Score:
        problem = self.problem
        if problem.chances and isinstance(chances := self.solver.optimizer, ChanceOptimizer):
            holds = chances.policy.holds(x, self.solver.control)
            plain = Scorer(self.solver.on(chances.policy.plain(holds)), restate=False)
            return replace(plain._score(x, priced), holds=holds)
        is_tied = bool(problem.nominal) or self.holds_recourse.any()
        try:
            alone, is_cheapest = self.solver.evaluate(x), True
        except UnboundedError:
            if not is_tied:
                raise
            # Only a constraint across scenarios bounds the recourse.
            any_recourse = with_objective(problem, 0.0, lambda _: 0.0)
            alone, is_cheapest = self.solver.on(any_recourse).evaluate(x), False
        if not problem.expectations and not is_tied:
            return Score(alone.losses, alone.losses, np.empty(0), np.empty(0), np.empty((2, 0)))

        feasible = np.isfinite(alone.losses)
        if not problem.probabilities[feasible].any():
            return no_recourse(problem)
        part = problem if feasible.all() else problem.subset(np.flatnonzero(feasible))
        start = ScenarioValues(alone.losses[feasible], alone.terms[:, feasible])
        try:
            found = TiedRecourse(self.solver.on(part), x, self.holds_recourse, start).score(
                is_cheapest and not part.nominal, priced
            )
        except InfeasibleError:
            if not part.nominal:
                raise
            return no_recourse(problem)
        losses, influence = np.full((2, problem.size), math.inf)
        losses[feasible], influence[feasible] = found.losses, found.influence
        terms = np.zeros((len(problem.expectations), problem.size))
        terms[:, feasible] = found.terms
        return replace(found, losses=losses, influence=influence, terms=terms)

    def solved(self, score: Score) -> SolvedModel:
        """What finds the recourse behind a score, when it is asked for."""
        problem = self.problem
        x = np.full(len(problem.decisions), math.nan) if score.x is None else score.x
        terms = np.empty((0, problem.size)) if score.terms is None else score.terms
        found = ScenarioValues(score.losses, terms)
        return SolvedModel(problem, x, self.solver.choice, found, met=score.holds)
