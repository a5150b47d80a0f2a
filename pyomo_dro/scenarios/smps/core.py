"""The core file: one scenario as an MPS model.

HiGHS reads it. HiGHS also takes a mistyped number for 0 and skips a mistyped name, so each line is
checked first, and passed on with plain names that cannot be taken for keywords.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import highspy
import numpy as np
from scipy import sparse

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.errors import DataError, UnsupportedError
from pyomo_dro.scenarios.smps.lines import Line, Section, expect_no_lines, read_sections

_SECTIONS = ("NAME", "OBJSENSE", "ROWS", "COLUMNS", "RHS", "RANGES", "BOUNDS")
_SENSES = {"MIN": 1, "MINIMIZE": 1, "MINIMISE": 1, "MAX": -1, "MAXIMIZE": -1, "MAXIMISE": -1}
_BOUND_SIDES = {
    **dict.fromkeys(("LO", "LI", "MI"), ("lower",)),
    **dict.fromkeys(("UP", "UI", "PL"), ("upper",)),
    **dict.fromkeys(("FX", "FR", "BV"), ("lower", "upper")),
}
_BOUNDS_WITHOUT_VALUE = ("MI", "PL", "FR", "BV")
_SMALLEST, _LARGEST = 1e-12, 1e15  # the matrix entries that HiGHS keeps


@dataclass
class Names:
    """What the time and stoch files refer to. Each dict gives a position, in the file's order."""

    title: str = ""
    objective: str = ""
    rows: dict[str, int] = field(default_factory=dict)  # constraints alone
    free_rows: dict[str, int] = field(default_factory=dict)  # the constraints before each N row
    columns: dict[str, int] = field(default_factory=dict)
    sets: dict[str, str] = field(default_factory=dict)  # by section: RHS, RANGES and BOUNDS

    def check_row(self, line: Line, row: str) -> None:
        if row not in self.rows and row not in self.free_rows:
            raise line.error(f"row {row!r} is not in the core file's ROWS.")

    def check_column(self, line: Line, column: str) -> None:
        if column not in self.columns:
            raise line.error(f"column {column!r} is not in the core file's COLUMNS.")


@dataclass
class Core:
    """Optimise constant + cost.x, with row_lower <= matrix x <= row_upper, lower <= x <= upper."""

    names: Names
    sense: int  # 1 to minimise, -1 to maximise
    constant: float
    cost: Floats
    matrix: Any  # a CSR array
    rhs: Floats  # as the file has it; a row's two limits move with it
    row_lower: Floats
    row_upper: Floats
    lower: Floats
    upper: Floats
    integer: Bools


def read_core(path: Path) -> Core:
    checked = _CheckedCore()
    for section in read_sections(path, _SECTIONS):
        checked.add(section)
    names = checked.names
    if not names.objective or not names.columns:
        raise DataError(f"{path} needs an objective (an N row in ROWS) and a COLUMNS section.")
    shape = len(names.rows), len(names.columns)
    lp = _read_with_highs(checked.text)
    if lp is None or (lp.num_row_, lp.num_col_) != shape:
        raise DataError(
            f"HiGHS cannot read {path}. Look for a lower limit of +infinity or an upper limit of "
            "-infinity in RHS, RANGES and BOUNDS."
        )
    entries = lp.a_matrix_
    integer = [kind == highspy.HighsVarType.kInteger for kind in lp.integrality_]
    return Core(
        names=names,
        sense=checked.sense,
        constant=lp.offset_,
        cost=np.array(lp.col_cost_),
        matrix=sparse.csc_array((entries.value_, entries.index_, entries.start_), shape).tocsr(),
        rhs=np.array([checked.rhs.get(row, 0.0) for row in names.rows]),
        row_lower=np.array(lp.row_lower_),
        row_upper=np.array(lp.row_upper_),
        lower=np.array(lp.col_lower_),
        upper=np.array(lp.col_upper_),
        integer=np.array(integer or [False] * shape[1]),
    )


def _read_with_highs(text: list[str]) -> Any:
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("small_matrix_value", _SMALLEST)
    with TemporaryDirectory() as folder:
        copy = Path(folder, "core.mps")  # HiGHS goes by the suffix
        copy.write_text("\n".join(["NAME core", *text, "ENDATA\n"]))
        status = highs.readModel(str(copy))
    return None if status == highspy.HighsStatus.kError else highs.getLp()


