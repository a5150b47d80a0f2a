"""A connected piece of recourse: minimise cost @ y, with limits on matrix @ y + activity."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control
from pyomo_dro.engine.program.curves import CurvedCost
from pyomo_dro.matrices import Bounds, Entries


class UnboundedRecourse(Exception):
    """The argument is the scenario."""


class UnsuitedRecourse(Exception):
    """A solver has found that it cannot take a component, or does not repay it."""


class Solved(NamedTuple):
    values: Floats  # infinite where there is no feasible recourse
    duals: Floats  # rows x scenarios: the value's slope in each row's activity
    recourse: Callable[[], Floats]  # variables x scenarios


@dataclass
class Component:
    matrix: Entries  # merged, so sorted by row and column
    values: Floats
    cost: Floats  # variables x scenarios, or variables x 1
    limits: Bounds
    bounds: Bounds
    integer: Bools
    varying_rows: Bools  # whose activity differs between scenarios
    curved: CurvedCost | None = None  # a convex addition to the cost

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.limits.lower), len(self.bounds.lower)

    @property
    def is_fixed(self) -> bool:
        """Whether the matrix and the costs are the same in every scenario."""
        return not self.matrix.source.any() and self.cost.shape[1] == 1

    def as_equations(self) -> tuple[Floats, Floats, Floats]:
        """Dense [W -I], and the bounds of (y, r), where r holds the rows' levels. W is fixed."""
        matrix = np.zeros(self.shape)
        matrix[self.matrix.row, self.matrix.col] = self.matrix.weight
        lower, upper = np.hstack([self.bounds, self.limits])
        return np.hstack([matrix, -np.eye(len(matrix))]), lower, upper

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
            bounds=Bounds(*np.hstack([self.bounds, np.tile([[0.0], [np.inf]], extra)])),
            integer=np.zeros(columns + extra, bool),
            curved=None,
        )


class RecourseSolver(Protocol):
    """Solves one component in every scenario. To add one, list it in `oracles.SOLVERS`."""

    fewest_scenarios: ClassVar[int]  # with fewer, one LP for them all is quicker
    is_costly: ClassVar[bool]  # whether it calls a solver for every scenario

    def __init__(self, component: Component) -> None: ...

    @staticmethod
    def suits(component: Component) -> bool: ...

    def solve(self, activity: Floats, wanted: Bools | None, control: Control) -> Solved | None:
        """`activity` is rows x scenarios, and the scenarios that are not `wanted` are infeasible.

        If `wanted` is None, a solver may return None at the first infeasible scenario. It is then
        called again with the feasible ones.
        """
