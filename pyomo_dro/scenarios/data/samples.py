"""Matches the user's tables of samples to the model's Params."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pyomo.core.base.param import Param

from pyomo_dro.arrays import Floats, unmasked
from pyomo_dro.errors import DataError, ModelError
from pyomo_dro.labels import plain_label
from pyomo_dro.scenarios.data.long_tables import widened
from pyomo_dro.scenarios.problem import Column, Model


class SampleTable(NamedTuple):
    labels: pd.Index
    columns: list[Column]
    data: Floats  # samples x columns, each column contiguous


class _ParamSamples(NamedTuple):
    name: str
    params: list[Any]
    values: Any  # samples x params
    labels: pd.Index | None


def read_table(model: Model, samples: Any) -> SampleTable:
    if isinstance(samples, pd.Series) and samples.name is not None:
        samples = samples.to_frame()
    if not isinstance(samples, pd.DataFrame | Mapping):
        raise DataError(
            "samples= must map each Param's name to its table, as in {'demand': table}, or be a "
            "DataFrame with columns such as 'price' and 'demand[fish]'."
        )
    finder = _ParamFinder(model)
    tables = finder.long_tables(samples) or samples
    pieces = [_match(finder.find(key), table) for key, table in tables.items()]
    if not pieces or len(pieces[0].values) == 0:
        raise DataError("samples= is empty. Give at least one sample of one Param.")
    labels = _row_labels(pieces)
    params = [param for piece in pieces for param in piece.params]
    columns = [Column(param, param.name, param.parent_component().name) for param in params]
    repeated = pd.Index([column.name for column in columns]).duplicated()
    if repeated.any():
        raise DataError(f"The samples give '{columns[repeated.argmax()].name}' twice. Keep one.")
    data = np.empty((len(labels), len(params)), order="F")
    start = 0
    for piece in pieces:
        values = _numbers(piece, labels)
        # Rows in blocks: turning a large row-major table in one go misses the cache.
        for row in range(0, len(labels), 2048):
            data[row : row + 2048, start : start + len(piece.params)] = values[row : row + 2048]
        start += len(piece.params)
    _check_values(data, columns, labels)
    return SampleTable(labels, columns, data)


class _ParamFinder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.params = {param.name: param for param in model.component_objects(Param)}
        self.entries: dict[str, list[Any]] = {}

    def long_tables(self, samples: Any) -> dict[str, pd.DataFrame]:
        """If one table has a column for a whole indexed Param: each Param's, with the labels."""
        if not isinstance(samples, pd.DataFrame):
            return {}
        known = {plain_label(name): param for name, param in self.params.items() if param.mutable}
        named = {key: known[plain_label(key)] for key in samples if plain_label(key) in known}
        if not any(p.is_indexed() and len(p.index_set()) > 1 for p in named.values()):
            return {}
        return {key: samples.drop(columns=list(named.keys() - {key})) for key in named}

    def find(self, key: Any) -> Any:
        if getattr(key, "ctype", None) is Param:
            key = key.name
        param = self.params[key] if key in self.params else self._find_entry(key)
        component = param.parent_component()
        if not component.mutable:
            raise ModelError(
                f"Param '{component.name}' is immutable, so Pyomo has already turned it into "
                "numbers. Declare it with mutable=True, or use dro.from_builder."
            )
        return param

    def _find_entry(self, key: Any) -> Any:
        stem = plain_label(key).rpartition("[")[0] or plain_label(key)
        for name, param in self.params.items():
            if plain_label(name) != stem or stem in self.entries:
                continue
            if "[" not in str(key) or not param.mutable:
                return param
            for index in param.index_set():
                self.entries.setdefault(f"{stem}[{plain_label(index)}]", []).append(param[index])
            self.entries[stem] = []
        found = self.entries.get(plain_label(key), [])
        found = [entry for entry in found if len(found) == 1 or entry.name == key]
        if len(found) == 1:
            return found[0]
        mutable = [name for name, param in self.params.items() if param.mutable]
        raise DataError(
            f"The samples name {key!r}, which is not a Param of the model. Its mutable Params are: "
            f"{', '.join(mutable[:10]) or 'none'}. Name a Param, or an entry such as "
            "'demand[fish]', or pass {'demand': table}."
        )


def _match(param: Any, table: Any) -> _ParamSamples:
    """Order the table's columns like the Param's index."""
    indices = list(param.index_set()) if param.is_indexed() else []
    params = [param[index] for index in indices] if param.is_indexed() else [param]
    # Rows in a list have no labels to match with other tables, even once they are stacked.
    is_list = isinstance(table, list | tuple)
    if isinstance(table, Mapping):
        table = pd.DataFrame(table) if param.is_indexed() else pd.Series(table)
    elif param.is_indexed() and is_list:
        table = _stacked(param.name, table)
    labels = None
    if isinstance(table, pd.DataFrame | pd.Series) and not is_list:
        if len(indices) > 1 and not _is_wide(param.name, indices, table):
            table = wide if (wide := widened(param.name, indices, table)) is not None else table
        labels = table.index
    if isinstance(table, pd.DataFrame) and param.is_indexed():
        order = _column_order(param.name, indices, table.columns)
        params = [params[k] for k in order]
    try:
        values = np.asarray(unmasked(table))
    except ValueError:
        raise DataError(f"The samples of '{param.name}' have rows of unequal length.") from None
    if values.ndim == 0 or np.prod(values.shape[1:], dtype=int) != len(params):
        raise DataError(
            f"The samples of '{param.name}' have shape {values.shape}, but it has {len(params)} "
            f"entries. Give a row for each sample, with {len(params)} values."
        )
    _check_grid(param, indices, values.shape)
    return _ParamSamples(param.name, params, values.reshape(len(values), len(params)), labels)


