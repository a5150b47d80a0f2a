"""What expectation constraints add to the uncertainty of the optimum.

A constraint E term <= limit with the price m enters the loss as m (term - limit), and `PriceNoise`
allows for m being an estimate. With integer variables there is no price, and `ShiftedLimits` moves
the limits instead, as in the sample approximations of Wang and Ahmed (2008).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import InfeasibleError, UnboundedError
from pyomo_dro.inference.calibration.crossfit import CrossFit
from pyomo_dro.inference.calibration.extreme_optima import End
from pyomo_dro.inference.fitting import Fit, Fitter
from pyomo_dro.inference.means.bounds import supported
from pyomo_dro.sets.ball import Divergence

ROUNDING = 1e-6  # of the size of a constraint's terms
FEWEST_EXCEEDANCES = 1.5  # below this the margin would be more than tripled, and without limit at 1
AMPLE_EXCEEDANCES = 4.0  # a sample with this many on average seldom has fewer than the fewest
MOST_SHIFTS = 10
OVERSHOOT = 1.1  # of a step towards a limit, so that the steps cross it
SHIFTED_TOL = 1e-3  # any gap in a solve with shifted limits only widens the interval


def too_few(name: str, size: float, needed: float) -> str:
    more = "More samples, or a looser limit,"
    if math.isfinite(needed):
        more = f"Roughly {float(f'{max(needed, 1.5 * size):.2g}'):,.0f} samples"
    return (
        f"The pessimistic end is infinite: {size:,.0f} samples are too few to show that any "
        f"decision meets '{name}' under the true distribution. {more} would be needed."
    )


def _excess(terms: Floats, limit: float) -> Floats:
    """How far each term lies beyond an upper limit."""
    excess = np.where(np.isfinite(terms), terms - limit, 0.0)
    return np.where(excess > ROUNDING * (abs(limit) + np.abs(excess).max()), excess, 0.0)


class PriceNoise:
    """The price of a service level is one over the chance that a sample falls short.

    If k samples do, the mean of that inverse is k / (k - 1) times its estimate. With exponential
    shortfalls e, k is the allowance that the samples share over the scale E e^2 / 2 E e, which
    held-out samples show even where the sample optimum leaves no shortfall.
    """

    def __init__(self, cross: CrossFit) -> None:
        self.cross, average = cross, cross.fitter.average
        counts = {int(k): self._exceedances(int(k)) for k in np.flatnonzero(average.prices)}
        self.scarcest = min(counts, key=counts.__getitem__, default=0)
        self.count = counts.get(self.scarcest, math.inf)

    def _exceedances(self, k: int) -> float:
        fitter = self.cross.fitter
        sign, limit = np.sign(fitter.average.prices[k]), fitter.limits(fitter.average.prices)[k]
        first = second = 0.0
        for terms, weights in self.cross.terms:
            excess = _excess(sign * terms[k], sign * limit)
            first, second = first + float(weights @ excess), second + float(weights @ excess**2)
        allowance = float(fitter.q @ _excess(-sign * fitter.average.terms[k], -sign * limit))
        return 2 * self.cross.calibration.size * allowance * first / second if second else math.inf

    def upper(self, tail: float) -> float:
        if self.count < FEWEST_EXCEEDANCES:
            return math.inf
        value = self.cross.fitter.average.value
        return value + (self.cross.upper(tail) - value) / (1 - 1 / self.count)

    def lower(self, tail: float) -> float:
        """The Lagrangian bounds the optimum from below at any prices, so this adds nothing."""
        return math.inf

    def notes(self, tail: float) -> tuple[str, ...]:
        if self.count >= FEWEST_EXCEEDANCES:
            return ()
        name = self.cross.fitter.problem.expectations[self.scarcest].source.name
        size = self.cross.calibration.size
        needed = size * AMPLE_EXCEEDANCES / self.count if self.count else math.inf
        return (too_few(name, size, needed),)


class ShiftedLimits:
    """Looser limits admit the true optimum, and tighter ones give a decision that truly meets them.

    Arrays of limits, levels and margins have a row for the lower sides, negated, and one for the
    upper sides, so that every side reads level <= limit.
    """

    def __init__(self, cross: CrossFit, tail: float) -> None:
        self.cross, self.fitter, self.tail = cross, cross.fitter, tail
        expectations = self.fitter.problem.expectations
        self.limits = np.array([[-each.lower, each.upper] for each in expectations]).T
        self.overruns = self._overruns()
        self.loosened, self.tightened = cache(self._loosen), cache(self._tighten)

    def lower(self, tail: float) -> float:
        if (fitter := self.loosened(self._searched(tail))) is None:
            return -math.inf
        average = fitter.average
        return self.cross.calibration.lower(average.losses, fitter.q, tail) - average.gap

    def upper(self, tail: float) -> float:
        safe = self.tightened(self._searched(tail))
        return safe.upper(tail) if isinstance(safe, CrossFit) else math.inf

    def notes(self, tail: float) -> tuple[str, ...]:
        safe = self.tightened(self._searched(tail))
        return (safe,) if isinstance(safe, str) else ()

    def highest(self, ball: Divergence) -> End | None:
        """A bound on u_n, from a decision that meets the limits throughout the ball.

        The robust optimum is the best such bound, but with integer recourse far harder to find.
        """
        fitter, limits, q = self.fitter, self.limits, self.fitter.q
        for _ in range(MOST_SHIFTS):
            levels, terms = np.outer([-1, 1], fitter.average.levels), fitter.average.terms
            worst = np.array([[ball.worst(sign * t, q).value for t in terms] for sign in (-1, 1)])
            if (worst <= self.limits + ROUNDING * np.abs(levels)).all():
                return End(ball.worst(fitter.average.losses, q).value, "bound")
            if not (tighter := self._step(fitter, limits, worst - levels)):
                break
            fitter, limits = tighter
        return None

    def _searched(self, tail: float) -> float:
        """Limits for a smaller tail serve too, so a search over tails needs only a few solves."""
        return self.tail / 10 ** max(math.ceil(math.log10(self.tail / tail)), 0)

    def _overruns(self) -> Floats:
        """For each side, the typical term beyond its limit; NaN if no decision shows one."""
        fitter, found = self.fitter, np.full(self.limits.shape, math.nan)
        of_others = (fitter.solver.evaluate(fit.x).terms for fit in self._other_fits())
        for terms in chain([fitter.average.terms], of_others):
            for side, k in np.argwhere(np.isfinite(self.limits) & np.isnan(found)):
                excess = _excess((2 * side - 1) * terms[k, fitter.q > 0], self.limits[side, k])
                if excess.any():
                    found[side, k] = self.limits[side, k] + excess[excess > 0].mean()
            if not np.isnan(found[np.isfinite(self.limits)]).any():
                break
        return found

    def _other_fits(self) -> Iterator[Fit]:
        yield from self.cross.fits
        # Where the worst samples tie, each half covers them all, and only a freer decision fails.
        with suppress(UnboundedError):
            yield self._fitter(np.full(self.limits.shape, math.inf)).average

    def _margins(self, fitter: Fitter, tail: float, drift: Floats | float = 0.0) -> Floats:
        """How far each true level may exceed that in the samples.

        A decision is fitted around some samples, which would otherwise have overrun the limit. They
        are put back: one, or as many as the `drift` of the level out of sample suggests.
        """
        calibration, margins = self.cross.calibration, np.zeros(self.limits.shape)
        size, most = calibration.size, 2 * len(fitter.problem.decisions) - 1
        for side, k in np.argwhere(np.isfinite(self.limits)):
            sign, overrun = 2 * side - 1, self.overruns[side, k]
            terms, weights = supported(sign * fitter.average.terms[k], fitter.q)
            level = weights @ terms
            if overrun > level:
                # Half of the samples drift about twice as far as all of them.
                count = sign * np.broadcast_to(drift, len(margins.T))[k] / (overrun - level) / 2
                share = max(min(size * count, most), 1) / size
                terms, weights = np.append(terms, overrun), np.append(weights, share) / (1 + share)
            margins[side, k] = calibration.upper(terms, weights, tail) - level
        return margins

    def _fitter(self, limits: Floats) -> Fitter:
        problem = self.fitter.problem
        expectations = [
            replace(each, lower=-float(lower), upper=float(upper))
            for each, lower, upper in zip(problem.expectations, *limits, strict=True)
        ]
        solver = self.fitter.solver.on(replace(problem, expectations=expectations))
        control = solver.control.inner(max(solver.control.tol, SHIFTED_TOL))
        return Fitter(replace(solver, control=control), self.fitter.baseline)

    def _loosen(self, tail: float) -> Fitter | None:
        margins = self._margins(self.fitter, tail)
        try:
            return self._fitter(self.limits + margins) if np.isfinite(margins).all() else None
        except UnboundedError:
            return None

    def _tighten(self, tail: float) -> CrossFit | str | None:
        """The first decision that is shown to meet every limit, or else the reason for none."""
        if not math.isfinite(self.cross.optimism):
            return None
        fitter, limits = self.fitter, self.limits
        cross: CrossFit | None = self.cross
        for shift in range(MOST_SHIFTS + 1):
            levels = np.outer([-1, 1], fitter.average.levels)
            rounding = ROUNDING * np.abs(levels)
            margins = self._margins(fitter, tail)
            if (levels + margins <= self.limits + rounding).all():
                cross = cross or CrossFit(fitter, self.cross.calibration)
                if not math.isfinite(cross.optimism):
                    break
                margins = self._margins(fitter, tail, np.mean(cross.drifts, axis=0))
                if (levels + margins <= self.limits + rounding).all():
                    return cross
            if shift == MOST_SHIFTS or not (tighter := self._step(fitter, limits, margins)):
                break
            (fitter, limits), cross = tighter, None
        side, k = np.unravel_index(np.argmax(levels + margins - self.limits), levels.shape)
        room, size = self.limits[side, k] - levels[side, k], self.cross.calibration.size
        # The margin on an event that is never seen falls as 1 / n, and any other as its root.
        power = 2 if np.ptp(supported(fitter.average.terms[k], fitter.q)[0]) > ROUNDING else 1
        needed = size * (margins[side, k] / room) ** power if room > rounding[side, k] else math.inf
        return too_few(fitter.problem.expectations[k].source.name, size, needed)

    def _step(
        self, fitter: Fitter, limits: Floats, margins: Floats
    ) -> tuple[Fitter, Floats] | None:
        """Tighter limits, and their solve, for the levels that are within their margins."""
        levels, terms = np.outer([-1, 1], fitter.average.levels), fitter.average.terms
        excess = np.maximum(levels + margins - self.limits, 0.0)
        # The margin on a rare event shrinks with its level, down to that of the least term.
        terms = terms[:, fitter.q > 0]
        height = levels - np.array([-terms.max(axis=1), terms.min(axis=1)])
        varies = height > ROUNDING * margins
        share = np.divide(height, height + margins, out=np.ones_like(height), where=varies)
        step = np.minimum(OVERSHOOT * share * excess, np.where(varies, height, math.inf))
        for part in (1, 1 / 4):
            tighter = np.where(excess > 0, levels - part * step, limits)
            if (tighter.sum(axis=0) >= 0).all():
                with suppress(InfeasibleError):
                    return self._fitter(tighter), tighter
        return None
