"""How far the sample optimum lies below the truth, as measured on halves of the samples.

The sample optimum is too low on average, and held-out losses are too high. Where the two are well
apart, the interval has room to give back, in two ways:

- Part of the distance is certainly the sample optimum's own bias, by which the lower end can rise.
- The truth can be near only one end, so each end may take nearly the whole chance of a miss
  (Imbens and Manski, 2004).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# Below this many standard errors, the optimism may be only the noise of the splits. Without the
# allowance, coverage on one lognormal item at n = 40 falls from 94.7% to 93.1%.
NOISE = 0.5


@dataclass(frozen=True)
class Overfitting:
    """Both are in standard errors, and measured from the sample optimum."""

    optimism: float = 0.0  # up to the halves' mean loss on held-out samples
    drop: float = 0.0  # down to the halves' own optimal values

    @property
    def excess(self) -> float:
        return max(self.optimism - NOISE, 0.0)

    @property
    def bias(self) -> float:
        """A low estimate of how far the sample optimum is below the truth.

        Let the bias be a + b, where a falls as 1 / sqrt(n), as it does among tied decisions, and b
        as 1 / n, as at a smooth optimum. Then optimism = a + 3 b and drop = (sqrt 2 - 1) a + b. The
        solution for a is noisy, so it counts only where it lowers the estimate.
        """
        smooth = self.optimism / 3
        tied = (self.drop - smooth) / (math.sqrt(2) - 4 / 3)
        return min(max(smooth + 2 / 3 * min(tied, 0.0), 0.0), self.excess)

    def tail_for_both(self, tail: float) -> float:
        """What each end may miss with, if the two together may miss with twice `tail`."""
        from scipy.optimize import brentq
        from scipy.special import ndtr, ndtri

        def overrun(near: float) -> float:
            return float(near + ndtr(ndtri(near) - self.excess)) - 2 * tail

        most = min(2 * tail, 0.5)
        if overrun(tail) >= 0:
            return tail
        return most if overrun(most) <= 0 else float(brentq(overrun, tail, most, xtol=1e-12 * tail))
