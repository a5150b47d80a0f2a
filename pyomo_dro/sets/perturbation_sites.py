"""The numbers that a perturbation can move, and how users' names and sizes map onto them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Bools, Floats, Ints, compact
from pyomo_dro.errors import DataError, OptionError
from pyomo_dro.labels import plain_label
from pyomo_dro.sets.perturbation_regions import Region


@dataclass(frozen=True)
class Sites:
    """The samples, with a column for each uncertain number."""

    names: list[str]  # "demand[fish]"
    components: list[str]  # "demand"
    data: Floats  # NaN where a scenario lacks the column
    labels: pd.Index
    probabilities: Floats
    sample_size: float
    lower: Floats  # of each Param's domain
    upper: Floats
    categorical: Bools  # the domain is a list of values, so the Param moves only when named

    def find(self, key: Any) -> Ints:
        """The columns of a Param, or the column of one entry."""
        name = name_given(key)
        for spell in (str, plain_label):
            for known in (self.components, self.names):
                found = [k for k, each in enumerate(known) if spell(each) == spell(name)]
                if len(meant := sorted({known[k] for k in found})) > 1:
                    raise OptionError(
                        f"The perturbation names '{name}', which could be '{meant[0]}' or "
                        f"'{meant[1]}'. Spell it as the model does."
                    )
                if found:
                    return np.array(found)
        listed = ", ".join(list(dict.fromkeys(self.components))[:10])
        raise OptionError(
            f"The perturbation names '{name}', which is not an uncertain Param. Name one of "
            f"{listed}, or an entry such as '{self.names[0]}'."
        )

    def moved_by(self, moves: Floats) -> Floats:
        """The samples after these moves, which rounding may not take out of their domains."""
        return np.clip(self.data + moves, self.lower, self.upper)

    def names_outside(self, columns: Iterable[int]) -> list[str]:
        """The other columns' names. A Param with none of `columns` is named once, as a whole."""
        columns = set(columns)
        partly = {self.components[k] for k in columns}
        others = (k for k in range(len(self.names)) if k not in columns)
        names = (
            self.names[k] if self.components[k] in partly else self.components[k] for k in others
        )
        return list(dict.fromkeys(names))

    def chosen(self, params: Iterable[Any] | None) -> Ints:
        """The columns that move, in the order given."""
        if params is not None:
            return pd.unique(np.concatenate([self.find(key) for key in params]))
        if self.categorical.all():
            raise OptionError(
                f"Every uncertain Param, such as '{self.components[0]}', takes its values from a "
                "list, so none moves by default. Name those that should in params=[...]."
            )
        return np.flatnonzero(~self.categorical)

    def sizes(self, size: Any, params: Iterable[Any] | None, what: str) -> Floats:
        """A size for each column, in one row or a row for each sample. 0 where nothing moves."""
        if isinstance(size, Mapping):
            # An entry's own size overrides that of its Param, in whichever order they come.
            entries = sorted(
                ((self.find(key), value) for key, value in size.items()), key=lambda e: -len(e[0])
            )
        else:
            entries = [(self.chosen(params), size)]
        parts = [(columns, self._table(value, columns, what)) for columns, value in entries]
        table = np.zeros((max((len(part) for _, part in parts), default=1), len(self.names)))
        for columns, part in parts:
            table[:, columns] = part
        if params is not None:
            table[:, np.setdiff1d(np.arange(len(self.names)), self.chosen(params))] = 0
        return compact(table)

    def _table(self, value: Any, columns: Ints, what: str) -> Floats:
        count, width = len(self.labels), len(columns)
        if isinstance(value, Mapping):
            value = pd.Series(value)
        if isinstance(value, pd.Series):
            headers = self._headers(value.index, columns)
            by_sample = len(value) == count and value.index.isin(self.labels).all()
            if headers is None and by_sample:
                return self._by_label(value.to_frame(), what)
            if by_sample and width > 1:
                raise self._ambiguous(what)
            value = value.to_frame().T
        if isinstance(value, pd.DataFrame):
            headers = self._headers(value.columns, columns)
            if headers is None:
                raise OptionError(
                    f"{what} has the labels {value.columns[:5].tolist()}, which are neither the "
                    f"samples' nor entries such as '{self.names[columns[0]]}'. Relabel it."
                )
            table = np.zeros((len(value), width))
            table[:, headers] = value if len(value) == 1 else self._by_label(value, what)
            return table
        table = np.asarray(value, dtype=float)
        if table.ndim == 1:
            if len(table) == count == width > 1:
                raise self._ambiguous(what)
            table = table[:, None] if len(table) == count else table[None]
        table = np.atleast_2d(table)
        if table.ndim > 2 or len(table) not in (1, count) or table.shape[1] not in (1, width):
            raise OptionError(
                f"{what} has shape {np.shape(value)}, but there are {count} samples of {width} "
                "uncertain numbers. Give one size, one for each sample, one for each number, or "
                "a table of both."
            )
        return table

    def _ambiguous(self, what: str) -> OptionError:
        count = len(self.labels)
        return OptionError(
            f"{what} could be by sample or by column, since there are {count} of each. Give it "
            f"the shape ({count}, 1) for samples, or (1, {count}) for columns."
        )

    def _headers(self, headers: pd.Index, columns: Ints) -> list[int] | None:
        """Each header's place among `columns`, if all of them name one."""
        found = [-1] * len(headers)
        for spell in (plain_label, str):  # the exact spelling has the last word
            places: dict[str, int] = {}
            for place, k in enumerate(columns):
                name = spell(self.names[k])
                for spelling in (name, name.partition("[")[2][:-1]):
                    places[spelling] = place if places.get(spelling, place) == place else -1
            found = [places.get(spell(h), place) for h, place in zip(headers, found, strict=True)]
        return None if -1 in found or len(set(found)) < len(found) else found

    def _by_label(self, table: pd.DataFrame, what: str) -> Floats:
        if not table.index.equals(self.labels):
            if not (table.index.is_unique and self.labels.isin(table.index).all()):
                raise OptionError(f"{what} needs one row for each sample's label. Reindex it.")
            table = table.loc[self.labels]
        return table.to_numpy(dtype=float)

    def room(self, support: Mapping[Any, Any] | None) -> Region:
        """The moves that keep each sample within the Params' domains and `support`."""
        lower, upper = self.lower.copy(), self.upper.copy()
        for key, (low, high) in (support or {}).items():
            columns = self.find(key)
            lower[columns] = np.maximum(lower[columns], -np.inf if low is None else low)
            upper[columns] = np.minimum(upper[columns], np.inf if high is None else high)
        outside = (self.data < lower) | (self.data > upper)
        if outside.any():
            sample, k = np.argwhere(outside)[0]
            raise DataError(
                f"Sample {self.labels[sample]} has {self.names[k]} = {self.data[sample, k]:g}, "
                f"outside its support [{lower[k]:g}, {upper[k]:g}]. Widen the support, or "
                "correct the sample."
            )
        below = np.fmin(lower - self.data, 0) if np.isfinite(lower).any() else lower[None]
        above = np.fmax(upper - self.data, 0) if np.isfinite(upper).any() else upper[None]
        return Region(tuple(range(len(self.names))), below, above)


