"""A two-stage linear problem as arrays.

Columns are numbered: the d decisions, then one column that always holds 1, then the recourse.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.backends.interface import MASTER_TOLERANCE
from pyomo_dro.engine.program.curves import Curves
from pyomo_dro.expressions.derivatives import SmoothLoss
from pyomo_dro.matrices import Bounds, Entries, Rows

EXPECTATION_TOLERANCE = 1e-8  # as for any other row of a scenario


class Side(NamedTuple):
    """One limit on an expectation: sign * E[its term] <= limit."""

    expectation: int
    sign: int
    limit: float

    def is_met_by(self, value: float) -> bool:
        return value <= self.limit + EXPECTATION_TOLERANCE + 1e-12 * abs(self.limit)


def sides_of(expectations: Bounds) -> list[Side]:
    return [
        Side(k, sign, sign * limit)
        for k, limits in enumerate(zip(*expectations, strict=True))
        for sign, limit in zip((-1, 1), limits, strict=True)
        if np.isfinite(limit)
    ]


@dataclass
class Batch:
    """Scenarios of one shape. Its constraint rows are followed by the outputs: the loss, and
    then each expectation's term. All limits are fixed; what varies is in the constant column."""

    members: Ints
    values: Floats
    entries: Entries
    limits: Bounds  # of the constraint rows
    bounds: Bounds  # of the recourse
    integer: Bools
    smooth: SmoothLoss | None = None  # a convex addition to the loss, in the decisions
    curves: Sequence[Curves] = ()  # and one in the recourse
    auxiliary_count: int = 0  # the last recourse variables, which are not the model's own

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_curved(self) -> Bools:
        """For each recourse variable, whether its cost is nonlinear."""
        is_curved = np.zeros(len(self.integer), bool)
        for each in self.curves:
            is_curved[each.variable] = True
        return is_curved

    @property
    def row_count(self) -> int:
        return len(self.limits.lower)

    def scenarios(self, kept: Any) -> Batch:
        values = np.ascontiguousarray(self.values[:, kept])
        return replace(self, members=self.members[kept], values=values)

    def activity(self, entries: Entries, count: int, x: Floats, y: Floats) -> Floats:
        """entries @ (x, 1, y) in each scenario: count x scenarios."""
        point = np.vstack([np.broadcast_to(np.append(x, 1.0)[:, None], (len(x) + 1, self.size)), y])
        total = np.zeros((count, self.size))
        terms = entries.weight[:, None] * self.values[entries.source] * point[entries.col]
        np.add.at(total, entries.row, terms)
        return total

    def inequalities(self, one: int) -> tuple[Entries, Ints]:
        """Every finite limit as a row that is at most zero, and the row that each comes from."""
        sides, origin = np.nonzero(np.isfinite(self.limits))
        signs, new = 2.0 * sides - 1, np.arange(len(origin))
        limits = Entries.fixed(new, one, -signs * np.array(self.limits)[sides, origin])
        return Entries.join(self.entries.combine(new, origin, signs), limits).merged(), origin

    def written_out(self, one: int, start: int, outputs: Ints) -> Rows:
        """Every scenario's rows, with its recourse in the columns from `start` on.

        Further rows set the columns `outputs`, which is outputs x scenarios.
        """
        row, col, source, weight = self.entries
        height, copy = self.row_count + len(outputs), np.arange(self.size)[:, None]
        shift = np.where(col > one, start - one - 1 + copy * len(self.integer), 0)
        copies = Entries.fixed(
            (row + copy * height).ravel(),
            (col + shift).ravel(),
            (weight * self.values[source].T).ravel(),
        )
        output_rows = self.row_count + np.arange(len(outputs)) + copy * height
        named = Entries.fixed(output_rows.ravel(), outputs.T.ravel(), -1.0)
        limits = np.tile(np.hstack([self.limits, np.zeros((2, len(outputs)))]), self.size)
        return Rows(Entries.join(copies, named), Bounds(*limits))


