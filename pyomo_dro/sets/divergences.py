"""The named divergences. Each supplies its extreme weights and its dual."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import OptionError
from pyomo_dro.sets import tilting
from pyomo_dro.sets.ball import (
    FLOOR,
    Algebra,
    Divergence,
    Dual,
    Extreme,
    level_and_price,
    number_within,
    price,
)
from pyomo_dro.sets.tilting import Tilted

__all__ = [
    "KL",
    "CVaR",
    "ChiSquare",
    "CressieRead",
    "Divergence",
    "EmpiricalLikelihood",
    "Extreme",
    "Hellinger",
    "Neyman",
    "TotalVariation",
    "checked_divergence",
]


class _Power(Divergence):
    """f(t) = curvature (t^k - k t + k - 1) / (k (k - 1)), and its limits at k = 0 and 1."""

    k: float
    smooth = True
    curvature = 2.0

    def f(self, t: Floats) -> Floats:
        from scipy.special import exprel

        # Two arrangements of one formula, which stay exact near t = 1 and near k = 1 or 0.
        k, log = self.k, np.log(np.maximum(t, 1e-300))
        if k > 0.5:
            return self.curvature * (t * log * exprel((k - 1) * log) - (t - 1)) / k
        return self.curvature * (log * exprel(k * log) - (t - 1)) / (k - 1)

    def _tilt(self, losses: Floats, q: Floats) -> Tilted:
        k, r = self.k, self.r
        if r == math.inf:
            return tilting.on_the_worst(losses, q), None
        found = tilting.chi_square(losses, q, r) if k == 2 else None
        if found := found or tilting.cressie_read(losses, q, k, r):
            return found
        return tilting.cressie_read_by_search(losses, q, k, self._usage(q)), None

    def _dual(self, losses: Sequence[Any], q: Floats, algebra: Algebra) -> Dual:
        """DGN's (14), with a variable w for each scenario whose bound is the conjugate's domain.

        With b = 1 + (k - 1) (loss - eta) / (2 lam), w is lam b^(k / (k - 1)) for k above 1/2 and
        lam b otherwise. So no power is extreme, and no row but the objective is dense.
        """
        k, r = self.k, self.r
        eta, lam = algebra.variable("level", 0.0), price(algebra, r)
        terms = algebra.variables("term", 1 / max(r, 1) if k > 0 else 1.0, FLOOR)
        pairs = zip(losses, terms, strict=True)

        def box_cox(w: Any, power: float) -> Any:
            """lam ((w / lam)^power - 1) / power."""
            if abs(power) < 1e-7:
                return lam * (algebra.log(w) - algebra.log(lam))
            return lam * ((w / lam) ** power - 1) / power

        if k > 0.5:
            rows = (loss <= eta + 2 / k * box_cox(w, (k - 1) / k) for loss, w in pairs)
            penalty = 2 / k * (algebra.mean(terms) - lam)
        else:
            rows = (loss <= eta + 2 / (k - 1) * (w - lam) for loss, w in pairs)
            penalty = 2 / (k - 1) * algebra.mean(box_cox(w, k / (k - 1)) for w in terms)
        algebra.require_each("cover", rows)
        return Dual(eta + r * lam + penalty, eta, lam)

    def _dual_point(self, losses: Floats, p: Floats, q: Floats) -> dict[str, Any]:
        from scipy.special import exprel

        k, log = self.k, np.log(np.where(p > 0, p / q, 1.0))
        eta, lam = level_and_price(losses, p, 2 * log * exprel((k - 1) * log))
        terms = lam * (p / q) ** k if k > 0.5 else lam + (k - 1) / 2 * (losses - eta)
        return {"level": eta, "price": lam * max(self.r, 1), "term": terms}


class CressieRead(_Power):
    """DGN's family (16), scaled to f''(1) = 2. A lower k guards more against rare scenarios."""

    def __init__(
        self,
        k: float,
        radius: float | None = None,
        *,
        rho: float | None = None,
        confidence: float | None = None,
    ) -> None:
        self.k = number_within(k, "k", -100, 100)
        super().__init__(radius, rho=rho, confidence=confidence)


class ChiSquare(_Power):
    """sum (p - q)^2 / q <= radius."""

    k = 2.0


class KL(_Power):
    """Kullback-Leibler: sum p log(p / q) <= radius."""

    k = 1.0
    curvature = 1.0


class Hellinger(_Power):
    """sum (sqrt p - sqrt q)^2 <= radius."""

    k = 0.5
    curvature = 0.5


