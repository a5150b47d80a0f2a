"""What solvers and master problems share: tolerances, how a solve ends, and where cuts go."""

from __future__ import annotations

import enum
from typing import Protocol

from pyomo_dro.arrays import Floats, Ints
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


class MasterRows(Protocol):
    """Where cuts are written: a `Master`, or the rows that go beside a Pyomo model."""

    t: int  # the column that is minimised
    unit: float  # of that column

    def minimise_t(self) -> None: ...

    def add_columns(self, bounds: Bounds) -> Ints: ...

    def add_row(self, columns: Ints, coefs: Floats, upper: float) -> None: ...

    def add_rows(self, rows: Rows) -> None: ...
