"""Reads expressions as flat lists of linear terms, with whatever is not linear set aside.

Pyomo's own visitors build a dictionary for each row and cannot keep a Param as an array of
samples. A written-out model has millions of terms, so this is the hot loop of reading one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from pyomo.core.expr.relational_expr import EqualityExpression, RangedExpression

from pyomo_dro.arrays import Ints
from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.private import Expression, SumReader, Variable, is_fixed
from pyomo_dro.expressions.walker import (
    CONSTANT,
    DIVISION,
    MONOMIAL,
    NAMED,
    NEGATION,
    NUMBER,
    PRODUCT,
    SUM,
    VARIABLE,
    Columns,
    Value,
    Walker,
    body_of,
    free_variables,
    is_constant,
    kind_of,
    known_kind,
)


class NamedRow(Protocol):
    """A ConstraintData, or anything else with its name and its expression."""

    @property
    def name(self) -> str: ...

    @property
    def expr(self) -> Expression: ...


class Terms(Walker, SumReader):
    """Collects coefs[k] * variables[k], and (coefficient, expression) for nonlinear terms.

    A variable may come up more than once. A coefficient is an array where it depends on `columns`.
    """

    def __init__(self, columns: Columns | None = None) -> None:
        super().__init__(columns)
        self.variables: list[Variable] = []
        self.coefs: list[Value] = []
        self.nonlinear: list[tuple[Value, Expression]] = []

    def add(self, expr: Expression, scale: Value = 1.0) -> Value:
        """Add scale * expr, and return its constant part."""
        kind = known_kind(expr.__class__) or kind_of(expr)
        if kind == VARIABLE and not is_fixed(expr):
            self.variables.append(expr)
            self.coefs.append(scale)
            return 0.0
        if kind == SUM:
            return self.add_sum(expr.args, scale)
        if kind == NUMBER:
            return scale * expr
        if kind == MONOMIAL:
            return self.add_sum((expr,), scale)
        if kind <= CONSTANT:
            return self.scaled(scale, expr)
        if kind == NAMED:
            return self.add(body_of(expr), scale)
        if kind == NEGATION:
            return self.add(expr.args[0], -scale)
        return self._add_other(kind, expr, scale)

    def add_to(self, constant: Value, expr: Expression, scale: Value) -> Value:
        return _plus(constant, self.add(expr, scale))

    def scaled(self, scale: Value, constant: Expression) -> Value:
        value = self.walk(constant)  # a scale of 1 must not copy a column of samples
        return value if scale.__class__ is float and scale == 1.0 else scale * value

    def _add_other(self, kind: int, expr: Expression, scale: Value) -> Value:
        if kind == PRODUCT:
            left, right = expr.args
            if is_constant(left):
                return self.add(right, self.scaled(scale, left))
            if is_constant(right):
                return self.add(left, self.scaled(scale, right))
        elif kind == DIVISION and is_constant(expr.args[1]):
            with np.errstate(all="ignore"):
                return self.add(expr.args[0], np.divide(scale, self.walk(expr.args[1])))
        elif is_constant(expr):
            return scale * self.walk(expr)
        self.nonlinear.append((scale, expr))
        return 0.0


def _plus(total: Value, value: Value) -> Value:
    """Adding 0 must not copy a column of samples."""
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
    rows: Iterable[NamedRow],
    expressions: Iterable[Expression] = (),
    columns: Columns | None = None,
    reader: type[Terms] = Terms,
) -> LinearRows:
    """Read the rows, and then the expressions."""
    terms = reader(columns)
    add, variables = terms.add, terms.variables
    ends: list[int] = []
    constants: list[Value] = []
    lowers: list[Value] = []
    uppers: list[Value] = []
    nonlinear = {}

    def set_nonlinear_aside() -> None:
        nonlinear[len(ends)], terms.nonlinear = terms.nonlinear, []
        for _, term in nonlinear[len(ends)]:
            variables.extend(free_variables([term]))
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
            own, other = add(left), add(right, -1.0)
            constants.append(other if own.__class__ is float and not own else _plus(own, other))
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


def _side(row: NamedRow, side: Expression, missing: float, terms: Terms) -> Value:
    if side is None:
        return missing
    if not is_constant(side):
        raise ModelError(
            f"Constraint '{row.name}' is a range with a variable in one of its limits. Write it as "
            "two inequalities."
        )
    return terms.walk(side)


def ids_of(components: list[Any]) -> Ints:
    return np.fromiter(map(id, components), dtype=np.intp, count=len(components))
