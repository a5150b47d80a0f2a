"""One compiled problem, solved again and again under other probabilities."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import Optimum
from pyomo_dro.errors import SolverError, UnsupportedError
from pyomo_dro.expressions.walker import degree_of
from pyomo_dro.inference.arguments import SampleData
from pyomo_dro.inference.means.bounds import sampling_error, supported
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.scenarios.convexity import has_integer_recourse, has_integers
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.scenarios.risk import with_threshold
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbations import Perturbation, Wasserstein
from pyomo_dro.solvers.call import SolverChoice
from pyomo_dro.solvers.load import check_defined_means

ROUGH = 0.01  # standard errors: how well a solve that only feeds a statistic must be done
# A problem is costly from this many variables in one scenario, and in all of them together. It gets
# fewer and looser solves, whose gaps widen the interval: COARSE standard errors, or the caller's
# `tol` up to COARSEST.
WIDE, LARGE = 64, 5000
COARSE, COARSEST = 0.25, 2.0
# Times `tol`, for the halves of a costly problem. At `tol` itself, one half of a unit commitment
# took six times as long as the whole.
LOOSER = 2
ROUNDING = 1e-14  # of a loss that never varies
FINEST = 1e-9  # relative differences below this are the solvers' rounding
LEAST_WEIGHT = 1e-3  # of the largest, so that a solver's tolerance of 1e-9 still binds to 1e-6


class Fit(NamedTuple):
    """The optimum under `weights`.

    `losses` is the slope of the optimal value in the weights: the decision's losses, plus the
    expectation constraints at their prices.
    """

    x: Floats
    value: float
    losses: Floats
    weights: Floats
    terms: Floats
    prices: Floats = np.empty(0)  # of the expectations
    gap: float = 0.0  # by how much `value` may exceed the optimum, if a bound is known

    @property
    def levels(self) -> Floats:
        """The mean of each expectation's terms."""
        used = self.weights > 0
        return self.terms[:, used] @ self.weights[used]


class Fitter:
    """Solves the sample average at once, and then whatever it is asked.

    With a `baseline`, every loss is measured from that scenario's entry.
    """

    def __init__(self, solver: ProblemSolver, baseline: Floats | None = None) -> None:
        if solver.problem.chances:
            raise UnsupportedError(
                f"The chance constraint '{solver.problem.chances[0].name}' makes the optimum jump "
                "with the weights, which this call cannot allow for. Use dro.confidence_interval, "
                "or judge a decision with dro.evaluate."
            )
        self.solver, self.problem, self.q = solver, solver.problem, solver.problem.probabilities
        # `tol` is for a value that is reported, and `rough` for every other solve.
        self.tol = self.rough = solver.control.tol
        self.baseline = np.zeros(len(self.q)) if baseline is None else baseline
        self.is_costly = is_costly(self.problem)
        self.statuses: set[str] = set()
        self.average = self.fit(self.q, self.tol, None)

        error = sampling_error(self.problem, self.average.losses)
        # The size against which the optimizer measures its gap, whatever the weights.
        self.scale = abs(self.average.value + float(self.q @ self.baseline)) + 3 * error
        if error > ROUNDING * self.scale:
            shares = (COARSE, COARSEST) if self.is_costly else (ROUGH, ROUGH)
            rough, loosest = (max(share * error / self.scale, FINEST) for share in shares)
            if loosest < self.tol:  # a large constant in the objective would hide the noise
                self.tol = self.rough = loosest
                self.average = self.fit(self.q, self.tol, self.average)
            self.rough = max(rough, self.tol * (LOOSER if self.is_costly else 1))

    def fit(self, weights: Floats, tol: float, near: Fit | None, among: Bools | None = None) -> Fit:
        """The best decision for these weights. Outside `among`, a loss may be infinite."""
        optimum = self.minimise(None, weights, tol, near, among)
        is_priced = self.problem.expectations and not self.is_unpriced
        losses = self._lagrangian(optimum) if is_priced else optimum.losses
        value = optimum.value - float(weights @ self.baseline)
        gap = max(optimum.value - optimum.bound, 0.0) if np.isfinite(optimum.bound) else 0.0
        return Fit(
            optimum.x,
            value,
            losses - self.baseline,
            weights,
            optimum.terms,
            optimum.multipliers,
            gap,
        )

    def at_prices(self, fit: Fit, prices: Floats) -> Fit:
        """The Lagrangian of this decision at other prices."""
        if np.array_equal(prices, fit.prices):
            return fit
        at = self.solver.evaluate(fit.x, prices)
        excess = np.where(np.isfinite(at.losses), at.terms, 0.0) - self.limits(prices)[:, None]
        losses = at.losses + prices @ excess - self.baseline
        return fit._replace(losses=losses, terms=at.terms, prices=prices)

    def limits(self, prices: Floats) -> Floats:
        """The side of each expectation that its price belongs to; 0 if it has no price."""
        lower, upper = np.array([(e.lower, e.upper) for e in self.problem.expectations]).T
        return np.select([prices > 0, prices < 0], [upper, lower])

    def minimise(
        self,
        ball: Divergence | None,
        weights: Floats,
        tol: float,
        near: Fit | None,
        among: Bools | None = None,
    ) -> Optimum:
        """A stall counts as optimal within the gap asked for, and serves within the rough one."""
        asked, start = self.solver.control.tol, near.x if near else None
        optimum = self.solver.minimise(ball, weights, tol, max(asked, self.rough), start, among)
        if optimum.status == "stalled" and optimum.gap <= asked:
            optimum = replace(optimum, status="optimal")
        self.statuses.add(optimum.status)
        return optimum

    def _lagrangian(self, optimum: Optimum) -> Floats:
        """Each scenario's loss plus its priced terms, shifted so that the mean is the optimum."""
        prices, losses = optimum.multipliers, optimum.losses
        if len(prices) != len(optimum.terms) or not np.isfinite(prices).all():
            raise SolverError(
                "The solver returned no duals for the expectation constraints, and an interval "
                "needs them. Leave solver= out, or pass one that gives duals."
            )
        if prices.any():
            # By duality, recourse that had a weight is already the best at these prices.
            is_settled = optimum.weights.min() > LEAST_WEIGHT * optimum.weights.max()
            at = optimum if is_settled else self.solver.evaluate(optimum.x, prices)
            losses = at.losses + prices @ np.where(np.isfinite(at.losses), at.terms, 0.0)
        return losses + (optimum.value - np.dot(*supported(losses, optimum.weights)))

    @cached_property
    def has_integers(self) -> bool:
        return has_integers(self.problem)

    @cached_property
    def has_integer_recourse(self) -> bool:
        return has_integer_recourse(self.problem)

    @property
    def is_unpriced(self) -> bool:
        """Whether there are expectation constraints, and integers that leave them no prices."""
        return bool(self.problem.expectations) and self.has_integers

    @property
    def caveats(self) -> tuple[str, ...]:
        """What a result that rests on the solves so far has to say about them."""
        notes = []
        if "locally_optimal" in self.statuses:
            notes.append(
                "The model is not known to be convex, so the optima here are local ones. The true "
                "optimum may be better."
            )
        if "stalled" in self.statuses:
            notes.append("Some solves stalled, each well within a standard error.")
        if self.is_unpriced:
            notes.append(
                "With integer variables the expectation constraints have no exact prices, so the "
                "ends come from solves with looser and with tighter limits."
            )
        if self.problem.nominal:
            notes.append(
                "The constraints in nominal= tie the samples together, which the calibration does "
                "not allow for."
            )
        return tuple(notes)


