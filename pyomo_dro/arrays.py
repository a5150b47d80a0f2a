"""Array types shared by every layer."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]


def sums_by_group(groups: Ints, terms: Floats, count: int = 0) -> Floats:
    return np.bincount(groups, terms, count).astype(float, copy=False)


def positions_by_group(groups: Ints, count: int) -> list[Ints]:
    """For each of the groups 0 to `count` - 1, the positions that hold it, in order."""
    order = np.argsort(groups, kind="stable")
    edges = np.searchsorted(groups[order], np.arange(count + 1)).tolist()
    return [order[edges[group] : edges[group + 1]] for group in range(count)]
