"""Where the table is in a text file or a worksheet: its separator, its header and its rows."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_low

import pandas as pd

from pyomo_dro.display import label_text
from pyomo_dro.errors import DataError
from pyomo_dro.scenarios.file_numbers import is_missing, is_number, proven_mark

HEAD = 100  # rows that are enough to tell the layout
SEPARATORS = "\t;|, "
EMPTY_CELL = "the cell is empty, or has no value. Fill it in, or delete the row"
# Above the labels, these make a row of numbers a header. pandas leaves that corner empty.
CORNERS = ("", "date", "timestamp", "scenario", "sample", "id")

Rows = list[list[str]]


@dataclass
class Grid:
    """A table before its columns are told apart. A cell is a number, a text, a date or NaN."""

    names: list[str]  # "" where the header has none
    cells: pd.DataFrame  # columns by position; the index is the row as a spreadsheet numbers it
    mark: str | None  # the decimal mark, if it is known already
    usual_mark: str | None = None  # how 1.234 reads in this kind of file, if nothing else tells
    spacers: bool = True  # a row of empty cells is layout, and not a sample with missing values


def text_grid(text: str, header: int | None, mark: str | None) -> Grid:
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise DataError(f"line {line} holds a NUL character. Save it as CSV, .xlsx or Parquet.")
    separators = SEPARATORS
    if stated := re.match(r'"?sep=(.)"?\1*\n', text):
        separators, text = stated[1], text[stated.end() - 1 :]
    lines = [line + "\n" for line in text.split("\n", HEAD + (header or 0))[: HEAD + (header or 0)]]
    if " " in separators and "\t" not in text:
        lines = [line.lstrip(" ") for line in lines]
    heads = {separator: _head(lines, separator) for separator in separators}
    separator = max(heads, key=lambda one: _fit(heads[one][0], one, header))
    rows, line_ends = heads[separator]
    top = _header_row(rows, header)
    names, below = rows[top - 1] if top else [], rows[top:]
    numeric = _numeric_columns(below)
    width = max(map(len, rows[max(top - 1, 0) :]))
    mark = mark or proven_mark(row[j] for row in below for j in numeric if j < len(row))
    body = text.split("\n", line_ends[top - 1])[-1] if top else text
    # Plain numbers are left to pandas. Where the mark is unknown, only whole numbers are plain;
    # and what may be a label, such as 007, stays as it was typed.
    quick = {j for j in numeric if not any(re.match(r"0\d", _cell(row, j)) for row in below)}
    try:
        cells = pd.read_csv(
            io.BytesIO(body.encode() + b"\n"),
            sep=r"\s+" if separator == " " else separator,
            names=range(width),
            dtype=dict.fromkeys(set(range(width)) - quick, object),
            decimal=mark or "\x01",
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise DataError(_ragged(str(error), top)) from None
    cells.index = pd.RangeIndex(top + 1, top + 1 + len(cells))
    usual = "." if separator == "," or width == 1 else None
    # A lone empty cell is written as "", which tells it from an empty line.
    if width == 1 and (empty := re.search('^""$', body, re.MULTILINE)):
        row = top + 1 + body.count("\n", 0, empty.start())
        name = _names(names, width, top)[0]
        raise DataError(f"row {row}, column {name!r}: {EMPTY_CELL}.")
    return Grid(_names(names, width, top), cells, mark, usual)


def sheet_grid(sheet: pd.DataFrame, header: int | None, mark: str | None) -> Grid:
    rows = _sheet_head(sheet, header)
    top = _header_row(rows, header)
    cells = sheet.iloc[top:].set_axis(pd.RangeIndex(top + 1, len(sheet) + 1))
    return Grid(_names(rows[top - 1] if top else [], sheet.shape[1], top), cells, mark)


def holds_table(sheet: pd.DataFrame) -> bool:
    return bool(_numeric_columns(_sheet_head(sheet, None)))


def _sheet_head(sheet: pd.DataFrame, header: int | None) -> Rows:
    head = sheet.iloc[: HEAD + (header or 0)].to_numpy()
    return [["" if pd.isna(cell) else label_text(cell).strip() for cell in row] for row in head]


def _head(lines: list[str], separator: str) -> tuple[Rows, list[int]]:
    """The first rows, and the line on which each ends."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, line_ends = [], []
    try:
        for row in reader:
            rows.append([cell.strip() for cell in row])
            line_ends.append(reader.line_num)
    except csv.Error:  # one endless cell: this is not the separator
        return [], []
    return rows, line_ends


