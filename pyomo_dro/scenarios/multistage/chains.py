"""From sample paths to a policy graph: independent stages, or a Markov chain of regimes.

A stage's regimes are clusters of its data, found by k-means. A transition's probability is the
share of the paths that make it, and within a regime the data is drawn from the paths in it.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.clusters import equal_slices, k_means
from pyomo_dro.errors import DataError
from pyomo_dro.scenarios.multistage.horizon import Horizon
from pyomo_dro.scenarios.stages import Situation


def situations_of(horizon: Horizon) -> list[Situation]:
    """Rows of probability zero are left out."""
    probabilities, sample_size, regimes = (
        horizon.probabilities,
        horizon.sample_size,
        horizon.regimes,
    )
    assert horizon.table is not None and probabilities is not None
    rows = np.flatnonzero(probabilities)
    table, q = horizon.table.data[rows], probabilities[rows] / probabilities.sum()
    if regimes > len(rows):
        raise DataError(f"regimes={regimes} needs as many paths, and there are {len(rows)}.")
    situations = [Situation("the first decisions", 0, np.empty((1, 0)))]
    before = np.zeros(len(rows), int)  # each path's situation
    for step, label in list(enumerate(horizon.step_labels))[1:]:
        data = horizon.data_at(step, table)
        regime: Ints = before - before.min()  # it lasts while nothing new is seen
        if regimes > 1 and np.ptp(data, axis=0).any():
            regime = k_means(data / spreads(horizon, step), q, regimes, equal_slices)
        first, mass = len(situations), np.bincount(regime, q)
        groups = [np.flatnonzero(regime == r) for r in range(len(mass))]
        for r, members in enumerate(groups):
            name = f"stage {label!r}" + (f", regime {r}" if len(groups) > 1 else "")
            centre = q[members] @ data[members] / mass[r]
            situations.append(
                Situation(name, step, data[members], rows=rows[members], centre=centre)
            )
        for k in np.unique(before).tolist():
            moves = np.bincount(regime[before == k], q[before == k])
            reached = np.flatnonzero(moves).tolist()
            chances = np.concatenate([q[groups[r]] * moves[r] / mass[r] for r in reached])
            situations[k].successors = [first + r for r in reached]
            situations[k].probabilities = chances / moves.sum()
            situations[k].sample_size = sample_size and sample_size * float(moves.sum())
        before = first + regime
    return situations


def spreads(horizon: Horizon, step: int) -> Floats:
    """The unit of each uncertain number in a distance. The entries of one Param share theirs."""
    assert horizon.table is not None
    data, q = horizon.data_at(step, horizon.table.data), horizon.probabilities
    variances = pd.Series(np.average((data - np.average(data, 0, q)) ** 2, 0, q))
    columns = [horizon.table.columns[c - len(horizon.copies)] for c in horizon.steps[step].data]
    totals = variances.groupby(np.array([c.component for c in columns])).transform("sum")
    return np.sqrt(np.where(totals > 0, totals, 1.0))


def serial_correlation(horizon: Horizon) -> pd.Series:
    """For each Param, the mean correlation of its entries with the same ones a stage before."""
    assert horizon.table is not None
    table, q, first = horizon.table, horizon.probabilities, len(horizon.copies)
    centred = table.data - np.average(table.data, axis=0, weights=q)
    varies = np.ptp(table.data, axis=0) > 0
    scores = centred / np.where(varies, np.sqrt(np.average(centred**2, axis=0, weights=q)), 1.0)
    by_param: dict[str, dict[int, list[int]]] = {}
    for k, column in enumerate(table.columns):
        stages = by_param.setdefault(column.param.parent_component().local_name, {})
        stages.setdefault(int(horizon.step_of[first + k]), []).append(k)
    found = {}
    for name, stages in by_param.items():
        # Entries of one stage differ only outside time, so their names sort alike in every stage.
        groups = [sorted(stages[k], key=lambda c: table.columns[c].name) for k in sorted(stages)]
        pairs = [pair for a, b in pairwise(groups) for pair in zip(a, b, strict=False)]
        products = [scores[:, a] * scores[:, b] for a, b in pairs if varies[a] and varies[b]]
        if products:
            found[name] = float(np.average(np.mean(products, axis=0), weights=q))
    return pd.Series(found, name="correlation", dtype=float)
