"""The value of a Pyomo expression, for all samples at once."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import numeric_expr as nodes

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import ModelError
from pyomo_dro.scenarios.problem import Expression, Template, Variable

Columns: TypeAlias = Mapping[int, Floats]  # by id of the ParamData or VarData
Value: TypeAlias = Any  # a number, or an array with an entry for each sample

_NUMPY_NAMES = {name: "arc" + name[1:] for name in ("asin", "acos", "atan")} | {
    name: "arc" + name[1:] for name in ("asinh", "acosh", "atanh")
}


def unmasked(table: Any) -> Any:
    """The user's array, or list of rows, with NaN for each value that a mask hides."""
    if isinstance(table, np.ma.MaskedArray):
        return np.where(table.mask, np.nan, table.data) if table.mask.any() else table.data
    if isinstance(table, list | tuple) and np.ma.MaskedArray in set(map(type, table)):
        return [unmasked(row) for row in table]
    return table


def columns_of(template: Template) -> dict[int, Floats]:
    return {id(column.param): template.data[:, k] for k, column in enumerate(template.columns)}


def evaluate(expr: Expression, columns: Columns) -> Value:
    """Anything that is not in `columns` has its current value."""
    if expr.__class__ in native_types:
        return expr
    if not expr.is_expression_type():
        return columns[id(expr)] if id(expr) in columns else _current_value(expr)
    if expr.is_named_expression_type():
        return evaluate(expr.expr, columns)
    args = [evaluate(arg, columns) for arg in expr.args]
    if not any(isinstance(arg, np.ndarray) for arg in args):
        try:
            return expr._apply_operation(args)
        except (ArithmeticError, ValueError):
            return np.nan
    # Callers check that what they use is finite, and can name the row that is not.
    with np.errstate(all="ignore"):
        return _apply_to_arrays(expr, args)


def _current_value(leaf: Any) -> float:
    value = leaf(exception=False)
    if value is None:
        raise ModelError(f"'{leaf.name}' has no value. Give it one, or list it in the samples.")
    if value.__class__ not in native_types and not isinstance(value, np.number):
        return evaluate(value, {})
    return value


def _apply_to_arrays(expr: Expression, args: list[Value]) -> Value:
    if isinstance(expr, nodes.UnaryFunctionExpression):
        name = expr.getname()
        return getattr(np, _NUMPY_NAMES.get(name, name))(args[0])
    if isinstance(expr, nodes.MaxExpression):
        return reduce(np.maximum, args)
    if isinstance(expr, nodes.MinExpression):
        return reduce(np.minimum, args)
    if isinstance(expr, nodes.Expr_ifExpression):
        return np.where(*args)
    if isinstance(expr, nodes.PowExpression):
        return np.power(*args)
    if isinstance(expr, nodes.SumExpression):
        return reduce(np.add, args)
    if isinstance(
        expr, nodes.ProductExpression | nodes.DivisionExpression | nodes.NegationExpression
    ):
        return expr._apply_operation(args)
    return np.vectorize(lambda *sample: expr._apply_operation(sample), otypes=[float])(*args)


def domain_of(variable: Variable) -> tuple[float, float, bool]:
    """The lower bound, upper bound and integrality that the variable's domain implies."""
    interval = variable.domain.get_interval()
    if interval is None or interval[2] not in (0, 1):
        raise ModelError(
            f"Var '{variable.name}' has the domain {variable.domain.name}, which is not a range of "
            "reals or of consecutive integers. Use Reals, Integers or Binary, with bounds."
        )
    lower, upper, step = interval
    return -np.inf if lower is None else lower, np.inf if upper is None else upper, step == 1


def bounds_of(
    variables: list[Variable], columns: Columns
) -> tuple[list[Value], list[Value], list[bool]]:
    """Lower bounds, upper bounds and integrality."""
    domains: dict[int, tuple[float, float, bool]] = {}
    lowers, uppers, integers = [], [], []
    # The public accessors work out the domain's bounds anew for each variable, 20 times slower.
    for variable in variables:
        key = id(variable._domain)
        lower, upper, integer = domains.get(key) or domains.setdefault(key, domain_of(variable))
        if variable._lb is not None:
            lower = np.maximum(lower, evaluate(variable._lb, columns))
        if variable._ub is not None:
            upper = np.minimum(upper, evaluate(variable._ub, columns))
        if variable._fixed:
            lower = upper = _current_value(variable)
        lowers.append(lower)
        uppers.append(upper)
        integers.append(integer)
    return lowers, uppers, integers