def is_costly(problem: Problem) -> bool:
    """By size and not by the clock, so that the same data give the same result."""
    recourse = max((len(each.variables) for each in problem.templates), default=0)
    width = len(problem.decisions) + recourse
    outcomes = (each.outcome for each in problem.templates if each.variables)
    return width * problem.size > LARGE and (width > WIDE or degree_of(outcomes) > 1)


class Subject(NamedTuple):
    """The problem whose optimum is in question, and the applied perturbation that shapes it."""

    solver: ProblemSolver
    perturbation: Perturbation | None = None
    exact: bool = True  # or else a safe bound on the perturbed problem


def subject_of(
    model: Model, choice: SolverChoice, control: Control, samples: SampleData | None = None
) -> Subject:
    solver = ProblemSolver(describe(model, samples), choice, control)
    check_defined_means(solver.problem, choice, control)
    applied = record_of(model).applied
    perturbation = None if applied is None else applied.perturbation
    if perturbation is None:
        return Subject(solver.on(with_threshold(solver.problem)))
    if solver.problem.chances:
        raise UnsupportedError(
            f"The chance constraint '{solver.problem.chances[0].name}' has no interval under a "
            "perturbation. Ask about the model before the transformation."
        )
    # A Wasserstein ball surrounds any distribution, and its dual prices each sample alone.
    if perturbation.couples_samples and not isinstance(perturbation, Wasserstein):
        raise UnsupportedError(
            f"{perturbation!r} shares one budget among these very samples, so the perturbed "
            "problem has no true optimum to estimate. Ask about the model before the "
            "transformation, or judge its decision on new samples with dro.evaluate."
        )
    from pyomo_dro.transforms.perturbation import rewrite

    rewritten = rewrite(solver.problem, perturbation, polyhedral=True)
    if rewritten.problem.size > solver.problem.size:  # a CVaR has split the samples by nested set
        rewritten = rewrite(with_threshold(rewritten.original), perturbation, polyhedral=True)
    solver = solver.on(with_threshold(rewritten.problem))
    return Subject(solver, rewritten.perturbation, rewritten.exact)
