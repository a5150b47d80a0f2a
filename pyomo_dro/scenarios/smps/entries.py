"""The numbers of a core file that a stoch file may make random."""

from __future__ import annotations

from typing import NamedTuple

from pyomo_dro.errors import UnsupportedError
from pyomo_dro.scenarios.smps.core import Core
from pyomo_dro.scenarios.smps.lines import Line
from pyomo_dro.scenarios.smps.stages import Stages

BOUND_KINDS = {"LO": "lower", "LI": "lower", "UP": "upper", "UI": "upper", "FX": "level"}


class Entry(NamedTuple):
    """A place in the core. The objective's "rhs" is minus its constant, as in any MPS file."""

    kind: str  # "rhs", "cost", "coefficient", "lower", "upper", or "level" for both bounds
    row: str = ""
    column: str = ""

    def __str__(self) -> str:
        row, column = f"row {self.row!r}", f"column {self.column!r}"
        if self.kind == "rhs":
            return f"the right-hand side of {row}"
        if self.kind == "coefficient":
            return f"the entry of {column} in {row}"
        return f"the {self.kind}{' bound' * (self.kind in ('lower', 'upper'))} of {column}"


def core_value(core: Core, entry: Entry) -> float:
    row, column = core.names.rows.get(entry.row), core.names.columns.get(entry.column)
    if entry.kind == "rhs":
        return -core.constant if row is None else float(core.rhs[row])
    if entry.kind == "coefficient":
        return float(core.matrix[row, column])
    values = {"cost": core.cost, "upper": core.upper}.get(entry.kind, core.lower)
    return float(values[column])


def bound_entry(line: Line, core: Core, stages: Stages) -> Entry:
    """The entry of a line that starts with: type, set, column."""
    entry = Entry(BOUND_KINDS[line.fields[0].upper()], column=line.fields[2])
    core.names.check_column(line, entry.column)
    if stages.first_columns[core.names.columns[entry.column]]:
        raise _in_first_stage(line, entry)
    return entry


def row_entry(line: Line, name: str, row: str, core: Core, stages: Stages) -> Entry:
    """The entry in `row` of the column, or of the right-hand side, called `name`."""
    names = core.names
    names.check_row(line, row)
    if row in names.free_rows and row != names.objective:
        raise line.error(f"row {row!r} is an N row, but not the objective. Remove the line.")
    if name in names.columns and name == names.sets.get("RHS"):
        raise line.error(f"{name!r} names both a column and the right-hand side. Rename one.")
    if name in names.columns:
        if row == names.objective:
            return Entry("cost", column=name)
        entry = Entry("coefficient", row, name)
    elif name == names.sets.get("RHS") or name.upper() == "RHS":
        entry = Entry("rhs", row)
    elif name == names.sets.get("RANGES"):
        raise line.error(
            f"the range of row {row!r} cannot be random. Write it as two rows, each with its own "
            "right-hand side.",
            UnsupportedError,
        )
    else:
        raise line.error(
            f"{name!r}, for row {row!r}, is neither a column of the core file nor its right-hand "
            f"side {names.sets.get('RHS', 'RHS')!r}."
        )
    if row in names.rows and stages.first_rows[names.rows[row]]:
        raise _in_first_stage(line, entry)
    return entry


def _in_first_stage(line: Line, entry: Entry) -> Exception:
    return line.error(
        f"{entry} is random, but belongs to the first stage. State it as a row of the second "
        "period."
    )