class _CheckedCore:
    """Gathers the names, and the text for HiGHS."""

    def __init__(self) -> None:
        self.names = Names()
        self.sense = 1
        self.rhs: dict[str, float] = {}
        self.text: list[str] = []
        self._aliases: dict[str, str] = {}  # of the rows
        self._given: set[tuple[str, ...]] = set()
        self._last_section = -1
        self._in_integers = False

    def add(self, section: Section) -> None:
        keyword = section.keyword
        if keyword == "NAME":
            self.names.title = " ".join(section.header.fields[1:])
            expect_no_lines(section)
        elif keyword == "OBJSENSE":
            words = [word for line in (section.header, *section.lines) for word in line.fields]
            if len(words) != 2 or words[1].upper() not in _SENSES:
                raise section.header.error("OBJSENSE must be followed by MIN or MAX alone.")
            self.sense = _SENSES[words[1].upper()]
        else:
            if _SECTIONS.index(keyword) <= self._last_section:
                raise section.header.error(
                    f"section {keyword} is out of place. The order is {', '.join(_SECTIONS[2:])}."
                )
            self._last_section = _SECTIONS.index(keyword)
            self.text.append(keyword)
            for line in section.lines:
                if keyword == "ROWS":
                    self._add_row(line)
                elif keyword == "COLUMNS":
                    self._add_entries(line)
                elif keyword == "BOUNDS":
                    self._add_bound(line)
                else:
                    self._add_limits(line, keyword)

    def _add_row(self, line: Line) -> None:
        line.expect((2,), "type row")
        kind, row, names = line.fields[0].upper(), line.fields[1], self.names
        if kind not in ("N", "L", "G", "E"):
            raise line.error(f"row {row!r} has the type {kind!r}. Use N, L, G or E.")
        self._once(line, "row {}", row)
        (names.free_rows if kind == "N" else names.rows)[row] = len(names.rows)
        if kind == "N" and not names.objective:  # HiGHS drops the later ones
            names.objective = row
        self._aliases[row] = f"r{len(self._aliases)}"
        self.text.append(f" {kind} {self._aliases[row]}")

    def _add_entries(self, line: Line) -> None:
        line.expect((3, 5), "column row value [row value]")
        column, columns = line.fields[0], self.names.columns
        if line.fields[1].strip("'").upper() == "MARKER" and line.fields[1] not in self._aliases:
            marker = line.fields[2].strip("'").upper()
            if marker != ("INTEND" if self._in_integers else "INTORG"):
                raise line.error("markers must come in pairs: 'INTORG', then 'INTEND'.")
            self._in_integers = not self._in_integers
            self.text.append(f" marker 'MARKER' '{marker}'")
            return
        position = columns.setdefault(column, len(columns))
        if position != len(columns) - 1:
            raise line.error(f"column {column!r} came earlier. Keep its lines together.")
        for at in range(1, len(line.fields), 2):
            row = line.fields[at]
            self.names.check_row(line, row)
            self._once(line, "the entry of column {} in row {}", column, row)
            value = line.value(at + 1, f"row {row!r}")
            if row in self.names.rows and value and not _SMALLEST < abs(value) < _LARGEST:
                raise line.error(
                    f"{value:g} in row {row!r} is outside the sizes that HiGHS takes, "
                    f"{_SMALLEST:g} to {_LARGEST:g}. Rescale the row."
                )
            self.text.append(f" c{position} {self._aliases[row]} {value!r}")

    def _add_limits(self, line: Line, keyword: str) -> None:
        line.expect((2, 3, 4, 5), "[set] row value [row value]")
        named = len(line.fields) % 2
        if named:
            self._one_set(line, keyword, line.fields[0])
        for at in range(named, len(line.fields), 2):
            row = line.fields[at]
            self.names.check_row(line, row)
            self._once(line, keyword + " of row {}", row)
            value = line.value(at + 1, f"row {row!r}", finite=row not in self.names.rows)
            if keyword == "RHS":
                self.rhs[row] = value
            if row in self.names.rows or (keyword, row) == ("RHS", self.names.objective):
                self.text.append(f" set {self._aliases[row]} {value!r}")

    def _add_bound(self, line: Line) -> None:
        kind, fields = line.fields[0].upper(), line.fields
        if kind not in _BOUND_SIDES:
            raise line.error(
                f"the bound type {kind[:40]!r} is not one of {', '.join(_BOUND_SIDES)}.",
                UnsupportedError if kind in ("SC", "SI") else DataError,
            )
        valued = kind not in _BOUNDS_WITHOUT_VALUE
        line.expect((3, 4) if valued else (2, 3, 4), "type [set] column value")
        at = 2 if len(fields) > 2 + valued else 1
        if at == 2:
            self._one_set(line, "BOUNDS", fields[1])
        column = fields[at]
        self.names.check_column(line, column)
        for side in _BOUND_SIDES[kind]:
            self._once(line, f"the {side} bound of column {{}}", column)
        value = line.value(at + 1, f"column {column!r}", finite=False) if valued else ""
        self.text.append(f" {kind} set c{self.names.columns[column]} {value}")

    def _one_set(self, line: Line, keyword: str, name: str) -> None:
        first = self.names.sets.setdefault(keyword, name)
        if name != first:
            raise line.error(f"{keyword} has two sets, {first!r} and {name!r}. Keep one.")

    def _once(self, line: Line, what: str, *names: str) -> None:
        key = (what, *names)
        if key in self._given:
            raise line.error(f"{what.format(*map(repr, names))} is given twice. Keep one.")
        self._given.add(key)
