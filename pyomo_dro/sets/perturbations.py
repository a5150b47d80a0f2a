"""Sets of moves for the samples, after Xu, Caramanis and Mannor (XCM).

To add a set that limits each sample by itself, subclass `SampleSet` and define `within`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyomo_dro.arrays import Floats, compact
from pyomo_dro.errors import DataError, OptionError
from pyomo_dro.options import number_within
from pyomo_dro.sets.by_param import ByParam
from pyomo_dro.sets.perturbation_base import (
    ColumnLimits,
    Params,
    Perturbation,
    RegionMixture,
    SampleSet,
    Size,
    Support,
    Transport,
    checked_number,
)
from pyomo_dro.sets.perturbation_regions import (
    FacetRegion,
    NormRegion,
    Region,
    maximise_over,
)
from pyomo_dro.sets.perturbation_sites import Sites, checked_size


def _norm(norm: Any) -> float:
    if not isinstance(norm, Real | str) or norm not in (1, 2, math.inf, "inf"):
        raise OptionError(f"norm must be 1, 2 or math.inf, not {norm!r}.")
    return float(norm)


def checked_perturbation(perturbation: object) -> Perturbation:
    if isinstance(perturbation, Mapping):
        return ByParam(perturbation)
    if not isinstance(perturbation, Perturbation):
        raise OptionError(
            f"perturbation= must be a set such as dro.Box(2.0) or dro.Ball(1.0), not "
            f"{perturbation!r}."
        )
    return perturbation


class Box(SampleSet):
    """Each number moves by at most `eps`, which may differ by Param or by sample.

    With no size, eps is half of each column's standard deviation times n^(-1 / (dim + 1)). Then
    eps falls to 0 while n eps^dim grows, so the decision is consistent (XCM, Theorem 3.1).
    """

    def __init__(
        self, eps: Size | None = None, *, support: Support = None, params: Params = None
    ) -> None:
        self.eps = None if eps is None else checked_size(eps, "Box's eps")
        super().__init__(support=support, params=params)

    def resolved(self, sites: Sites) -> Self:
        if self.eps is not None:
            return self
        columns = sites.chosen(self.params)
        data = np.ma.masked_invalid(sites.data[:, columns])
        mean = np.ma.average(data, axis=0, weights=sites.probabilities)
        variance = np.ma.average((data - mean) ** 2, axis=0, weights=sites.probabilities)
        varies = (data.max(axis=0) > data.min(axis=0)).filled(False)
        spread = np.sqrt(np.ma.filled(variance, 0)) * varies
        eps = spread / 2 * sites.sample_size ** (-1 / (np.count_nonzero(spread) + 1))
        names = (sites.names[k] for k in columns)
        return self._with("eps", dict(zip(names, eps.tolist(), strict=True)))

    def within(self, sites: Sites, room: Region) -> Region:
        return NormRegion.of(room, sites.sizes(self.eps, self.params, "Box's eps"), math.inf)


class Ball(SampleSet):
    """||move / eps|| <= 1, in the norm 1, 2 or inf."""

    def __init__(
        self, eps: Size, norm: float = 2, *, support: Support = None, params: Params = None
    ) -> None:
        self.eps, self.norm = checked_size(eps, "Ball's eps"), _norm(norm)
        super().__init__(support=support, params=params)

    def within(self, sites: Sites, room: Region) -> Region:
        return NormRegion.of(room, sites.sizes(self.eps, self.params, "Ball's eps"), self.norm)


class Budgeted(SampleSet):
    """Bertsimas and Sim's set: each |move| <= eps, and the sum of |move| / eps <= gamma."""

    def __init__(
        self, eps: Size, gamma: float, *, support: Support = None, params: Params = None
    ) -> None:
        self.eps, self.gamma = checked_size(eps, "Budgeted's eps"), checked_number(gamma, "gamma")
        super().__init__(support=support, params=params)

    def within(self, sites: Sites, room: Region) -> Region:
        eps = sites.sizes(self.eps, self.params, "Budgeted's eps")
        return NormRegion.of(NormRegion.of(room, eps, math.inf), self.gamma * eps, 1)


