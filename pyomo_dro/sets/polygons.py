"""Divergence balls whose f is piecewise linear, so that their worst case is a linear program.

Tangents to a convex f lie below it, so their ball holds the true one. Chords lie above it, so
their ball lies within the true one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.sets.ball import slope_of
from pyomo_dro.sets.divergences import CVaR, Divergence, TotalVariation

# The values of f / radius at which tangents touch, on each side of t = 1. Between two of them a
# quadratic f is missed by about 2% of f + radius, and at most 1e-4 of the mass lies past the last.
_LEVELS = (0.5 * np.sinh(0.25 * np.arange(1, 25))) ** 2
_EXTREME_RATIO = 1e5  # ratios become coefficients, so none is above this or below its inverse


class PolygonBall(NamedTuple):
    """E f(p / q) <= 1, where f joins the points (ratio, cost) and goes on at `last_slope`."""

    ratios: Floats
    costs: Floats
    last_slope: float  # infinite if no ratio may pass the last
    exact: bool  # False if it is larger than the ball that it stands for


def polygon_ball(divergence: Divergence, *, inner: bool = False) -> PolygonBall:
    """The sized ball if f is piecewise linear; otherwise one around it, or an `inner` one."""
    ends = np.array([0.0, 1.0])
    if isinstance(divergence, CVaR) and divergence.tail > 0:
        return PolygonBall(ends / divergence.tail, 0 * ends, math.inf, exact=True)
    radius = math.inf if divergence.radius is None else divergence.radius
    if isinstance(divergence, TotalVariation) or radius == math.inf:
        return PolygonBall(ends, 0 * ends, 1 / min(radius, 1), exact=True)

    tilt = slope_of(divergence, np.ones(1))  # f and f - tilt (t - 1) have the same ball

    @np.errstate(over="ignore")
    def cost_at(t: Floats) -> Floats:
        return (divergence.f(t) - tilt * (t - 1)) / radius

    logs = np.geomspace(1e-7, math.log(_EXTREME_RATIO), 4000)
    sides = [
        t[np.searchsorted(cost_at(t), _LEVELS).clip(max=len(t) - 1)]
        for t in (np.exp(-logs), np.exp(logs))
    ]
    ratios = np.unique(np.concatenate([[1.0], *sides]))
    costs, slopes = cost_at(ratios), (slope_of(divergence, ratios) - tilt) / radius
    if inner:
        return PolygonBall(ratios, costs, math.inf, exact=True)
    turns = np.append(True, np.diff(slopes) > 1e-7 * np.abs(slopes[1:]))
    slopes, at_one = slopes[turns], (costs + slopes * (1 - ratios))[turns]
    corners = np.append(0.0, 1 - np.diff(at_one) / np.diff(slopes))
    return PolygonBall(corners, at_one + slopes * (corners - 1), float(slopes[-1]), exact=False)