def _is_wide(name: str, indices: list[Any], table: pd.DataFrame | pd.Series) -> bool:
    """Whether it has a column for each index."""
    try:
        return (
            table.ndim == 2 and len(_column_order(name, indices, table.columns)) == table.shape[1]
        )
    except DataError:
        return False


def _stacked(name: str, rows: Any) -> Any:
    """Rows with labels of their own become a table, so that they match by label."""
    labelled = [isinstance(row, pd.Series | Mapping) for row in rows]
    if not any(labelled):
        return rows
    if not all(labelled) or any(len(set(row.keys())) < len(row) for row in rows):
        raise DataError(
            f"Some samples of '{name}' have no labels, or repeat one. Label each value of every "
            "row once, or pass plain arrays."
        )
    return pd.DataFrame([pd.Series(row) for row in rows])


def _check_grid(param: Any, indices: list[Any], shape: tuple[int, ...]) -> None:
    """A sample with several axes must have those of the Param, if that has several too."""

    def axes(sizes: Iterable[int]) -> list[int]:
        return [size for size in sizes if size != 1]

    given = axes(shape[1:])
    if len(given) < 2 or not all(isinstance(index, tuple) for index in indices):
        return
    levels = [list(dict.fromkeys(level)) for level in zip(*indices, strict=False)]
    grids = [axes(map(len, param.index_set().subsets()))]
    if math.prod(map(len, levels)) == len(indices) and list(product(*levels)) == indices:
        grids.append(axes(map(len, levels)))
    if given not in grids:
        raise DataError(
            f"The samples of '{param.name}' have shape {shape}, but its index needs "
            f"{(shape[0], *grids[-1])}. Put the axes in the order of the index."
        )


def _column_order(name: str, indices: list[Any], headers: pd.Index) -> list[int]:
    """For each column, the position of its index."""
    exact = {index: k for k, index in enumerate(indices)}
    if isinstance(headers, pd.RangeIndex) and set(headers) != set(exact):
        return list(range(len(indices)))
    loose: dict[str, list[int]] = {}
    for k, index in enumerate(indices):
        for spelling in (plain_label(index), f"{plain_label(name)}[{plain_label(index)}]"):
            loose.setdefault(spelling, []).append(k)
    order = []
    for header in headers.tolist():
        found = [exact[header]] if header in exact else loose.get(plain_label(header), [])
        if len(found) != 1:
            raise DataError(
                f"Column {header!r} is not an index of Param '{name}', which has {indices[:10]}. "
                "Rename or drop it, or make it the table's index if it labels the rows. To match "
                "the columns by position, pass table.to_numpy()."
            )
        order.append(found[0])
    if missing := sorted(set(range(len(indices))) - set(order)):
        raise DataError(
            f"The samples of '{name}' have no column for {indices[missing[0]]!r}. Add it, or name "
            f"the uncertain entries one by one, as in '{name}[...]'."
        )
    return order


def _row_labels(pieces: list[_ParamSamples]) -> pd.Index:
    first = pieces[0]
    for piece in pieces:
        if len(piece.values) != len(first.values):
            raise DataError(
                f"'{first.name}' has {len(first.values)} samples, but '{piece.name}' has "
                f"{len(piece.values)}. Give each Param one row for each sample."
            )
    labelled = (piece.labels for piece in pieces if piece.labels is not None)
    return next(labelled, pd.RangeIndex(len(first.values)))


def _numbers(piece: _ParamSamples, labels: pd.Index) -> Any:
    """The piece's values as numbers, with its rows in the order of `labels`."""
    values = piece.values
    if piece.labels is not None and not piece.labels.equals(labels):
        if not (labels.is_unique and piece.labels.is_unique and labels.isin(piece.labels).all()):
            raise DataError(
                f"The rows of '{piece.name}' are labelled differently from the other samples. "
                "Give all tables the same index, or pass plain arrays."
            )
        values = values[piece.labels.get_indexer(labels)]
    if values.dtype.kind in "fiub":
        return values
    # pandas tells which texts are numbers, but before 3.1 it drops some of their digits.
    texts = values.astype(str).ravel()
    valid = pd.notna(pd.to_numeric(pd.Series(texts), errors="coerce"))
    return np.where(valid, texts, "nan").astype(float).reshape(values.shape)


def domain_limits(param: Any) -> tuple[float, float]:
    lower, upper = param.parent_component().domain.bounds()
    return -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)


def check_domain(param: Any, value: float, where: str) -> None:
    lower, upper = domain_limits(param)
    if not lower <= value <= upper:
        raise DataError(
            f"{where} is {value:g}, outside the Param's domain "
            f"{param.parent_component().domain.name}. Correct the sample, or widen the domain."
        )


def _check_values(data: Floats, columns: list[Column], labels: pd.Index) -> None:
    least, most = data.min(axis=0).tolist(), data.max(axis=0).tolist()
    limits: dict[str, tuple[float, float]] = {}
    for k, column in enumerate(columns):
        if column.component not in limits:
            limits[column.component] = domain_limits(column.param)
        lower, upper = limits[column.component]
        if lower <= least[k] and most[k] <= upper and most[k] - least[k] < np.inf:
            continue
        values = data[:, k]
        row = int((~np.isfinite(values) | (values < lower) | (values > upper)).argmax())
        where = f"Sample {labels.tolist()[row]!r} of '{column.name}'"
        if np.isfinite(values[row]):
            check_domain(column.param, values[row], where)
        fault = "missing or not a number" if np.isnan(values[row]) else "infinite"
        raise DataError(f"{where} is {fault}. Fill it in, or drop that row.")
