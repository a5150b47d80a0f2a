"""The record layout that the core, time and stoch files share."""

from __future__ import annotations

import math
from collections.abc import Collection
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from pyomo_dro.errors import DataError, DROError, UnsupportedError

INFINITE = 1e20  # from here on, MPS files mean "no bound"

_EXTENSIONS = {
    *("QUADOBJ", "QMATRIX", "QSECTION", "QCMATRIX", "CSECTION", "SOS", "SETS", "INDICATORS"),
    *("ARCS", "NODES", "SIMPLE", "ROBUST", "PLINQUAD", "CHANCE", "ICC", "DISTRIB"),
}
_ALSO_SET_NAMES = {"RHS", "RANGES", "BOUNDS"}


class Line(NamedTuple):
    path: Path
    number: int
    fields: list[str]

    def error(self, message: str, kind: type[DROError] = DataError) -> DROError:
        return kind(f"{self.path}, line {self.number}: {message}")

    def expect(self, counts: Collection[int], layout: str) -> None:
        if len(self.fields) not in counts:
            found = " ".join(self.fields)[:80]
            raise self.error(f"expected '{layout}', with no spaces in names, but found {found!r}.")

    def value(self, position: int, of: str, finite: bool = True) -> float:
        text = self.fields[position]
        try:
            value = float(text.lower().replace("d", "e"))  # Fortran writes 1.5D+02
        except ValueError:
            value = math.nan
        if math.isnan(value) or (finite and abs(value) >= INFINITE):
            raise self.error(f"{text[:40]!r} for {of} is not a finite number such as 1.5 or 2e3.")
        return value


class Section(NamedTuple):
    keyword: str
    header: Line
    lines: list[Line]


def read_sections(path: Path, keywords: Collection[str]) -> list[Section]:
    """The file's sections up to ENDATA, without comments and blank lines."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    known = {*keywords, *_EXTENSIONS, "ENDATA"}
    sections: list[Section] = []
    for number, raw in enumerate(dedent(text).split("\n"), 1):
        fields = raw.split()
        if not fields or fields[0][0] == "*":
            continue
        line, word = Line(path, number, fields), fields[0].upper()
        is_header = word in known and (
            len(fields) == 1
            or not sections
            or not (raw[0].isspace() or (word in _ALSO_SET_NAMES and len(fields) > 2))
        )
        if not is_header:
            if not sections:
                raise line.error(
                    f"expected a section ({', '.join(keywords)}) in plain UTF-8 text, but found "
                    f"{raw[:40]!r}. Start a comment with '*'."
                )
            sections[-1].lines.append(line)
        elif word == "ENDATA":
            return sections
        elif word in _EXTENSIONS:
            raise line.error(
                f"section {word} is not supported. Write the model in Pyomo, and declare it with "
                "dro.declare_samples.",
                UnsupportedError,
            )
        else:
            sections.append(Section(word, line, []))
    raise DataError(f"{path} has no ENDATA line, so it may be cut short. End it with ENDATA.")


def expect_no_lines(section: Section) -> None:
    if section.lines:
        line = section.lines[0]
        raise line.error(f"expected a new section, but found {' '.join(line.fields)[:80]!r}.")
