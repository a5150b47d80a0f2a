"""Weighted k-means (Lloyd, 1982), from equal slices along the first principal component."""

import numpy as np

from pyomo_dro.arrays import Floats, Ints

_MOST_ROUNDS = 50
_POWER_ROUNDS = 20  # the component only has to order the points roughly


def k_means(points: Floats, weights: Floats, count: int) -> Ints:
    """Each row's cluster, numbered from 0 with none empty. Equal rows share theirs.

    The weights are positive. Nothing is random, so the same data gives the same clusters.
    """
    centred = points - np.average(points, axis=0, weights=weights)
    if not centred.any():
        return np.zeros(len(points), int)
    labels = np.empty(len(points), int)
    order = np.argsort(centred @ _principal_component(centred), kind="stable")
    labels[order] = np.arange(len(points)) * min(count, len(points)) // len(points)
    for _ in range(_MOST_ROUNDS):
        shares = (labels == np.arange(labels.max() + 1)[:, None]) * weights
        centres = shares @ centred / shares.sum(axis=1, keepdims=True)
        nearest = ((centres**2).sum(axis=1) - 2 * centred @ centres.T).argmin(axis=1)
        labels, earlier = np.unique(nearest, return_inverse=True)[1], labels
        if np.array_equal(labels, earlier):
            break
    return labels


def _principal_component(centred: Floats) -> Floats:
    """By the power method from the farthest point, since an SVD of a wide table is slow."""
    direction = centred[np.abs(centred).sum(axis=1).argmax()]
    for _ in range(_POWER_ROUNDS):
        direction = centred @ (direction / np.abs(direction).max()) @ centred
    return direction * (np.sign(direction.sum()) or 1.0)
