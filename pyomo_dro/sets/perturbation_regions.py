"""Where each sample may move: the geometry behind every perturbation set.

A move is a vector with an entry for each of a region's columns. An array here has a row for
each sample, or one row that stands for all of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, compact

# By column: 1 or -1 if a move that way never lowers the loss. Other columns are left out.
Trends: TypeAlias = Mapping[int, int]

_SLACK = 1e-12
MOST_NUMBERS = 10_000_000  # in one table of vertices


def _rows(table: Floats, samples: Ints) -> Floats:
    return compact(table[samples]) if len(table) > 1 else table


@dataclass(frozen=True, eq=False)
class Region:
    """lower <= move <= upper. Subclasses add a limit that ties the columns together."""

    columns: tuple[int, ...]
    lower: Floats
    upper: Floats

    @property
    def is_box(self) -> bool:
        return type(self) is Region

    @property
    def can_move(self) -> Bools:
        """For each column, whether some sample may move it."""
        return ((self.lower != 0) | (self.upper != 0)).any(axis=0)

    @property
    def factors(self) -> list[Region]:
        """The regions, each on columns of its own, whose Cartesian product this is."""
        return [self]

    def tie_of(self, column: int) -> Hashable:
        """The same for the columns of one factor. In a product's box, it is the column itself."""
        return "one factor"

    @cached_property
    def position(self) -> dict[int, int]:
        return {column: k for k, column in enumerate(self.columns)}

    def of_samples(self, samples: Ints) -> Self:
        return replace(self, lower=_rows(self.lower, samples), upper=_rows(self.upper, samples))

    def restricted(self, columns: Iterable[int]) -> Region:
        """A region that allows the same moves of these columns, with as few others as it can."""
        kept = sorted(self.position[column] for column in columns)
        names = tuple(self.columns[k] for k in kept)
        return Region(names, compact(self.lower[:, kept]), compact(self.upper[:, kept]))

    def argmax(self, slopes: Floats) -> Floats:
        """The moves that maximise slopes @ move."""
        rest = np.clip(0.0, self.lower, self.upper)
        return np.where(slopes > 0, self.upper, np.where(slopes < 0, self.lower, rest))

    def anchor(self) -> Floats:
        """One allowed move; no move at all, if that is allowed."""
        return self.argmax(np.zeros((1, len(self.columns))))

    def corners(self, limit: int, trends: Trends) -> Floats | None:
        """Samples x vertices x columns: a convex loss is worst at one. None past `limit`."""
        rows, width = max(len(self.lower), len(self.upper)), len(self.columns)
        sides = [{1: (1,), -1: (0,), 0: (0, 1)}[trends.get(k, 0)] for k in self.columns]
        if math.prod(map(len, sides)) > min(limit, MOST_NUMBERS // (rows * width)):
            return None
        high = np.array(list(itertools.product(*sides)), dtype=bool)
        return np.where(high, self.upper[:, None], self.lower[:, None])

    def reach(self, weights: Floats, norm: float) -> Floats:
        """For each sample, at least the largest norm of weights * move."""
        return np.linalg.norm(weights * np.maximum(self.upper, -self.lower), norm, axis=1)

    def contains(self, other: Region) -> bool:
        """Whether every move of `other`, on the same columns, is provably one of these."""
        room = 1e-9 * (self.upper - self.lower)
        return bool(((other.lower >= self.lower - room) & (other.upper <= self.upper + room)).all())


@dataclass(frozen=True, eq=False)
class NormRegion(Region):
    """The bounds, and ||move / scale|| <= 1 in the 1-norm or the 2-norm."""

    scale: Floats
    norm: int

    @staticmethod
    def of(box: Region, scale: Floats, norm: float) -> Region:
        """The part of `box` inside the ball: a plain box, if the norm never binds."""
        lower = compact(np.maximum(box.lower, -scale))
        upper = compact(np.minimum(box.upper, scale))
        if norm != math.inf:
            ball = NormRegion(box.columns, lower, upper, compact(scale), int(norm))
            if (np.linalg.norm(np.maximum(*ball.caps), norm, axis=1) > 1 + _SLACK).any():
                return ball
        return Region(box.columns, lower, upper)

    def of_samples(self, samples: Ints) -> Self:
        return replace(super().of_samples(samples), scale=_rows(self.scale, samples))

    @cached_property
    def inverse_scale(self) -> Floats:
        return np.divide(1.0, self.scale, out=np.zeros(self.scale.shape), where=self.scale > 0)

    @cached_property
    def caps(self) -> tuple[Floats, Floats]:
        """How far each column may go down and up, in units of `scale`."""
        return -self.lower * self.inverse_scale, self.upper * self.inverse_scale

    def restricted(self, columns: Iterable[int]) -> Region:
        box = super().restricted(columns)
        return self.of(box, self.scale[:, [self.position[k] for k in box.columns]], self.norm)

    def argmax(self, slopes: Floats) -> Floats:
        gains, caps = np.broadcast_arrays(
            np.abs(slopes) * self.scale, np.where(slopes > 0, *self.caps[::-1]) * (slopes != 0)
        )
        shares = fill_in_order(gains, caps) if self.norm == 1 else _fill_together(gains, caps)
        return np.clip(np.sign(slopes) * shares * self.scale, self.lower, self.upper)

    def corners(self, limit: int, trends: Trends) -> Floats | None:
        if self.norm == 2:
            return None
        trend = np.array([trends.get(k, 0) for k in self.columns])
        down, up = np.broadcast_arrays(self.caps[0] * (trend <= 0), self.caps[1] * (trend >= 0))
        limit = min(limit, MOST_NUMBERS // up.size)
        kinds, kind_of = np.unique(np.hstack([down, up]), axis=0, return_inverse=True)
        shares = _budget_corners(kinds, trend, limit)
        return None if shares is None else shares[kind_of.ravel()] * self.scale[:, None]

    def reach(self, weights: Floats, norm: float) -> Floats:
        sizes = np.atleast_2d(weights * self.scale)
        if self.norm == 1:
            sizes, caps = np.broadcast_arrays(sizes, np.maximum(*self.caps))
            if norm == 1:
                return (sizes * fill_in_order(sizes, caps)).sum(axis=1)
            # A square lies under its chord from 0 to the cap.
            chords = sizes**2 * caps
            return np.sqrt((chords * fill_in_order(chords, caps)).sum(axis=1))
        ball = sizes.max(axis=1) if norm == 2 else np.linalg.norm(sizes, axis=1)
        return np.minimum(ball, super().reach(weights, norm))

    def contains(self, other: Region) -> bool:
        inside = (other.reach(self.inverse_scale, self.norm) <= 1 + 1e-9).all()
        return bool(inside) and super().contains(other)


def fill_in_order(gains: Floats, caps: Floats) -> Floats:
    """Spend a budget of 1 on the highest gains first."""
    order = np.argsort(-gains, axis=1, kind="stable")
    ordered = np.take_along_axis(caps, order, axis=1)
    shares = np.empty(caps.shape)
    left = 1 - (np.cumsum(ordered, axis=1) - ordered)
    np.put_along_axis(shares, order, np.clip(left, 0, ordered), axis=1)
    return shares


def _fill_together(gains: Floats, caps: Floats) -> Floats:
    """Grow all shares in proportion to their gains, each up to its cap, to a length of 1."""
    shares, active = np.zeros(caps.shape), np.arange(len(caps))
    capped = caps <= 0
    while len(active):
        free = np.where(capped, 0.0, gains)
        left = np.sqrt(np.maximum(1 - (caps**2 * capped).sum(axis=1), 0))
        length = np.linalg.norm(free, axis=1)
        trial = np.where(capped, caps, free * (left / np.where(length > 0, length, 1))[:, None])
        shares[active] = trial
        over = trial > caps
        again = over.any(axis=1)
        active, gains, caps = active[again], gains[again], caps[again]
        capped = (capped | over)[again]
    return shares


def _budget_corners(caps: Floats, trend: Ints, limit: int) -> Floats | None:
    """The vertices of a budget of 1, for each row of caps: those going down, then those going up.

    At a vertex some columns are at a cap, and at most one other takes what is left.
    """
    kinds, width = len(caps), len(trend)
    down, up = caps[:, :width], caps[:, width:]
    # With budget to spare, a column stays at 0 only where 0 is a bound that can be the worst.
    may_rest = np.where(trend == 0, np.minimum(down, up), np.maximum(down, up)) <= 0
    kind, shares, last = np.arange(kinds), np.zeros((kinds, width)), np.full(kinds, -1)
    found: list[tuple[Ints, Floats]] = []
    counts = np.zeros(kinds, dtype=int)
    while len(kind):
        left = 1 - np.abs(shares).sum(axis=1)
        done = (left <= _SLACK) | (may_rest[kind] | (shares != 0)).all(axis=1)
        found.append((kind[done], shares[done]))
        counts += np.bincount(kind[done], minlength=kinds)
        grown, waiting = [], 0
        for side in range(2 * width):
            k, sign = side % width, (1 if side >= width else -1)
            cap = caps[kind, side]
            usable = (shares[:, k] == 0) & (cap > 0) & (left > _SLACK)
            partly = usable & (cap > left + _SLACK)
            wholly = usable & ~partly & (last < k)
            ends, steps = shares[partly], shares[wholly]
            ends[:, k], steps[:, k] = sign * left[partly], sign * cap[wholly]
            found.append((kind[partly], ends))
            grown.append((kind[wholly], steps, np.full(len(steps), k)))
            counts += np.bincount(kind[partly], minlength=kinds)
            waiting += len(steps)
            if counts.max() > limit or waiting > 4 * limit * kinds:
                return None
        kind, shares, last = (np.concatenate(part) for part in zip(*grown, strict=True))
    kind, shares = (np.concatenate(part) for part in zip(*found, strict=True))
    return _by_kind(kind, shares, kinds)


def _by_kind(kind: Ints, points: Floats, kinds: int) -> Floats:
    """Kinds x points x columns. A kind with fewer points than others repeats its last."""
    counts = np.bincount(kind, minlength=kinds)
    places = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    return points[np.argsort(kind, kind="stable")][places + (np.cumsum(counts) - counts)[:, None]]


@dataclass(frozen=True, eq=False)
class FacetRegion(Region):
    """The bounds, and normals @ move <= limits."""

    normals: Floats
    limits: Floats
    hull: Floats  # 2 x columns: the bounds that the facets imply by themselves

    @cached_property
    def facets(self) -> tuple[Floats, Floats]:
        """The normals and each sample's limits, with the bounds that can bind among them."""
        low = (self.lower > self.hull[0]).any(axis=0)
        high = (self.upper < self.hull[1]).any(axis=0)
        axes = np.eye(len(self.columns))
        parts = [self.limits[None], -self.lower[:, low], self.upper[:, high]]
        rows = max(map(len, parts))
        limits = np.hstack([np.broadcast_to(part, (rows, part.shape[1])) for part in parts])
        return np.vstack([self.normals, -axes[low], axes[high]]), limits

    def restricted(self, columns: Iterable[int]) -> Region:
        return self

    def anchor(self) -> Floats:
        return np.zeros((1, len(self.columns))) if (self.limits >= 0).all() else super().anchor()

    def argmax(self, slopes: Floats) -> Floats:
        if (corners := self._vertices) is None or corners.shape[1] * len(slopes) > MOST_NUMBERS:
            return maximise_over(*self.facets, slopes)
        best = (corners @ slopes[:, :, None])[:, :, 0].argmax(axis=1)
        return corners[np.arange(len(corners)), best]

    def corners(self, limit: int, trends: Trends) -> Floats | None:
        found = self._vertices
        return found if found is not None and found.shape[1] <= limit else None

    @cached_property
    def _vertices(self) -> Floats | None:
        normals, limits = self.facets
        count, width = normals.shape
        kinds, kind_of = np.unique(limits, axis=0, return_inverse=True)
        if math.comb(count, width) * count * max(len(kinds), width) > MOST_NUMBERS // 2:
            return None
        bases = np.array(list(itertools.combinations(range(count), width)))
        # Columns in like units, so that one tolerance suits them all.
        span = np.where(self.hull[1] > self.hull[0], self.hull[1] - self.hull[0], 1.0)
        lengths = np.linalg.norm(normals * span, axis=1)
        normals, kinds = normals * span / lengths[:, None], kinds / lengths
        bases = bases[np.abs(np.linalg.det(normals[bases])) > 1e-14]
        points = np.einsum("bij,kbj->kbi", np.linalg.inv(normals[bases]), kinds[:, bases])
        kind, basis = np.nonzero((points @ normals.T <= kinds[:, None] + 1e-10).all(axis=2))
        points = points[kind, basis]
        _, first = np.unique(np.column_stack([kind, points.round(10)]), axis=0, return_index=True)
        counts = np.bincount(kind[first], minlength=len(kinds))
        if counts.min() == 0 or counts.max() * len(limits) * width > MOST_NUMBERS:
            return None
        moves = _by_kind(kind[first], points[first] * span, len(kinds))[kind_of.ravel()]
        return np.clip(moves, self.lower[:, None], self.upper[:, None])

    def reach(self, weights: Floats, norm: float) -> Floats:
        if self._vertices is None:
            return super().reach(weights, norm)
        sizes = np.linalg.norm(np.atleast_2d(weights)[:, None] * self._vertices, norm, axis=2)
        return sizes.max(axis=1)

    def contains(self, other: Region) -> bool:
        room = 1e-9 * np.abs(self.normals) @ (self.hull[1] - self.hull[0])
        sides = zip(self.normals, self.limits + room, strict=True)
        return all((other.argmax(a[None]) @ a <= b).all() for a, b in sides)


def maximise_over(normals: Floats, limits: Floats, slopes: Floats) -> Floats:
    """For each row of `slopes` and `limits`, the best point; NaN if there is none."""
    from scipy import sparse
    from scipy.optimize import linprog

    rows, width = max(len(limits), len(slopes)), normals.shape[1]
    sizes = np.abs(slopes).max(axis=1, keepdims=True)
    parts = (slopes / np.where(sizes > 0, sizes, 1), limits)
    table = np.hstack([np.broadcast_to(part, (rows, part.shape[1])) for part in parts])
    kinds, kind_of = np.unique(table, axis=0, return_inverse=True)
    points = []
    for chunk in np.split(kinds, range(200, len(kinds), 200)):
        matrix = sparse.kron(sparse.eye(len(chunk)), normals)
        costs, sides = -chunk[:, :width].ravel(), chunk[:, width:].ravel()
        found = linprog(costs, matrix, sides, bounds=(None, None))
        points.append(found.x if found.status == 0 else np.full(len(costs), np.nan))
    return np.concatenate(points).reshape(-1, width)[kind_of.ravel()]
