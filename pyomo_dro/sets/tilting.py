"""Worst-case weights of the smooth divergences: the base weights, tilted towards high losses.

Every function takes positive base weights q that sum to 1, and losses that are not constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats

# The weights, and their derivatives in their own losses at fixed dual variables.
Tilted: TypeAlias = tuple[Floats, Floats | None]

_NEWTON_STEPS = 30
_LOG_TILT_LIMIT = 690.0  # exp of it is still a float


def on_the_worst(losses: Floats, q: Floats) -> Floats:
    """All the mass, on the scenarios tied for the highest loss."""
    weights = q * (losses == losses.max())
    return weights / weights.sum()


def chi_square(losses: Floats, q: Floats, r: float) -> Tilted | None:
    """Weights linear in the loss. Those that come out negative are zero at the optimum too."""
    size, kept, mass = len(q), None, 1.0
    for _ in range(_NEWTON_STEPS):
        centred = losses - (q @ losses) / mass
        centred -= (q @ centred) / mass  # again, since the tilt magnifies any rounding left
        weights = q * centred
        spread, room = float(weights @ centred), r - (1 - mass) / mass
        if not (1e-290 < spread < math.inf and room > 0):
            return None
        tilt = math.sqrt(room / spread)
        np.multiply(centred, tilt, out=weights)
        weights += 1 / mass
        if weights.min() >= 0:
            weights *= q
            if kept is None:
                return weights, tilt * q
            return spread_out(weights, kept, size), spread_out(tilt * q, kept, size)
        positive = np.flatnonzero(weights > 0)
        kept = positive if kept is None else kept[positive]
        losses, q = losses[positive], q[positive]
        mass = float(q.sum())
        if losses.min() == losses.max():
            return spread_out(q / mass, kept, size), None
    return None


def spread_out(values: Floats, positions: np.ndarray, size: int) -> Floats:
    """`values` at `positions`, and zero elsewhere."""
    full = np.zeros(size)
    full[positions] = values
    return full


def renyi_radius(k: float, r: float) -> float:
    """log E (p/q)^k / (k(k-1)) on the boundary of a Cressie-Read ball; infinite if it has none."""
    order = k * (k - 1)
    if order == 0:
        return r / 2
    return math.log1p(order * r / 2) / order if order * r / 2 > -1 else math.inf


def cressie_read(losses: Floats, q: Floats, k: float, r: float) -> Tilted | None:
    """Newton's method on log theta, for weights q u with u = (1 + (k-1) theta z)+^(1/(k-1)).

    z is the loss less its maximum. The divergence and its slope come from four sums. None means
    that those sums cancel too much, or that the steps did not settle.
    """
    target = renyi_radius(k, r)
    z = losses - losses.max()
    if k > 0 and math.log(q[z == 0].sum()) >= -k * target:
        return on_the_worst(z, q), None
    noise = 1e-15 / min(abs(k) or 1.0, 1.0)
    if target < 1e8 * noise:
        return None

    mean = float(q @ z)
    base = z - mean
    weights = q * base
    weights *= base
    variance = float(weights.sum())
    if not 1e-290 < variance < math.inf:
        return None
    # The small-radius expansion about the mean, corrected for skewness, then moved to the maximum.
    theta = math.sqrt(2 * target / variance)
    theta *= math.exp(min(max((k - 2) * theta * float(weights @ base) / variance / 3, -1), 1))
    theta /= max(1 - (k - 1) * theta * mean, 0.1)

    low, high = 0.0, math.inf
    slopes = weights if k == 1 else np.empty_like(z)
    for _ in range(_NEWTON_STEPS):
        mean_log_base = _fill_tilted(z, q, k, theta, base, weights, slopes)
        total, first = float(weights.sum()), float(weights @ z)
        growth = (k - 1) * theta * first / total  # E u^k / E u - 1
        if not 1e-4 < 1 + growth < math.inf:
            return None
        log_total = math.log(total)
        if k == 0:
            distance = log_total + mean_log_base
        elif k == 1:
            distance = theta * first / total - log_total
        else:
            distance = (math.log1p(growth) / (k - 1) - log_total) / k
        if abs(distance - target) <= 2e-13 * target + noise * (1 - log_total):
            sensitivity = np.multiply(slopes, theta / total, out=base)
            weights /= total
            return weights, sensitivity

        low, high = (theta, high) if distance < target else (low, theta)
        np.multiply(slopes, z, out=base)
        cross = first if k == 1 else float(base.sum())
        bend = (float(base @ z) - cross * (first / total)) / total
        rate = theta * theta * bend / (1 + growth)  # of the distance, in log theta
        if distance > 0 and rate > 0:
            theta *= math.exp(min(max(math.log(target / distance) * distance / rate, -8), 8))
        if not low < theta < high:
            theta = math.sqrt(low * high) if low > 0 and high < math.inf else 20 * low or high / 20
    return None


def _fill_tilted(
    z: Floats, q: Floats, k: float, theta: float, base: Floats, weights: Floats, slopes: Floats
) -> float:
    """Put q u in `weights` and q du/d(theta z) in `slopes`. For k = 0, return E -log u."""
    if k == 1:
        np.exp(np.multiply(z, theta, out=weights), out=weights)
        weights *= q
        return 0.0
    np.multiply(z, (k - 1) * theta, out=base)
    if k in (0, 0.5, -1):
        base += 1
        if k == 0:
            np.divide(q, base, out=weights)
        else:
            np.divide(q, (np.square if k > 0 else np.sqrt)(base, out=weights), out=weights)
    else:
        np.log1p(np.maximum(base, -1, out=base), out=weights)
        weights /= k - 1
        np.exp(weights, out=weights)
        weights *= q
        base += 1
        np.maximum(base, 1e-300, out=base)
    np.divide(weights, base, out=slopes)
    return float(q @ np.log(base, out=base)) if k == 0 else 0.0


def cressie_read_by_search(
    losses: Floats, q: Floats, k: float, usage: Callable[[Floats], float]
) -> Floats:
    """The same family in logarithms: slower, and exact at any radius and any base weights."""
    depth = _depths(losses)

    def weights_at(log_tilt: float) -> Floats:
        if k < 1:
            log_u = np.logaddexp(0, log_tilt + np.log((1 - k) * depth)) / (k - 1)
        elif k == 1:
            log_u = -math.exp(log_tilt) * depth
        else:
            log_u = np.log1p(np.maximum((1 - k) * math.exp(log_tilt) * depth, -1)) / (k - 1)
        weights = q * np.exp(log_u)
        return weights / weights.sum()

    return _on_the_boundary(weights_at, usage, q, _LOG_TILT_LIMIT * max(1 - k, 1))


class SlopeTable(NamedTuple):
    """f' at many ratios t. Read backwards, it is the t that maximises s t - f(t)."""

    ratios: Floats
    slopes: Floats


