"""What a master problem needs from the solver that holds it."""

from __future__ import annotations

import enum
from typing import Protocol

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.control import Control
from pyomo_dro.matrices import Bounds, Rows

# A master must hold its cuts more tightly than a scenario tests them, or the two would never agree.
MASTER_TOLERANCE = 1e-9
RECOURSE_TOLERANCE = 1e-8


class Termination(enum.Enum):
    OPTIMAL = enum.auto()
    INFEASIBLE = enum.auto()
    UNBOUNDED = enum.auto()
    CUT_OFF = enum.auto()  # the optimum is above a value that the caller has set
    STOPPED = enum.auto()  # an integer search ran out of time; it may have a point and a bound


class Backend(Protocol):
    """A minimisation problem that takes further columns and linear rows between solves."""

    @property
    def row_count(self) -> int: ...

    @property
    def value(self) -> float: ...

    @property
    def bound(self) -> float:
        """Proven by the latest solve; minus infinity if it proved none."""

    def add_columns(self, bounds: Bounds) -> Ints: ...

    def add_rows(self, rows: Rows) -> None:
        """The entries are sorted by row, with one at each place."""

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None: ...

    def delete(self, rows: Ints, columns_from: int | None = None) -> None: ...

    def set_cost(self, columns: Ints, cost: Floats) -> None: ...

    def set_bounds(self, columns: Ints, bounds: Bounds) -> None: ...

    def set_integer(self, columns: Ints, relative_gap: float = 0, absolute_gap: float = 0) -> None:
        """Make these columns integer, and all others continuous."""

    def suggest(self, columns: Ints, values: Floats) -> None:
        """Integer values from which the next integer search may start."""

    def solve(self, control: Control) -> Termination: ...

    @property
    def has_point(self) -> bool: ...

    def point(self) -> Floats: ...

    def basic_rows(self) -> Bools: ...

    def duals(self) -> Floats:
        """The change in value for each unit that a row's limits rise."""


class MasterRows(Protocol):
    """Where cuts are written: a `Master`, or the rows that go beside a Pyomo model."""

    t: int  # the column that is minimised
    unit: float  # of that column

    def minimise_t(self) -> None: ...

    def add_columns(self, bounds: Bounds) -> Ints: ...

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None: ...

    def add_rows(self, rows: Rows) -> None: ...
