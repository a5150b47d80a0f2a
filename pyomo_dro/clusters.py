"""Weighted k-means (Lloyd, 1982). The same data always gives the same clusters."""

from collections.abc import Callable

import numpy as np

from pyomo_dro.arrays import Floats, Ints

_MOST_ROUNDS = 50


def k_means(
    points: Floats, weights: Floats, count: int, start: Callable[[Floats, int], Ints]
) -> Ints:
    """Each row's cluster, numbered from 0 with none empty. Equal rows share theirs.

    The weights are positive, and `start` is one of the two functions below.
    """
    centred = points - np.average(points, axis=0, weights=weights)
    if not centred.any():
        return np.zeros(len(points), int)
    labels = np.unique(start(centred, count), return_inverse=True)[1]
    for _ in range(_MOST_ROUNDS):
        shares = (labels == np.arange(labels.max() + 1)[:, None]) * weights
        centres = shares @ centred / shares.sum(axis=1, keepdims=True)
        labels, earlier = np.unique(_nearest(centred, centres), return_inverse=True)[1], labels
        if np.array_equal(labels, earlier):
            break
    return labels


def _nearest(points: Floats, centres: Floats) -> Ints:
    return ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)


def equal_slices(centred: Floats, count: int) -> Ints:
    """Along the first principal component, for clusters that each keep a fair share of the rows."""
    direction = np.linalg.svd(centred, full_matrices=False)[2][0]
    order = np.argsort(centred @ direction * (np.sign(direction.sum()) or 1.0), kind="stable")
    return np.argsort(order) * count // len(order)


def far_apart(centred: Floats, count: int) -> Ints:
    """k-means++ (Arthur and Vassilvitskii, 2007), for tight clusters in many dimensions."""
    rng, size = np.random.default_rng(0), len(centred)
    seeds, distances = [int(rng.integers(size))], np.full(size, np.inf)
    while len(seeds) < count:
        distances = np.minimum(distances, ((centred - centred[seeds[-1]]) ** 2).sum(axis=1))
        if not distances.any():
            break
        seeds.append(rng.choice(size, p=distances / distances.sum()))
    return _nearest(centred, centred[seeds])
