"""A connected piece of recourse: minimise cost @ y, with limits on matrix @ y + activity."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.program import Box, Entries


class UnboundedRecourse(Exception):
    """The argument is the scenario."""


class OutOfTime(Exception):
    """The deadline passed in the middle of an evaluation."""


class Solved(NamedTuple):
    values: Floats  # infinite where there is no feasible recourse
    duals: Floats  # rows x scenarios: the value's slope in each row's activity
    recourse: Callable[[], Floats]  # variables x scenarios


@dataclass
class Component:
    matrix: Entries  # merged, so sorted by row and column
    values: Floats
    cost: Floats  # variables x scenarios, or variables x 1
    limits: Box
    bounds: Box
    integer: Bools
    varying_rows: Bools  # whose activity differs between scenarios

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.limits.lower), len(self.bounds.lower)

    def elastic(self) -> Component:
        """The always feasible problem whose value is the least total violation of the rows."""
        rows, columns = self.shape
        extra = 2 * rows
        slacks = Entries.fixed(
            np.repeat(np.arange(rows), 2), columns + np.arange(extra), np.tile([1.0, -1.0], rows)
        )
        return replace(
            self,
            matrix=Entries.join(self.matrix, slacks).merged(),
            cost=np.repeat([0.0, 1.0], [columns, extra])[:, None],
            bounds=Box(*np.hstack([self.bounds, np.tile([[0.0], [np.inf]], extra)])),
            integer=np.zeros(columns + extra, bool),
        )
