"""Reads a whole horizon as linear terms, with each uncertain number as a column of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pyomo.core.base import Var
from pyomo.core.expr.relational_expr import InequalityExpression

from pyomo_dro.arrays import Bools, Ints
from pyomo_dro.errors import DataError, ModelError
from pyomo_dro.expressions.linear import Terms, read_rows
from pyomo_dro.expressions.private import given_bounds
from pyomo_dro.expressions.relations import sides_of
from pyomo_dro.expressions.walker import (
    bounds_of,
    compute_node,
    domain_of,
    free_variables,
    leaves_in,
)
from pyomo_dro.matrices import Bounds, Entries
from pyomo_dro.scenarios.contents import outside_the_model
from pyomo_dro.scenarios.multistage.steps import CONSTANT
from pyomo_dro.scenarios.problem import Expression, Row, Variable


class HorizonTerms(NamedTuple):
    """The constraints are followed by the objectives. Columns are as in `WholeHorizon`."""

    variables: list[Variable]
    bounds: Bounds
    integer: Bools
    stand_ins: dict[int, Variable]
    entries: Entries
    factors: list[Expression]
    factor_data: list[list[int]]  # the columns in each factor
    limits: Bounds
    subjects: list[str]  # of each row, for messages
    nonlinear: dict[int, Ints]  # by row, the columns in a term that is not linear


class _TermsInData(Terms):
    """Where `known` has a stand-in for a Param, coefficients are expressions in the stand-ins."""

    def operation(self, expr: Expression) -> Any:
        args = list(map(self.walk, expr.args))
        if all(map(_is_number, args)):
            return compute_node(expr, args)
        return expr.create_node_with_local_data(tuple(args))


def _is_number(value: Any) -> bool:
    return isinstance(value, float | int | np.generic)


def read_horizon(
    rows: list[Row], objectives: Sequence[Expression], known: list[Variable], params: list[Any]
) -> HorizonTerms:
    """Of the `known` variables, those that are used become columns, in that order."""
    stand_ins = [Var(initialize=1.0) for _ in params]
    for stand_in in stand_ins:
        stand_in.construct()
    swaps = dict(zip(map(id, params), stand_ins, strict=True))
    used = set(map(id, leaves_in([*objectives, *(row.expr for row in rows)])))

    def holds_data(exprs: Iterable[Expression]) -> bool:
        return not swaps.keys().isdisjoint(map(id, leaves_in(exprs)))

    def with_fixed_limits(row: Row) -> list[Row]:
        if len(args := row.expr.args) == 2 or not holds_data(args[::2]):
            return [row]
        return [Row(row.name, InequalityExpression(p, False)) for p in pairwise(sides_of(row))]

    rows = [each for row in rows for each in with_fixed_limits(row)]
    subjects = [f"Constraint '{row.name}'" for row in rows]
    variables = [v for v in known if id(v) in used and not v.fixed]
    lowers, uppers, integers = bounds_of(variables, dict.fromkeys(swaps, 1.0))
    for k, variable in enumerate(variables if params else ()):
        for side, bound in enumerate(given_bounds(variable)):
            if holds_data([bound]):
                (lowers, uppers)[side][k] = domain_of(variable)[side]
                used.update(map(id, leaves_in([bound])))
                rows.append(Row(variable.name, variable <= bound if side else bound <= variable))
                subjects.append(f"A bound of '{variable.name}'")
    subjects += ["The objective"] * len(objectives)
    in_use = {param.parent_component().name for param in params if id(param) in used}
    for name in sorted({param.parent_component().name for param in params} - in_use):
        raise ModelError(
            f"Param '{name}' has samples, but appears in no active constraint, bound or objective. "
            "Use the Param itself there: value(...) and .value turn it into a fixed number."
        )

    # The first reading takes out the variables, and the second the data that is only added.
    with np.errstate(all="ignore"):
        read = read_rows(rows, objectives, swaps, _TermsInData)
        added = read_rows([], read.constants)
    column_of = {id(item): k for k, item in enumerate([*variables, *stand_ins])}
    for variable in (v for v in read.variables if id(v) not in column_of):
        raise outside_the_model(variable)
    terms = [
        (row, column_of[id(variable)], coef)
        for part in (read, added)
        for row, variable, coef in zip(part.row_of_term, part.variables, part.coefs, strict=True)
    ]
    terms += [(row, CONSTANT, a * e) for row, own in added.nonlinear.items() for a, e in own]
    factors = [coef for _, _, coef in terms if not _is_number(coef)]
    is_factor = np.array([not _is_number(coef) for _, _, coef in terms], bool)
    entries = Entries(
        row=np.array([row for row, _, _ in terms], int),
        col=np.array([column for _, column, _ in terms], int),
        source=np.cumsum(is_factor) * is_factor,
        weight=np.array([coef if _is_number(coef) else 1.0 for _, _, coef in terms], float),
    )
    constants, count = np.array(added.constants, float), len(rows)
    is_bad = np.isnan(constants) | (np.isinf(constants) & (np.arange(len(subjects)) >= count))
    for row in [*entries.row[~np.isfinite(entries.weight)], *np.flatnonzero(is_bad)]:
        raise DataError(f"{subjects[row]} holds a missing or infinite number. Correct its data.")
    with np.errstate(invalid="ignore"):
        sides = np.array([read.lowers, read.uppers], float)[:, :count]
        limits = Bounds(*np.where(np.isinf(sides), sides, sides - constants[:count]))
    offsets = Entries.fixed(np.arange(count, len(subjects)), CONSTANT, constants[count:])

    def columns_in(exprs: Iterable[Expression]) -> list[int]:
        return [column_of[id(variable)] for variable in free_variables(exprs)]

    return HorizonTerms(
        variables=variables,
        bounds=Bounds.join(Bounds(*np.array([lowers, uppers], float)), Bounds.free(len(params))),
        integer=np.array(integers + [False] * len(params), bool),
        stand_ins=dict(enumerate(stand_ins, len(variables))),
        entries=Entries.join(entries.where(~is_factor).merged(), offsets, entries.where(is_factor)),
        factors=factors,
        factor_data=[columns_in([factor]) for factor in factors],
        limits=limits,
        subjects=subjects,
        nonlinear={row: np.array(columns_in([own[-1][1]])) for row, own in read.nonlinear.items()},
    )