def name_given(param: Any) -> str:
    """A Param may be given itself, or by its name."""
    return str(getattr(param, "name", param))


def checked_size(size: Any, what: str) -> Any:
    """A number, or a mapping or table of numbers, each finite and at least 0."""
    if isinstance(size, Mapping):
        if not size:
            raise OptionError(f"{what} is an empty mapping, so nothing would move. Name a Param.")
        keys = (getattr(key, "name", key) for key in size)
        return {k: checked_size(v, what) for k, v in zip(keys, size.values(), strict=True)}
    table = np.asarray(size) if not isinstance(size, list | tuple) else np.array(size, dtype=object)
    try:
        valid = table.dtype.kind in "iufO" and table.size > 0
        table = table.astype(float)
    except (TypeError, ValueError):
        valid = False
    if not (valid and np.isfinite(table).all() and (table >= 0).all()):
        shown = repr(size) if table.size < 10 else "this table"
        raise OptionError(f"{what} must hold finite numbers that are at least 0, not {shown}.")
    if isinstance(size, pd.Series | pd.DataFrame):
        return size.astype(float)
    return table if table.ndim else float(table)


def scaled_size(size: Any, factor: float) -> Any:
    if isinstance(size, Mapping):
        return {key: scaled_size(value, factor) for key, value in size.items()}
    return size * factor


def checked_support(support: Any) -> dict[str, tuple[float | None, float | None]]:
    try:
        ranges = {
            name_given(key): (
                None if low is None else float(low),
                None if high is None else float(high),
            )
            for key, (low, high) in support.items()
        }
    except (AttributeError, TypeError, ValueError):
        raise OptionError(
            f"support= must map a Param's name to its range, as in {{'demand': (0, 500)}}, with "
            f"None for a missing side; not {support!r}."
        ) from None
    for name, (low, high) in ranges.items():
        if not (-np.inf if low is None else low) <= (np.inf if high is None else high):
            raise OptionError(f"The support of '{name}' is empty: ({low}, {high}). Correct it.")
    return ranges
