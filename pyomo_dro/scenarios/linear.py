"""Reads expressions as flat lists of linear terms, with whatever is not linear set aside.

Pyomo's own visitors build a dictionary for each row and cannot keep a Param as an array of
samples. A written-out model has millions of terms, so this is the hot loop of reading one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import numeric_expr as nodes
from pyomo.core.expr.relational_expr import (
    EqualityExpression,
    RangedExpression,
    RelationalExpression,
)
from pyomo.core.expr.visitor import identify_variables

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.errors import ModelError
from pyomo_dro.scenarios.problem import Expression, Row, Variable
from pyomo_dro.scenarios.values import Columns, Value, evaluate

_NUMBER, _CONSTANT, _VARIABLE, _MONOMIAL, _SUM, _NAMED, _NEGATION, _PRODUCT, _DIVISION, _OTHER = (
    range(10)
)
_NODE_KINDS = (
    (nodes.MonomialTermExpression, _MONOMIAL),
    (nodes.SumExpression, _SUM),
    (nodes.NegationExpression, _NEGATION),
    (nodes.ProductExpression, _PRODUCT),
    (nodes.DivisionExpression, _DIVISION),
)
_KINDS: dict[type, int] = {}


def _kind(expr: Expression) -> int:
    if expr.__class__ in native_types or isinstance(expr, np.number):
        kind = _NUMBER
    elif expr.is_named_expression_type():
        kind = _NAMED
    elif isinstance(expr, RelationalExpression):
        kind = _OTHER  # one class serves conditions with and without variables
    elif not expr.is_potentially_variable():
        kind = _CONSTANT
    elif not expr.is_expression_type():
        kind = _VARIABLE
    else:
        kind = next((kind for node, kind in _NODE_KINDS if isinstance(expr, node)), _OTHER)
    _KINDS[expr.__class__] = kind
    return kind


class Terms:
    """Collects coefs[k] * variables[k], and (coefficient, expression) for nonlinear terms.

    A variable may come up more than once. A coefficient is an array where it depends on `columns`.
    """

    def __init__(self, columns: Columns | None = None) -> None:
        self.columns = {} if columns is None else columns
        self.variables: list[Variable] = []
        self.coefs: list[Value] = []
        self.nonlinear: list[tuple[Value, Expression]] = []

    def add(self, expr: Expression, scale: Value = 1.0) -> Value:
        """Add scale * expr, and return its constant part."""
        kind = _KINDS.get(expr.__class__)
        if kind is None:
            kind = _kind(expr)
        if kind == _VARIABLE:
            if expr._fixed:
                return scale * evaluate(expr, self.columns)
            self.variables.append(expr)
            self.coefs.append(scale)
            return 0.0
        if kind == _SUM:
            return self._add_sum(expr.args, scale)
        if kind == _NUMBER:
            return scale * expr
        if kind == _MONOMIAL:
            return self._add_sum((expr,), scale)
        if kind == _CONSTANT:
            return _times(scale, evaluate(expr, self.columns))
        if kind == _NAMED:
            if expr.expr is None:
                raise ModelError(f"Expression '{expr.name}' is empty. Give it a rule or an expr.")
            return self.add(expr.expr, scale)
        if kind == _NEGATION:
            return self.add(expr.args[0], -scale)
        return self._add_other(kind, expr, scale)

    def _add_sum(self, args: Iterable[Expression], scale: Value) -> Value:
        constant = 0.0
        variables, coefs = self.variables, self.coefs
        for arg in args:
            kind = _KINDS.get(arg.__class__)
            if kind == _MONOMIAL:
                coef, variable = arg.args
                if _KINDS.get(coef.__class__) == _NUMBER:
                    coef = scale * coef
                else:
                    _kind(coef)
                    coef = _times(scale, evaluate(coef, self.columns))
            elif kind == _VARIABLE:
                coef, variable = scale, arg
            elif kind == _NUMBER:
                constant = constant + scale * arg
                continue
            else:
                constant = _plus(constant, self.add(arg, scale))
                continue
            if variable._fixed:
                constant = constant + coef * evaluate(variable, self.columns)
            else:
                variables.append(variable)
                coefs.append(coef)
        return constant

    def _add_other(self, kind: int, expr: Expression, scale: Value) -> Value:
        if kind == _PRODUCT:
            left, right = expr.args
            if is_constant(left):
                return self.add(right, _times(scale, evaluate(left, self.columns)))
            if is_constant(right):
                return self.add(left, _times(scale, evaluate(right, self.columns)))
        elif kind == _DIVISION and is_constant(expr.args[1]):
            with np.errstate(all="ignore"):
                return self.add(
                    expr.args[0], np.divide(scale, evaluate(expr.args[1], self.columns))
                )
        elif is_constant(expr):
            return scale * evaluate(expr, self.columns)
        self.nonlinear.append((scale, expr))
        return 0.0


def is_constant(expr: Expression) -> bool:
    """True if it holds no free variable. Unlike `is_fixed`, this never looks at Param values."""
    kind = _KINDS.get(expr.__class__)
    if kind is None:
        kind = _kind(expr)
    if kind == _VARIABLE:
        return bool(expr._fixed)
    return kind in (_NUMBER, _CONSTANT) or all(map(is_constant, expr.args))


def leaves_in(exprs: Iterable[Expression]) -> Iterator[Any]:
    """The variables, Params and units, as often as they appear."""
    pending = list(exprs)
    while pending:
        expr = pending.pop()
        if expr.__class__ in native_types or isinstance(expr, np.number):
            continue
        if expr.is_expression_type():
            pending.extend(expr.args)
        else:
            yield expr


# These two spare a copy of every column of samples.
def _times(scale: Value, value: Value) -> Value:
    return value if scale.__class__ is float and scale == 1.0 else scale * value


def _plus(total: Value, value: Value) -> Value:
    if value.__class__ is float and value == 0.0:
        return total
    return value if total.__class__ is float and total == 0.0 else total + value


@dataclass
class LinearRows:
    """lower <= terms + constant <= upper for each row. A plain expression has infinite sides.

    Each variable of a nonlinear term also has a linear term of coefficient zero.
    """

    variables: list[Variable]
    coefs: list[Value]
    row_of_term: Ints
    constants: list[Value]
    lowers: list[Value]
    uppers: list[Value]
    nonlinear: dict[int, list[tuple[Value, Expression]]]


def read_rows(
    rows: Iterable[Row], expressions: Iterable[Expression] = (), columns: Columns | None = None
) -> LinearRows:
    """Read the rows, and then the expressions."""
    terms = Terms(columns)
    add, variables = terms.add, terms.variables
    ends: list[int] = []
    constants: list[Value] = []
    lowers: list[Value] = []
    uppers: list[Value] = []
    nonlinear = {}

    def set_nonlinear_aside() -> None:
        nonlinear[len(ends)], terms.nonlinear = terms.nonlinear, []
        for _, term in nonlinear[len(ends)]:
            variables.extend(identify_variables(term, include_fixed=False))
        terms.coefs.extend([0.0] * (len(variables) - len(terms.coefs)))

    for row in rows:
        relation = row.expr
        if relation.__class__ is RangedExpression:
            lower, body, upper = relation.args
            constants.append(add(body))
            lowers.append(_side(row, lower, -math.inf, terms))
            uppers.append(_side(row, upper, math.inf, terms))
        else:
            left, right = relation.args
            if left is None or right is None:
                left = right = 0.0
            constants.append(_plus(add(left), add(right, -1.0)))
            lowers.append(0.0 if relation.__class__ is EqualityExpression else -math.inf)
            uppers.append(0.0)
        if terms.nonlinear:
            set_nonlinear_aside()
        ends.append(len(variables))
    for expr in expressions:
        constants.append(add(expr))
        lowers.append(-math.inf)
        uppers.append(math.inf)
        if terms.nonlinear:
            set_nonlinear_aside()
        ends.append(len(variables))
    row_of_term = np.repeat(np.arange(len(ends)), np.diff([0, *ends]))
    return LinearRows(variables, terms.coefs, row_of_term, constants, lowers, uppers, nonlinear)


def _side(row: Row, side: Expression, missing: float, terms: Terms) -> Value:
    if side is None:
        return missing
    if not is_constant(side):
        raise ModelError(
            f"Constraint '{row.name}' is a range with a variable in one of its limits. Write it as "
            "two inequalities."
        )
    return evaluate(side, terms.columns)


def ids_of(components: list[Any]) -> Ints:
    return np.fromiter(map(id, components), dtype=np.intp, count=len(components))


@dataclass
class ScenarioTerms:
    """Scenarios that are written out one by one, as numbers."""

    read: LinearRows
    ids: Ints  # of `read.variables`
    coefs: Floats  # `read.coefs`
    scenario_of_row: Ints  # -1: the row belongs to no scenario
    output_of_row: Ints  # -1 for a constraint, 0 for the outcome, k + 1 for expectation k's term
