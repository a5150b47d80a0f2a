"""The profile divergence of a mean: the least rho whose ball reaches a given value."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.mean_bounds import spread

LARGEST_RADIUS = 1e6  # times the sample size; a ball that large which falls short always will


def least_rho(shortfall: Callable[[float], float], guess: float, size: float, tol: float) -> float:
    """The least rho at which a falling shortfall is no longer positive; inf if there is none."""
    from scipy.optimize import brentq

    # A ball's reach is nearly linear in the square root of rho.
    @cache
    def at(root: float) -> float:
        return max(shortfall(root**2), -1e300)

    if at(0.0) <= 0:
        return 0.0
    low, high = 0.0, math.sqrt(guess)
    while at(high) > 0:
        if high**2 > LARGEST_RADIUS * size:
            return math.inf
        low, high = high, high * (1.5 if high**2 < size else 8)
    return float(brentq(at, low, high, xtol=1e-14, rtol=tol, maxiter=500)) ** 2


def scalar_profile(values: Floats, q: Floats, theta: float, family: Divergence, n: float) -> float:
    distance = theta - float(q @ values)
    ahead = math.copysign(1, distance) * (values - theta)  # its worst case must reach 0
    if q @ ahead >= -1e-15 * np.abs(values).max():
        return 0.0
    if ahead.max() < 0:
        return math.inf
    if ahead.max() == 0:  # only the samples at theta itself may keep any weight
        corner = q * (ahead == 0)
        scale = family.with_rho(1).sized(n).radius or math.nan
        radius = family.distance(corner / corner.sum(), q)
        finite = np.diff(family.f(np.array([1e-150, 1e-300])))[0] < 1e-6
        return radius / scale if finite else math.inf

    def shortfall(rho: float) -> float:
        return -family.with_rho(rho).sized(n).worst(ahead, q).value

    return least_rho(shortfall, n * (distance / spread(values, q)) ** 2, n, 1e-12)


def vector_profile(values: Floats, theta: Floats, family: Divergence) -> tuple[float, int]:
    """DGN's Proposition 1: the statistic, and the covariance's rank, its degrees of freedom.

    The ball's means form a convex set, so the statistic is the largest over all directions.
    """
    from scipy.linalg import null_space
    from scipy.optimize import minimize

    n = len(values)
    q, mean = np.full(n, 1 / n), values.mean(axis=0)
    units = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.abs(mean) + 1e-300)
    left, sizes, axes = np.linalg.svd((values - mean) / units, full_matrices=False)
    kept = sizes > 1e-9 * math.sqrt(n)
    rank, offset = int(kept.sum()), (theta - mean) / units
    along = axes[kept] @ offset
    if np.abs(offset - along @ axes[kept]).max() > 1e-8 * max(np.abs(offset).max(), 1):
        return math.inf, rank
    target = along / sizes[kept] * math.sqrt(n)
    if not target.any():
        return 0.0, rank
    scores = left[:, kept] * math.sqrt(n) - target  # unit covariance; the hypothesis is mean 0
    straight = scores @ target / np.linalg.norm(target)
    across = scores @ null_space(target[None])

    def reach(turn: Floats, ball: Divergence) -> tuple[float, Floats]:
        extreme = ball.worst(straight + across @ turn, q)
        return extreme.value, extreme.weights @ across

    turn = np.zeros(rank - 1)
    rho = scalar_profile(straight, q, 0.0, family, n)
    for _ in range(100):
        if rank == 1 or not 0 < rho < math.inf:
            break
        ball = family.with_rho(rho).sized(n)
        turn = minimize(reach, turn, args=(ball,), jac=True, options={"gtol": 1e-10}).x
        before, rho = rho, scalar_profile(straight + across @ turn, q, 0.0, family, n)
        if rho <= before * (1 + 1e-10):
            break
    return rho, rank
