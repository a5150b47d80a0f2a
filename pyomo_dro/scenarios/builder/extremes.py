"""Points of a perturbation set, where a kink in a builder would show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

import numpy as np
from scipy import sparse

from pyomo_dro.arrays import Floats
from pyomo_dro.sets.perturbation_regions import Region

_FAR = 1000  # an unbounded move is probed at this many times the size of its column
INSIDE = 1 - 1e-7  # at the very edge, a coefficient of 0 may take its term away
_MOST_PAIRED = 8  # columns, for each pair of them to be probed
_MOST_SUMS = 12  # directions from the model's own numbers, and as many at random
_MOST_CORNERS = 20_000  # ten seconds of building a small scenario
# Spent on probes past the farthest in each direction: a third of a second, at 0.5 ms for a
# build and 10 microseconds for each of its numbers.
_SPARE_NUMBERS, _NUMBERS_IN_A_BUILD = 30_000, 50
_MOST_INNER, _FEWEST_INNER = 96, 12  # points: a twentieth of a second for a small scenario


def extreme_points(
    data: Floats, region: Region, slopes: sparse.csr_array
) -> Iterator[tuple[int, Floats]]:
    """(sample, moved data) on the region's edge, for a scenario whose numbers have these slopes.

    Each sample may have a kink of its own, through its label or a column that stays still, so
    each moves with all columns up, and down. Along the other directions the farthest sample goes
    first, and then as many of the next as are cheap to build: in a small problem, all.
    """
    region = _bounded(region, data)
    moves = region.can_move
    axes = np.eye(len(moves))
    directions = list(_directions(axes[moves], axes[~moves & (np.ptp(data, axis=0) > 0)]))
    # A threshold is often on a sum that the model uses too, and a round set has no corners.
    sums = slopes[np.flatnonzero(np.diff(slopes.indptr) > 1)[:_MOST_SUMS]].toarray()
    drawn = np.random.default_rng(0).normal(size=(_MOST_SUMS, len(moves)))
    directions += [sign * row for row in (*sums, *drawn) for sign in (1, -1) if moves.sum() > 1]
    depth = 1 + _SPARE_NUMBERS // ((slopes.shape[0] + _NUMBERS_IN_A_BUILD) * len(directions))
    seen = set()
    for position, direction in enumerate(directions):
        points = data + INSIDE * region.argmax(direction[None] * moves)
        for sample in np.argsort(-points @ direction)[: None if position < 2 else depth].tolist():
            if (key := (sample, points[sample].tobytes())) not in seen:
                seen.add(key)
                yield sample, points[sample]


def inner_points(
    data: Floats, region: Region, slopes: sparse.csr_array
) -> Iterator[tuple[int, Floats]]:
    """(sample, moved data) inside the region, where a band with other numbers would show.

    Each is on a chord between two opposite extremes, with the samples taken in turn.
    """
    region, rng = _bounded(region, data), np.random.default_rng(0)
    affordable = _SPARE_NUMBERS // (slopes.shape[0] + _NUMBERS_IN_A_BUILD)
    count = min(max(affordable, _FEWEST_INNER), _MOST_INNER)
    samples = rng.permutation(len(data))[:count]
    directions = rng.normal(size=(_FEWEST_INNER, 1, data.shape[1]))
    chords = [[(data + region.argmax(sign * d))[samples] for sign in (1, -1)] for d in directions]
    steps = -(-count // len(samples))
    for k in range(count):
        step, at = divmod(k, len(samples))
        share = (step + rng.uniform(0.25, 0.75)) / steps
        low, high = sorted((ends[at] for ends in chords[k % len(chords)]), key=tuple)
        yield int(samples[at]), low + share * (high - low)


def box_corners(data: Floats, region: Region) -> Iterator[tuple[int, Floats]] | None:
    """Every corner of a box around each sample's moves; None if there are too many to build.

    A threshold on a weighted sum of the data that cuts the box cuts off one of these.
    """
    region, axes = _bounded(region, data), np.eye(data.shape[1])
    lower, upper = (
        data + INSIDE * np.column_stack([region.argmax(sign * a[None]) @ a for a in axes])
        for sign in (-1, 1)
    )
    if np.exp2(np.minimum((lower != upper).sum(axis=1), 64)).sum() > _MOST_CORNERS:
        return None
    return (
        (sample, np.array(corner))
        for sample, sides in enumerate(np.stack([lower, upper], axis=2).tolist())
        for corner in product(*map(set, sides))
    )


def _bounded(region: Region, data: Floats) -> Region:
    far = _FAR * np.maximum(np.abs(data).max(axis=0), 1)
    return replace(
        region,
        lower=np.where(np.isinf(region.lower), -far, region.lower),
        upper=np.where(np.isinf(region.upper), far, region.upper),
    )


def _directions(axes: Floats, still: Floats) -> Iterator[Floats]:
    """The moving columns together, then each alone, each against the rest, and pairs."""
    together = axes.sum(axis=0)
    pairs = [*combinations(axes, 2), *product(axes, still)] if len(axes) <= _MOST_PAIRED else []
    mixed = [a + sign * b for a, b in pairs for sign in (1, -1)]
    for direction in [together, *axes, *(2 * axes - together), *mixed]:
        yield direction
        yield -direction