@dataclass
class Program:
    bounds: Bounds  # of the decisions
    integer: Bools
    rows: Rows  # on the decisions alone
    batches: list[Batch]
    labels: Sequence[Any]  # of the scenarios, for messages
    expectations: Bounds
    expectation_names: list[str] = field(default_factory=list)
    # Rows across scenarios. Their recourse columns run batch by batch, scenario by scenario.
    ties: Rows = field(default_factory=Rows.none)
    smooth: SmoothLoss | None = None  # a convex addition to the first-stage cost

    @property
    def dimension(self) -> int:
        return len(self.integer)

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def is_linear(self) -> bool:
        return self.smooth is None and all(b.smooth is None and not b.curves for b in self.batches)

    @property
    def is_quadratic(self) -> bool:
        """Whether it has squares of the recourse, and nothing else that is nonlinear."""
        is_smooth = self.smooth or any(batch.smooth for batch in self.batches)
        return self.has_quadratic_recourse and not is_smooth

    @property
    def has_quadratic_recourse(self) -> bool:
        """Whether it has squares of the recourse, and no other curves in it."""
        kinds = {(each.kind, each.exponent) for batch in self.batches for each in batch.curves}
        return kinds == {("power", 2)}

    @property
    def has_integer_recourse(self) -> bool:
        return any(batch.integer.any() for batch in self.batches)

    @cached_property
    def sides(self) -> list[Side]:
        return sides_of(self.expectations)

    @property
    def has_fixed_recourse(self) -> bool:
        """Whether the recourse's matrix and costs are the same in all scenarios of a batch."""
        entries = (batch.entries for batch in self.batches)
        return not any(each.source[each.col > self.dimension].any() for each in entries)

    @property
    def is_binary(self) -> Bools:
        return self.integer & (self.bounds.lower >= 0) & (self.bounds.upper <= 1)

    @property
    def is_tied(self) -> bool:
        return len(self.ties.limits.lower) > 0

    @cached_property
    def terms_hold_recourse(self) -> bool:
        """Whether an expectation's term depends on the recourse."""
        return any(
            ((b.entries.row > b.row_count) & (b.entries.col > self.dimension)).any()
            for b in self.batches
        )

    @property
    def nonzeros(self) -> int:
        """Of the extensive form."""
        return sum(batch.size * (len(batch.entries.row) + 1) for batch in self.batches)

    @cached_property
    def constant(self) -> float:
        """The part of the loss that no variable affects, averaged over the scenarios."""
        total = 0.0
        for batch in self.batches:
            row, col, source, weight = batch.entries
            used = (row == batch.row_count) & (col == self.dimension)
            total += float(weight[used] @ batch.values[source[used]].sum(axis=1))
        return total / self.size

    def label(self, scenario: int) -> str:
        return repr(next(iter(self.labels[scenario : scenario + 1])))

    def allows(self, x: Floats, whole: bool = False) -> bool:
        """Whether x meets the first stage's rows and bounds, and with `whole` its integers too."""
        if whole and (x != np.round(x))[self.integer].any():
            return False
        beyond = np.maximum(self.bounds.lower - x, x - self.bounds.upper)
        excess = np.append(self.rows.excess(np.append(x, 1.0)), beyond)
        return bool((excess <= MASTER_TOLERANCE).all())

    def outputs(self, x: Floats, recourse: list[Floats]) -> Floats:
        """The loss's linear part and each expectation's term, by scenario."""
        count = 1 + len(self.expectations.lower)
        outputs = np.zeros((count, self.size))
        for batch, y in zip(self.batches, recourse, strict=True):
            rows = batch.entries.rows(batch.row_count + np.arange(count))
            outputs[:, batch.members] = batch.activity(rows, count, x, y)
        return outputs

    def subset(self, kept: Bools) -> Program:
        """Only these scenarios, numbered afresh, and nothing that ties them."""
        numbers = np.cumsum(kept) - 1
        batches = [batch.scenarios(kept[batch.members]) for batch in self.batches]
        batches = [replace(b, members=numbers[b.members]) for b in batches if b.size]
        return replace(self, batches=batches, labels=range(kept.sum()), ties=Rows.none())

    def without_loss(self) -> Program:
        """The problem of finding any feasible decision."""
        batches = [
            replace(
                b, entries=b.entries.where(b.entries.row != b.row_count), smooth=None, curves=()
            )
            for b in self.batches
        ]
        return replace(self, batches=batches, smooth=None)

    def recession(self, reach: float) -> Program:
        """The problem of finding a direction along which the loss falls for ever.

        Each decision moves by at most 1, and each recourse variable by at most `reach`.
        """
        one = self.dimension

        def without_constants(entries: Entries) -> Entries:
            return entries.where(entries.col != one)

        def homogeneous(rows: Rows) -> Rows:
            return Rows(without_constants(rows.entries), rows.limits.directions())

        return replace(
            self,
            bounds=Bounds(*np.clip(self.bounds.directions(), -1, 1)),
            integer=np.zeros(one, bool),
            rows=homogeneous(self.rows),
            ties=homogeneous(self.ties),
            expectations=self.expectations.directions(),
            batches=[
                replace(
                    batch,
                    entries=without_constants(batch.entries),
                    limits=batch.limits.directions(),
                    bounds=Bounds(*np.clip(batch.bounds.directions(), -reach, reach)),
                    integer=np.zeros_like(batch.integer),
                )
                for batch in self.batches
            ],
        )
