"""What every divergence offers: a size, its extreme weights, and its dual."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import OptionError, UnsupportedError
from pyomo_dro.options import number_within
from pyomo_dro.sets import tilting
from pyomo_dro.sets.tilting import SlopeTable, Tilted

DEFAULT_CONFIDENCE = 0.95
FLOOR = 1e-8  # keeps an interior-point solver off the points where a dual is not differentiable


@dataclass(frozen=True)
class Extreme:
    """The extreme expectation over a ball, and the probabilities that attain it."""

    value: float
    weights: Floats
    sensitivity: Floats | None = None  # of each weight to its own loss, at fixed eta and lambda


class RiskMeasure(Protocol):
    """The highest expected loss over a set of probabilities. It is all that a solver needs."""

    def worst(self, losses: Floats, probabilities: Floats) -> Extreme: ...

    def shares(self, weights: Floats, probabilities: Floats) -> Floats:
        """The part of the set's size that each scenario's weight uses up; infinite if unknown."""


class Algebra(Protocol):
    """The modelling language that a dual is written in. Its terms overload arithmetic."""

    def variable(self, name: str, start: float, lower: float | None = None) -> Any: ...

    def variables(self, name: str, start: float, lower: float | None = None) -> list[Any]:
        """One for each scenario."""

    def require(self, name: str, relation: Any) -> None: ...

    def require_each(self, name: str, relations: Iterable[Any]) -> None:
        """One for each scenario."""

    def mean(self, terms: Iterable[Any]) -> Any:
        """Under the base probabilities."""

    def log(self, term: Any) -> Any: ...


def worst_weights(losses: Floats, probabilities: Floats, risk: RiskMeasure | None) -> Extreme:
    """Under the risk measure, or with none the mean. Infinite if any scenario is infeasible."""
    if not np.isfinite(losses).all():
        return Extreme(np.inf, probabilities)
    if risk is None:
        return Extreme(float(probabilities @ losses), probabilities)
    return risk.worst(losses, probabilities)


def highest_probability(risk: RiskMeasure, probability: float) -> float:
    """The most weight that the set can give an event of this base probability."""
    return risk.worst(np.array([1.0, 0.0]), np.array([probability, 1 - probability])).value


class Dual(NamedTuple):
    """The least `value` that the rows allow is the worst case; eta and lam are DGN's (14)."""

    value: Any
    eta: Any
    lam: Any


