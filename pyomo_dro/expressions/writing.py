"""Writes Pyomo expressions: from forms, and as copies of others in other variables and data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import isfinite
from typing import Any

from pyomo.common.numeric_types import native_types
from pyomo.core import expr as functions
from pyomo.core import quicksum, value
from pyomo.core.base.var import VarData
from pyomo.core.expr.numeric_expr import (
    Expr_ifExpression,
    MaxExpression,
    MinExpression,
    MonomialTermExpression,
    NPV_Expr_ifExpression,
)
from pyomo.core.expr.relational_expr import InequalityExpression

from pyomo_dro.arrays import Floats
from pyomo_dro.expressions.forms import Atom, Coefficient, Form, Symbol
from pyomo_dro.expressions.identities import as_quotient
from pyomo_dro.expressions.private import Expression, Variable, apply_operation, given_bounds
from pyomo_dro.expressions.walker import Walker, is_constant, leaves_in

_EXTREMES = (MaxExpression, MinExpression)


class FormWriter(ABC):
    """A subclass says what stands for a coefficient, a move and a symbol."""

    @abstractmethod
    def coefficient(self, value: Coefficient) -> Expression: ...

    @abstractmethod
    def move(self, column: int) -> Expression: ...

    @abstractmethod
    def variable(self, symbol: Symbol) -> Variable: ...

    def expression(self, form: Form) -> Expression:
        terms = []
        for (factor, moves), coefficient in form.terms.items():
            term = self.coefficient(coefficient)
            for move in moves:
                term = term * self.move(move)
            if isinstance(factor, Symbol):
                term = term * self.variable(factor)
            elif factor is not None:
                term = term * self.atom(factor)
            terms.append(term)
        return sum(terms)

    def atom(self, atom: Atom) -> Expression:
        if (quotient := as_quotient(atom)) is not None:
            return self.expression(quotient[0]) / self.expression(quotient[1])
        args = [self.expression(arg) for arg in atom.args]
        match atom.kind:
            case "max":
                return _largest(args)
            case "product":
                return args[0] * args[1]
            case "power":
                return args[0] ** (int(atom.detail) if atom.detail % 1 == 0 else atom.detail)
            case "softplus":
                return functions.log(1 + functions.exp(args[0]))
            case "other":
                return atom.detail.write(*args)
        return abs(args[0]) if atom.kind == "abs" else getattr(functions, atom.kind)(args[0])


def _largest(args: list[Expression]) -> Expression:
    """In absolute values, since Pyomo cannot write a maximum for any solver."""
    if len(args) == 1:
        return args[0]
    left, right = _largest(args[::2]), _largest(args[1::2])
    return (left + right + abs(left - right)) / 2


def weighted_sum(weights: Floats, terms: Iterable[Expression]) -> Expression:
    """Without the terms of no weight, which may be undefined, or get no value from a solver."""
    pairs = zip(weights.tolist(), terms, strict=True)
    return quicksum(weight * term for weight, term in pairs if weight)


def as_bound(relation: Expression) -> tuple[Variable, float | None, float | None] | None:
    """For `variable <= number` or its reverse: the variable, and bounds that say the same.

    None unless the variable is free and continuous, and the number lies within numeric bounds.
    """
    if relation.__class__ is not InequalityExpression:
        return None
    low, high = relation.args
    is_upper = high.__class__ in native_types
    variable, limit = (low, high) if is_upper else (high, low)
    if not isinstance(variable, VarData) or variable.fixed or not variable.is_continuous():
        return None
    lower, upper = given_bounds(variable)
    if limit is None or not {type(limit), type(lower), type(upper)} <= native_types:
        return None
    least, most = variable.bounds
    if (least is None or least <= limit) and (most is None or limit <= most) and isfinite(limit):
        return (variable, lower, limit) if is_upper else (variable, limit, upper)
    return None


class Substitution(Walker):
    """Copies an expression with stand-ins for its leaves, which are in `known` or come from `leaf`.

    Constants are folded, and unchanged parts are shared. Unlike a form, the copy keeps the Params
    that have no stand-in, and their units.
    """

    def leaf(self, leaf: Any) -> Expression:
        return leaf

    def operation(self, expr: Expression) -> Expression:
        if expr.__class__ is MonomialTermExpression:
            coefficient, variable = expr.args
            is_number = coefficient.__class__ in native_types
            pair = coefficient if is_number else self.walk(coefficient), self.walk(variable)
            if pair[0] is coefficient and pair[1] is variable:
                return expr
            return pair[0] * pair[1] if type(pair[1]) in native_types else expr.__class__(pair)
        if isinstance(expr, Expr_ifExpression) and (chosen := self._branch(expr)) is not None:
            return chosen

        args, changed, constant = [], False, True
        for arg in expr.args:
            found = self.walk(arg)
            args.append(found)
            changed = changed or found is not arg
            constant = constant and type(found) in native_types
        if isinstance(expr, _EXTREMES) and not all(map(is_constant, args)):
            sign = 1 if isinstance(expr, MaxExpression) else -1
            return sign * _largest([sign * arg for arg in args])
        if not changed:
            return expr
        if constant and expr.is_numeric_type():
            return apply_operation(expr, args)
        return expr.create_node_with_local_data(tuple(args))

    def _branch(self, expr: Expression) -> Expression | None:
        """An Expr_if whose condition is on data, in a form that linear solvers read."""
        condition = self.walk(expr.args[0])
        leaves = [leaf for leaf in leaves_in([condition]) if leaf.is_component_type()]
        if not leaves:  # the other branch may not be defined at this data
            return self.walk(expr.args[1 if value(condition) else 2])
        if any(leaf.is_variable_type() for leaf in leaves):
            return None
        holds = NPV_Expr_ifExpression((condition, 1, 0))  # it follows the Params that stay live
        return holds * self.walk(expr.args[1]) + (1 - holds) * self.walk(expr.args[2])