class Polytope(SampleSet):
    """A @ move <= b, which must be bounded.

    A has a column for each number that moves, in the order of the samples' columns or of
    `params`. In a DataFrame, the headers name them.
    """

    size_name = "b"

    def __init__(
        self,
        A: ArrayLike | pd.DataFrame,
        b: ArrayLike,
        *,
        support: Support = None,
        params: Params = None,
    ) -> None:
        if isinstance(A, pd.DataFrame) and not isinstance(A.columns, pd.RangeIndex):
            params = list(A.columns)
        try:
            self.A, self.b = np.array(A, dtype=float), np.array(b, dtype=float).ravel()
            valid = self.A.ndim == 2 and len(self.A) == len(self.b) and self.A.size > 0
        except (TypeError, ValueError):
            valid = False
        if not (valid and np.isfinite(self.A).all() and np.isfinite(self.b).all()):
            raise OptionError(
                "Polytope needs a matrix A and a vector b of finite numbers, with an entry of b "
                "for each row of A."
            )
        super().__init__(support=support, params=params)
        self._hull()

    def _hull(self) -> Floats:
        axes = np.eye(self.A.shape[1])
        ends = maximise_over(self.A, self.b[None], np.vstack([-axes, axes]))
        if np.isnan(ends).any():
            raise OptionError(
                "Polytope's A @ move <= b is empty or unbounded. It needs rows that limit each "
                "move on both sides."
            )
        return np.array([np.diag(half) for half in np.split(ends, 2)])

    def within(self, sites: Sites, room: Region) -> Region:
        columns, width = sites.chosen(self.params), len(sites.names)
        if len(columns) != self.A.shape[1]:
            raise OptionError(
                f"Polytope's A has {self.A.shape[1]} columns, but {len(columns)} numbers move: "
                f"{[sites.names[k] for k in columns[:10]]}. Give a column for each, or name the "
                "columns in params=[...]."
            )
        hull, normals = np.zeros((2, width)), np.zeros((len(self.A), width))
        hull[:, columns], normals[:, columns] = self._hull(), self.A
        lower, upper = np.maximum(room.lower, hull[0]), np.minimum(room.upper, hull[1])
        region = Region(room.columns, compact(lower), compact(upper))
        entries = np.count_nonzero(normals, axis=1)
        if entries.max() > 1 and (hull[0] < hull[1]).any():
            still = np.delete(np.eye(width), columns, axis=0)
            normals = np.vstack([normals[entries > 0], still, -still])
            limits = np.concatenate([self.b[entries > 0], np.zeros(2 * len(still))])
            region = FacetRegion(room.columns, region.lower, region.upper, normals, limits, hull)
        if (lower > upper).any() or np.isnan(region.anchor()).any():
            raise DataError(
                "For some sample, every move of the Polytope leaves the support. Widen the "
                "support, or use a polytope that contains 0."
            )
        return region


class Shrunk(SampleSet):
    """A set scaled by `alpha` (XCM, section 4.2).

    It stands in for a sample that is right with probability 1 - alpha and otherwise anywhere in
    the whole set, and is optimistic about that for a convex loss. So the solution also has
    `two_state_value`, and `shrinkage_bound` if `curvature` bounds the loss's Hessian in the data.
    """

    def __init__(self, set: SampleSet, alpha: float, *, curvature: float | None = None) -> None:
        self.set, self.alpha = _sample_set(set, "Shrunk"), number_within(alpha, "alpha", 0, 1)
        self.curvature = None if curvature is None else checked_number(curvature, "curvature")

    def resolved(self, sites: Sites) -> Self:
        return self._with("set", self.set.resolved(sites))

    def scaled(self, factor: float) -> Self:
        return self._with("set", self.set.scaled(factor))

    @property
    def size(self) -> float:
        return self.alpha

    def resized(self, size: float) -> Self:
        return self._with("alpha", number_within(size, "alpha", 0, 1))

    def region(self, sites: Sites) -> Region:
        return self.set.scaled(self.alpha).region(sites)

    def within(self, sites: Sites, room: Region) -> Region:
        return self.set.scaled(self.alpha).within(sites, room)

    def two_state(self, sites: Sites) -> RegionMixture:
        whole = self.set.region(sites)
        nowhere = np.zeros((1, len(whole.columns)))
        states = [(Region(whole.columns, nowhere, nowhere), 1 - self.alpha), (whole, self.alpha)]
        states = [state for state in states if state[1] > 0]
        return RegionMixture([region for region, _ in states], [share for _, share in states])

    def bound(self, sites: Sites) -> float | None:
        """XCM's Theorem 4.1, sharpened from alpha D^2 h to alpha (1 - alpha) D^2 h / 2."""
        if self.curvature is None:
            return None
        reach = float(self.set.region(sites).reach(np.ones(1), 2).max())
        return self.alpha * (1 - self.alpha) * reach**2 * self.curvature / 2


