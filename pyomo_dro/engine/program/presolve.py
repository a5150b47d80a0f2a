"""Finds the structure in a batch's recourse: defining rows, and connected components."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, components, sums_by_group
from pyomo_dro.engine.program.program import Batch
from pyomo_dro.matrices import Bounds, Entries
from pyomo_dro.ranges import product_range


class DefinedVariables(NamedTuple):
    """Recourse variables that equal the rows of `entries` at every optimum."""

    variables: Ints
    entries: Entries


def substitute_definitions(
    batch: Batch, rows: Entries, loss: Entries, x_bounds: Bounds
) -> tuple[Entries, Entries, Bools, list[DefinedVariables]]:
    """Remove rows such as cost == ..., which would join all the recourse into one component.

    Returns the remaining rows, the loss, which rows were dropped, and the definitions in order.
    """
    one = len(x_bounds.lower)
    count = one + 1 + len(batch.integer)
    dropped, definitions = np.zeros(batch.row_count, bool), []
    box = Bounds(*np.hstack([x_bounds, [[1.0], [1.0]], batch.bounds]))
    eligible = np.concatenate([np.zeros(one + 1, bool), ~batch.integer & ~batch.is_curved])
    while True:
        cost = sums_by_group(loss.col, loss.weight, count)
        alone = eligible & (np.bincount(rows.col, minlength=count) == 1) & (cost != 0)
        alone[loss.col[loss.source > 0]] = False
        is_shared = np.bincount(rows.row[rows.col > one], minlength=batch.row_count) > 1
        pivots = rows.where(alone[rows.col] & (rows.source == 0) & is_shared[rows.row])
        side = np.where(cost[pivots.col] * pivots.weight > 0, *batch.limits.where(pivots.row))
        pivots, side = pivots.where(np.isfinite(side)), side[np.isfinite(side)]
        if not len(side):
            break
        new = np.arange(len(side))
        rest = rows.combine(new, pivots.row, -1 / pivots.weight)
        defined = Entries.join(
            rest.where(rest.col != pivots.col[rest.row]),
            Entries.fixed(new, one, side / pivots.weight),
        )
        least, most = _range(defined, len(side), box, batch.values)
        implied = np.flatnonzero((least >= box.lower[pivots.col]) & (most <= box.upper[pivots.col]))
        chosen = implied[np.unique(pivots.row[implied], return_index=True)[1]]
        if not len(chosen):
            break
        columns, defined = pivots.col[chosen], defined.rows(chosen)
        definitions.append(DefinedVariables(columns - one - 1, defined))
        dropped[pivots.row[chosen]] = True
        rows = rows.where(~dropped[rows.row])
        added = defined.combine(np.zeros(len(chosen), int), np.arange(len(chosen)), cost[columns])
        loss = Entries.join(loss.where(~np.isin(loss.col, columns)), added).merged()
    return rows, loss, dropped, definitions


def substitute_slacks(
    batch: Batch, rows: Entries, loss: Entries, one: int
) -> tuple[Batch, Entries, Entries, list[DefinedVariables]]:
    """In a balance such as over - under == ..., one variable is only the other's slack.

    Its bounds become the row's limits, which leaves the other as simple recourse.
    """
    terms, count = rows.where(rows.col > one), one + 1 + len(batch.integer)
    is_plain = np.bincount(terms.col, minlength=count) == 1
    is_plain[one + 1 :] &= ~batch.integer
    is_plain[terms.col[terms.source > 0]] = False
    widths, plain = (
        np.bincount(terms.row, w, batch.row_count) for w in (None, is_plain[terms.col])
    )
    is_balance = (widths == 2) & (plain == 2) & (batch.limits.lower == batch.limits.upper)
    if not is_balance.any():
        return batch, rows, loss, []
    is_plain[loss.col[loss.source > 0]] = False
    is_plain[one + 1 :] &= ~batch.is_curved
    pivots = terms.where(is_balance[terms.row] & is_plain[terms.col])
    row, column, _, weight = pivots.where(np.unique(pivots.row, return_index=True)[1])
    rows, new = rows.where(~np.isin(rows.col, column)), np.arange(len(row))
    limits, side = np.array(batch.limits), batch.limits.lower[row]
    limits[:, row] = np.sort(side - weight * np.array(batch.bounds.where(column - one - 1)), axis=0)
    defined = Entries.join(
        rows.combine(new, row, -1 / weight), Entries.fixed(new, one, side / weight)
    )
    added = defined.combine(0 * new, new, sums_by_group(loss.col, loss.weight, count)[column])
    loss = Entries.join(loss.where(~np.isin(loss.col, column)), added).merged()
    definitions = [DefinedVariables(column - one - 1, defined)]
    return replace(batch, limits=Bounds(*limits)), rows, loss, definitions


def _range(entries: Entries, count: int, box: Bounds, values: Floats) -> Bounds:
    """Bounds on each row's value, over the box and all scenarios."""
    sources, source = np.unique(entries.source, return_inverse=True)
    extremes = np.array([(values[k].min(), values[k].max()) for k in sources]).reshape(-1, 2)
    lowest, highest = entries.weight * extremes[source].T
    ends = product_range((lowest, highest), box.where(entries.col))
    return Bounds(*(sums_by_group(entries.row, end, count) for end in ends))


def components_of(row: Ints, variable: Ints, row_count: int, count: int) -> tuple[Ints, Ints]:
    """The connected component of each variable, and of each row; -1 for a row with no variable."""
    of_row = np.full(row_count, -1)
    of_row[row] = variable
    _, of_variable = components(variable, of_row[row], count)
    return of_variable, np.append(of_variable, -1)[of_row]
