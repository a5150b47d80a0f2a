"""The time file: which rows and columns belong to the first stage."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools
from pyomo_dro.errors import DataError, UnsupportedError
from pyomo_dro.scenarios.smps.core import Core, Names
from pyomo_dro.scenarios.smps.lines import Line, expect_no_lines, read_sections


class Stages(NamedTuple):
    periods: list[str]
    first_rows: Bools
    first_columns: Bools


def read_stages(path: Path, core: Core) -> Stages:
    lines: dict[str, list[Line]] = {"PERIODS": [], "ROWS": [], "COLUMNS": []}
    for section in read_sections(path, ("TIME", "NAME", *lines)):
        if section.keyword in lines:
            lines[section.keyword] += section.lines
        else:
            expect_no_lines(section)
    periods, explicit = lines["PERIODS"], bool(lines["ROWS"] or lines["COLUMNS"])
    for line in periods:
        line.expect(*(((1,), "period") if explicit else ((3,), "column row period")))
    if len(periods) > 2:
        raise periods[2].error(
            f"the problem has {len(periods)} stages, and only two are supported. Merge the later "
            "periods into the second, if they may all see the same data.",
            UnsupportedError,
        )
    if len(periods) < 2:
        raise DataError(f"{path} must list two periods under PERIODS, not {len(periods)}.")
    titles, names = [line.fields[-1] for line in periods], core.names
    if titles[0] == titles[1]:
        raise periods[1].error(f"both periods are named {titles[0]!r}. Rename one.")
    if explicit:
        rows = [line for line in lines["ROWS"] if line.fields[0] not in names.free_rows]
        stages = Stages(
            titles,
            _listed_first(path, "row", names.rows, rows, titles),
            _listed_first(path, "column", names.columns, lines["COLUMNS"], titles),
        )
    else:
        stages = Stages(titles, *_before_second_period(periods, names))

    ahead = core.matrix[stages.first_rows][:, ~stages.first_columns].tocoo()
    if ahead.nnz:
        row = list(names.rows)[np.flatnonzero(stages.first_rows)[ahead.row[0]]]
        column = list(names.columns)[np.flatnonzero(~stages.first_columns)[ahead.col[0]]]
        raise periods[1].error(
            f"the first-stage row {row!r} uses the second-stage column {column!r}. Move the row "
            "to the second period, or the column to the first."
        )
    return stages


def _before_second_period(periods: list[Line], names: Names) -> tuple[Bools, Bools]:
    for line in periods:
        names.check_column(line, line.fields[0])
        names.check_row(line, line.fields[1])
    column, row, _ = periods[1].fields
    if names.columns[column] <= names.columns[periods[0].fields[0]]:
        raise periods[1].error(
            f"the second period starts at column {column!r}, which is not after the first "
            "period's. List the periods in the core file's order."
        )
    return (
        np.arange(len(names.rows)) < (names.rows | names.free_rows)[row],
        np.arange(len(names.columns)) < names.columns[column],
    )


def _listed_first(
    path: Path, kind: str, positions: dict[str, int], lines: list[Line], periods: list[str]
) -> Bools:
    period_of: dict[str, str] = {}
    for line in lines:
        line.expect((2,), f"{kind} period")
        name, period = line.fields
        if name not in positions:
            raise line.error(f"{kind} {name!r} is not in the core file.")
        if period not in periods or period_of.setdefault(name, period) != period:
            raise line.error(f"{kind} {name!r} must be in one of the periods {periods}.")
    for name in positions:
        if name not in period_of:
            raise DataError(f"{path} gives no period for {kind} {name!r}. Add a line for it.")
    return np.array([period_of[name] == periods[0] for name in positions], dtype=bool)
