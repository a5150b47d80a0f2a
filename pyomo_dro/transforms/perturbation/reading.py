"""Reads a problem's templates as forms, and stacks those that have the same structure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_types
from pyomo.core.expr import numeric_expr as nodes
from pyomo.core.expr.relational_expr import EqualityExpression

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.errors import DataError, ModelError
from pyomo_dro.scenarios.problem import Expression, Problem, Row, Template, Variable
from pyomo_dro.scenarios.values import domain_of, evaluate
from pyomo_dro.sets.perturbation_sites import Sites
from pyomo_dro.transforms.perturbation.forms import (
    ONE,
    Atom,
    Form,
    Key,
    Limit,
    Symbol,
    apply,
    is_array,
    kinks,
    maximum,
    pieces_of,
    sign_of,
    squeezed,
    total,
)

# Pyomo's names for the functions that NumPy also has, and NumPy's.
FUNCTIONS = {name: name for name in ("exp", "log", "log10", "tanh", "sinh", "cosh")} | {
    "atan": "arctan",
    "ceil": "ceil",
    "floor": "floor",
}


@dataclass
class Batch:
    """Scenarios with one structure: each minimises `loss` within `rows`."""

    members: Ints
    loss: Form
    rows: list[Limit]
    terms: list[Form]


def sites_of(problem: Problem) -> Sites:
    """The samples of all the templates in one table, with columns matched by name."""
    columns = {c.name: c for template in problem.templates for c in template.columns}
    if not columns:
        raise ModelError(
            "A perturbation needs data to move, and the declaration names none. List the mutable "
            "Params in declare_scenarios(..., uncertain=[...])."
        )
    first = problem.templates[0]
    if len(first.members) == problem.size and (np.diff(first.members) == 1).all():
        data = first.data
    else:
        data = np.full((problem.size, len(columns)), np.nan, order="F")
        place = {name: k for k, name in enumerate(columns)}
        for template in problem.templates:
            places = np.array([place[column.name] for column in template.columns], dtype=int)
            data[np.ix_(template.members, places)] = template.data
    domains = [_domain(column.param) for column in columns.values()]
    lower, upper, categorical = map(np.array, zip(*domains, strict=True))
    q = problem.probabilities
    return Sites(
        names=list(columns),
        components=[column.component for column in columns.values()],
        data=data,
        labels=problem.labels,
        probabilities=q,
        sample_size=problem.sample_size or 1 / float(q @ q),
        lower=lower,
        upper=upper,
        categorical=categorical,
    )


def _domain(param: Any) -> tuple[float, float, bool]:
    """The least and greatest value, and whether the domain lists categories."""
    domain = param.parent_component().domain
    lower, upper = domain.bounds()
    lower, upper = -math.inf if lower is None else lower, math.inf if upper is None else upper
    listed = domain.isfinite() and (len(domain) <= 2 or domain.get_interval()[2] != 1)
    return float(lower), float(upper), listed


def range_of(variable: Variable) -> tuple[float, float]:
    """Its bounds, which a fixed variable returns to when it is freed, and its fixed value."""
    lower, upper = variable.bounds
    lower, upper = -math.inf if lower is None else lower, math.inf if upper is None else upper
    if variable.fixed and variable.value is not None:
        lower, upper = min(lower, variable.value), max(upper, variable.value)
    return float(lower), float(upper)


def decision_symbols(problem: Problem) -> list[Symbol]:
    return [Symbol(v.name, *range_of(v), shared=True) for v in problem.decisions]


def read_batches(
    problem: Problem, sites: Sites, decisions: Sequence[Symbol], moving: set[int]
) -> list[Batch]:
    shared = {id(v): Form.of(s) for v, s in zip(problem.decisions, decisions, strict=True)}
    shared |= {id(copy): shared[id(v)] for copy, v in problem.copies if id(v) in shared}
    place = {name: k for k, name in enumerate(sites.names)}
    recourse: dict[tuple[int, bool], Symbol] = {}  # by position, so that templates can match
    alike: dict[Hashable, list[Batch]] = {}
    for template in problem.templates:
        reader = _Reader(shared)
        for k, column in enumerate(template.columns):
            move = Form.move(place[column.name]) if place[column.name] in moving else Form()
            reader.leaves[id(column.param)] = move + squeezed(template.data[:, k])
        batch = reader.batch(template, problem.sense, recourse)
        shape = tuple(_shape(form) for form in _forms(batch)) if len(template.members) == 1 else 0
        key = (shape or id(template), tuple(row.equal for row in batch.rows))
        alike.setdefault(key, []).append(batch)
    batches = [_settled(_stacked(group)) for group in alike.values()]
    for batch in batches:
        _check_finite(batch, sites)
    return batches


class _Reader:
    def __init__(self, shared: dict[int, Form]) -> None:
        self.shared = shared
        self.leaves: dict[int, Form] = {}

    def batch(
        self, template: Template, sense: int, recourse: dict[tuple[int, bool], Symbol]
    ) -> Batch:
        rows = []
        for k, variable in enumerate(template.variables):
            if variable.fixed:
                continue
            lower, upper, integer = domain_of(variable)
            if (k, integer) not in recourse:
                recourse[k, integer] = Symbol(variable.name, integer=integer)
            self.leaves[id(variable)] = own = Form.of(recourse[k, integer])
            name = f"the bounds of {recourse[k, integer].name}"
            for low, high in ((lower, upper), (variable._lb, variable._ub)):
                if low is not None:
                    rows += _at_most_zero(name, self.form(low) - own)
                if high is not None:
                    rows += _at_most_zero(name, own - self.form(high))
        for row in template.rows:
            rows += self._limits(row)
        loss = self.form(template.outcome).scaled(float(sense))
        return Batch(template.members, loss, rows, [self.form(term) for term in template.terms])

    def _limits(self, row: Row) -> Iterator[Limit]:
        name, relation = row.name, row.expr
        sides = [self.form(side) for side in relation.args if side is not None]
        if isinstance(relation, EqualityExpression):
            yield Limit(name, sides[0] - sides[1], equal=True)
            return
        for low, high in itertools.pairwise(sides):
            yield from _at_most_zero(name, low - high)

    def form(self, expr: Expression) -> Form:
        if expr.__class__ in native_types or isinstance(expr, np.number):
            return Form.of(float(expr))
        if not expr.is_expression_type():
            known = self.leaves.get(id(expr)) or self.shared.get(id(expr))
            return known or Form.of(float(evaluate(expr, {})))
        if expr.is_named_expression_type():
            if id(expr) not in self.leaves:
                self.leaves[id(expr)] = self.form(expr.expr)
            return self.leaves[id(expr)]
        args = [self.form(arg) for arg in expr.args]
        if isinstance(expr, nodes.SumExpression):
            return total(args)
        if isinstance(expr, nodes.ProductExpression):
            return args[0].times(args[1])
        if isinstance(expr, nodes.NegationExpression):
            return -args[0]
        return _function(expr, args)


def _function(expr: Expression, args: list[Form]) -> Form:
    if isinstance(expr, nodes.DivisionExpression):
        return args[0].times(apply("power", args[1:], -1.0))
    if isinstance(expr, nodes.PowExpression):
        base, exponent = args
        if exponent.is_constant and not is_array(power := exponent.constant):
            return (
                Form.of(1.0)
                if power == 0
                else base
                if power == 1
                else apply("power", [base], power)
            )
        if base.is_constant and np.all(base.constant > 0):
            return apply("exp", [exponent.scaled(np.log(base.constant))])
    if isinstance(expr, nodes.MaxExpression):
        return maximum(args)
    if isinstance(expr, nodes.MinExpression):
        return -maximum(-arg for arg in args)
    name = expr.getname() if isinstance(expr, nodes.UnaryFunctionExpression) else ""
    if name == "abs":
        return maximum([args[0], -args[0]])
    if name == "sqrt":
        return apply("power", args, 0.5)
    if name == "log" and (softplus := _softplus(args[0])):
        return softplus
    return apply(FUNCTIONS[name], args) if name in FUNCTIONS else apply("other", args, expr)


def _softplus(form: Form) -> Form | None:
    """log(a + b exp(u)), which is convex although log is not."""
    if len(form.terms) != 2 or ONE not in form.terms:
        return None
    (factor, moves), b = next(term for term in form.terms.items() if term[0] != ONE)
    a = form.constant
    if moves or not (
        isinstance(factor, Atom) and factor.kind == "exp" and np.all((a > 0) & (b > 0))
    ):
        return None
    return apply("softplus", [factor.args[0] + np.log(b / a)]) + np.log(a)


def _at_most_zero(name: str, form: Form) -> list[Limit]:
    if not is_array(form.constant) and form.constant == -math.inf:
        return []
    return [Limit(name, part) for part in (pieces_of(form) if len(kinks(form)) == 1 else [form])]


def _forms(batch: Batch) -> list[Form]:
    return [batch.loss, *(row.form for row in batch.rows), *batch.terms]


def _shape(form: Form) -> Hashable:
    """Equal for forms that differ only in their coefficients."""
    return tuple(
        ((factor.kind, factor.detail, *map(_shape, factor.args)), moves)
        if isinstance(factor, Atom) and factor.kind != "other"
        else (factor, moves)
        for factor, moves in form.terms
        if (factor, moves) != ONE
    )


def _stacked(batches: list[Batch]) -> Batch:
    first = batches[0]
    if len(batches) == 1:
        return first
    loss, *rest = (_stack(forms) for forms in zip(*map(_forms, batches), strict=True))
    rows = [row._replace(form=form) for row, form in zip(first.rows, rest, strict=False)]
    members = np.concatenate([batch.members for batch in batches])
    return Batch(members, loss, rows, rest[len(rows) :])


def _stack(forms: Sequence[Form]) -> Form:
    terms: dict[Key, Floats] = {ONE: np.array([form.constant for form in forms])}
    varying = ([term for term in form.terms.items() if term[0] != ONE] for form in forms)
    for alike in zip(*varying, strict=True):
        factor, moves = alike[0][0]
        if isinstance(factor, Atom):
            args = zip(*(key[0].args for key, _ in alike), strict=True)
            factor = replace(factor, args=tuple(map(_stack, args)))
        terms[factor, moves] = np.array([value for _, value in alike])
    return Form(terms)


def _settled(batch: Batch) -> Batch:
    """With the batch's own symbols, and with rows that only bound one of them made its bounds."""
    forms = [form.mapped(squeezed) for form in _forms(batch)]
    own = {s: s.copy() for form in forms for s in form.symbols if not s.shared}
    loss, *rest = (form.at(own) for form in forms)
    rows = []
    for row, form in zip(batch.rows, rest, strict=False):
        symbol = next(iter(form.symbols), None)
        if row.equal or not symbol or symbol.shared or form.terms.keys() - {ONE} != {(symbol, ())}:
            rows.append(row._replace(form=form))
            continue
        slope, implied = form.coefficient(symbol), False
        if np.all(slope != 0) and (side := sign_of(slope)):
            bound = squeezed(-form.constant / slope)
            lower = max(symbol.lower, float(np.min(bound))) if side < 0 else symbol.lower
            upper = min(symbol.upper, float(np.max(bound))) if side > 0 else symbol.upper
            if lower <= upper:
                symbol.lower, symbol.upper, implied = lower, upper, not is_array(bound)
        if not implied:
            rows.append(row._replace(form=form))
    return Batch(batch.members, loss, rows, rest[len(batch.rows) :])


def _check_finite(batch: Batch, sites: Sites) -> None:
    for name, form, _ in (Limit("the objective", batch.loss), *batch.rows):
        for value in form.terms.values():
            if not (finite := np.isfinite(value)).all():
                label = sites.labels[batch.members[np.argmin(finite)]]
                raise DataError(
                    f"A coefficient of {name} is not finite in sample {label}. Correct the data."
                )
