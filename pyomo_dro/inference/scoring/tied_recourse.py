"""A given decision's recourse, where constraints on expectations tie the scenarios together.

It is chosen by three aims, each within what the one before leaves open: the least violation, the
least expected loss, and no use of an allowance that saves nothing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pyomo.environ as pyo

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import logger
from pyomo_dro.engine.interfaces import Optimum, ScenarioValues
from pyomo_dro.errors import InfeasibleError, SolverError, UnboundedError, UnsupportedError
from pyomo_dro.inference.scoring.decisions import NOISE, SLACK
from pyomo_dro.inference.solving import DEFAULT_TOL, ProblemSolver
from pyomo_dro.scenarios.convexity import has_integer_recourse
from pyomo_dro.scenarios.problem import Expression, Problem, Row, Template, with_column
from pyomo_dro.sets.mean_bounds import spread

# A limit at the very edge of what the recourse can reach may look infeasible to a solver. These are
# tried in turn as the room beyond it, relative to the size of the terms.
ROOMS = (1e-10, 1e-8, 1e-6)
# A margin may be endless, and SCIP then never returns. So a solver that the user chose keeps the
# recourse within this many times the largest number in sight.
BOX = 1e6


@dataclass(frozen=True)
class Score:
    """From `levels` on: for each expectation, over the scenarios with feasible recourse."""

    losses: Floats
    # What each scenario adds to the mean loss, with the allowance that it uses up at its price.
    # Intervals rest on this. Without prices or a declared risk, it is just `losses`.
    influence: Floats
    levels: Floats  # the left-hand sides, under the recourse behind `losses`
    sizes: Floats  # the mean magnitude of the terms
    # How far the lower limit (row 0) or the upper one (row 1) could be tightened, with the other
    # constraints kept. Negative where it is broken.
    slack: Floats
    holds: Bools | None = None  # chance constraints x scenarios
    x: Floats | None = None  # the decision, if it meets the first stage
    terms: Floats | None = None  # expectations x scenarios, under the recourse behind `losses`

    @property
    def margins(self) -> Floats:
        return self.slack.min(axis=0)

    @property
    def violations(self) -> Floats:
        """Relative to the size of the terms."""
        excess = np.where(self.margins < 0, -self.margins, 0.0)
        return excess / np.where(excess > 0, self.sizes + excess, 1.0)


@dataclass(frozen=True)
class _PricedEvaluation(ScenarioValues):
    prices: Floats  # of the expectations


class TiedRecourse:
    """The recourse for one decision, in scenarios that are each feasible alone."""

    def __init__(
        self, solver: ProblemSolver, x: Floats, movable: Bools, alone: ScenarioValues
    ) -> None:
        self.solver, self.x, self.movable, self.alone = solver, x, movable, alone
        problem = solver.problem
        self.problem = problem.held_at(x)
        self.q = problem.probabilities
        self.limits = np.reshape([(e.lower, e.upper) for e in problem.expectations], (-1, 2)).T
        # What makes the violations of different constraints comparable.
        stated = np.where(np.isfinite(self.limits), np.abs(self.limits), 0.0).max(axis=0)
        seen = np.abs(alone.terms) @ self.q
        self.units = np.where(stated > 0, stated, np.where(seen > NOISE, seen, 1.0))

    def score(self, alone_is_cheapest: bool, priced: bool) -> Score:
        found, limits, influence = self.alone, self.limits, self.alone.losses
        if not alone_is_cheapest or self._excess(found)[self.movable].any():
            found, limits = self._cheapest_of_least_violating()
            influence = found.losses
            # Under a violation no allowance is left to share.
            if priced and not self._excess(found)[self.movable].any():
                deviations = found.terms - (found.terms @ self.q)[:, None]
                influence = influence + self._prices(found, limits) @ deviations
        found = self._without_waste(found)

        levels, excess = found.terms @ self.q, self._excess(found)
        slack = np.array([levels - self.limits[0], self.limits[1] - levels])
        for side, k in np.argwhere(np.isfinite(slack) & self.movable & (excess == 0)):
            reach = self._reach(k, 2 * side - 1, limits)
            slack[side, k] = max(slack[side, k], (2 * side - 1) * (self.limits[side, k] - reach))
        slack = np.where(excess > 0, slack, np.maximum(slack, 0.0))
        sizes = np.abs(found.terms) @ self.q
        return Score(found.losses, influence, levels, sizes, slack, terms=found.terms)

    def _prices(self, found: _PricedEvaluation, limits: Floats) -> Floats:
        """The duals. Without them, the saving from a standard error more of each allowance."""
        if np.isfinite(found.prices).all() and not has_integer_recourse(self.problem):
            return found.prices
        prices = np.zeros(len(found.prices))
        for k in np.flatnonzero(self.movable):
            terms = found.terms[k]
            side = int(np.abs(limits[:, k] - terms @ self.q).argmin())
            # Integers need room for at least one more scenario.
            error = spread(terms, self.q) * math.sqrt(self.q @ self.q)
            if step := (2 * side - 1) * max(error, float(np.ptp(terms) * self.q.max())):
                wider = limits.copy()
                wider[side, k] += step
                eased = self._solve(self.problem, wider)
                used = (eased.terms[k] - terms) @ self.q
                saving = (found.losses - eased.losses) @ self.q
                prices[k] = saving / used if used / step > 0.5 else saving / step
        return prices

    def _excess(self, found: ScenarioValues) -> Floats:
        """By how much each expectation passes its limits, if by more than rounding."""
        levels = found.terms @ self.q
        excess = np.abs(levels - np.clip(levels, *self.limits))
        rounding = SLACK * (np.abs(found.terms) @ self.q) + NOISE * self.units * self.movable
        return np.where(excess > rounding, excess, 0.0)

    def _cheapest_of_least_violating(self) -> tuple[_PricedEvaluation, Floats]:
        """The recourse, and the limits that it was held to."""
        least = self._least_violating()
        levels = least @ self.q
        excess = np.abs(levels - np.clip(levels, *self.limits))
        sizes = np.abs(least) @ self.q + NOISE * self.units
        for room in ROOMS if excess[self.movable].any() else (0.0, *ROOMS):
            limits = self.limits + np.outer([-1, 1], excess + room * sizes)
            try:
                return self._solve(self.problem, limits), limits
            except InfeasibleError:
                logger.info("no recourse was found within %g of the least violation", room)
        raise SolverError(
            "The solver reached the expectation constraints' least violation once, but not again. "
            "Rescale those constraints, or pass another solver in solver=."
        )

    def _least_violating(self) -> Floats:
        """The terms that minimise the sum of the violations, each in its own unit."""
        problem, sides = self.problem, np.argwhere(np.isfinite(self.limits) & self.movable)
        if len(sides) == 1 and not problem.nominal and self.solver.choice is None:
            # Each scenario does its best alone.
            side, k = sides[0]
            with contextlib.suppress(UnboundedError):
                terms = self.alone.terms.copy()
                terms[k] = self._extreme(problem, k, 2 * side - 1, self.limits)
                return terms
        shortfalls = pyo.Var(range(len(sides)), bounds=(0, None), initialize=0.0, name="violation")
        shortfalls.construct()
        signed_units = [float((1 - 2 * side) * self.units[k]) for side, k in sides]
        expectations = list(problem.expectations)
        for k, unit, shortfall in zip(sides[:, 1], signed_units, shortfalls.values(), strict=True):
            first = expectations[k].first + unit * shortfall
            expectations[k] = replace(expectations[k], first=first)
        decisions = [*problem.decisions, *shortfalls.values()]
        elastic = replace(problem, decisions=decisions, expectations=expectations)
        # The constant gives the relative gap a meaning where nothing is violated.
        elastic = with_objective(elastic, 1 + sum(shortfalls.values()), lambda _: 0.0)
        solver = self.solver.on(_limited(elastic, self.limits, self.movable))
        found = solver.minimise(None, self.q, NOISE, stall_gap=DEFAULT_TOL)
        terms = self.alone.terms.copy()
        terms[self.movable] = found.terms
        np.subtract.at(terms, sides[:, 1], (signed_units * found.x[len(self.x) :])[:, None])
        return terms

    def _without_waste(self, found: ScenarioValues) -> ScenarioValues:
        """Among recourse of the same loss in each scenario, the one furthest inside the limits."""
        problem, levels = self.problem, found.terms @ self.q
        signs = np.isfinite(self.limits[1]) * 1.0 - np.isfinite(self.limits[0])
        is_inside = (self.limits[0] < levels) & (levels < self.limits[1])
        prices = signs * self.movable / self.units
        if problem.nominal or not (prices * is_inside).any():
            return found
        capped = with_objective(
            _with_losses_at_most(problem, found.losses + ROOMS[0] * np.abs(found.losses)),
            0.0,
            lambda t: sum(p * term for p, term in zip(prices.tolist(), t.terms, strict=True) if p),
        )
        try:
            tidy = self.solver.on(capped).evaluate(self.x)
        except (SolverError, UnboundedError, UnsupportedError):
            return found  # which is as cheap, and as feasible
        tidy = ScenarioValues(
            found.losses, np.where(np.isfinite(tidy.losses), tidy.terms, found.terms)
        )
        is_better = prices @ (levels - tidy.terms @ self.q) > SLACK
        return tidy if is_better and (self._excess(tidy) <= self._excess(found)).all() else found

    def _reach(self, k: int, sign: int, limits: Floats) -> float:
        """The furthest level of expectation `k` away from its limit on this side."""
        problem, size = self.problem, math.inf
        if self.solver.choice is not None:
            numbers = [self.x, self.units, self.alone.losses, self.alone.terms]
            numbers += [template.data for template in problem.templates]
            size = max(np.abs(a).max(initial=1, where=np.isfinite(a)) for a in numbers)
            problem = _with_recourse_within(problem, BOX * float(size))
        try:
            level = float(self._extreme(problem, k, sign, limits) @ self.q)
        except UnboundedError:
            return -sign * math.inf
        except InfeasibleError:  # the others leave no room at all
            return sign * math.inf
        return -sign * math.inf if -sign * level > math.sqrt(BOX) * size else level

    def _extreme(self, problem: Problem, k: int, sign: int, limits: Floats) -> Floats:
        """The terms that minimise sign x expectation `k`, with the others within `limits`."""
        scale, first = float(sign / self.units[k]), problem.expectations[k].first
        aimed = with_objective(problem, scale * first, lambda template: scale * template.terms[k])
        return self._solve(aimed, limits, without=k).losses / scale

    def _solve(self, problem: Problem, limits: Floats, without: int = -1) -> _PricedEvaluation:
        kept = self.movable & (np.arange(len(self.movable)) != without)
        solver = self.solver.on(_limited(problem, limits, kept))
        found: ScenarioValues | Optimum
        prices = np.zeros(len(kept))
        if problem.nominal or kept.any():
            found = solver.minimise(None, self.q, DEFAULT_TOL, stall_gap=SLACK, start=self.x)
            prices[kept] = found.multipliers
        else:
            found = solver.evaluate(self.x)
        if not np.isfinite(found.losses).all():
            raise SolverError(
                "The solver found a scenario's recourse once, but not again. Rescale the model, or "
                "pass another solver in solver=."
            )
        terms = self.alone.terms.copy()
        terms[kept] = found.terms
        return _PricedEvaluation(found.losses, terms, prices)


def _limited(problem: Problem, limits: Floats, kept: Bools) -> Problem:
    """With these expectations alone, and these limits on them."""
    rows = zip(problem.expectations, *limits.tolist(), strict=True)
    return replace(
        problem,
        expectations=[replace(e, lower=low, upper=up) for e, low, up in compress(rows, kept)],
        templates=[replace(t, terms=list(compress(t.terms, kept))) for t in problem.templates],
    )


def with_objective(
    problem: Problem, cost: Expression, outcome: Callable[[Template], Expression]
) -> Problem:
    """The same constraints, with another objective to minimise."""
    templates = [replace(template, outcome=outcome(template)) for template in problem.templates]
    return replace(problem, sense=1, cost=cost, templates=templates, risk=None)


def _with_recourse_within(problem: Problem, size: float) -> Problem:
    templates = []
    for template in problem.templates:
        rows = [Row(y.name, y >= -size) for y in template.variables if y.lower is None]
        rows += [Row(y.name, y <= size) for y in template.variables if y.upper is None]
        templates.append(replace(template, rows=[*template.rows, *rows]))
    return replace(problem, templates=templates)


def _with_losses_at_most(problem: Problem, caps: Floats) -> Problem:
    templates = []
    for template in problem.templates:
        loss, own = problem.sense * (problem.cost + template.outcome), caps[template.members]
        cap = float(own[0])
        if len(own) > 1:
            template, cap = with_column(template, "loss", own)
        if template.variables and not isinstance(row := loss <= cap, bool | np.bool_):
            template = replace(template, rows=[*template.rows, Row("loss", row)])
        templates.append(template)
    return replace(problem, templates=templates, written_out=False)
