"""A lower bound in the master from a few copies of the recourse, each for a group of scenarios.

Where the recourse's matrix and costs are fixed, its value is convex in the rest of the data. So for
weights w in the ball and groups g of total weight W_g, Jensen's inequality gives

    t >= sum_g W_g Q(x, the mean of g's data under w).

It is tight where a group's scenarios share their duals (Song and Luedtke, 2015), so the scenarios
are clustered by their duals at a good decision.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.clusters import far_apart, k_means
from pyomo_dro.engine.methods.aggregation import Aggregation
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Candidate, Search
from pyomo_dro.engine.program import Batch, Program
from pyomo_dro.engine.program.implied_bounds import variable_bounds
from pyomo_dro.matrices import Bounds, Entries, Rows

# On facility location, three or four groups leave only a handful of passes to make.
_FIRST_GROUPS, _MOST_GROUPS = 3, 12
_DECISIONS_COMPARED = 8  # the latest ones, by whose duals the scenarios are clustered
_BROKEN = 1e-3  # a variable upper bound broken by less hardly moves the master's value


# The duals at each decision that was underrated, for each batch. They serve any weights.
Prices = dict[bytes, list[Floats]]


class GroupMeans(Aggregation):
    """The groups are formed again, and grow in number, while they underrate decisions."""

    def __init__(self, master: Master, program: Program, search: Search, prices: Prices) -> None:
        self.master, self.program, self.prices = master, program, prices
        self.weights, self.underrated = search.task.probabilities, 0
        if search.best is not None and search.best.evaluation is not None:
            self._learn(search, search.best)
        self._regroup()

    def reweigh(self, search: Search, found: Candidate, estimate: float) -> None:
        if found.value - estimate > search.allowance:
            self._learn(search, found)
            self.underrated += 1
            if self.underrated.bit_count() == 1:  # a new master starts cold, so the waits double
                self._regroup()

    def _learn(self, search: Search, found: Candidate) -> None:
        if found is search.best:
            self.weights = found.worst.weights
        if found.x.tobytes() not in self.prices:
            self.prices[found.x.tobytes()] = found.evaluation.data_prices()

    def _regroup(self) -> None:
        self.groups = min(_FIRST_GROUPS + len(self.prices).bit_length(), _MOST_GROUPS)
        self.master.change_unit(self.master.unit)
        data = [batch.values for batch in self.program.batches]
        latest = [*self.prices.values()][-_DECISIONS_COMPARED:] or [data]
        self._copy_recourse([np.vstack(tables) for tables in zip(*latest, strict=True)])

    def tighten(self, search: Search) -> bool:
        """Most variable upper bounds never bind, so each is added when it is first broken."""
        broken = np.flatnonzero(self.links.excess(self.master.point) > _BROKEN)
        if len(broken):
            self.master.add_rows(Rows.at_most_zero(self.links.entries.rows(broken), len(broken)))
        return len(broken) > 0

    def _copy_recourse(self, features: list[Floats]) -> None:
        """`features` holds a table for each batch, with a column for each scenario."""
        master, program = self.master, self.program
        columns, coefs = [np.array([master.t])], [np.array([-master.unit])]
        links = [Rows.none()]
        for batch, table in zip(program.batches, features, strict=True):
            weights = self.weights[batch.members]
            if not weights.any():
                continue
            means, totals = _means(batch, weights, _clusters(table, weights, self.groups))
            bounds = Bounds(*np.tile(batch.bounds, means.size))
            added = master.add_columns(Bounds.join(bounds, Bounds.free(means.size)))
            losses = added[None, len(bounds.lower) :]
            rows = means.written_out(program.dimension, int(added[0]), losses)
            master.add_rows(rows.without_constant(program.dimension))
            links.append(_variable_bound_rows(means, program, int(added[0])))
            columns.append(losses[0])
            coefs.append(totals)
        self.links = Rows.stack(links)
        master.minimise_t()
        master.add_row(np.concatenate(columns), np.concatenate(coefs), 0.0)


def _variable_bound_rows(batch: Batch, program: Program, start: int) -> Rows:
    recourse, switch, most = variable_bounds(batch, program.is_binary)
    columns = start + recourse[:, None] + len(batch.integer) * np.arange(batch.size)
    rows = np.arange(most.size)
    switches = Entries.fixed(rows, np.repeat(switch, batch.size), -most.ravel())
    return Rows.at_most_zero(
        Entries.join(Entries.fixed(rows, columns.ravel(), 1.0), switches), most.size
    )


def _clusters(table: Floats, weights: Floats, groups: int) -> Ints:
    used, labels = weights > 0, np.zeros(len(weights), int)
    points = table[np.ptp(table[:, used], axis=1) > 0][:, used].T
    labels[used] = k_means(points, weights[used], groups, far_apart)
    return labels


def _means(batch: Batch, weights: Floats, labels: Ints) -> tuple[Batch, Floats]:
    shares = (labels == np.unique(labels[weights > 0])[:, None]) * weights
    totals = shares.sum(axis=1)
    values = batch.values @ (shares.T / totals)
    return replace(batch, members=np.arange(len(totals)), values=values), totals
