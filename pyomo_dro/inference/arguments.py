"""The types and checks of the arguments that several public calls share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyomo_dro.errors import OptionError

# A table, or a table for each Param, by the Param or its name.
SampleData: TypeAlias = pd.DataFrame | ArrayLike | Mapping[Any, pd.DataFrame | ArrayLike]


def one_or_more(given: Any, name: str) -> list[Any]:
    listed = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    if not listed:
        raise OptionError(f"{name} is empty. Give at least one, or leave it out.")
    return listed
