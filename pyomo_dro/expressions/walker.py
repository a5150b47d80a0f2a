"""The walk over a Pyomo expression. By itself it gives the value, for all samples at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import numeric_expr as nodes
from pyomo.core.expr.relational_expr import RelationalExpression

from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.private import (
    Expression,
    Variable,
    apply_operation,
    given_state,
    is_fixed,
)

Value: TypeAlias = Any  # a number, or an array with an entry for each sample
Columns: TypeAlias = Mapping[int, Value]  # by id of the ParamData or VarData

# The kinds of node. The first three are leaves, and CONSTANT is an operation on Params alone.
NUMBER, VARIABLE, PARAMETER, CONSTANT, NAMED = range(1, 6)
MONOMIAL, SUM, NEGATION, PRODUCT, DIVISION, OTHER = range(6, 12)
_OPERATIONS = {
    nodes.MonomialTermExpression: MONOMIAL,
    nodes.SumExpression: SUM,
    nodes.NegationExpression: NEGATION,
    nodes.ProductExpression: PRODUCT,
    nodes.DivisionExpression: DIVISION,
}
_PLAIN: set[Any] = {int, float, np.float64}
_KINDS: dict[type, int] = {}  # by class, filled as they are met
known_kind = _KINDS.get


def kind_of(expr: Expression) -> int:
    """Hot loops ask `known_kind` first."""
    if expr.__class__ in native_types or isinstance(expr, np.number):
        kind = NUMBER
    elif not expr.is_expression_type():
        kind = VARIABLE if expr.is_potentially_variable() else PARAMETER
    elif expr.is_named_expression_type():
        kind = NAMED
    elif not expr.is_potentially_variable() and not isinstance(expr, RelationalExpression):
        kind = CONSTANT  # but one class serves conditions with and without variables
    else:
        kind = next((kind for node, kind in _OPERATIONS.items() if isinstance(expr, node)), OTHER)
    _KINDS[expr.__class__] = kind
    return kind


class Walker:
    """Folds an expression from its leaves up. `known` has the results for some nodes, by id.

    Here the result is the value. Subclasses make it a form, a copy or a key.
    """

    def __init__(self, known: Any = None) -> None:
        self.known = {} if known is None else known

    def walk(self, expr: Expression) -> Any:
        found = self.known.get(id(expr))
        if found is not None:
            return found
        kind = known_kind(expr.__class__) or kind_of(expr)
        if kind <= PARAMETER:
            return expr if kind == NUMBER else self.leaf(expr)
        return self.named(expr) if kind == NAMED else self.operation(expr)

    def leaf(self, leaf: Any) -> Any:
        value = leaf(exception=False)
        if value is None:
            raise ModelError(f"'{leaf.name}' has no value. Give it one, or list it in the samples.")
        return value if value.__class__ in native_types else evaluate(value, {})

    def named(self, expr: Expression) -> Any:
        return self.walk(body_of(expr))

    def operation(self, expr: Expression) -> Any:
        return compute_node(expr, list(map(self.walk, expr.args)))


def evaluate(expr: Expression, columns: Columns) -> Value:
    """Anything that is not in `columns` has its current value."""
    return Walker(columns).walk(expr)


def number_of(expr: Expression, columns: Columns | None = None) -> float:
    """The value for one sample; NaN where Python gives a complex number, as for (-1) ** 0.5."""
    number = evaluate(expr, columns or {})
    return np.nan if isinstance(number, complex) else float(number)


def degree_of(exprs: Iterable[Expression]) -> float:
    """The highest degree as a polynomial; infinite for any other function."""
    degrees = (0 if is_constant(expr) else expr.polynomial_degree() for expr in exprs)
    return max((np.inf if degree is None else degree for degree in degrees), default=0)


def body_of(named: Expression) -> Expression:
    if (body := named.expr) is None:
        raise ModelError(f"Expression '{named.name}' is empty. Give it a rule or an expr.")
    return body


def compute_node(expr: Expression, args: list[Value]) -> Value:
    """NaN where it is undefined: callers check what they use, and can name the row."""
    if np.ndarray not in map(type, args):
        try:
            return apply_operation(expr, args)
        except (ArithmeticError, ValueError):
            return np.nan
    with np.errstate(all="ignore"):
        if isinstance(expr, nodes.UnaryFunctionExpression):
            return getattr(np, expr.getname())(args[0])
        if isinstance(expr, nodes.MaxExpression | nodes.MinExpression):
            return reduce(np.maximum if expr.getname() == "max" else np.minimum, args)
        if isinstance(expr, nodes.Expr_ifExpression):
            return np.where(*args)
        if isinstance(expr, nodes.PowExpression):
            return np.power(*args)
        if isinstance(expr, nodes.SumExpression):
            return reduce(np.add, args)
        if isinstance(expr, tuple(_OPERATIONS)):
            return apply_operation(expr, args)
        return np.vectorize(lambda *sample: apply_operation(expr, sample), otypes=[float])(*args)


def name_of_operation(expr: Expression) -> str:
    """Pyomo has no name for a comparison, such as the condition of an Expr_if."""
    if isinstance(expr, RelationalExpression):
        return f"{type(expr).__name__} {getattr(expr, 'strict', '')}"
    return str(expr.getname())


def is_constant(expr: Expression) -> bool:
    """True if it holds no free variable. Unlike Pyomo's `is_fixed`, it never looks at values."""
    kind = known_kind(expr.__class__) or kind_of(expr)
    if kind == VARIABLE:
        return bool(is_fixed(expr))
    return kind <= CONSTANT or all(map(is_constant, expr.args))


