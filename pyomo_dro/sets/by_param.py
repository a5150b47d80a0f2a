"""A set of its own for each Param: the Cartesian product of sets of moves."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pyomo_dro.arrays import Floats, Ints, compact
from pyomo_dro.errors import OptionError
from pyomo_dro.sets.perturbation_base import SampleSet
from pyomo_dro.sets.perturbation_regions import MOST_NUMBERS, Region, Trends
from pyomo_dro.sets.perturbation_sites import Sites, name_given


class ByParam(SampleSet):
    """Each Param moves within its own set, whatever the others do.

    `sets` maps the name of a Param or an entry, or a tuple of names that share a set, to a Box,
    Ball, Budgeted or Polytope. Params that it does not name stay as given. Every call that takes
    a perturbation also takes the bare mapping.
    """

    size_name = "sets"

    def __init__(self, sets: Mapping[str | tuple[str, ...], SampleSet]) -> None:
        if not isinstance(sets, Mapping) or not sets:
            raise OptionError(
                "ByParam takes a set for each Param, as in {'demand': dro.Box(2), 'price': "
                f"dro.Ball(0.1)}}, not {sets!r}."
            )
        self.sets: dict[Any, SampleSet] = {}
        for key, own in sets.items():
            name = tuple(map(name_given, key)) if isinstance(key, tuple) else name_given(key)
            if not isinstance(own, SampleSet):
                raise OptionError(
                    f"{name!r} is given {own!r}. Where Params have sets of their own, each must "
                    "limit a sample by itself: Box, Ball, Budgeted or Polytope. To share a budget "
                    "among the samples of some Params alone, pass that set with params=[...]."
                )
            self.sets[name] = own

    def _columns(self, sites: Sites) -> list[Ints]:
        """Of each set."""
        names = (key if isinstance(key, tuple) else [key] for key in self.sets)
        found = [np.sort(sites.chosen(own)) for own in names]
        if (counts := np.bincount(np.concatenate(found))).max() > 1:
            raise OptionError(f"'{sites.names[counts.argmax()]}' is given two sets. Keep one.")
        return found

    def resolved(self, sites: Sites) -> Self:
        pairs = zip(self.sets.items(), self._columns(sites), strict=True)
        return self._with("sets", {key: own.resolved(_among(sites, k)) for (key, own), k in pairs})

    def scaled(self, factor: float) -> Self:
        return self._with("sets", {key: own.scaled(factor) for key, own in self.sets.items()})

    def region(self, sites: Sites) -> Region:
        factors = [
            replace(own.region(_among(sites, columns)), columns=tuple(columns.tolist()))
            for own, columns in zip(self.sets.values(), self._columns(sites), strict=True)
        ]
        return ProductRegion.of(tuple(range(len(sites.names))), factors)

    def within(self, sites: Sites, room: Region) -> Region:
        return self.region(sites)  # each set has its own support


def _among(sites: Sites, columns: Ints) -> Sites:
    """These columns alone. They are named, so even categories move."""
    return replace(
        sites,
        names=[sites.names[k] for k in columns],
        components=[sites.components[k] for k in columns],
        data=sites.data[:, columns],
        lower=sites.lower[columns],
        upper=sites.upper[columns],
        categorical=np.zeros(len(columns), bool),
    )


@dataclass(frozen=True, eq=False)
class ProductRegion(Region):
    """The moves that lie in each of several `parts`, which share no column."""

    parts: tuple[Region, ...]

    @staticmethod
    def of(columns: tuple[int, ...], factors: list[Region]) -> Region:
        """A plainer region, where that says the same. A column in no factor does not move."""
        position = {column: k for k, column in enumerate(columns)}
        rows = max((max(len(f.lower), len(f.upper)) for f in factors), default=1)
        lower, upper = np.zeros((2, rows, len(columns)))
        for factor in factors:
            places = [position[column] for column in factor.columns]
            lower[:, places], upper[:, places] = factor.lower, factor.upper
        box = Region(columns, compact(lower), compact(upper))
        tied = [factor for factor in factors if not factor.is_box]
        if not tied:
            return box
        if tied[0].columns == columns:
            return tied[0]
        rest = box.restricted(set(columns).difference(*(factor.columns for factor in tied)))
        return ProductRegion(columns, box.lower, box.upper, (*tied, rest))

    @property
    def factors(self) -> list[Region]:
        return [part for part in self.parts if part.columns]

    def _places(self, factor: Region) -> list[int]:
        return [self.position[column] for column in factor.columns]

    def tie_of(self, column: int) -> Hashable:
        k = next(k for k, factor in enumerate(self.factors) if column in factor.position)
        return column if self.factors[k].is_box else f"factor {k}"

    def of_samples(self, samples: Ints) -> Self:
        parts = tuple(factor.of_samples(samples) for factor in self.factors)
        return replace(super().of_samples(samples), parts=parts)

    def restricted(self, columns: Iterable[int]) -> Region:
        wanted = set(columns)
        kept = [f.restricted(own) for f in self.factors if (own := wanted & set(f.columns))]
        if len(kept) == 1:
            return kept[0]
        return self.of(tuple(sorted(k for factor in kept for k in factor.columns)), kept)

    def _joined(self, pieces: list[Floats]) -> Floats:
        """Each factor's moves, side by side in the last axis."""
        moves = np.empty((*np.broadcast_shapes(*(p.shape[:-1] for p in pieces)), len(self.columns)))
        for factor, piece in zip(self.factors, pieces, strict=True):
            moves[..., self._places(factor)] = piece
        return moves

    def argmax(self, slopes: Floats) -> Floats:
        return self._joined([f.argmax(slopes[:, self._places(f)]) for f in self.factors])

    def anchor(self) -> Floats:
        return self._joined([factor.anchor() for factor in self.factors])

    def corners(self, limit: int, trends: Trends) -> Floats | None:
        found = [own for f in self.factors if (own := f.corners(limit, trends)) is not None]
        if len(found) < len(self.factors):
            return None
        counts = [own.shape[1] for own in found]
        if math.prod(counts) > min(
            limit, MOST_NUMBERS // max(map(len, found)) // len(self.columns)
        ):
            return None
        picks = np.indices(counts).reshape(len(counts), -1)
        return self._joined([own[:, pick] for own, pick in zip(found, picks, strict=True)])

    def reach(self, weights: Floats, norm: float) -> Floats:
        table = np.atleast_2d(weights) * np.ones(len(self.columns))
        reaches = [factor.reach(table[:, self._places(factor)], norm) for factor in self.factors]
        return np.linalg.norm(np.broadcast_arrays(*reaches), norm, axis=0)

    def contains(self, other: Region) -> bool:
        def seen_by(factor: Region) -> Region:
            own = other.restricted(factor.columns)
            if own.columns == factor.columns:
                return own
            places = [other.position[column] for column in factor.columns]
            return Region(factor.columns, other.lower[:, places], other.upper[:, places])

        return all(factor.contains(seen_by(factor)) for factor in self.factors)
