"""The ends of the default interval, as losses."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Protocol

from pyomo_dro.arrays import Floats
from pyomo_dro.inference.calibration.chance import ChanceEnds
from pyomo_dro.inference.calibration.coupled import CoupledSearch
from pyomo_dro.inference.calibration.crossfit import CrossFit
from pyomo_dro.inference.calibration.expectations import PriceNoise, ShiftedLimits
from pyomo_dro.inference.calibration.extreme_optima import AlternatingSearch, End, default_starts
from pyomo_dro.inference.fitting import Fit, Fitter
from pyomo_dro.inference.means.bounds import Calibration, calibrate
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.options import whole_number
from pyomo_dro.sets.ball import Divergence


class Ends(Protocol):
    """Bounds on the true optimum, each of which misses with the chance `tail`."""

    average: Fit
    calibration: Calibration

    def lower(self, tail: float) -> float: ...

    def upper(self, tail: float) -> float: ...

    def notes(self, tail: float) -> tuple[str, ...]:
        """What the ends rest on, and why one is infinite."""


def ends_of(
    solver: ProblemSolver,
    ball: Divergence,
    block_length: int | None,
    starts: int | None,
    tail: float,
) -> Ends:
    if solver.problem.chances:
        return ChanceEnds(solver, block_length)
    return IntervalEnds(Fitter(solver), ball, block_length, starts, tail)


class IntervalEnds:
    """Searches `ball` and cross-fits once, for ends that each miss with about the chance `tail`."""

    def __init__(
        self,
        fitter: Fitter,
        ball: Divergence,
        block_length: int | None = None,
        starts: int | None = None,
        tail: float = 0.025,
    ) -> None:
        self.fitter, self.average, problem = fitter, fitter.average, fitter.problem
        starts = default_starts(fitter) if starts is None else starts
        kind = CoupledSearch if problem.expectations else AlternatingSearch
        search = kind(fitter, whole_number(starts, "starts", 0))
        self.low = search.lowest(ball)
        self.calibration = calibrate(problem, block_length, *self._series())
        self.cross = CrossFit(fitter, self.calibration)
        self.optimism = self.cross.optimism
        if isinstance(search, AlternatingSearch) and self.low.fit is not None:
            self.low = search.lowest(ball, hints=self.cross.fits)
        self.lowest = cache(lambda other: self.low if other == ball else search.lowest(other))
        self.search, self.highest = search, cache(self._highest)
        self.limits = (
            ShiftedLimits(self.cross, tail) if fitter.is_unpriced else PriceNoise(self.cross)
        )

    def _highest(self, ball: Divergence) -> End:
        if isinstance(self.limits, ShiftedLimits) and self.fitter.has_integer_recourse:
            return self.limits.highest(ball) or self.search.highest(ball)
        return self.search.highest(ball)

    def _series(self) -> list[Floats]:
        return [fit.losses for fit in (self.average, self.low.fit) if fit is not None]

    def tail_for_both(self, tail: float) -> float:
        """What each end may miss with, if the two together may miss with twice `tail`."""
        # The bound from a single split has no chance to spare.
        return tail if self.fitter.is_costly else self.cross.overfitting.tail_for_both(tail)

    def lower(self, tail: float) -> float:
        if self.low.fit is None:
            return -math.inf
        credit = self.cross.overfitting.bias
        lower = partial(self.calibration.lower, weights=self.fitter.q, tail=tail, credit=credit)
        bound = min(
            lower(self.average.losses),
            lower(self.low.fit.losses, refitted=True),
            self.cross.lower(tail, credit),
        )
        return min(bound - self.average.gap, self.limits.lower(tail))

    def upper(self, tail: float) -> float:
        return self.limits.upper(tail)

    def notes(self, tail: float) -> tuple[str, ...]:
        return (*self.limits.notes(tail), *self.fitter.caveats)
