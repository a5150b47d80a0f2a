"""The ends of the default interval, as losses."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np

from pyomo_dro.inference.calibration import calibrate, whole_number
from pyomo_dro.inference.coupled import CoupledSearch
from pyomo_dro.inference.crossfit import HeldOut, cross_fit
from pyomo_dro.inference.fitting import Fitter
from pyomo_dro.inference.search import End, Search, default_starts
from pyomo_dro.sets.ball import Divergence

# Where held-out losses are far above the sample optimum, that optimum is itself far below the
# truth. The lower end then gives back this share of the optimism beyond these standard errors.
CREDIT_SHARE = 0.5
CREDIT_FROM = 1.5


class Bounds:
    """Searches `ball` and cross-fits once. Bounds at any level then cost no further solve."""

    def __init__(
        self, fitter: Fitter, ball: Divergence, block_length: Any = None, starts: Any = None
    ) -> None:
        self.fitter = fitter
        self.ball = ball
        if starts is None:
            starts = default_starts(fitter.count)
        kind = CoupledSearch if fitter.problem.expectations else Search
        self.search = kind(fitter, whole_number(starts, "starts", 0))
        self._ends: dict[tuple[int, Divergence], End] = {}
        low = self.lowest(ball).fit
        self._fits = [fitter.average] if low is None else [fitter.average, low]
        self.calibration = calibrate(fitter.problem, block_length, *(f.losses for f in self._fits))

    def lowest(self, ball: Divergence) -> End:
        if (-1, ball) not in self._ends:
            self._ends[-1, ball] = self.search.lowest(ball)
        return self._ends[-1, ball]

    def highest(self, ball: Divergence) -> End:
        if (1, ball) not in self._ends:
            self._ends[1, ball] = self.search.highest(ball)
        return self._ends[1, ball]

    @cached_property
    def held_out(self) -> list[HeldOut]:
        return cross_fit(self.fitter, self.calibration) if self.calibration.size > 1 else []

    @cached_property
    def optimism(self) -> float:
        """How much worse decisions do on held-out samples than the sample optimum says."""
        means = [float(weights @ losses) for losses, weights in self.held_out]
        return float(np.mean(means)) - self.fitter.average.value if means else math.inf

    @cached_property
    def credit(self) -> float:
        """In standard errors."""
        if not math.isfinite(self.optimism):
            return 0.0
        error = np.mean([self.calibration.standard_error(*split) for split in self.held_out])
        return CREDIT_SHARE * max(self.optimism / error - CREDIT_FROM, 0.0) if error > 0 else 0.0

    def lower(self, tail: float) -> float:
        if self.lowest(self.ball).fit is None:
            return -math.inf
        calibration, q = self.calibration, self.fitter.q
        return min(calibration.lower(f.losses, q, tail, credit=self.credit) for f in self._fits)

    def upper(self, tail: float) -> float:
        """No decision beats the optimum, so a bound on its held-out losses bounds the optimum.

        Halving makes those losses skewed by itself, so only the full sample's skewness counts.
        """
        if not math.isfinite(self.optimism):
            return math.inf
        calibration, fitter = self.calibration, self.fitter
        splits = [calibration.upper(*split, tail, skew=False) for split in self.held_out]
        return max(float(np.mean(splits)), calibration.upper(fitter.average.losses, fitter.q, tail))
