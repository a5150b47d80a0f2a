"""Losses of decisions on samples that did not choose them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import InfeasibleError, UnboundedError
from pyomo_dro.inference.calibration import Calibration
from pyomo_dro.inference.fitting import Fitter

# Halves and not tenths: when several decisions are about equally good, ten folds agree on the
# one that was lucky in the whole sample, and their held-out losses keep much of its optimism.
SPLITS = 4
MANY_FOLDS = 10
MOST_UNITS = 10**8  # below the limit of NumPy's hypergeometric sampler


class HeldOut(NamedTuple):
    """Each sample's loss under a decision made without it, in the samples' order."""

    losses: Floats
    weights: Floats


def fold_masses(
    q: Floats, calibration: Calibration, folds: int, rng: np.random.Generator
) -> Floats:
    """Deal the probability at random into folds: an array of folds x scenarios.

    Blocks stay whole. A scenario that stands for many observations is shared among the folds.
    """
    used = np.flatnonzero(q > 0)
    if calibration.block_length > 1:
        groups = np.arange(len(used)) // calibration.block_length
        left = np.ones(groups[-1] + 1, dtype=int)
    else:
        groups = np.arange(len(used))
        left = np.maximum(np.rint(q[used] * min(calibration.size, MOST_UNITS)), 1).astype(int)
    units = left.copy()
    folds = min(folds, int(units.sum()))
    masses = np.zeros((folds, len(q)))
    for k in range(folds):
        taken = rng.multivariate_hypergeometric(left, int(left.sum()) // (folds - k))
        left -= taken
        masses[k, used] = q[used] * (taken / units)[groups]
    return masses


def training(masses: Floats, fold: int) -> Floats:
    """The probabilities without this fold."""
    rest = np.delete(masses, fold, axis=0).sum(axis=0)
    return rest / rest.sum()


def pooled(losses: Floats, masses: Floats) -> HeldOut:
    """From each fold's losses in every scenario, those in its own."""
    own = masses.T > 0
    return HeldOut(losses.T[own], masses.T[own])


def cross_fit(fitter: Fitter, calibration: Calibration) -> list[HeldOut]:
    """One entry for each random split; none if a part of the samples has no optimum."""
    if not fitter.problem.decisions and not fitter.problem.expectations:
        return [HeldOut(fitter.average.losses, fitter.q)]
    rng = np.random.default_rng(0)
    # Half of the samples may leave the problem unbounded where nine tenths do not.
    for folds, splits in ((2, SPLITS), (MANY_FOLDS, 1)):
        try:
            return [
                _held_out(fitter, fold_masses(fitter.q, calibration, folds, rng))
                for _ in range(splits)
            ]
        except (InfeasibleError, UnboundedError):
            continue
    return []


def _held_out(fitter: Fitter, masses: Floats) -> HeldOut:
    losses = np.empty_like(masses)
    for fold in range(len(masses)):
        weights = training(masses, fold)
        among = (weights > 0) | (fitter.q == 0)
        losses[fold] = fitter.fit(weights, fitter.rough, fitter.average.x, among).losses
    return pooled(losses, masses)
