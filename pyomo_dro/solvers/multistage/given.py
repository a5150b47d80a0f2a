"""Reads the state and the data that a user passes to `Policy.decide`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DataError
from pyomo_dro.scenarios.data.samples import check_domain
from pyomo_dro.scenarios.multistage.horizon import Horizon


def numbers_of(
    horizon: Horizon, columns: list[int], given: Any, what: str, defaults: dict[int, float]
) -> Floats:
    """A number for each column. A sum over the past may come as its terms."""
    if isinstance(given, pd.Series):
        given = given.to_dict()
    if isinstance(given, Mapping):
        given = {key.name if hasattr(key, "ctype") else key: item for key, item in given.items()}
    named = given if isinstance(given, dict) else {}
    sums = {
        c: horizon.sums[c] for c in columns if c in horizon.sums and horizon.names[c] not in named
    }
    wanted = dict.fromkeys(leaf for c in columns for leaf in sums.get(c, [c]))
    found = {c: named[horizon.names[c]] for c in wanted if horizon.names[c] in named}
    groups: dict[str, list[int]] = defaultdict(list)
    for c in sorted(c for c in wanted if c not in horizon.sums):
        groups[horizon.entry(c).parent_component().local_name].append(c)
    open_groups = [name for name, own in groups.items() if not all(c in defaults for c in own)]
    for name, own in groups.items():
        is_alone = [name] == (open_groups or list(groups)) and not found
        if name in named or (is_alone and given is not None and not named.keys() & groups.keys()):
            found = _entries(horizon, own, named.get(name, given)) | found
    found = {c: defaults[c] for c in wanted if c in defaults} | found
    if missing := [horizon.names[c] for c in wanted if c not in found]:
        raise DataError(
            f"{what}= has no value for {', '.join(missing[:6])}. Pass a mapping by name, such as "
            f"{{'{missing[0]}': 1.0}}."
        )
    for c in wanted:
        try:
            found[c] = float(found[c])
        except (TypeError, ValueError):
            found[c] = math.nan
        if not math.isfinite(found[c]):
            raise DataError(f"{what}= must give a finite number for {horizon.names[c]}.")
        if c >= len(horizon.copies) and c not in horizon.sums:
            check_domain(horizon.entry(c), found[c], f"In {what}=, {horizon.names[c]}")
    parts = (sums.get(c, {c: 1.0}).items() for c in columns)
    return np.array([sum(found[leaf] * w for leaf, w in terms) for terms in parts], float)


def _entries(horizon: Horizon, columns: list[int], given: Any) -> dict[int, Any]:
    """One component's values: by index, with or without the stage, or in the model's order."""
    if not isinstance(given, Mapping | pd.Series):
        values = np.ravel(given).tolist()
        return dict(zip(columns, values, strict=True)) if len(values) == len(columns) else {}
    given, found = dict(given.items()), {}
    short = [horizon.index_in_stage(c) for c in columns]
    is_whole = all(horizon.entry(c).index() in given for c in columns)
    for c, index in zip(columns, short, strict=True):
        key = horizon.entry(c).index() if is_whole or short.count(index) > 1 else index
        if key in given:
            found[c] = given[key]
    return found
