"""The sides of a constraint, and whether it holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

from pyomo.common.numeric_types import native_types
from pyomo.core.expr.relational_expr import EqualityExpression

from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.linear import NamedRow
from pyomo_dro.expressions.private import Expression, sealed
from pyomo_dro.expressions.walker import Columns, evaluate, is_constant, number_of


def excesses(relation: Expression, tolerance: float, values: Columns | None = None) -> list[float]:
    """a - b - tolerance * max(min(|a|, |b|), 1), for each part a <= b of the relation.

    An equality has two parts. An excess is infinite where a side is undefined. Whatever is not in
    `values` has its current value.
    """
    sides = [number_of(side, values) for side in relation.args if side is not None]
    if isinstance(relation, EqualityExpression):
        sides.append(sides[0])
    return [_excess(low, high, tolerance) for low, high in pairwise(sides)]


def _excess(low: float, high: float, tolerance: float) -> float:
    excess = low - high - tolerance * max(min(abs(low), abs(high)), 1)
    if math.isnan(excess):
        return -math.inf if low <= high else math.inf
    return excess


def holds(relation: Expression, tolerance: float) -> bool:
    return max(excesses(relation, tolerance), default=0.0) <= 0


def sides_of(row: NamedRow) -> tuple[Expression, ...]:
    """Two sides, from the lower to the higher; three for a range that has both limits."""
    sides = tuple(row.expr.args)
    if len(sides) == 3 and (sides[0] is None or sides[2] is None):
        sides = sides[1:] if sides[0] is None else sides[:2]
    if len(sides) == 2:
        low, high = sides
        return -math.inf if low is None else low, math.inf if high is None else high
    return sides


def differences_of(row: NamedRow) -> list[tuple[Expression, bool]]:
    """The row as `difference <= 0`, or `== 0` where the flag is set, once for each finite side."""
    return [
        (left - right, isinstance(row.expr, EqualityExpression))
        for left, right in pairwise(map(sealed, row.expr.args))
        if not any(side is None or _is_infinite(side) for side in (left, right))
    ]


def _is_infinite(side: Expression) -> bool:
    return is_constant(side) and math.isinf(evaluate(side, {}))


def excesses_of(row: NamedRow) -> Iterator[Expression]:
    """The row as inequalities `excess <= 0`."""
    for difference, is_equality in differences_of(row):
        yield from (difference, -difference) if is_equality else (difference,)


def body_and_limits(
    row: NamedRow, live: bool, is_number: Callable[[Expression], bool] = is_constant
) -> tuple[Expression, float, float]:
    """lower <= body <= upper. A side that is not a number, or must stay live, joins the body.

    The body has the same sign whether or not it is live.
    """
    sides = sides_of(row)
    if len(sides) == 3:
        lower, body, upper = sides
        if not (is_number(lower) and is_number(upper)):
            raise not_a_range(row)
        return body, evaluate(lower, {}), evaluate(upper, {})
    is_lower = is_number(sides[0])
    body, side = sides[::-1] if is_lower else sides
    if side.__class__ in native_types or (is_number(side) and not live):
        limit = evaluate(side, {})
    else:
        body, limit = body - side, 0.0
    if isinstance(row.expr, EqualityExpression):
        return body, limit, limit
    return (body, limit, math.inf) if is_lower else (body, -math.inf, limit)


def not_a_range(row: NamedRow) -> ModelError:
    return ModelError(
        f"Constraint '{row.name}' is a range whose limits are not fixed numbers. Write it as two "
        "inequalities."
    )
