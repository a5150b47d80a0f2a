"""Mean and CVaR as an objective (Rockafellar and Uryasev, 2000), alone or under a divergence.

With weight w and tail a, the objective is the least over a threshold t of E g(loss, t), where

    g(loss, t) = (1 - w) loss + w (t + max(loss - t, 0) / a).

Under a divergence, E is the worst case over its ball. That is again a highest expected loss over a
set of weights, so a solver that takes any `RiskMeasure` needs no variable for t.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.errors import OptionError
from pyomo_dro.options import number_within
from pyomo_dro.quantiles import quantile
from pyomo_dro.sets.ball import Extreme, RiskMeasure

_THRESHOLD_TOL = 1e-12  # as a share of the distance between two neighbouring losses
_MASS_TOL = 1e-12  # relative: the rounding in a sum of probabilities
_LEAST_SLOPE = 1e-10  # keeps the losses below the threshold in order, where a pure CVaR ties them
_GUESSES = 5  # trials at the last weights' value at risk, before bisection; four usually settle it

Ball = TypeVar("Ball", bound=RiskMeasure | None)


@dataclass(frozen=True)
class Risk:
    """(1 - weight) times the mean, plus `weight` times the mean of the worst `tail` share."""

    tail: float
    weight: float

    def __post_init__(self) -> None:
        for name in ("tail", "weight"):
            object.__setattr__(self, name, number_within(getattr(self, name), name, 0, 1))
        if not self.tail:
            raise OptionError("tail must be above 0: it is a share, such as 0.05 for the worst 5%.")

    def __str__(self) -> str:
        cvar = f"CVaR of the worst {100 * self.tail:g}%"
        return cvar if self.weight == 1 else f"{1 - self.weight:g} mean + {self.weight:g} {cvar}"

    @property
    def is_neutral(self) -> bool:
        return self.weight == 0 or self.tail == 1

    @property
    def slopes(self) -> tuple[float, float]:
        """Of g in the loss, below the threshold and above it."""
        return 1 - self.weight, 1 - self.weight + self.weight / self.tail

    def under(self, ball: RiskMeasure | None) -> RobustRisk:
        return RobustRisk(self, ball)

    def adjusted(self, losses: Floats, threshold: float) -> Floats:
        """g at each loss. An infinite loss stays infinite."""
        below, above = self.slopes
        excess = losses - threshold
        return threshold + above * np.maximum(excess, 0) + below * np.minimum(excess, 0)

    def threshold(self, losses: Floats, probabilities: Floats, *, highest: bool = False) -> float:
        """The value at risk: the least loss that is exceeded with probability at most `tail`.

        If the tail is a whole number of samples, every threshold up to the next loss is as good,
        and `highest` gives that one.
        """
        used = probabilities > 0
        mass = self.tail * (1 - _MASS_TOL if highest else 1 + _MASS_TOL)
        return float(quantile(losses[used], probabilities[used], mass, slack=0.0))

    def scores(self, losses: Floats, probabilities: Floats) -> Floats:
        """g at the best threshold for the finite losses: their mean is the objective."""
        weights = probabilities * np.isfinite(losses)
        if not weights.any():
            return losses
        return self.adjusted(losses, self.threshold(losses, weights / weights.sum()))


class Saddle(NamedTuple):
    """The best threshold against the worst probabilities."""

    threshold: float
    probabilities: Floats
    tail: Floats  # the part of each probability that lies in the tail


@dataclass(frozen=True)
class RobustRisk:
    """A `RiskMeasure`: the worst mean and CVaR over a ball of probabilities, or with no ball."""

    risk: Risk
    ball: RiskMeasure | None

    def worst(self, losses: Floats, probabilities: Floats) -> Extreme:
        weights = self.weights(self.saddle(losses, probabilities))
        used = weights > 0
        return Extreme(float(weights[used] @ losses[used]), weights)

    def shares(self, weights: Floats, probabilities: Floats) -> Floats:
        return np.full(len(weights), np.inf)

    def weights(self, saddle: Saddle) -> Floats:
        """The slope of the objective in each loss."""
        weight = self.risk.weight
        return (1 - weight) * saddle.probabilities + weight * saddle.tail / saddle.tail.sum()

    def saddle(self, losses: Floats, probabilities: Floats) -> Saddle:
        """The objective is convex in the threshold, and least where the tail's mass is `tail`.

        Two trials, with too much mass and too little, are mixed to have just that. Any such mixture
        lies in the set, so a cut with its weights is valid however close the trials are.
        """
        from scipy.optimize import brentq

        losses = np.where(probabilities > 0, losses, losses[probabilities.argmax()])
        tail, trials = self.risk.tail, dict[bool, Saddle]()
        below, above = max(self.risk.slopes[0], _LEAST_SLOPE), self.risk.slopes[1]

        @lru_cache(maxsize=2)
        def worst_at(threshold: float) -> Floats:
            if self.ball is None:
                return probabilities
            excess = losses - threshold
            tilted = np.maximum(below * excess, above * excess)
            return self.ball.worst(tilted, probabilities).weights

        def surplus(threshold: float, is_tail: Bools) -> float:
            p = worst_at(threshold)
            trial = Saddle(threshold, p, p * is_tail)
            found = float(trial.tail.sum()) - tail
            trials[found > tail * _MASS_TOL] = trial
            return found - tail * _MASS_TOL

        # The ball moves mass towards high losses, so the threshold is no lower than without it.
        least = self.risk.threshold(losses, probabilities)
        upper = np.flatnonzero(losses >= least)
        levels = np.array([least]) if self.ball is None else np.unique(losses[upper])
        low, high, middle, guesses = 0, len(levels) - 1, 0, _GUESSES
        while low < high:
            level = float(levels[middle])
            is_low = surplus(level, losses > level) > 0
            low, high = (middle + 1, high) if is_low else (low, middle)
            middle, guesses = (low + high) // 2, guesses - 1
            if guesses > 0 and (p := worst_at(level)[upper]).any():
                guess = int(levels.searchsorted(self.risk.threshold(losses[upper], p)))
                middle = min(max(guess, low), high - 1)
        level = float(levels[low])
        surplus(level, losses > level)
        if surplus(level, is_tail := losses >= level) < 0 and low:
            lower = float(levels[low - 1])
            xtol = _THRESHOLD_TOL * (level - lower)
            brentq(surplus, lower, level, (is_tail,), xtol=xtol, disp=False)
        under = trials.get(False) or trials[True]
        over = trials.get(True, under)
        much, little = over.tail.sum(), under.tail.sum()
        share = float(np.clip((tail - little) / (much - little), 0, 1)) if much > little else 1.0
        return Saddle(
            under.threshold + share * (over.threshold - under.threshold),
            under.probabilities + share * (over.probabilities - under.probabilities),
            under.tail + share * (over.tail - under.tail),
        )


def measure_of(risk: Risk | None, ball: Ball) -> RobustRisk | Ball:
    """What weighs a problem's losses: the ball, with any declared risk inside it."""
    return ball if risk is None else risk.under(ball)
