"""Each scenario's own duals, from an LP in the steps d away from its best recourse y.

    min gradient(loss) d   subject to   lower - g(y) <= gradient(g) d <= upper - g(y)

For linear recourse that is the scenario's LP. Otherwise d = 0 has the same KKT conditions as y.
"""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import Termination
from pyomo_dro.control import Control
from pyomo_dro.errors import SolverError
from pyomo_dro.expressions.forms import rows_of
from pyomo_dro.expressions.linear import read_rows
from pyomo_dro.expressions.walker import (
    Columns,
    Value,
    bounds_of,
    evaluate,
    free_variables,
    leaves_in,
)
from pyomo_dro.matrices import Bounds, Entries, Rows
from pyomo_dro.scenarios.problem import Expression, Template

_ROWS_AT_ONCE = 2000  # scenarios share an LP, since setting one up costs as much as 200 rows
# Of each variable's size. An inexact gradient would otherwise leave the LP unbounded.
_REACH, _STEP = 1e-3, 1e-6


def scenario_duals(
    template: Template, loss: Expression, values: Columns, waived: Bools, control: Control
) -> Floats:
    """Rows x members, of each row as its left side less its right. Integers are held.

    `waived` has the same shape, and marks the rows that a member need not meet.
    """
    size, height, width = len(template.members), len(template.rows), len(template.variables)

    def table(numbers: list[Value]) -> Floats:
        return rows_of(numbers) + np.zeros(size)

    read = read_rows(template.rows, [loss], values)
    row, variables, coefs = read.row_of_term.tolist(), list(read.variables), list(read.coefs)
    levels = table(read.constants)
    np.add.at(levels, row, table(coefs) * table([values[id(v)] for v in variables]))
    for k, terms in read.nonlinear.items():
        for scale, term in terms:
            levels[k] += scale * evaluate(term, values)
            for variable in free_variables([term]):
                row.append(k)
                variables.append(variable)
                coefs.append(scale * _slope(term, variable, values))
    column_of = {id(variable): k for k, variable in enumerate(template.variables)}
    col = np.array([column_of.get(id(variable), -1) for variable in variables], int)
    rows, col, weights = np.array(row, int)[col >= 0], col[col >= 0], table(coefs)[col >= 0]
    costs = np.zeros((width, size))
    np.add.at(costs, col[rows == height], weights[rows == height])
    rows, col, weights = rows[rows < height], col[rows < height], weights[rows < height]

    point = table([values[id(variable)] for variable in template.variables])
    lowers, uppers, integer = bounds_of(template.variables, values)
    reach = _REACH * np.maximum(np.abs(point), 1.0) * ~np.array(integer)[:, None]
    box = np.clip(table(lowers) - point, -reach, 0.0), np.clip(table(uppers) - point, 0.0, reach)
    limits = (
        np.where(waived, -np.inf, np.minimum(table(read.lowers) - levels, 0.0)[:height]),
        np.where(waived, np.inf, np.maximum(table(read.uppers) - levels, 0.0)[:height]),
    )
    unit = np.median(np.abs(costs[costs != 0])) if costs.any() else 1.0
    duals = np.empty((height, size))
    for members in np.array_split(np.arange(size), min(size, 1 + size * height // _ROWS_AT_ONCE)):
        copy = np.arange(len(members))[:, None]
        entries = Entries.fixed(
            (rows + height * copy).ravel(), (col + width * copy).ravel(), weights.T[members].ravel()
        )
        bounds, sides = (Bounds(*(x.T[members].ravel() for x in pair)) for pair in (box, limits))
        lp = LinearProgram(costs.T[members].ravel() / unit, bounds, Rows(entries.merged(), sides))
        if lp.solve(control) is not Termination.OPTIMAL:
            raise SolverError("HiGHS found no duals for the recourse. Rescale the model.")
        duals[:, members] = unit * lp.duals().reshape(-1, height).T
    return duals


def _slope(term: Expression, variable: Expression, values: Columns) -> Value:
    """By differences, to one side where the other is outside the term's domain."""
    own = {id(v): values[id(v)] for v in leaves_in([term]) if id(v) in values}
    at = own[id(variable)] = np.atleast_1d(own[id(variable)]) * 1.0
    step = _STEP * np.maximum(np.abs(at), 1.0)
    below, here, above = (evaluate(term, own | {id(variable): at + k * step}) for k in (-1, 0, 1))
    one_sided = np.where(np.isnan(below), above - here, here - below)
    return np.where(np.isnan(below + above), one_sided, (above - below) / 2) / step