def tabulated(
    losses: Floats, q: Floats, table: SlopeTable, usage: Callable[[Floats], float]
) -> Floats:
    """Weights q t((loss - eta) / lam) for any f.

    They meet the boundary by f itself, so the table's error enters the value only squared.
    """
    order = np.argsort(losses)  # interpolation is many times faster at sorted points
    depth, sorted_q = _depths(losses[order]), q[order]
    level = float(np.interp(1.0, table.ratios, table.slopes))

    def weights_at(log_tilt: float) -> Floats:
        drop = math.exp(log_tilt) * depth

        def unnormalised(log_top: float) -> Floats:
            return sorted_q * np.interp(level + math.exp(log_top) - drop, *table[::-1])

        top = log_tilt + math.log(sorted_q @ depth)
        light, heavy = _straddle(unnormalised, np.sum, top, _LOG_TILT_LIMIT + 10)
        lack, span = 1 - light.sum(), heavy.sum() - light.sum()
        weights = light + (heavy - light) * (lack / span) if span > 0 else light
        return spread_out(weights / weights.sum(), order, len(q))

    return _on_the_boundary(weights_at, usage, q, _LOG_TILT_LIMIT - 10)


def _depths(losses: Floats) -> Floats:
    """From 0 at the highest loss to 1 at the lowest."""
    depth = losses.max() - losses
    return depth / depth.max()


def _on_the_boundary(
    weights_at: Callable[[float], Floats], usage: Callable[[Floats], float], q: Floats, limit: float
) -> Floats:
    """The most tilted weights whose `usage` of the radius is at most 1."""
    inside, outside = _straddle(weights_at, usage, 0.0, limit)
    if usage(inside) > 1:  # the radius is below the rounding of f
        return q.copy()
    if inside is outside or usage(inside) > 1 - 1e-13:
        return inside

    # The weights jump between two neighbouring floats, and the answer lies on the jump.
    def mixed(log_odds: float) -> Floats:
        return inside / (1 + math.exp(log_odds)) + outside / (1 + math.exp(-log_odds))

    weights = _straddle(mixed, usage, 0.0, _LOG_TILT_LIMIT)[0]
    return weights if usage(weights) <= 1 else inside


def _straddle(
    path: Callable[[float], Floats], measure: Callable[[Floats], float], start: float, limit: float
) -> tuple[Floats, Floats]:
    """The nearest points of a path on either side of where a growing measure passes 1.

    If it does not pass 1 within `limit` of zero, both are the last point tried.
    """
    from scipy.optimize import brentq

    nearest: dict[bool, tuple[float, Floats]] = {}
    known: dict[float, float] = {}

    def excess(at: float) -> float:
        if at not in known:
            point = path(at)
            size = measure(point)
            known[at] = math.log(max(size, 1e-300)) if size < 1e300 else 700.0
            nearest[known[at] > 0] = at, point  # each trial narrows the bracket
        return known[at]

    step = -1.0 if excess(start) > 0 else 1.0
    while len(nearest) == 1:
        if start * math.copysign(1, step) >= limit:
            [(_, point)] = nearest.values()
            return point, point
        start = min(max(start + step, -limit), limit)
        step *= 2
        excess(start)
    brentq(excess, nearest[False][0], nearest[True][0], xtol=1e-14, maxiter=200, disp=False)
    return nearest[False][1], nearest[True][1]
