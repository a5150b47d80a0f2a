"""Points at the edge of a perturbation set, where a kink in a builder would show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.sets.perturbation_regions import Region

_FAR = 1000  # an unbounded move is probed at this many times the size of its column
_INSIDE = 1 - 1e-7  # at the very edge, a coefficient of 0 may take its term away
_MOST_PAIRED = 8  # columns, for each pair of them to be probed


def extreme_points(data: Floats, region: Region, alike: bool) -> Iterator[tuple[int, Floats]]:
    """(sample, moved data), farthest along each of a few directions.

    Unless the samples are `alike` in all that does not move, each may have a kink of its own.
    """
    far = _FAR * np.maximum(np.abs(data).max(axis=0), 1)
    region = replace(
        region,
        lower=np.where(np.isinf(region.lower), -far, region.lower),
        upper=np.where(np.isinf(region.upper), far, region.upper),
    )
    moves = ((region.lower != 0) | (region.upper != 0)).any(axis=0)
    seen = set()
    for position, slopes in enumerate(_directions(np.eye(len(moves))[moves])):
        points = data + _INSIDE * region.argmax(slopes[None])
        farthest = [int((points @ slopes).argmax())]
        for sample in farthest if alike or position >= 2 else range(len(data)):
            if (key := (sample, points[sample].tobytes())) not in seen:
                seen.add(key)
                yield sample, points[sample]


def _directions(axes: Floats) -> Iterator[Floats]:
    """All columns together, then each alone, each against the rest, and pairs."""
    together = axes.sum(axis=0)
    pairs = combinations(axes if len(axes) <= _MOST_PAIRED else [], 2)
    mixed = [a + sign * b for a, b in pairs for sign in (1, -1)]
    for direction in [together, *axes, *(2 * axes - together), *mixed]:
        yield direction
        yield -direction
