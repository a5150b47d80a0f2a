"""Variable upper bounds y <= u x, which a capacity row sum(y) <= M x implies for a binary x.

They turn the weak form of a fixed-charge model into the strong one (Padberg, Van Roy and Wolsey,
1985). Here u is y's own bound, one that a row implies, or the most that y is ever needed for.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, sums_by_group
from pyomo_dro.engine.program.program import Batch
from pyomo_dro.matrices import add_up
from pyomo_dro.ranges import product_range, rest_of_row


class VariableBounds(NamedTuple):
    recourse: Ints
    switch: Ints  # the binary decision
    most: Floats  # bounds x scenarios


def variable_bounds(batch: Batch, is_binary: Bools) -> VariableBounds:
    """For a batch with a fixed recourse matrix and costs. Some optimal recourse meets them all."""
    one, count = len(is_binary), batch.row_count
    rows, origin = batch.inequalities(one)
    constant, decisions = rows.where(rows.col == one), rows.where(rows.col < one)
    row, column, _, coef = rows.where(rows.col > one)
    variable, width = column - one - 1, len(batch.integer)
    offsets = add_up(constant.row, len(origin), constant.source, constant.weight, batch.values)
    decision_count = np.bincount(decisions.row, minlength=len(origin))

    ends = batch.bounds.where(variable)
    least, greatest = product_range((coef, coef), ends)
    # Where each term makes its row tight, with the others at their least or their greatest.
    limit, needed = (
        -rest_of_row(terms[None], row, offsets.T, infinity).T / coef[:, None]
        for terms, infinity in ((least, -np.inf), (greatest, np.inf))
    )
    loss = batch.entries.where((batch.entries.row == count) & (batch.entries.col > one))
    costs = sums_by_group(loss.col - one - 1, loss.weight, width)
    is_needed_once = (np.bincount(variable, coef < 0, width) == 1) & (costs >= 0)
    limiting = (decision_count == 0)[row] & ((coef > 0) | is_needed_once[variable])
    most = np.repeat(batch.bounds.upper[:, None], batch.size, axis=1)
    reach = np.maximum(np.where(coef[:, None] > 0, limit, needed)[limiting], 0.0)
    np.minimum.at(most, variable[limiting], np.broadcast_to(reach, (len(reach), batch.size)))

    packs = np.bincount(row, (coef < 0) | (ends.lower != 0), len(origin)) == 0
    switch = np.full(len(origin), -1)
    switch[decisions.row] = np.where(is_binary[decisions.col], decisions.col, -1)
    is_capacity = packs & (decision_count == 1) & (switch >= 0) & (offsets >= 0).all(axis=1)
    used = is_capacity[row] & np.isfinite(most[variable]).all(axis=1)
    return VariableBounds(variable[used], switch[row[used]], most[variable[used]])
