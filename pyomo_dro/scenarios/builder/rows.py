"""The user's samples as the rows that a builder takes, and as numbers that a perturbation moves."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, ValuesView
from functools import cached_property
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pyomo_dro.arrays import unmasked
from pyomo_dro.errors import DataError
from pyomo_dro.scenarios.builder.joining import name_of

Path: TypeAlias = tuple[Hashable, ...]  # the keys that lead from a row to one of its items


def read_rows(samples: Any) -> tuple[pd.Index, list[Any]]:
    """The scenarios' labels, and a row for each, which later edits of `samples` do not reach."""
    labels, rows = _split(samples)
    if not rows:
        raise DataError("samples= is empty. Give at least one row.")
    if labels is None or not labels.is_unique or labels.hasnans:
        labels = pd.RangeIndex(len(rows))
    return labels, rows


def lent_and_kept(
    samples: Any, labels: pd.Index, rows: list[Any]
) -> tuple[list[Any], Mapping[Any, Any]]:
    """The rows twice over: for a builder, which may change them, and by label, to stay as given."""
    if isinstance(samples, pd.DataFrame) and set(samples.dtypes) == {np.dtype(float)}:
        return rows, _FrameRows(samples.copy())
    return [with_numbers(row, {}) for row in rows], dict(zip(labels.tolist(), rows, strict=True))


class _FrameRows(Mapping[Any, Any]):
    """Made when first read, since a Series takes a twentieth as long as a small scenario."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame

    @cached_property
    def _rows(self) -> dict[Any, Any]:
        labels, rows = read_rows(self.frame)
        return dict(zip(labels.tolist(), rows, strict=True))

    def __getitem__(self, label: Any) -> Any:
        return self._rows[label]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self.frame)


def _split(samples: Any) -> tuple[pd.Index | None, list[Any]]:
    samples = unmasked(samples)
    if isinstance(samples, pd.DataFrame):
        if not samples.columns.is_unique:
            repeated = samples.columns[samples.columns.duplicated()][0]
            raise DataError(f"The samples have two columns named {repeated!r}. Rename one.")
        return samples.index.to_flat_index(), [row for _, row in samples.copy().iterrows()]
    if isinstance(samples, pd.Series):
        return samples.index.to_flat_index(), samples.tolist()
    if isinstance(samples, np.ndarray) and samples.ndim:
        return None, list(samples.copy()) if samples.ndim > 1 else samples.tolist()
    if isinstance(samples, Mapping):
        tables = pd.DataFrame | pd.Series | np.ndarray | list
        if samples and all(isinstance(table, tables) for table in samples.values()):
            return _zip_tables(samples)
        return pd.Index(list(samples), tupleize_cols=False), _split(samples.values())[1]
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise DataError(
            "samples= must have a row for each scenario: a DataFrame, an array or a list. To read "
            "a file, call dro.read_samples."
        )
    return None, [with_numbers(row, {}) for row in samples]


def _zip_tables(tables: Mapping[Any, Any]) -> tuple[pd.Index | None, list[Any]]:
    labels, columns = None, {}
    for name, table in tables.items():
        own, columns[name] = _split(table)
        labels = own if labels is None else labels
        first = next(iter(columns))
        if len(columns[name]) != len(columns[first]) or not (own is None or own.equals(labels)):
            raise DataError(
                f"The rows of {name!r} do not match those of the other samples. Give all tables "
                "the same length and the same index."
            )
    return labels, [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ]


def _parts(item: Any) -> Iterable[tuple[Any, Any]] | None:
    if item.__class__ is float:
        return None
    if isinstance(item, pd.Series):
        return zip(item.index.tolist(), item.tolist(), strict=True)
    if isinstance(item, dict):
        return item.items()
    if isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim):
        return zip(getattr(item, "_fields", range(len(item))), item, strict=True)
    return None


def items_of(row: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = _parts(row)
    if parts is None:
        yield path, row
    else:
        for key, part in parts:
            yield from items_of(part, (*path, key))


def is_number(item: Any) -> bool:
    return item.__class__ is float or (isinstance(item, Real) and not isinstance(item, bool))


def is_complete_vector(row: Any) -> bool:
    """A quick test for the usual row, which is floats of which none is missing."""
    items = row.tolist() if isinstance(row, pd.Series | np.ndarray) else row
    items = items.values() if items.__class__ is dict else items
    return _holds_floats(items) and not math.isnan(sum(items))


def _holds_floats(items: Any) -> bool:
    return isinstance(items, list | tuple | ValuesView) and set(map(type, items)) == {float}


def with_numbers(row: Any, numbers: Mapping[Path, float], path: Path = ()) -> Any:
    """A copy of the row, of the same kind, with other numbers at these paths."""
    if isinstance(row, pd.Series) and row.dtype == float:  # inferring a type is slow
        values = row.to_numpy(copy=True)
        if numbers:
            values[:] = [numbers.get((*path, key), old) for key, old in _parts(row) or ()]
        return pd.Series(values, index=row.index, name=row.name, copy=False)
    if not numbers and row.__class__ is np.ndarray and row.ndim and row.dtype == float:
        return row.copy()
    if not numbers and row.__class__ is list and _holds_floats(row):
        return row.copy()
    parts = _parts(row)
    if parts is None:
        return numbers.get(path, row)
    items = [with_numbers(part, numbers, (*path, key)) for key, part in parts]
    if isinstance(row, pd.Series):
        return pd.Series(items, index=row.index, name=row.name)
    if isinstance(row, dict):
        copy = row.copy()
        copy.update(zip(row, items, strict=True))
        return copy
    if isinstance(row, np.ndarray):
        return np.array(items, dtype=object if row.dtype == object else None)
    return getattr(row, "_make", type(row))(items)


def column_name(path: Path) -> str:
    """As users write it: "price", "demand[fish]", and "data[0]" where rows have no names."""
    if not path or not isinstance(path[0], str):
        path = ("data", *path)
    index = [part for key in path[1:] for part in (key if isinstance(key, tuple) else (key,))]
    return name_of(((str(path[0]), tuple(index) or None),))


def component_name(path: Path) -> str:
    return column_name(path).partition("[")[0]
