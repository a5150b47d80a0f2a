"""Interval arithmetic, for all samples at once. A range is a pair: its lowest and highest value.

A row bounds each of its terms by the range of the others (Savelsbergh, 1994).
"""

from __future__ import annotations

from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats, Ints

Range: TypeAlias = tuple[Any, Any]  # numbers, or arrays that broadcast


def product_range(left: Range, right: Range) -> Range:
    """With 0 times infinity as 0."""
    if np.ndarray not in map(type, (*left, *right)):  # NumPy is slow on numbers
        ends = [a * b if a and b else 0.0 for a in left for b in right]
        return min(ends), max(ends)
    factors = left[:1] if left[0] is left[1] else left
    with np.errstate(invalid="ignore"):
        ends = [np.where(np.isnan(end := a * b), 0.0, end) for a in factors for b in right]
    return reduce(np.minimum, ends), reduce(np.maximum, ends)


def row_sums(terms: Floats, row: Ints, count: int) -> Floats:
    """Samples x terms, added up into samples x rows."""
    sums = np.zeros((count, len(terms)))
    np.add.at(sums, row, terms.T)
    return sums.T


def rest_of_row(
    terms: Floats, row: Ints, constants: Floats, infinity: float, mate: Ints | None = None
) -> Floats:
    """For each term, one end of the range of its row without it, and without its `mate`, if any.

    `terms` has that end of each term's range, samples x terms, where it may be `infinity`.
    `constants` is samples x rows. A term with no mate has -1.
    """
    parts = np.array([np.where(np.isfinite(terms), terms, 0.0), ~np.isfinite(terms)])
    rest = np.array([row_sums(part, row, constants.shape[1])[:, row] for part in parts]) - parts
    if mate is not None:
        rest[:, :, mate >= 0] -= parts[:, :, mate[mate >= 0]]
    return np.where(rest[1] > 0, infinity, rest[0] + constants[:, row])
