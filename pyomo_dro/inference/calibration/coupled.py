"""Both ends when the objective and expectation constraints share the weights (DGN, Appendix E).

The weights move towards the extreme ones for the Lagrangian, with a line search: without the
multipliers, plain alternation stalls.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import InfeasibleError, UnboundedError
from pyomo_dro.inference.calibration.extreme_optima import MOST_STEPS, End, scattered
from pyomo_dro.inference.fitting import Fit, Fitter
from pyomo_dro.inference.means.bounds import supported
from pyomo_dro.inference.solving import StalledError
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.mean_bounds import spread

SUFFICIENT = 0.3  # Armijo's condition: this share of the gain that the slope promises
HALVINGS = 5  # of the step, in one line search
RIDGE_STEPS = 60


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
                return End(
                    fitter.minimise(ball, fitter.q, fitter.tol, fitter.average).value, "bound"
                )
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
            for direction in self._directions(sign):
                if start := self._fit(
                    sign, ball.worst(direction, average.weights).weights, average
                ):
                    best = max(best, self._climb(sign, ball, start), key=lambda f: sign * f.value)
            if sign > 0:
                best = self._follow_ridge(ball, best)
        except (InfeasibleError, UnboundedError):
            return End(sign * math.inf, "proven")
        return End(best.value, "local", best)

    def _directions(self, sign: int) -> Iterator[Floats]:
        """What the starts lean towards: each side of each constraint, and far-off decisions."""
        fitter, rng = self.fitter, np.random.default_rng(0)
        for terms, each in zip(fitter.average.terms, fitter.problem.expectations, strict=True):
            # Without prices nothing climbs back from the side that tightens a limit.
            if math.isfinite(each.lower) or not fitter.is_unpriced:
                yield terms
            if math.isfinite(each.upper) or not fitter.is_unpriced:
                yield -terms
        # The greatest value has few local optima, and the least has many.
        for k in range(self.starts // 4 if sign > 0 else self.starts):
            weights = scattered(fitter.q, (4, 2)[k % 2], rng)
            try:
                yield sign * fitter.fit(weights, fitter.rough, fitter.average).losses
            except (InfeasibleError, StalledError, UnboundedError):
                yield weights

    def _follow_ridge(self, ball: Divergence, best: Fit) -> Fit:
        """Where two decisions tie, neither one's slope leads uphill, but a mix of the two does."""
        from scipy.optimize import minimize

        fitter, q = self.fitter, self.fitter.q
        unit = spread(*supported(best.losses, q)) or 1.0
        slopes, shares = (best.losses[None] - best.value) / unit, np.ones(1)
        level = best.value

        def mixed(shares: Floats, slopes: Floats) -> tuple[float, Floats]:
            extreme = ball.worst(shares @ slopes, q)
            return extreme.value, slopes @ extreme.weights

        whole = {"type": "eq", "fun": lambda shares: shares.sum() - 1, "jac": np.ones_like}
        for _ in range(RIDGE_STEPS):
            options = {"bounds": [(0, 1)] * len(shares), "constraints": whole, "tol": 1e-12}
            shares = minimize(mixed, shares, (slopes,), "SLSQP", jac=True, **options).x
            top = ball.worst(shares @ slopes, q)
            if level + unit * top.value <= best.value + fitter.tol * fitter.scale:
                break
            if not (trial := self._fit(1, top.weights, best)):
                break
            best = max(best, trial, key=lambda fit: fit.value)
            slopes = np.vstack([slopes, (trial.losses - level) / unit])
            shares = np.append(shares, 0.0)
        return best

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
            return self.fitter.fit(weights, self.fitter.tol, near)
        except harmless:
            return None
