"""Samples from a CSV, TSV, Excel or Parquet file, as people save them."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from pyomo_dro.errors import DataError, DROError, OptionError
from pyomo_dro.scenarios.file_columns import samples_in
from pyomo_dro.scenarios.file_layout import Grid, holds_table, sheet_grid, text_grid

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_samples(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    header: int | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> pd.DataFrame:
    """Read a table with one sample in each row, as finite floats.

    Columns of dates or names become the index. Where the file is ambiguous, a `DataError` names
    the row, the column and the option that settles it.

    Args:
        columns: the columns to read, in this order, whatever their letter case and spaces.
        labels: the columns that name the rows; `[]` if none does.
        header: the header's row, counting from 1; 0 if there is none.
        decimal: the decimal mark, "." or ",".
        encoding: of a text file that is neither Unicode nor Windows-1252.
        sheet: the worksheet's name, where several hold a table.
    """
    if decimal not in (None, ".", ","):
        raise OptionError(f"decimal must be '.' or ',', not {decimal!r}.")
    if header is not None and (not isinstance(header, int) or header < 0):
        raise OptionError(f"header must be a row number from 1, or 0 for none, not {header!r}.")
    try:
        content = Path(path).expanduser().read_bytes()
        if content.startswith(b"PAR1"):
            grid = _parquet_grid(content, decimal)
        elif content.startswith(b"PK\x03\x04"):
            grid = sheet_grid(_worksheet(content, sheet), header, decimal)
        elif content.startswith(b"\xd0\xcf\x11\xe0"):
            raise DataError("it is an old or password-protected workbook. Save it as .xlsx or CSV.")
        else:
            grid = text_grid(_text(content, encoding), header, decimal)
        return samples_in(grid, _listed(labels), _listed(columns))
    except OSError as error:
        raise DataError(f"Cannot read {os.fspath(path)}: {error.strerror}.") from None
    except DataError as error:
        raise DataError(f"Cannot read {os.fspath(path)}: {error}") from None


def _listed(names: Sequence[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _text(content: bytes, encoding: str | None) -> str:
    from charset_normalizer import from_bytes

    try:
        candidates = [codecs.lookup(encoding).name] if encoding else ENCODINGS
    except LookupError:
        raise OptionError(f"There is no text encoding named {encoding!r}.") from None
    match = from_bytes(content, cp_isolation=candidates).best()
    if match is None:
        raise DataError(
            f"it is not text in {encoding or 'Unicode or Windows-1252'}. Save it as UTF-8, or name "
            "its encoding, as in encoding='cp1251' (--encoding)."
        )
    return str(match)


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise DROError(
            f"Reading {kind} files needs the extra [files]: pip install openpyxl pyarrow"
        ) from None
    except Exception as error:  # each reader has its own errors for a damaged file
        raise DataError(f"it is not a valid {kind} file ({error}).") from None


def _parquet_grid(content: bytes, decimal: str | None) -> Grid:
    with _reading("Parquet"):
        table = pd.read_parquet(io.BytesIO(content))
    if any(table.index.names) or table.index.dtype.kind != "i":
        names = [name or "" for name in table.index.names]
        table = table.reset_index(names=names, allow_duplicates=True)
    cells = table.set_axis(range(table.shape[1]), axis=1).set_axis(range(1, len(table) + 1))
    return Grid([str(name).strip() for name in table.columns], cells, decimal, spacers=False)


def _worksheet(content: bytes, name: str | None) -> pd.DataFrame:
    with _reading("Excel"):
        sheets = pd.read_excel(
            io.BytesIO(content),
            sheet_name=None,
            header=None,
            dtype=object,
            keep_default_na=False,
            engine="openpyxl",
        )
    if name is not None:
        if name not in sheets:
            raise DataError(f"it has no sheet {name!r}, only {', '.join(map(repr, sheets))}.")
        return sheets[name]
    tables = [title for title, cells in sheets.items() if holds_table(cells)]
    if len(tables) > 1:
        raise DataError(
            f"the sheets {', '.join(map(repr, tables))} all hold numbers. Choose one with "
            "sheet=... (--sheet)."
        )
    return sheets[(tables or list(sheets))[0]]