def _fit(rows: Rows, separator: str, header: int | None) -> tuple[bool, bool, int, float]:
    """How well a separator explains the first rows; larger is better."""
    top = _find_header(rows) if header is None else header
    body = [row for row in rows[top or 0 :] if any(row)]
    cells = [cell for row in body for cell in row if cell]
    share = sum(map(is_number, cells)) / max(len(cells), 1)
    named = top is not None and share > 0
    if named and top:
        names = rows[top - 1]
        # Rows such as 1,2 are not one column of decimals when the header is a,b.
        whole = len(names) > 1 or not re.search("[\t;|,]", "".join(names))
        named = whole and (not header or len(names) >= min(map(len, body)))
    return named, share > 0 and separator != " ", len(_numeric_columns(body)), share


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _numeric_columns(rows: Rows) -> list[int]:
    """The columns that hold numbers in at least half of the rows that have any."""
    flags = [[is_number(cell) for cell in row] for row in rows]
    flags = [row for row in flags if any(row)]
    counts = [sum(column) for column in zip_longest(*flags, fillvalue=False)]
    width = median_low(map(len, flags)) if flags else 0
    return [j for j, count in enumerate(counts[:width]) if 2 * count >= len(flags)]


def _find_header(rows: Rows) -> int | None:
    """The header's row, counting from 1: it names the columns of numbers, which a title does not.

    A second row of names is taken for data, and so refused, unless a gap sets the first apart.
    """
    numeric = _numeric_columns(rows)
    first = min((j for row in rows for j, cell in enumerate(row) if cell), default=0)
    judged = [j for j in numeric if j != first] or numeric  # labels often go unnamed
    found = None
    for number, row in enumerate(rows, start=1):
        cells = [_cell(row, j) for j in judged]
        filled = [cell for cell in cells if cell]
        if 2 * len(filled) <= len(cells):
            continue
        if all(map(is_number, filled)):
            labelled = judged[0] == 1 and all(any(later[:1]) for later in rows[number:-1])
            corner = labelled and row[0].casefold() in CORNERS
            return found or (number if corner else None)
        words = not any(is_number(cell) or is_missing(cell) for cell in filled)
        above = rows[number - 2]
        if found is None or (words and (not any(above) or above[0].startswith("#"))):
            found = number
    return found


def _header_row(rows: Rows, header: int | None) -> int:
    if not any(map(any, rows)):
        raise DataError("it is empty.")
    if not _numeric_columns(rows[header or 0 :]):
        raise DataError("it has no rows of numbers. Put a header, and then one sample in each row.")
    found = _find_header(rows) if header is None else header
    if found is None:
        raise DataError(
            "no row names the columns. If the names are numbers, give the header's row as "
            "header=1 (--header 1); if there is no header, pass header=0 (--header 0)."
        )
    return found


def _names(row: list[str], width: int, top: int) -> list[str]:
    if not top:
        return [f"column {j + 1}" for j in range(width)]
    return [" ".join(_cell(row, j).split()) for j in range(width)]


def _ragged(message: str, top: int) -> str:
    if counts := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", message):
        expected, line, seen = map(int, counts.groups())
        return f"row {top + line} has {seen} cells, but the rows above it have {expected}."
    if start := re.search(r"EOF inside string starting at row (\d+)", message):
        return f"row {top + 1 + int(start[1])} opens a quotation mark that is never closed."
    return message
