"""Mixing rows, for a service level that is written with a binary and a big M.

Let the row b(x) + c_s <= 0 hold in scenario s unless a binary z_s is switched, and let an
expectation limit the probability of switching. With c_1 >= c_2 >= ... and c_k the quantile at
that limit,

    b(x) + c_1 - sum_(s < k) (c_s - c_(s+1)) w_s <= 0,    w_s <= z_s,    w_(s+1) <= w_s

holds whatever M is (Luedtke, Ahmed and Nemhauser, 2010). Every ball holds the nominal
probabilities, so it holds in a robust solve too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Task
from pyomo_dro.engine.program.program import Batch, Program, Side
from pyomo_dro.matrices import Bounds, Entries, Rows, add_up
from pyomo_dro.quantiles import UpperTail, upper_tail

_SLACK = 1e-7  # on the limit, so that no point within the solver's tolerance is cut off


class _SwitchedRow(NamedTuple):
    """slopes @ x[decisions] + constants <= 0, in each scenario whose binary equals `rest`."""

    decisions: Ints
    slopes: Floats
    constants: Floats
    binaries: Ints  # the columns
    rest: int
    prices: Floats  # of a switch, in the expectation's term


def add_mixing_rows(master: Master, program: Program, task: Task, starts: Ints) -> None:
    """`starts` has each batch's first column in the extensive form."""
    for side in program.sides:
        terms = [_term(batch, side, program.dimension) for batch in program.batches]
        if any(term is None for term in terms):
            continue
        room, switched = side.limit + _SLACK * max(abs(side.limit), 1), []
        for batch, term, start in zip(program.batches, terms, starts, strict=False):
            assert term is not None
            q, least = task.probabilities[batch.members], term[0] + np.minimum(term[1:], 0).sum(0)
            room -= float((q * least).sum())
            q = q * task.among[batch.members]
            switched += [(q, row) for row in _switched_rows(batch, term[1:], master.t, start)]
        for q, row in switched:
            costs = q * row.prices
            if 0 <= room < costs.sum():
                used = costs > 0
                tail = upper_tail(
                    row.constants[used], costs[used] / costs.sum(), room / costs.sum()
                )
                _add(master, row, tail, row.binaries[used][tail.samples])


def _term(batch: Batch, side: Side, one: int) -> Floats | None:
    """The constant, and then each recourse variable's slope; None unless all are binaries."""
    own = batch.entries.where(batch.entries.row == batch.row_count + 1 + side.expectation)
    is_binary = batch.integer & (batch.bounds.lower >= 0) & (batch.bounds.upper <= 1)
    if (own.col < one).any() or not np.append(True, is_binary)[own.col - one].all():
        return None
    count = 1 + len(is_binary)
    return side.sign * add_up(own.col - one, count, own.source, own.weight, batch.values)


def _switched_rows(batch: Batch, slopes: Floats, one: int, start: int) -> Iterator[_SwitchedRow]:
    """The rows whose only recourse is a binary of the term, and whose slopes never vary."""
    entries, origin = batch.inequalities(one)
    is_recourse = entries.col > one
    first, last = np.full(len(origin), np.iinfo(int).max), np.full(len(origin), -1)
    np.minimum.at(first, entries.row[is_recourse], entries.col[is_recourse])
    np.maximum.at(last, entries.row[is_recourse], entries.col[is_recourse])
    is_suited = first == last
    is_suited[entries.row[(entries.col < one) & (entries.source > 0)]] = False
    for number in np.flatnonzero(is_suited):
        variable = first[number] - one - 1
        rest = int((slopes[variable] < 0).all())
        if not rest and not (slopes[variable] > 0).all():
            continue
        own = entries.where(np.arange(*np.searchsorted(entries.row, [number, number + 1])))
        body, others = own.where(own.col < one), own.where(own.col >= one)
        at_rest = others.weight * np.where(others.col > one, rest, 1)
        constants = at_rest @ batch.values[others.source]
        binaries = start + variable + len(batch.integer) * np.arange(batch.size)
        if len(body.col):
            prices = np.abs(slopes[variable])
            yield _SwitchedRow(body.col, body.weight, constants, binaries, rest, prices)


def _add(master: Master, row: _SwitchedRow, tail: UpperTail, binaries: Ints) -> None:
    count = len(binaries)
    passed = master.add_columns(Bounds(np.zeros(count), np.ones(count)))
    each = np.arange(count)
    entries = Entries.join(
        Entries.fixed(0, row.decisions, row.slopes),
        Entries.fixed(0, passed, -tail.steps),
        Entries.fixed(1, row.decisions, row.slopes),  # lets presolve drop the other big Ms
        Entries.fixed(2 + each, passed, 1.0),
        Entries.fixed(2 + each, binaries, 2.0 * row.rest - 1),
        Entries.fixed(1 + count + each[1:], passed[1:], 1.0),
        Entries.fixed(1 + count + each[1:], passed[:-1], -1.0),
    )
    levels = [-tail.highest, tail.steps.sum() - tail.highest]
    upper = np.concatenate([levels, np.full(count, row.rest), np.zeros(len(each[1:]))])
    master.add_rows(Rows(entries, Bounds(np.full(len(upper), -np.inf), upper)))
