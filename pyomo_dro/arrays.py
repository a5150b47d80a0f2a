"""Array types shared by every layer."""

from collections.abc import Hashable, Iterable, Sequence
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


def compact(table: Floats) -> Floats:
    """One row, if all are the same."""
    same = (table[0] == table[-1]).all() and (table == table[0]).all()
    return table[:1] if same else table


def key_of(numbers: Floats) -> bytes:
    """Equal for equal numbers, as a dictionary needs."""
    return (numbers + 0.0).tobytes()  # the sum turns -0.0 into 0.0


def components(first: Ints, second: Ints, count: int) -> tuple[int, Ints]:
    """How many connected components these edges make of `count` nodes, and each node's.

    Trees hook onto their least neighbour and are flattened, in O(log count) rounds (Shiloach and
    Vishkin, 1982). SciPy's routine spends a twentieth of a small solve on checking its input.
    """
    root = np.arange(count)
    while ((one := root[first]) != (other := root[second])).any():
        np.minimum.at(root, np.maximum(one, other), np.minimum(one, other))
        while ((above := root[root]) != root).any():
            root = above
    is_root = root == np.arange(count)
    return int(is_root.sum()), is_root.cumsum()[root] - 1


def connected(links: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """The positions in `links`, grouped so that those with an element in common are together."""
    first: dict[Hashable, int] = {}
    edges = [(k, first.setdefault(item, k)) for k, items in enumerate(links) for item in items]
    edges = [(k, earlier) for k, earlier in edges if k != earlier]
    if not edges:
        return [[k] for k in range(len(links))]
    later, earlier = np.array(edges).T
    count, labels = components(later, earlier, len(links))
    return sorted(group.tolist() for group in positions_by_group(labels, count))


def unmasked(table: Any) -> Any:
    """The user's array, or list of rows, with NaN for each value that a mask hides."""
    if isinstance(table, np.ma.MaskedArray):
        return np.where(table.mask, np.nan, table.data) if table.mask.any() else table.data
    if isinstance(table, list | tuple) and np.ma.MaskedArray in set(map(type, table)):
        return [unmasked(row) for row in table]
    return table
