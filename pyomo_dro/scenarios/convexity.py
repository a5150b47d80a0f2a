"""Proves that a problem is convex, for all of a template's samples at once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from pyomo.core.expr import numeric_expr as nodes

from pyomo_dro.scenarios.atoms import Coefficient, Form, simplified, single
from pyomo_dro.scenarios.curvature import CONCAVE, CONVEX, Interval, Prover
from pyomo_dro.scenarios.linear import Terms, is_constant, read_rows
from pyomo_dro.scenarios.problem import Expression, Problem, Row, Variable
from pyomo_dro.scenarios.values import Columns, bounds_of, columns_of, domain_of, evaluate


class NoRuleError(Exception):
    """An expression holds a function, such as a sine, that no rule covers."""


class FormReader:
    """Turns expressions into forms. `key` numbers the variables; copies may share a number."""

    def __init__(self, columns: Columns, key: Callable[[Variable], int]) -> None:
        self.columns, self.key = columns, key
        self.variables: dict[int, Variable] = {}
        self.prover = Prover(self.bounds)

    def bounds(self, key: int) -> Interval:
        lowers, uppers, _ = bounds_of([self.variables[key]], self.columns)
        return lowers[0], uppers[0]

    def read(self, expr: Expression, scale: float = 1.0) -> Form:
        terms = Terms(self.columns)
        constant = terms.add(expr, scale)
        return self.assembled(constant, terms.variables, terms.coefs, terms.nonlinear)

    def assembled(
        self,
        constant: Coefficient,
        variables: Iterable[Variable],
        coefs: Iterable[Coefficient],
        nonlinear: Iterable[tuple[Coefficient, Expression]],
    ) -> Form:
        form = Form(constant)
        for variable, coef in zip(variables, coefs, strict=True):
            key = self.key(variable)
            self.variables[key] = variable
            form.linear[key] = form.linear[key] + coef if key in form.linear else coef
        for coef, expr in nonlinear:
            form.add(self._nonlinear(expr), coef)
        return form

    def _nonlinear(self, expr: Expression) -> Form:
        if isinstance(expr, nodes.ProductExpression):
            return single("product", *map(self.read, expr.args))
        if isinstance(expr, nodes.DivisionExpression):
            above, below = expr.args
            reciprocal = single("power", self.read(below), exponent=-1.0)
            if is_constant(above):
                return reciprocal.times(evaluate(above, self.columns))
            return single("product", self.read(above), reciprocal)
        if isinstance(expr, nodes.PowExpression):
            return self._power(*expr.args)
        if isinstance(expr, nodes.UnaryFunctionExpression):
            name, arg = expr.getname(), self.read(expr.args[0])
            if name in ("exp", "log", "abs"):
                return single(name, arg)
            if name == "log10":
                return single("log", arg, factor=1 / math.log(10))
            if name == "sqrt":
                return single("power", arg, exponent=0.5)
        raise NoRuleError

    def _power(self, base: Expression, exponent: Expression) -> Form:
        if is_constant(base):
            number = evaluate(base, self.columns)
            if np.all(number > 0):
                return single("exp", self.read(exponent).times(np.log(number)))
        elif is_constant(exponent):
            power, *others = np.unique(evaluate(exponent, self.columns)).tolist()
            if not others and math.isfinite(power):
                form = Form(1.0) if power == 0 else self.read(base)
                return form if power in (0, 1) else single("power", form, exponent=power)
        raise NoRuleError


class _Limited(NamedTuple):
    """lower <= form <= upper."""

    form: Form
    lower: Coefficient
    upper: Coefficient
    reader: FormReader
    own: list[Variable]  # the variables that this row may define


def has_integers(problem: Problem) -> bool:
    groups = [problem.decisions, *(template.variables for template in problem.templates)]
    return any(domain_of(var)[2] and not var.fixed for group in groups for var in group)


def is_convex(problem: Problem, *, relaxed: bool = False) -> bool:
    """Whether every local optimum is proven global, whatever the scenarios' weights.

    With `relaxed`, integer variables count as continuous.
    """
    if not relaxed and has_integers(problem):
        return False
    try:
        return _proven(problem)
    except NoRuleError:
        return False


def _proven(problem: Problem) -> bool:
    same = {id(copy): id(decision) for copy, decision in problem.copies}

    def key(variable: Variable) -> int:
        return same.get(id(variable), id(variable))

    first = FormReader({}, key)
    limited = [*_rows(problem.rows, first, problem.decisions), *_rows(problem.nominal, first, [])]
    limited += [
        _Limited(first.read(e.first), e.lower, e.upper, first, []) for e in problem.expectations
    ]
    cost = first.read(problem.cost, problem.sense)
    outcomes = []
    for template in problem.templates:
        reader = FormReader(columns_of(template), key)
        limited += _rows(template.rows, reader, template.variables)
        for term, e in zip(template.terms, problem.expectations, strict=True):
            limited.append(_Limited(reader.read(term), e.lower, e.upper, reader, []))
        outcomes.append((reader.read(template.outcome, problem.sense), reader))

    unproven = [row for row in limited if row.form.atoms and not _bounds_convex_set(row)]
    if unproven:
        objectives = [(cost, first), *outcomes]
        if not _substitute_definitions(unproven, limited, objectives):
            return False
    convex_cost = first.prover.bends(simplified(cost), CONVEX)
    for outcome, reader in outcomes:
        if not (convex_cost and reader.prover.bends(simplified(outcome), CONVEX)):
            reader.variables.update(first.variables)
            if not reader.prover.bends(simplified(outcome.add(cost)), CONVEX):
                return False
    return True


def _rows(rows: list[Row], reader: FormReader, own: list[Variable]) -> Iterator[_Limited]:
    read = read_rows(rows, columns=reader.columns)
    edges = np.searchsorted(read.row_of_term, np.arange(len(rows) + 1)).tolist()
    for k, constant in enumerate(read.constants):
        span = slice(edges[k], edges[k + 1])
        form = reader.assembled(
            constant, read.variables[span], read.coefs[span], read.nonlinear.get(k, ())
        )
        # A row lists the variables of its nonlinear terms with a coefficient of zero.
        form.linear = {key: coef for key, coef in form.linear.items() if np.any(coef != 0)}
        yield _Limited(form, read.lowers[k], read.uppers[k], reader, own)


def _bounds_convex_set(row: _Limited) -> bool:
    form = simplified(row.form)
    sides = ((row.upper, CONVEX), (row.lower, CONCAVE))
    return all(row.reader.prover.bends(form, way) for side, way in sides if np.isfinite(side).any())


def _keys(form: Form, *, linear: bool = True) -> Iterator[int]:
    if linear:
        yield from form.linear
    for _, atom in form.atoms:
        for arg in atom.args:
            yield from _keys(arg)


def _substitute_definitions(
    unproven: list[_Limited], limited: list[_Limited], objectives: list[tuple[Form, FormReader]]
) -> bool:
    """Move equalities such as `cost == x**2` into the objective. False if a row is no such one."""
    uses = Counter(key for row in limited for key in _keys(row.form))
    uses.update(key for form, _ in objectives for key in _keys(form, linear=False))
    definitions = {}
    for row in unproven:
        found = _definition(row, uses)
        if found is None:
            return False
        definitions[found[0]] = found[1], row.reader
    for form, reader in objectives:
        for key in form.linear.keys() & definitions.keys():
            definition, source = definitions[key]
            form.add(definition, form.linear.pop(key))
            reader.variables.update(source.variables)
    return True


def _definition(row: _Limited, uses: Counter[int]) -> tuple[int, Form] | None:
    """A variable that no other row uses and whose bounds never bind, and what it equals."""
    if not np.all(row.lower == row.upper):
        return None
    form, reader = row.form, row.reader
    for variable in row.own:
        key = reader.key(variable)
        if uses[key] != 1 or not np.all(form.linear.get(key, 0.0) != 0) or domain_of(variable)[2]:
            continue
        others = {other: coef for other, coef in form.linear.items() if other != key}
        rest = Form(form.constant - row.upper, others, form.atoms).times(-1 / form.linear[key])
        least, most = reader.prover.interval(simplified(rest))
        lower, upper = reader.bounds(key)
        if np.all(lower <= least) and np.all(most <= upper):
            return key, rest
    return None