class Divergence:
    """The probabilities p with sum_i q_i f(p_i / q_i) <= radius, around the base ones q.

    Give at most one size: `radius`; `rho`, for DGN's ball of rho / n with f scaled to
    f''(1) = 2; or `confidence`, which picks the rho that makes the robust value a one-sided
    bound at that level (DGN, Theorem 6). With none, confidence is 0.95.

    To add a divergence, subclass this and define `f`. The transformation also needs `conjugate`.
    """

    radius: float | None = None
    rho: float | None = None
    confidence: float | None = None
    _table: SlopeTable | None = None

    def __init__(
        self,
        radius: float | None = None,
        *,
        rho: float | None = None,
        confidence: float | None = None,
    ) -> None:
        sizes = {"radius": radius, "rho": rho, "confidence": confidence}
        given = [name for name, size in sizes.items() if size is not None]
        if len(given) > 1:
            raise OptionError(f"{self.name} takes one size, not {' and '.join(given)}. Keep one.")
        if radius is not None:
            self.radius = number_within(radius, "radius", 0, math.inf)
        if rho is not None:
            self.rho = number_within(rho, "rho", 0, math.inf)
        if confidence is not None:
            self.confidence = number_within(confidence, "confidence", 0.5, 1, below=True)

    def f(self, t: Floats) -> Floats:
        """Convex with f(1) = 0, applied to an array of positive ratios p / q."""
        raise OptionError(
            f"{self.name} has no f. Use a divergence such as dro.KL(), or subclass dro.Divergence "
            "and define f(self, t)."
        )

    def conjugate(self, s: Any) -> Any:
        """max over t of s t - f(t), for a number or a Pyomo expression s among f's slopes."""
        raise UnsupportedError(
            f"The transformation needs the conjugate of {self.name}'s f. Define "
            "conjugate(self, s), or call dro.solve, which needs f alone."
        )

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def _settings(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k[0] != "_" and value is not None}

    def __repr__(self) -> str:
        shown = (
            f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in self._settings.items()
        )
        return f"{self.name}({', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._settings == self._settings

    def __hash__(self) -> int:
        return hash((type(self), self.radius))

    def _second_differences(self) -> Floats:
        self._slope_table()  # checks f
        steps = np.array([4e-3, 2e-3])
        return (self.f(1 + steps) + self.f(1 - steps)) / steps**2

    @property
    def smooth(self) -> bool:
        """Whether f is twice differentiable at 1, so that rho and confidence have a meaning."""
        wide, narrow = self._second_differences()
        return bool(abs(wide - narrow) < 0.01 * narrow)

    @property
    def curvature(self) -> float:
        """f''(1)."""
        wide, narrow = self._second_differences()
        if not abs(wide - narrow) < 0.01 * narrow:
            raise OptionError(
                f"{self.name}'s f has no positive second derivative at 1, so neither rho nor a "
                "confidence level applies. Give radius=."
            )
        return float(4 * narrow - wide) / 3

    @property
    def r(self) -> float:
        """The radius in DGN's units, rho / n."""
        return 2 * self._sized_radius / self.curvature

    @property
    def has_size(self) -> bool:
        """Whether a size was given, so that the default confidence level does not apply."""
        return not self.smooth or (self.radius, self.rho, self.confidence) != (None, None, None)

    @property
    def is_point(self) -> bool:
        """Whether the ball holds the base probabilities alone."""
        return self._sized_radius == 0

    @property
    def _sized_radius(self) -> float:
        if self.radius is None:
            raise OptionError(f"{self!r} has no radius yet. Call sized(sample_size) first.")
        return self.radius

    def sized(self, sample_size: float | None) -> Self:
        """The same ball, with its size as a radius."""
        if self.radius is not None:
            return self
        if sample_size is None:
            raise OptionError(
                f"{self!r} is sized by rho or a confidence level, which needs a sample size, and "
                "the probabilities are not equal. Give sample_size= beside the probabilities (the "
                f"number of observations behind them), or use {self.name}(radius=...)."
            )
        rho = self.rho
        if rho is None:
            rho = NormalDist().inv_cdf(self.confidence or DEFAULT_CONFIDENCE) ** 2
        return self.resized(rho / sample_size * self.curvature / 2)

    def resized(self, size: float) -> Self:
        """The same family at another radius (for CVaR, another tail)."""
        return self._with_size("radius", size)

    def with_rho(self, rho: float) -> Self:
        """The same family at another rho."""
        if not self.smooth:
            raise OptionError(
                f"{self.name} has no chi-square calibration, so rho and confidence levels do not "
                "apply. Use a smooth divergence, such as dro.EmpiricalLikelihood()."
            )
        return self._with_size("rho", rho)

    def _with_size(self, kind: str, size: float) -> Self:
        other = copy.copy(self)
        other.radius = other.rho = other.confidence = None
        setattr(other, kind, number_within(size, kind, 0, math.inf))
        return other

    def distance(self, weights: Floats, probabilities: Floats) -> float:
        """The divergence of `weights` from positive `probabilities`, in the radius's units."""
        with np.errstate(all="ignore"):
            return float(probabilities @ self.f(np.maximum(weights / probabilities, 1e-300)))

    def shares(self, weights: Floats, probabilities: Floats) -> Floats:
        """The part of the radius that each scenario's weight uses up."""
        with np.errstate(all="ignore"):
            ratios = np.maximum(weights / probabilities, 1e-300)
            return probabilities * self.f(ratios) / self._sized_radius

    def worst(self, losses: Floats, probabilities: Floats) -> Extreme:
        """The highest expected loss over the sized ball. The arguments are not checked."""
        if not probabilities.min() > 0:
            used, size = np.flatnonzero(probabilities > 0), len(probabilities)
            part = self.worst(losses[used], probabilities[used])
            slopes = part.sensitivity
            return Extreme(
                part.value,
                tilting.spread_out(part.weights, used, size),
                None if slopes is None else tilting.spread_out(slopes, used, size),
            )
        if losses.min() == losses.max():
            return Extreme(float(losses[0]), probabilities.copy())
        if self.is_point:
            return Extreme(float(probabilities @ losses), probabilities.copy())
        with np.errstate(all="ignore"):
            weights, sensitivity = self._tilt(losses, probabilities)
        return Extreme(float(weights @ losses), weights, sensitivity)

    def _tilt(self, losses: Floats, q: Floats) -> Tilted:
        """The worst-case weights, for positive q, a positive radius and losses that differ."""
        table, radius = self._slope_table(), self._sized_radius
        worst = tilting.on_the_worst(losses, q)
        if self.distance(worst, q) <= radius:
            return worst, None
        return tilting.tabulated(losses, q, table, self._usage(q)), None

    def _usage(self, q: Floats) -> Callable[[Floats], float]:
        """The share of the radius that given weights use."""
        return lambda weights: self.distance(weights, q) / self._sized_radius

    def dual(self, losses: Sequence[Any], probabilities: Floats, algebra: Algebra) -> Dual:
        """Write the worst case of `losses` as a minimum.

        The probabilities are positive, and the losses scaled to about mean 0 and variance 1.
        """
        if self.is_point:
            mean = algebra.mean(losses)
            return Dual(mean, mean, math.inf)
        if self._covers_simplex(float(probabilities.min())):
            eta = algebra.variable("level", 1.0)
            algebra.require_each("cover", (loss <= eta for loss in losses))
            return Dual(eta, eta, 0.0)
        return self._dual(losses, probabilities, algebra)

    def dual_point(self, losses: Floats, probabilities: Floats) -> dict[str, Any]:
        """The best values of `dual`'s variables, by name, for losses that are numbers."""
        if self.is_point:
            return {}
        if self._covers_simplex(float(probabilities.min())):
            return {"level": losses.max()}
        return self._dual_point(losses, self.worst(losses, probabilities).weights, probabilities)

    def _dual_point(self, losses: Floats, p: Floats, q: Floats) -> dict[str, Any]:
        eta, lam = level_and_price(losses, p, slope_of(self, np.maximum(p / q, 1e-8)))
        least = float(slope_of(self, np.array([1e-8]), 0.5)[0])
        gaps = np.maximum(losses - eta, least * lam)
        return {"level": eta, "price": lam * max(self._sized_radius, 1), "gap": gaps}

    def _covers_simplex(self, least: float) -> bool:
        """Whether the ball reaches the farthest corner, that of the least likely scenario."""
        if least >= 1:
            return True
        corner = self.distance(np.array([1.0, 0.0]), np.array([least, 1 - least]))
        return corner <= self._sized_radius

    def _dual(self, losses: Sequence[Any], q: Floats, algebra: Algebra) -> Dual:
        """DGN's (14), with linear rows that keep the conjugate's argument among f's slopes.

        The conjugate never decreases, so any gap w above loss - eta may stand in it. Slopes
        that grow without limit need no row.
        """
        self._check_conjugate()
        level = float(slope_of(self, np.ones(1))[0])
        eta = algebra.variable("level", -level / max(self._sized_radius, 1))
        lam = price(algebra, self._sized_radius)
        gaps = algebra.variables("gap", level / max(self._sized_radius, 1))
        pairs = zip(losses, gaps, strict=True)
        algebra.require_each("cover", (loss <= eta + w for loss, w in pairs))
        least = float(slope_of(self, np.array([1e-8]), 0.5)[0])
        if least > -1e6:
            algebra.require_each("above", (w >= least * lam for w in gaps))
        most = float(slope_of(self, np.array([min(2 / q.min(), 1e30)]), 0.1)[0])
        most -= 1e-6 * (most - level)  # the conjugate may be singular at the last slope
        if most < 1e6:
            algebra.require_each("below", (w <= most * lam - 2 * FLOOR for w in gaps))
        penalty = algebra.mean(lam * self.conjugate(w / lam) for w in gaps)
        return Dual(eta + self._sized_radius * lam + penalty, eta, lam)

    def _check_conjugate(self) -> None:
        self._slope_table()  # checks f
        ratios = np.array([0.31, 0.83, 1.27, 2.9])
        slopes = slope_of(self, ratios)
        for slope, expected in zip(slopes.tolist(), slopes * ratios - self.f(ratios), strict=True):
            found = self.conjugate(slope)
            if not abs(found - expected) <= 1e-6 * (abs(expected) + abs(slope)):
                raise OptionError(
                    f"{self.name}.conjugate({slope:.6g}) is {found:.6g}, but the maximum of "
                    f"s t - f(t) there is {expected:.6g}. Correct conjugate or f."
                )

    def _slope_table(self) -> SlopeTable:
        if self._table is None:
            self._table = _tabulate(self)
        return self._table


