"""How every result shows itself: as text, in a notebook, as a table and as plain data."""

from __future__ import annotations

import dataclasses
import datetime
import math
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
import pandas as pd

ROWS = 12  # of any one table in a summary
WIDTH = 88


class Result(ABC):
    """Base class of the result dataclasses, which are declared with `@dataclass(repr=False)`."""

    @abstractmethod
    def title(self) -> str:
        """One line that says what this is."""

    @abstractmethod
    def facts(self) -> list[tuple[str, object]]:
        """Named values. A mapping, Series or DataFrame is shown as a table; None is left out."""

    def notes(self) -> list[str]:
        """Sentences that say in plain words what the numbers mean."""
        return []

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The result's main table."""

    def to_dict(self) -> dict[str, Any]:
        """The public fields, as data that `json.dumps(..., allow_nan=False)` accepts."""
        return {name: plain(value) for name, value in _public_fields(self).items()}

    def summary(self, rows: int | None = ROWS) -> str:
        """The result as text, with each table cut to `rows` rows."""
        scalars, tables = self._sorted_facts()
        width = max((len(name) for name, _ in scalars), default=0)
        lines = [self.title()]
        lines += [f"  {name:<{width}}  {text_of(value)}" for name, value in scalars]
        for name, table in tables:
            lines += ["", name, textwrap.indent(text_table(table, rows), "  ")]
        if notes := self.notes():
            lines += ["", *map(paragraph, notes)]
        return "\n".join(lines)

    def to_html(self, rows: int | None = ROWS) -> str:
        """The summary as an HTML fragment, in which every name is escaped."""
        scalars, tables = self._sorted_facts()
        parts = [f"<h3>{escape(self.title())}</h3>"]
        if scalars:
            parts.append(_html_rows([[name, text_of(value)] for name, value in scalars]))
        for name, table in tables:
            parts += [f"<h4>{escape(name)}</h4>", html_table(table, rows)]
        parts += [f"<p>{escape(note)}</p>" for note in self.notes()]
        # The two classes stop notebooks from typesetting the text between dollar signs.
        return (
            '<div class="result tex2jax_ignore mathjax_ignore">\n' + "\n".join(parts) + "\n</div>"
        )

    def _sorted_facts(self) -> tuple[list[tuple[str, object]], list[tuple[str, Any]]]:
        scalars, tables = [], []
        for name, value in self.facts():
            if isinstance(value, Mapping):
                labels = pd.Index(list(value), dtype=object, tupleize_cols=False)
                value = pd.Series(list(value.values()), index=labels, dtype=object)
            if isinstance(value, pd.Series | pd.DataFrame):
                if len(value):
                    tables.append((name, value))
            elif value is not None:
                scalars.append((name, value))
        return scalars, tables

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return self.summary()


def paragraph(text: str) -> str:
    return textwrap.fill(_printable(" ".join(text.split())), WIDTH, break_on_hyphens=False)


def text_of(value: object) -> str:
    """A value for people: six significant digits, and a pair of numbers as an interval."""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, int | np.integer):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        if math.isnan(value):
            return "n/a"
        number = float(value) + 0.0
        return f"{number:,.0f}" if 999_999.5 <= abs(number) < 1e15 else f"{number:,.6g}"
    if isinstance(value, tuple | list):
        return "[" + ", ".join(map(text_of, value)) + "]"
    return "n/a" if value is None else str(value)


def label_text(label: object) -> str:
    """A row or column label as text; a tuple reads as Pyomo writes an index."""
    if isinstance(label, tuple):
        return ",".join(map(label_text, label))
    if isinstance(label, datetime.datetime):
        return str(label).removesuffix(" 00:00:00")
    return str(label)


def text_table(table: pd.Series | pd.DataFrame, rows: int | None = ROWS) -> str:
    """Aligned columns: the labels to the left, the values to the right."""
    header, body, left_out = _cells(table, rows)
    grid = [[_printable(cell) for cell in row] for row in ([header] if header else []) + body]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in grid
    ]
    return "\n".join(lines + ([left_out] if left_out else []))


def html_table(table: pd.Series | pd.DataFrame, rows: int | None = ROWS) -> str:
    header, body, left_out = _cells(table, rows)
    return _html_rows(body, header) + (f"<p><i>{left_out}</i></p>" if left_out else "")


def plain(value: Any) -> Any:
    """`value` as strict JSON data. NaN is None; infinities are "Infinity" and "-Infinity"."""
    if isinstance(value, np.floating | float):
        if math.isfinite(value):
            return float(value)
        return None if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if value is None or isinstance(value, str | int):
        return value
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping | pd.Series | pd.DataFrame):
        return _by_label(value.items())
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, np.ndarray | pd.Index):
        return plain(value.tolist())
    if isinstance(value, set | frozenset):
        return plain(sorted(value, key=str))
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    return label_text(value)  # a date, or a divergence or perturbation as its constructor reads


def _by_label(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """JSON keys are distinct strings, so a label that repeats is numbered and not lost."""
    data: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for label, item in items:
        key = name = label_text(label)
        while key in data:
            repeats[name] = repeats.get(name, 1) + 1
            key = f"{name} ({repeats[name]})"
        data[key] = plain(item)
    return data


def _public_fields(result: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(result)]
    return {name: getattr(result, name) for name in names if not name.startswith("_")}


def _cells(
    table: pd.Series | pd.DataFrame, rows: int | None
) -> tuple[list[str], list[list[str]], str]:
    """The header (none for a Series), the first rows, and a line on those left out."""
    listed = table
    if isinstance(table, pd.Series) and rows is not None and len(table) > rows:
        listed = table[table != 0]  # a long decision is mostly zeros, which would hide the rest
    shown = pd.DataFrame(listed.iloc[:rows])
    body = [
        [_short_label(label), *map(text_of, values)]
        for label, *values in shown.itertuples(name=None)
    ]
    header = []
    if isinstance(table, pd.DataFrame):
        corner = label_text(tuple(name for name in table.index.names if name is not None))
        header = [corner, *map(label_text, table.columns)]
    more, zeros = len(listed) - len(shown), len(table) - len(listed)
    counts = [f"{more:,} more"] * bool(more) + [f"{zeros:,} equal to 0"] * bool(zeros)
    return header, body, "... and " + ", and ".join(counts) if counts else ""


def _short_label(label: object) -> str:
    return f"{label:.6g}" if isinstance(label, float) and abs(label) < 1e5 else label_text(label)


def _printable(text: str) -> str:
    """A label from a file may hold line breaks or a terminal's control codes."""
    return text if text.isprintable() else repr(text)[1:-1]


def _html_rows(body: list[list[str]], header: list[str] | None = None) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    head = f"<thead><tr>{cells('th', header)}</tr></thead>" if header else ""
    rows = "\n".join(f"<tr>{cells('th', row[:1])}{cells('td', row[1:])}</tr>" for row in body)
    return f"<table>{head}<tbody>\n{rows}\n</tbody></table>"
