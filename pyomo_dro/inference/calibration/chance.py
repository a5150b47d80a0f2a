"""The ends of an interval for the optimal value under chance constraints.

The true optimum fails in Binomial(n, alpha) samples at most, so the sample problem that allows an
upper quantile of that many failures bounds it from below (Luedtke and Ahmed, 2008). The loss of any
decision that is shown to meet the constraints bounds it from above. Where the loss differs between
samples, half of each end's risk goes to its mean.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from scipy.special import bdtr

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import InfeasibleError, UnboundedError, UnsupportedError
from pyomo_dro.inference.fitting import Fit
from pyomo_dro.inference.means.bounds import calibrate
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.solvers.chance.counterparts import counterpart_under
from pyomo_dro.solvers.chance.guarantee import TooFewSamples
from pyomo_dro.solvers.chance.optimizer import ChanceOptimizer

_BOUND_TOL = 1e-3  # the lower end takes a solve's proven bound, so any gap only widens it


class ChanceEnds:
    """Everything is a loss. Each end misses with a probability of at most its `tail`."""

    def __init__(self, solver: ProblemSolver, block_length: int | None) -> None:
        # A declared risk's threshold has no bounds, so as a variable it would leave no big M.
        problem = self.problem = solver.problem.implicit or solver.problem
        if problem.expectations or problem.nominal:
            raise UnsupportedError(
                f"An interval cannot allow for the chance constraint '{problem.chances[0].name}' "
                "together with constraints that tie the samples. Judge a decision on new samples "
                "with dro.evaluate."
            )
        self.solver, q = solver, problem.probabilities
        plain = [replace(chance, confidence=None) for chance in problem.chances]
        found = solver.on(replace(problem, chances=plain)).minimise(None, q, solver.control.tol)
        self.average = Fit(found.x, found.value, self._scores(found.losses, q), q, found.terms)
        self.calibration = calibrate(problem, block_length, found.losses)
        has_recourse = any(template.variables for template in problem.templates)
        self.is_random = has_recourse or np.ptp(found.losses) > 1e-9 * abs(found.value)
        self._uppers: dict[float, tuple[float, tuple[str, ...]]] = {}

    def _scores(self, losses: Floats, q: Floats) -> Floats:
        """What the objective is the mean of."""
        return losses if self.problem.risk is None else self.problem.risk.scores(losses, q)

    def lower(self, tail: float) -> float:
        problem, q = self.problem, self.problem.probabilities
        if problem.sample_size is None:
            return -math.inf
        tail /= 1 + self.is_random
        size = max(int(problem.sample_size / self.calibration.block_length), 1)
        chances = []
        for chance in problem.chances:
            levels = bdtr(np.arange(size + 1), size, 1 - chance.probability)
            share = (levels < 1 - tail / len(problem.chances)).sum() / size
            if share >= 1:
                return -math.inf
            chances.append(replace(chance, probability=1 - share, confidence=None, method="exact"))
        try:
            found = self.solver.on(replace(problem, chances=chances)).minimise(None, q, _BOUND_TOL)
        except UnboundedError:
            return -math.inf
        if not self.is_random:
            return found.bound
        scores = self._scores(found.losses, q)
        return found.bound - found.value + self.calibration.lower(scores, q, tail)

    def upper(self, tail: float) -> float:
        return self._upper(tail)[0]

    def notes(self, tail: float) -> tuple[str, ...]:
        return (
            "With chance constraints, the optimistic end lets more samples fail, and the "
            "pessimistic end is the value of a decision that is shown to meet them.",
            *self._upper(tail)[1],
        )

    def _upper(self, tail: float) -> tuple[float, tuple[str, ...]]:
        if tail not in self._uppers:
            try:
                self._uppers[tail] = self._guaranteed(tail / (1 + self.is_random)), ()
            except (InfeasibleError, TooFewSamples, UnsupportedError) as error:
                cause = str(error).partition(". ")[0].rstrip(".")
                if isinstance(error, TooFewSamples):
                    cause = error.reason
                self._uppers[tail] = math.inf, (f"The pessimistic end is infinite. {cause}.",)
        return self._uppers[tail]

    def _guaranteed(self, tail: float) -> float:
        chances = [replace(x, confidence=1 - tail) for x in self.problem.chances]
        problem = replace(self.problem, chances=chances)
        if (step := self.calibration.block_length) > 1:  # the test needs independent samples
            problem = problem.subset(np.arange(0, problem.size, step))
        solver, q, tol = self.solver.on(problem), problem.probabilities, self.solver.control.tol
        if not self.is_random:
            return solver.minimise(None, q, tol).value
        losses = self._held_out_losses(solver, problem)
        calibration = replace(self.calibration, size=len(losses), block_length=1)
        q = np.full(len(losses), 1 / len(losses))
        return calibration.upper(self._scores(losses, q), q, tail, refitted=True)

    def _held_out_losses(self, solver: ProblemSolver, problem: Problem) -> Floats:
        """A guaranteed decision's losses, in samples whose losses did not choose it."""
        optimizer, q, control = solver.optimizer, problem.probabilities, solver.control
        assert isinstance(optimizer, ChanceOptimizer)
        guarantee = optimizer.guarantee(None, q, control)
        assert guarantee is not None
        if not guarantee.has_boxes:
            return solver.minimise(None, q, control.tol).losses[guarantee.testing]
        plain = counterpart_under(optimizer, None, None, control).write()
        is_fitted = np.random.default_rng(0).permutation(len(q)) < len(q) // 2
        weights = q * is_fitted / q[is_fitted].sum()
        return solver.on(plain).minimise(None, weights, control.tol).losses[~is_fitted & (q > 0)]
