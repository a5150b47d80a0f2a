"""The values of a copy's expressions and rows, with the linear ones as arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pyomo.core.expr.visitor import identify_variables

from pyomo_dro.arrays import Floats, Ints, sums_by_group
from pyomo_dro.expressions.linear import read_rows
from pyomo_dro.expressions.relations import excesses
from pyomo_dro.expressions.walker import number_of
from pyomo_dro.scenarios.problem import Expression

FEASIBLE = 1e-6  # how far a row may be violated, relative to its sides


def numbers_of(expressions: list[Expression]) -> Floats:
    return np.array([number_of(expr) for expr in expressions])


class ReadOnce:
    """Expressions that are evaluated at many points. `positions` numbers the variables, by id."""

    def __init__(self, expressions: list[Expression], positions: Mapping[int, int]) -> None:
        read = read_rows([], expressions)
        self.expressions, self.nonlinear = expressions, list(read.nonlinear)
        self.constants = np.array(read.constants, float)
        self._rows, self._coefs = read.row_of_term, np.array(read.coefs, float)
        self._columns = np.array([positions[id(variable)] for variable in read.variables], int)
        self._ids = list(positions)

    def at(self, point: Floats, which: Ints) -> Floats:
        """No variable is moved there."""
        with np.errstate(all="ignore"):
            terms = self._coefs * point[self._columns]
            values: Floats = self.constants + sums_by_group(self._rows, terms, len(self.constants))
        if self.nonlinear:
            known = dict(zip(self._ids, point.tolist(), strict=True))
            curved = np.intersect1d(which, self.nonlinear).tolist()
            values[curved] = [number_of(self.expressions[k], known) for k in curved]
        return values[which]


def holds(row: Any, tolerance: float = FEASIBLE) -> bool:
    if (excess := max(excesses(row.expr, tolerance))) <= 0:
        return True
    # Large terms may cancel, and CBC writes only eight digits of each.
    sizes = (abs(v.value) for v in identify_variables(row.body) if v.is_continuous())
    return bool(excess <= tolerance / 10 * max(sizes, default=0.0))


def broken_among(rows: list[Any]) -> list[Any]:
    """Those that do not hold. Linear rows that clearly do are set aside together."""
    read = read_rows(rows)
    values = np.array([variable.value for variable in read.variables], float)
    with np.errstate(all="ignore"):
        levels = read.constants + sums_by_group(read.row_of_term, values * read.coefs, len(rows))
        is_clear = np.maximum(read.lowers - levels, levels - read.uppers) <= FEASIBLE / 2
    is_clear[list(read.nonlinear)] = False
    return [rows[k] for k in np.flatnonzero(~is_clear).tolist() if not holds(rows[k])]
