"""Proves that a problem is convex, for all of a template's samples at once."""

from __future__ import annotations

import numpy as np

from pyomo_dro.expressions.curvature import AFFINE, Prover
from pyomo_dro.expressions.definitions import inline_definitions
from pyomo_dro.expressions.forms import Relation, Symbol
from pyomo_dro.expressions.reading import FormReader
from pyomo_dro.expressions.walker import domain_of
from pyomo_dro.scenarios.first_stage_bounds import first_stage_symbols
from pyomo_dro.scenarios.problem import Expectation, Expression, Problem, Row, Variable, columns_of


def has_integers(problem: Problem) -> bool:
    return _any_integer(problem.decisions) or has_integer_recourse(problem)


def has_integer_recourse(problem: Problem) -> bool:
    return any(_any_integer(template.variables) for template in problem.templates)


def _any_integer(variables: list[Variable]) -> bool:
    return any(domain_of(variable)[2] and not variable.fixed for variable in variables)


def is_convex(problem: Problem, *, relaxed: bool = False) -> bool:
    """Whether every local optimum is proven global, whatever the scenarios' weights.

    With `relaxed`, integer variables count as continuous.
    """
    if not relaxed and has_integers(problem):
        return False
    symbols = first_stage_symbols(problem)
    rows: list[Relation] = []
    definable: dict[int, set[Symbol]] = {}  # for each row not proven convex, by id

    def add(found: list[Relation], own: list[Variable]) -> None:
        rows.extend(found)
        if unproven := [row for row in found if not _bounds_convex_set(row)]:
            free = {symbols[id(variable)] for variable in own if id(variable) in symbols}
            definable.update((id(row), free if row.equal else set()) for row in unproven)

    first = FormReader({}, symbols)
    cost, outcomes = first.weighted_sum([(problem.sense, problem.cost)]), []
    add(_relations(first, problem.rows), problem.decisions)
    for item in problem.expectations:
        add(_sides(first, item, item.first), [])
    for template in problem.templates:
        reader = FormReader(columns_of(template), symbols)
        outcomes.append(reader.weighted_sum([(problem.sense, template.outcome)]))
        add(_relations(reader, template.rows), template.variables)
        for item, term in zip(problem.expectations, template.terms, strict=True):
            add(_sides(reader, item, term), [])
    add(_relations(first, problem.nominal), [])

    (cost, *outcomes), kept = inline_definitions(
        [cost, *outcomes], rows, lambda row, symbol: symbol in definable.get(id(row), ())
    )
    if any(id(row) in definable for row in kept):
        return False
    prover = Prover()
    convex_cost = prover.is_convex(cost)
    return all(
        (convex_cost and prover.is_convex(outcome)) or prover.is_convex(outcome + cost)
        for outcome in outcomes
    )


def _relations(reader: FormReader, rows: list[Row]) -> list[Relation]:
    return [found for row in rows for found in reader.relations("", row.expr)]


def _sides(reader: FormReader, item: Expectation, part: Expression) -> list[Relation]:
    """A part of an expectation needs the curvature that its finite limits ask of the whole."""
    form = reader.form(part)
    sides = ((item.upper, form), (item.lower, -form))
    return [Relation("", side) for limit, side in sides if np.isfinite(limit)]


def _bounds_convex_set(row: Relation) -> bool:
    if not any(row.form.atoms()):
        return True
    return Prover().curvature(row.form) == AFFINE if row.equal else Prover().is_convex(row.form)
