"""What every set of moves shares, and the three kinds of ambiguity that a rewrite accepts."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import OptionError
from pyomo_dro.options import number_within
from pyomo_dro.sets.perturbation_regions import FacetRegion, NormRegion, Region
from pyomo_dro.sets.perturbation_sites import Sites, checked_support, name_given, scaled_size

Size: TypeAlias = ArrayLike | pd.Series | pd.DataFrame | Mapping[Any, "Size"]  # by Param or name
Support: TypeAlias = Mapping[str, tuple[float | None, float | None]] | None
Params: TypeAlias = Sequence[str] | None


@dataclass(frozen=True)
class RegionMixture:
    """Each sample moves within `regions[j]` with probability `shares[j]`."""

    regions: list[Region]
    shares: list[float]


@dataclass(frozen=True)
class Transport:
    """The lengths of the moves, each within `room`, draw on one budget."""

    room: Region
    budget: float
    norm: float
    splits: bool  # the budget bounds their mean, and a sample may split; otherwise their sum

    @property
    def dual_norm(self) -> float:
        return {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}[self.norm]


@dataclass(frozen=True)
class ColumnLimits:
    """Each column's moves, over all the samples, have a Euclidean length of at most `limits`."""

    room: Region
    limits: Floats
    features_only: bool  # a column that multiplies no variable stays where it is


Ambiguity: TypeAlias = RegionMixture | Transport | ColumnLimits


class Perturbation:
    """How far the samples may be from the truth.

    A Param's domain limits where it can move, and `support={"demand": (0, 500)}` narrows that.
    `params=[...]` names the Params that move. By default all the uncertain ones do, except those
    whose domain is a list of values, such as class labels.
    """

    couples_samples: ClassVar[bool] = False
    size_name: ClassVar[str] = "eps"  # the attribute that `scaled` multiplies
    support: Support = None
    params: Params = None

    def __init__(self, *, support: Support = None, params: Params = None) -> None:
        if support is not None:
            self.support = checked_support(support)
        if params is not None:
            listed = params if isinstance(params, list | tuple | set | pd.Index) else [params]
            self.params = [name_given(param) for param in listed]
            if not self.params:
                raise OptionError("params= is empty. Name the Params that move, or leave it out.")

    def ambiguity(self, sites: Sites) -> Ambiguity:
        raise OptionError(f"{self!r} is not a set. Use one such as dro.Box(1.0).")

    def resolved(self, sites: Sites) -> Self:
        """The same set, with any size that depends on the samples filled in."""
        return self

    def scaled(self, factor: float) -> Self:
        return self._with(self.size_name, scaled_size(getattr(self, self.size_name), factor))

    @property
    def size(self) -> float | None:
        """What `resized` replaces: 1 if the set has no single size, and None if it is not set."""
        size = getattr(self, self.size_name)
        return size if size is None or isinstance(size, int | float) else 1.0

    def resized(self, size: float) -> Self:
        """The same shape at another size. A set with no single size is scaled by `size`."""
        size, old = checked_number(size, "A set's size"), getattr(self, self.size_name)
        single = old is None or isinstance(old, int | float)
        return self._with(self.size_name, size) if single else self.scaled(size)

    def _with(self, name: str, value: Any) -> Self:
        other = copy.copy(self)
        setattr(other, name, value)
        return other

    def __repr__(self) -> str:
        shown = (f"{name}={_shown(value)}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(s for s in shown if not s.endswith('=None'))})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _same(vars(self), vars(other))

    def __hash__(self) -> int:
        return hash(type(self))


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_shown(item)}" for key, item in value.items()) + "}"
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame):
        table = np.asarray(value)
        return repr(table.tolist()) if table.size <= 12 else f"<table of shape {table.shape}>"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[k], right[k]) for k in left)
    if isinstance(left, pd.Series | pd.DataFrame):
        return bool(left.equals(right))
    return bool(np.array_equal(left, right))


def checked_number(value: Any, name: str) -> float:
    return number_within(value, name, 0, math.inf, below=True)


class SampleSet(Perturbation):
    """Each sample moves within its own copy of one set (XCM, Theorem 2.1)."""

    def within(self, sites: Sites, room: Region) -> Region:
        """The set's moves that lie in the box `room`: a `Region`, or `NormRegion.of` one.

        For other linear limits, return `Polytope(A, b).within(sites, room)`.
        """
        raise OptionError(f"{type(self).__name__} must define within(self, sites, room).")

    def region(self, sites: Sites) -> Region:
        region = self.within(sites, sites.room(self.support))
        if type(region) not in (Region, NormRegion, FacetRegion):
            raise OptionError(
                f"{type(self).__name__}.within returned a {type(region).__name__}, which has no "
                "counterpart. Return a Region, NormRegion.of(...) or Polytope(A, b).within(...)."
            )
        if (region.lower > region.upper).any():
            raise OptionError(
                f"{self!r} allows no move: its within() returned a lower bound above the upper "
                "one. Check the sign of its size."
            )
        return region

    def ambiguity(self, sites: Sites) -> RegionMixture:
        return RegionMixture([self.region(sites)], [1.0])
