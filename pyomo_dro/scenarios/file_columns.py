"""From a grid of cells to samples: each column becomes numbers or row labels, or is refused."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DataError
from pyomo_dro.scenarios.file_layout import EMPTY_CELL, Grid
from pyomo_dro.scenarios.file_numbers import (
    is_ambiguous,
    is_missing,
    is_number,
    is_quantity,
    number_in,
    proven_mark,
)

# What a column's name says about the numbers in it.
_ALWAYS_LABEL = re.compile(r"(|unnamed: 0|#|id|.*[ _]id|date|timestamp|scenario|sample|row)")
_LABEL_IF_IN_ORDER = re.compile(r"day|time|t|period|hour|index|no\.?|nr\.?|n|obs|observation")
_CALENDAR = re.compile(r"year|quarter|month|week|weekday")
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum|mean|average")

_LABELS_FIX = "list it in labels=[...] (--labels)"


def samples_in(
    grid: Grid, labels: Sequence[str] | None, columns: Sequence[str] | None
) -> pd.DataFrame:
    cells = grid.cells.apply(_tidy)
    if grid.spacers:
        cells = _without_notes(cells.dropna(how="all"))
    if cells.empty:
        raise DataError("it has no rows of numbers.")
    table = _named_columns(grid.names, cells)
    if columns is not None:
        kept = {name: table[_match(name, table)] for name in columns}
        unused = [name for name in table if name not in {_match(one, table) for one in columns}]
    if labels is not None:
        named = [_match(name, table) for name in labels]
    elif columns is not None:
        named = [name for name in unused if _is_text(table[name]) or _is_counter(name, table[name])]
    else:
        named = [name for name in table if _is_label(name, table)]
    if columns is None:
        kept = {name: column for name, column in table.items() if name not in named}
    if not kept:
        raise DataError("it has no column of numbers.")
    mark = grid.mark or _decimal_mark(kept, grid.usual_mark)
    samples = pd.DataFrame({name: _numbers(name, column, mark) for name, column in kept.items()})
    _refuse_totals(samples, [table[name] for name in named], cells.index[-1])
    return samples.set_axis(_index({name: table[name] for name in named}, len(samples)))


def _is_plain(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _tidy(column: pd.Series) -> pd.Series:
    """Text without the spaces around it, and NaN for an empty cell."""
    if _is_plain(column):
        return column
    tidied = [cell.strip() or np.nan if isinstance(cell, str) else cell for cell in column]
    return pd.Series(tidied, index=column.index, dtype=object)


def _without_notes(cells: pd.DataFrame) -> pd.DataFrame:
    """Leave out comment lines, and lines of text that a gap sets apart below the table."""
    if cells.empty or _is_plain(first := cells.iloc[:, 0]):
        return cells
    alone = first[cells.iloc[:, 1:].isna().all(axis=1)]
    words = [row for row, cell in alone.items() if _is_word(cell)]
    notes = {row for row in words if alone[row].startswith("#")}
    last = cells.index.difference(words).max()
    if cells.shape[1] > 1 and last + 1 not in cells.index:
        notes |= {row for row in words if row > last}
    return cells.drop(index=list(notes))


def _named_columns(names: list[str], cells: pd.DataFrame) -> dict[str, pd.Series]:
    table: dict[str, pd.Series] = {}
    for position, name in enumerate(names):
        column = cells.iloc[:, position]
        row = column.first_valid_index()
        if not name and row is None:
            continue
        if not name and table:
            raise DataError(
                f"row {row} has a value in column {position + 1}, which has no name. Name the "
                "column, or put quotes around a cell that holds the separator."
            )
        if name in table:
            raise DataError(f"two columns are named {name!r}. Rename one.")
        table[name] = column
    return table


def _match(name: str, table: dict[str, pd.Series]) -> str:
    """The column of that name, whatever its letter case and spaces."""
    if name in table:
        return name

    def loosely(text: object) -> str:
        return re.sub(r"[\s_]", "", str(text)).casefold()

    matches = [one for one in table if loosely(one) == loosely(name)]
    if len(matches) != 1:
        problem = "several columns" if matches else "no column"
        listed = ", ".join(map(repr, matches or list(table)[:30]))
        raise DataError(f"it has {problem} named {name!r}, among {listed}.")
    return matches[0]


def _is_real(cell: object) -> bool:
    return isinstance(cell, Real | Decimal) and not isinstance(cell, bool)


def _is_word(cell: object) -> bool:
    return isinstance(cell, str) and not is_number(cell) and not is_missing(cell)


def _is_text(column: pd.Series) -> bool:
    """Whether names or dates far outnumber the numbers; otherwise they are faulty numbers."""
    if _is_plain(column):
        return False
    head = column.dropna().iloc[:1000]
    numbers = sum(_is_real(cell) or is_number(str(cell)) for cell in head)
    values = sum(is_quantity(str(cell)) for cell in head if not is_number(str(cell)))
    names = sum(not is_missing(str(cell)) for cell in head) - numbers - values
    return names > 4 * numbers + values


def _steps(column: pd.Series) -> Floats:
    """The differences from row to row, if the column holds whole numbers; else NaN."""
    values = pd.to_numeric(column, errors="coerce").to_numpy(dtype=float, na_value=np.nan)
    return np.diff(np.where(np.isfinite(values) & (values == np.round(values)), values, np.nan))


def _is_counter(name: str, column: pd.Series) -> bool:
    """Whether both its name and its numbers say that a column numbers the rows."""
    name = name.casefold()
    if _ALWAYS_LABEL.fullmatch(name):
        return True
    if _CALENDAR.fullmatch(name):
        return bool((_steps(column) > 0).all() or (_steps(column) < 0).all())
    return bool(
        _LABEL_IF_IN_ORDER.fullmatch(name) and len(column) > 2 and (_steps(column) == 1).all()
    )


def _is_label(name: str, table: dict[str, pd.Series]) -> bool:
    column = table[name]
    if len(table) == 1:
        return False
    if _is_text(column) or _is_counter(name, column):
        return True
    counts = name == next(iter(table)) and len(column) > 10 and (_steps(column) == 1).all()
    if counts or _CALENDAR.fullmatch(name.casefold()):
        raise DataError(
            f"column {name!r} could be data, or could name the rows. If it names them, "
            f"{_LABELS_FIX}; if no column does, pass labels=[] (--labels with no name)."
        )
    return False


def _decimal_mark(table: dict[str, pd.Series], usual: str | None) -> str:
    texts = {
        cell: (row, name)
        for name, column in reversed(table.items())
        if not _is_plain(column)
        for row, cell in column.iloc[::-1].items()
        if isinstance(cell, str)
    }
    if mark := proven_mark(texts):
        return mark
    doubtful = [text for text in texts if is_ambiguous(text)]
    # Whatever pads 1.2 to 1.200 would not leave 950 bare in the same column.
    bare = {name for text, (_, name) in texts.items() if text.isdigit() and text != "0"}
    padded = any(text.endswith("0") and texts[text][1] in bare for text in doubtful)
    if usual and not padded:
        doubtful = [text for text in doubtful if usual not in text]
    if doubtful:
        text = min(reversed(doubtful), key=lambda one: texts[one][0])
        row, name = texts[text]
        low, high = sorted((number_in(text, "."), number_in(text, ",")), key=abs)
        raise DataError(
            f"row {row}, column {name!r}: {text!r} could be {low:g} or {high:g}. Name the decimal "
            "mark with decimal='.' or decimal=',' (--decimal)."
        )
    return "."


def _numbers(name: str, column: pd.Series, mark: str) -> Floats:
    if _is_plain(column):
        values = column.to_numpy(dtype=float, na_value=np.nan)
    else:
        read = {cell: number_in(str(cell), mark) for cell in set(column) if not _is_real(cell)}
        values = np.array([cell if _is_real(cell) else read[cell] for cell in column], dtype=float)
    faulty = np.flatnonzero(~np.isfinite(values))
    if not len(faulty):
        return values
    cell = column.iloc[faulty[0]]
    if pd.isna(cell):
        fault = EMPTY_CELL
    elif _is_real(cell) or np.isinf(values[faulty[0]]):
        fault = f"{cell} is not finite. Correct it, or delete the row"
    elif is_number(str(cell)):
        fault = f"{cell!r} is not a number where the decimal mark is {mark!r}. Use one mark"
    else:
        fault = f"{str(cell)[:60]!r} is not a number. Write a plain number, or delete the row"
    if len(faulty) > 1:
        fault += f" ({len(faulty):,} cells of this column need that)"
    if 2 * len(faulty) > len(values):
        fault += f". If the column names the rows, {_LABELS_FIX}"
    elif faulty[0] == 0 and _is_word(cell):
        fault += f". If that row is the header, pass header={column.index[0]} (--header)"
    raise DataError(f"row {column.index[faulty[0]]}, column {name!r}: {fault}.")


def _refuse_totals(samples: pd.DataFrame, labels: list[pd.Series], row: int) -> None:
    values = samples.to_numpy()
    sums = values[:-1].sum(axis=0)
    adds_up = (
        len(values) > 5 and np.count_nonzero(sums) > 1 and np.allclose(values[-1], sums, 1e-6, 0)
    )
    words = [str(column.iloc[-1]).casefold() for column in labels]
    # A scenario may well be called "average", beside "good" and "bad".
    called = any(
        _SUMMARY.fullmatch(word) and ("total" in word or len(values) > 10) for word in words
    )
    if adds_up or called:
        raise DataError(f"row {row} sums up the rows above it, and is not a sample. Delete it.")


def _index(labels: dict[str, pd.Series], size: int) -> pd.Index:
    """Labels that tell every row apart: where the file's do not, a count from 1 comes first."""
    levels = [
        pd.Index(column.astype(object).where(column.notna(), "").map(_whole), name=name or None)
        for name, column in labels.items()
    ]
    if not levels:
        return pd.RangeIndex(size)
    index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    if index.is_unique:
        return index
    return pd.MultiIndex.from_arrays([pd.RangeIndex(1, size + 1, name="sample"), *levels])


def _whole(label: object) -> object:
    """An empty row makes pandas read a column of whole numbers as floats."""
    return int(label) if isinstance(label, float) and label.is_integer() else label