def _sample_set(candidate: object, owner: str) -> SampleSet:
    if not isinstance(candidate, SampleSet):
        raise OptionError(
            f"{owner} takes sets that limit each sample by itself (Box, Ball, Polytope or "
            f"Budgeted), not {candidate!r}."
        )
    return candidate


class Nested(Perturbation):
    """Each sample lies in `sets[j]` with probability at least `probabilities[j]`.

    Each set contains the one before, and the probabilities rise to 1 (XCM, Corollary 5.2).
    """

    size_name = "sets"

    def __init__(self, sets: Sequence[SampleSet], probabilities: Sequence[float]) -> None:
        try:
            self.sets = [_sample_set(each, "Nested") for each in sets]
            levels = [number_within(p, "A probability of Nested", 0, 1) for p in probabilities]
        except TypeError:
            raise OptionError("Nested takes a list of sets, and a list of probabilities.") from None
        rising = levels == sorted(levels) and math.isclose(max(levels, default=0), 1)
        if len(levels) != len(self.sets) or not rising:
            raise OptionError(
                f"Nested needs a probability for each of its {len(self.sets)} sets, rising to 1 "
                f"as in [0.5, 0.8, 1.0]; not {levels}."
            )
        self.probabilities = [*levels[:-1], 1.0]

    def resolved(self, sites: Sites) -> Self:
        return self._with("sets", [each.resolved(sites) for each in self.sets])

    def scaled(self, factor: float) -> Self:
        return self._with("sets", [each.scaled(factor) for each in self.sets])

    def ambiguity(self, sites: Sites) -> RegionMixture:
        regions = [each.region(sites) for each in self.sets]
        for j, (inner, outer) in enumerate(itertools.pairwise(regions)):
            if not outer.contains(inner):
                raise OptionError(
                    f"Nested's {self.sets[j]!r} does not lie within the next set, "
                    f"{self.sets[j + 1]!r}. List the sets from the smallest to the largest."
                )
        shares = np.diff(self.probabilities, prepend=0.0)
        used = np.flatnonzero(shares > 0)
        return RegionMixture([regions[j] for j in used], shares[used].tolist())


class _SharedBudget(Perturbation):
    couples_samples = True
    norm: float

    def _transport(self, sites: Sites, splits: bool) -> Transport:
        budget = getattr(self, self.size_name)
        moves = sites.sizes(budget, self.params, self.size_name) > 0
        room = sites.room(self.support)
        lower, upper = (compact(np.where(moves, side, 0.0)) for side in (room.lower, room.upper))
        return Transport(Region(room.columns, lower, upper), budget, self.norm, splits)


class TotalBudget(_SharedBudget):
    """The lengths of all the samples' moves sum to at most `total` (XCM, Corollary 5.1)."""

    size_name = "total"

    def __init__(
        self, total: float, norm: float = 2, *, support: Support = None, params: Params = None
    ) -> None:
        self.total, self.norm = checked_number(total, "TotalBudget's total"), _norm(norm)
        super().__init__(support=support, params=params)

    def ambiguity(self, sites: Sites) -> Transport:
        return self._transport(sites, splits=False)


class Wasserstein(_SharedBudget):
    """The distributions within a type-1 Wasserstein distance of `radius` from the samples."""

    size_name = "radius"

    def __init__(
        self, radius: float, norm: float = 1, *, support: Support = None, params: Params = None
    ) -> None:
        self.radius, self.norm = checked_number(radius, "Wasserstein's radius"), _norm(norm)
        super().__init__(support=support, params=params)

    def ambiguity(self, sites: Sites) -> Transport:
        return self._transport(sites, splits=True)


class ColumnBudget(Perturbation):
    """For least squares: each feature's moves, over all samples, have a length of at most `c`.

    The counterpart is the square-root Lasso (XCM, Example 4.2). The response stays where it is,
    unless `c` or `params` names it.
    """

    couples_samples = True
    size_name = "c"

    def __init__(self, c: Size, *, support: Support = None, params: Params = None) -> None:
        self.c = checked_size(c, "ColumnBudget's c")
        super().__init__(support=support, params=params)

    def ambiguity(self, sites: Sites) -> ColumnLimits:
        limits = sites.sizes(self.c, self.params, "ColumnBudget's c")
        if len(limits) > 1:
            raise OptionError(
                "ColumnBudget's c is shared by all samples. Give one for each column."
            )
        named = self.params is not None or isinstance(self.c, Mapping | pd.Series | pd.DataFrame)
        return ColumnLimits(sites.room(self.support), limits[0], features_only=not named)
