"""The least and the greatest optimal value over a ball of probabilities: DGN's (4b) and (4a)."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import UnboundedError
from pyomo_dro.inference.fitting import Fit, Fitter
from pyomo_dro.sets.ball import Divergence

Proof: TypeAlias = Literal["proven", "local", "bound"]

MOST_STEPS = 200
SMALL = 30  # samples; up to here every start is followed at the full tolerance


class End(NamedTuple):
    value: float
    proof: Proof
    fit: Fit | None = None  # the decision behind a finite value


def default_starts(count: float) -> int:
    """Local minima draw together as the ball shrinks, so large samples need few starts."""
    return int(np.clip(24 * (20 / count) ** 1.5, 1, 24))


def scattered(weights: Floats, power: float, rng: np.random.Generator) -> Floats:
    """Random weights around these. A power of 1 moves a mean by about one standard error."""
    moved = weights * rng.exponential(size=len(weights)) ** power
    return moved / moved.sum()


class Search:
    """Both ends for a problem without expectation constraints. It keeps the decisions it meets."""

    def __init__(self, fitter: Fitter, starts: int) -> None:
        self.fitter = fitter
        self.starts = starts
        self.known = [fitter.average]
        self.explored = False

    def highest(self, ball: Divergence) -> End:
        """The robust optimum. It equals the greatest value if the problem is convex."""
        fitter = self.fitter
        optimum = fitter.minimise(ball, fitter.q, fitter.tol, fitter.average.x)
        fit = Fit(optimum.x, optimum.value, optimum.losses, optimum.weights, optimum.terms)
        exact = optimum.status == "optimal" and (ball.is_point or not fitter.has_integers)
        return End(optimum.value, "proven" if exact else "bound", fit)

    def lowest(self, ball: Divergence) -> End:
        """Alternate between the decision and the weights. The first call tries many starts."""
        fitter = self.fitter
        run = _Descents(fitter, ball)
        try:
            for fit in self.known:
                run.visit(fit)
            if fitter.problem.decisions and not ball.is_point:
                if not self.explored:
                    self.explored = True
                    self._explore(run)
                run.polish()
        except UnboundedError:  # under weights inside the ball
            return End(-math.inf, "proven")
        self.known.append(run.best)
        settled = not fitter.problem.decisions or ball.is_point
        proven = settled and fitter.statuses == {"optimal"}
        return End(run.best.value, "proven" if proven else "local", run.best)

    def _explore(self, run: _Descents) -> None:
        """Half of the starts lie far apart, and the others close to the best so far."""
        q, rng = self.fitter.q, np.random.default_rng(0)
        run.descend(run.best)
        if self.starts:
            run.start(run.ball.worst(run.best.losses, q).weights)
        for k in range(self.starts - 1):
            if k < self.starts * 0.4:
                run.start(scattered(q, (4, 2)[k % 2], rng))
            else:
                run.start(scattered((run.best.weights * 50 + q) / 51, (1, 1, 0.5)[k % 3], rng))


class _Descents:
    """Runs of the alternation in one ball. Their fits carry a decision's best-case weights."""

    def __init__(self, fitter: Fitter, ball: Divergence) -> None:
        self.fitter = fitter
        self.ball = ball
        self.tol = fitter.tol if fitter.count <= SMALL else fitter.rough
        self.best = fitter.average._replace(value=math.inf)
        self.followed: list[float] = []

    def visit(self, fit: Fit) -> Fit:
        extreme = self.ball.worst(-fit.losses, self.fitter.q)
        fit = fit._replace(value=-extreme.value, weights=extreme.weights)
        if fit.value < self.best.value:
            self.best = fit
        return fit

    def start(self, weights: Floats) -> None:
        try:
            fit = self.fitter.fit(weights, self.fitter.rough, self.best.x)
        except UnboundedError:  # these weights may lie outside the ball, so it proves nothing
            return
        self.descend(self.visit(fit))

    def descend(self, fit: Fit) -> None:
        close = 1e-12 * self.fitter.scale
        # A value met before means a decision met before, whose path is known.
        while len(self.followed) < 10 * MOST_STEPS and not any(
            abs(fit.value - value) <= close for value in self.followed
        ):
            self.followed.append(fit.value)
            before, fit = fit, self._step(fit, self.tol)
            if before.value - fit.value <= self.tol * self.fitter.scale:
                return

    def polish(self) -> None:
        fitter = self.fitter
        if self.tol == fitter.tol and self.best.value in self.followed:
            return
        for _ in range(MOST_STEPS):
            before = self.best.value
            self._step(self.best, fitter.tol)
            if before - self.best.value <= fitter.tol * fitter.scale:
                return

    def _step(self, fit: Fit, tol: float) -> Fit:
        return self.visit(self.fitter.fit(fit.weights, tol, fit.x))
