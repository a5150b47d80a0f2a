"""Cuts for integer recourse under binary decisions.

An evaluated decision x0 is cut off, by sum |x - x0| >= 1. The evaluation also says something about
others. A decision that only loosens the recourse's rows cannot raise its cost, so switching such
decisions off, or the opposite kind on, leaves the recourse at least as costly as at x0. With the
worst weights at x0 and the decisions' own costs c,

    t >= value(x0) + c (x - x0) - fall * (the number of changes from x0 that may help),

where `fall` is enough to take the right-hand side below the search's bound.

This strengthens the cut of Laporte and Louveaux (1993), which counts every change.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.methods.master import FEASIBILITY, OPTIMALITY, Master
from pyomo_dro.engine.methods.search import Candidate, Search
from pyomo_dro.engine.oracles.outputs import Oracles


class IntegerRecourseCuts:
    def __init__(self, master: Master, oracles: Oracles) -> None:
        self.master, self.oracles, self.program = master, oracles, oracles.program

    @cached_property
    def may_help(self) -> Bools:
        """For each decision, whether lowering it and whether raising it can loosen some row."""
        helps = np.zeros((2, self.program.dimension), bool)
        for batch in self.program.batches:
            entries = batch.entries
            is_link = (entries.row < batch.row_count) & (entries.col < self.program.dimension)
            row, col, source, weight = entries.where(is_link)
            has_lower, has_upper = np.isfinite(batch.limits.where(row))
            for extreme in (batch.values.min(axis=1), batch.values.max(axis=1)):
                is_positive, is_negative = (
                    weight * extreme[source] > 0,
                    weight * extreme[source] < 0,
                )
                helps[0, col[(is_positive & has_upper) | (is_negative & has_lower)]] = True
                helps[1, col[(is_positive & has_lower) | (is_negative & has_upper)]] = True
        return helps

    def settle(self, search: Search, x: Floats) -> float:
        """Evaluate x and offer it to the search. Returns a bound on the value of its integers."""
        found = search.task.candidate(x, self.oracles.exact.evaluate(x, search.control).losses)
        if found is not None:
            search.offer(found)
        if self.program.is_binary.all():
            self._cut(search, x, found)
        if not self.program.integer.all():  # other continuous decisions may do better
            return -math.inf
        return math.inf if found is None else found.value

    def _cut(self, search: Search, x: Floats, found: Candidate | None) -> None:
        master = self.master
        master.add_cut(2 * x - 1, x.sum() - 1, FEASIBILITY)
        if not self.program.is_linear:
            return
        changes = (1 - 2 * x) * np.where(x > 0, *self.may_help)  # changes @ (x' - x) counts them
        if found is None:
            master.add_cut(-changes, float(-changes @ x) - 1, FEASIBILITY)
        elif search.bound > -math.inf:
            costs = self._costs(found.worst.weights)
            # t is at least the search's bound, so one change that may help must fall that far.
            fall = found.value - search.bound + np.maximum(costs * (1 - 2 * x), 0.0).sum()
            slopes = costs - max(fall, 0.0) * changes
            master.add_cut(slopes, float(slopes @ x) - found.value, OPTIMALITY)

    def _costs(self, weights: Floats) -> Floats:
        """The decisions' own costs, averaged under these weights."""
        costs = np.zeros(self.program.dimension + 1)
        for batch in self.program.batches:
            entries = batch.entries
            _, col, source, weight = entries.where(
                (entries.row == batch.row_count) & (entries.col < len(costs))
            )
            np.add.at(costs, col, weight * (batch.values @ weights[batch.members])[source])
        return costs[:-1]
