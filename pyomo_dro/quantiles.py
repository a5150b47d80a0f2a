"""Quantiles of weighted samples, which bound whatever only a share of the samples may exceed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats, Ints

ROUNDING = 1e-9  # in a sum of probabilities


def are_equal(probabilities: Floats) -> bool:
    return bool(np.ptp(probabilities) <= ROUNDING * probabilities.max())


def quantile(values: Floats, weights: Floats, alpha: float, slack: float = ROUNDING) -> Floats:
    """Down each column, the least value that is exceeded with a probability of at most alpha."""
    order = np.argsort(-values, axis=0)
    count = (np.cumsum(weights[order], axis=0) <= alpha + slack).sum(axis=0, keepdims=True)
    chosen = np.take_along_axis(order, np.minimum(count, len(values) - 1), axis=0)
    return np.take_along_axis(values, chosen, axis=0)[0]


class UpperTail(NamedTuple):
    """The way down from the highest value to a quantile, one sample at a time."""

    highest: float
    samples: Ints  # those above the quantile, from the highest down
    steps: Floats  # from each one's value to the next


def upper_tail(values: Floats, weights: Floats, alpha: float) -> UpperTail:
    level = float(quantile(values, weights, alpha))
    above = np.flatnonzero((values > level) & (weights > 0))
    above = above[np.argsort(-values[above], kind="stable")]
    return UpperTail(
        float(values[above].max(initial=level)), above, -np.diff([*values[above], level])
    )
