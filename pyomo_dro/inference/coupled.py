"""Both ends when the objective and expectation constraints share the weights (DGN, Appendix E).

The weights move towards the extreme ones for the Lagrangian, with a line search: without the
multipliers, plain alternation stalls.
"""

from __future__ import annotations

import math

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import InfeasibleError, UnboundedError
from pyomo_dro.inference.fitting import Fit, Fitter
from pyomo_dro.inference.search import MOST_STEPS, End, scattered
from pyomo_dro.sets.ball import Divergence

SUFFICIENT = 0.3  # of the gain that the slope promises
HALVINGS = 12


class CoupledSearch:
    def __init__(self, fitter: Fitter, starts: int) -> None:
        self.fitter = fitter
        self.starts = starts

    def highest(self, ball: Divergence) -> End:
        if self.fitter.has_integers:
            # Integers leave no slope to follow, but a decision that is feasible throughout the
            # ball bounds every optimum in it.
            fitter = self.fitter
            try:
                return End(fitter.minimise(ball, fitter.q, fitter.tol).value, "bound")
            except InfeasibleError:
                return End(math.inf, "bound")
        return self._extreme(1, ball)

    def lowest(self, ball: Divergence) -> End:
        return self._extreme(-1, ball)

    def _extreme(self, sign: int, ball: Divergence) -> End:
        average = self.fitter.average
        if ball.is_point:
            return End(average.value, "proven", average)
        try:
            best = self._climb(sign, ball, average)
            for weights in self._starts(ball):
                if start := self._fit(sign, weights, average):
                    best = max(best, self._climb(sign, ball, start), key=lambda f: sign * f.value)
        except (InfeasibleError, UnboundedError):
            return End(sign * math.inf, "proven")
        return End(best.value, "local", best)

    def _starts(self, ball: Divergence) -> list[Floats]:
        """The weights that most tighten or loosen each constraint, and some random ones."""
        q, average = self.fitter.q, self.fitter.average
        rng = np.random.default_rng(0)
        directions = [side * terms for terms in average.terms for side in (1, -1)]
        directions += [scattered(np.ones(len(q)), 2, rng) for _ in range(self.starts // 4)]
        return [ball.worst(direction, q).weights for direction in directions]

    def _climb(self, sign: int, ball: Divergence, fit: Fit) -> Fit:
        fitter = self.fitter
        used = fitter.q > 0
        for _ in range(MOST_STEPS):
            move = ball.worst(sign * fit.losses, fitter.q).weights - fit.weights
            promised = sign * float(move[used] @ fit.losses[used])
            if promised <= 0.1 * fitter.tol * fitter.scale:
                break
            for step in 0.5 ** np.arange(HALVINGS):
                trial = self._fit(sign, fit.weights + step * move, fit)
                if trial and sign * (trial.value - fit.value) >= SUFFICIENT * step * promised:
                    fit = trial
                    break
            else:
                break
        return fit

    def _fit(self, sign: int, weights: Floats, near: Fit) -> Fit | None:
        """None where the value is infinite on the side that this search moves away from."""
        harmless = UnboundedError if sign > 0 else InfeasibleError
        try:
            return self.fitter.fit(weights, self.fitter.tol, near.x)
        except harmless:
            return None