def leaves_in(exprs: Iterable[Expression]) -> Iterator[Any]:
    """The variables, Params and units, as often as they appear."""
    pending = list(exprs)
    while pending:
        expr = pending.pop()
        kind = known_kind(expr.__class__) or kind_of(expr)
        if kind > PARAMETER:
            pending.extend(expr.args)
        elif kind != NUMBER:
            yield expr


def free_variables(exprs: Iterable[Expression]) -> list[Variable]:
    """Each once, from left to right. Several times as fast as Pyomo's `identify_variables`."""
    return list({id(x): x for x in reversed([*leaves_in(exprs)]) if not is_constant(x)}.values())


def operations_in(exprs: Iterable[Expression]) -> Iterator[Expression]:
    """The named Expressions and the operations, each once, but for linear sums and constants."""
    pending, seen = list(exprs), set()
    while pending:
        expr = pending.pop()
        kind = known_kind(expr.__class__) or kind_of(expr)
        if (
            kind > CONSTANT
            and expr.__class__ is not nodes.LinearExpression
            and id(expr) not in seen
        ):
            seen.add(id(expr))
            pending.extend(expr.args)
            yield expr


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
    lowers, uppers, integers, walker = [], [], [], Walker(columns)
    latest = None
    for variable in variables:
        domain, low, high, fixed = given_state(variable)
        if domain is not latest:
            latest, key = domain, id(domain)
            implied = domains.get(key) or domains.setdefault(key, domain_of(variable))
        lower, upper, integer = implied
        if low.__class__ in _PLAIN:
            lower = float(lower if low < lower else low)
        elif low is not None:
            lower = _tighter(walker.walk(low), lower, max, np.maximum)
        if high.__class__ in _PLAIN:
            upper = float(upper if high > upper else high)
        elif high is not None:
            upper = _tighter(walker.walk(high), upper, min, np.minimum)
        if fixed:
            lower = upper = walker.leaf(variable)
        lowers.append(lower)
        uppers.append(upper)
        integers.append(integer)
    return lowers, uppers, integers


def _tighter(given: Value, implied: float, of_numbers: Any, of_arrays: Any) -> Value:
    """NumPy is slow on numbers. With `given` first, Python's `max` and `min` keep its NaN too."""
    is_array = isinstance(given, np.ndarray)
    return of_arrays(given, implied) if is_array else float(of_numbers(given, implied))