def slope_of(divergence: Divergence, t: Floats, step: float = 1e-5) -> Floats:
    """f'(t), by a central difference of this relative step."""
    return (divergence.f(t * (1 + step)) - divergence.f(t * (1 - step))) / (2 * step * t)


def price(algebra: Algebra, radius: float) -> Any:
    """A dual's lam, scaled so that its floor costs little at any radius."""
    variable = algebra.variable("price", 1.0, FLOOR)
    return variable / radius if radius > 1 else variable


def level_and_price(losses: Floats, p: Floats, slopes: Floats) -> tuple[float, float]:
    """Wherever the worst-case weight is positive, loss = eta + lam f'(p / q)."""
    centred = np.where(p > 0, slopes - p @ slopes, 0.0)
    variance = float(p @ centred**2)
    lam = max(float((p * centred) @ losses) / variance, FLOOR) if variance > 1e-20 else FLOOR
    return float(p @ (losses - lam * slopes)), lam


def _tabulate(divergence: Divergence) -> SlopeTable:
    """Check a user's f, and take its slopes on a grid that is finest near t = 1."""
    logs = np.geomspace(1e-7, 200.0, 30_000)
    middle = len(logs)
    t = np.exp(np.concatenate([-logs[::-1], [0.0], logs]))
    with np.errstate(all="ignore"):
        try:
            values = np.asarray(divergence.f(t), dtype=float).reshape(t.shape)
        except OptionError:
            raise
        except (TypeError, ValueError) as error:
            raise OptionError(
                f"{divergence.name}.f must map an array of ratios to an array ({error}). Write it "
                "with NumPy functions, such as np.log and np.where."
            ) from error
        slopes = np.diff(values) / np.diff(t)
        coarse = np.flatnonzero((t > 0.01) & (t < 100) & (abs(t - 1) > 1e-3))[::50]
        chords = np.diff(values[coarse]) / np.diff(t[coarse])
        noise = 1e-9 * np.maximum(abs(chords[1:]), abs(chords[:-1]))
        convex = np.all(np.diff(chords) >= -noise) and np.any(np.diff(chords) > noise)
    if not abs(values[middle]) <= 1e-12:
        raise OptionError(f"{divergence.name}.f(1) is {values[middle]:g}. It must be 0.")
    if not convex:
        raise OptionError(f"{divergence.name}.f must be finite, convex and not linear for t > 0.")
    # Far from 1, rounding and overflow blur the slopes: keep them in order, working outwards.
    slopes[:middle] = np.fmin.accumulate(slopes[middle - 1 :: -1])[::-1]
    slopes[middle:] = np.fmax.accumulate(slopes[middle:])
    finite = np.isfinite(slopes)
    return SlopeTable(((t[1:] + t[:-1]) / 2)[finite], slopes[finite])