class EmpiricalLikelihood(_Power):
    """sum q log(q / p) <= radius."""

    k = 0.0
    curvature = 1.0


class Neyman(_Power):
    """sum (p - q)^2 / p <= radius."""

    k = -1.0


class TotalVariation(Divergence):
    """sum |p - q| / 2 <= radius: that much probability may move. A linear model stays linear."""

    smooth = False

    def __init__(self, radius: float | None = None) -> None:
        self.radius = number_within(radius, "TotalVariation's radius", 0, math.inf)

    def f(self, t: Floats) -> Floats:
        return abs(t - 1) / 2

    def _tilt(self, losses: Floats, q: Floats) -> Tilted:
        moved = min(self._sized_radius, 1.0)
        return q - _top_mass(-losses, q, moved) + moved * tilting.on_the_worst(losses, q), None

    def _dual(self, losses: Sequence[Any], q: Floats, algebra: Algebra) -> Dual:
        floor, excess = _excess_over_level(losses, algebra)
        lam = algebra.variable("price", 1.0, 0.0)
        algebra.require_each("cap", (over <= lam for over in excess))
        return Dual(floor + self._sized_radius * lam + algebra.mean(excess), floor + lam / 2, lam)

    def _dual_point(self, losses: Floats, p: Floats, q: Floats) -> dict[str, Any]:
        floor = losses[p > 1e-12 * q].min()
        return {"level": floor, "price": losses.max() - floor, "excess": losses - floor}


class CVaR(Divergence):
    """p <= q / tail: the mean of the worst `tail` of the outcomes. A linear model stays linear."""

    smooth = False

    def __init__(self, tail: float | None = None) -> None:
        self.tail = number_within(tail, "CVaR's tail", 0, 1)

    @property
    def is_point(self) -> bool:
        return self.tail == 1

    def sized(self, sample_size: float | None) -> Self:
        return self

    def resized(self, size: float) -> Self:
        return type(self)(size)

    def distance(self, weights: Floats, probabilities: Floats) -> float:
        return 0.0 if np.all(weights * self.tail <= probabilities * (1 + 1e-12)) else math.inf

    def shares(self, weights: Floats, probabilities: Floats) -> Floats:
        return np.zeros(len(weights))

    def _covers_simplex(self, least: float) -> bool:
        return self.tail <= least

    def _tilt(self, losses: Floats, q: Floats) -> Tilted:
        weights = _top_mass(losses, q, max(self.tail, float(q.min())))
        return weights / weights.sum(), None

    def _dual(self, losses: Sequence[Any], q: Floats, algebra: Algebra) -> Dual:
        eta, excess = _excess_over_level(losses, algebra)
        return Dual(eta + algebra.mean(excess) / self.tail, eta, 0.0)

    def _dual_point(self, losses: Floats, p: Floats, q: Floats) -> dict[str, Any]:
        eta = losses[p > 1e-12 * q].min()
        return {"level": eta, "excess": losses - eta}


def _excess_over_level(losses: Sequence[Any], algebra: Algebra) -> tuple[Any, list[Any]]:
    level = algebra.variable("level", 0.0)
    excess = algebra.variables("excess", 1.0, 0.0)
    pairs = zip(losses, excess, strict=True)
    algebra.require_each("cover", (loss <= level + over for loss, over in pairs))
    return level, excess


def _top_mass(losses: Floats, q: Floats, mass: float) -> Floats:
    """The part of q, of total `mass`, with the highest losses. Ties share in proportion."""
    last = len(q) - 1
    if q.min() == q.max():
        rank = last - min(int(mass * len(q)), last)
        edge = np.partition(losses, rank)[rank]
    else:
        order = np.argsort(losses)[::-1]
        edge = losses[order[min(int(np.searchsorted(np.cumsum(q[order]), mass)), last)]]
    part = q * (losses > edge)
    tied = np.flatnonzero(losses == edge)
    part[tied] = q[tied] * min(max((mass - part.sum()) / q[tied].sum(), 0.0), 1.0)
    return part


def checked_divergence(divergence: Any) -> Divergence:
    """The argument itself, or a refusal that shows what to pass."""
    if isinstance(divergence, Divergence):
        return divergence
    if isinstance(divergence, type) and issubclass(divergence, Divergence):
        name = divergence.__name__
        raise OptionError(f"divergence is the class {name}. Pass an instance: {name}(...).")
    raise OptionError(
        f"divergence must be a divergence such as dro.KL(radius=0.1), not {divergence!r}. "
        "A set that moves the samples, such as dro.Box, goes in perturbation=."
    )
