"""Data in a bound of a first-stage variable is a constraint of each scenario.

The bound becomes a row of the scenarios. The decision is then a view of the variable without that
bound, and the variable itself is a copy of the decision.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from pyomo.common.numeric_types import native_types

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.errors import DataError
from pyomo_dro.expressions.forms import Symbol
from pyomo_dro.expressions.private import FIXED, LOWER, SIDES, VariableView, have_one_state
from pyomo_dro.expressions.walker import Value, bounds_of
from pyomo_dro.scenarios.problem import Expression, Problem, Row, Variable


class ScenarioBound:
    """One side of a variable's bounds. Like a constraint, it can be deactivated."""

    ctype = None

    def __init__(self, variable: Variable, side: str) -> None:
        self.variable, self.side, self.limit = variable, side, getattr(variable, side)
        self.name = f"the {'lower' if side == LOWER else 'upper'} bound of {variable.name}"
        self.expr = self.limit <= variable if side == LOWER else variable <= self.limit

    def activate(self) -> None:
        if getattr(self.variable, self.side) is None:
            setattr(self.variable, self.side, self.limit)

    def deactivate(self) -> None:
        if getattr(self.variable, self.side) is self.limit:
            setattr(self.variable, self.side, None)

    def parent_component(self) -> Any:
        return self.variable.parent_component()

    def parent_block(self) -> Any:
        return self.variable.parent_block()


def without_limits(problem: Problem, limits: list[tuple[Variable, str]]) -> Problem:
    """The problem, once rows of its scenarios state these (variable, side) in their place."""
    if not limits:
        return problem
    hidden = _by_variable(limits)
    views = {id(v): VariableView(v, hidden[id(v)]) for v in problem.decisions if id(v) in hidden}
    copies = [(twin, views.get(id(decision), decision)) for twin, decision in problem.copies]
    return replace(
        problem,
        decisions=[views.get(id(decision), decision) for decision in problem.decisions],
        copies=copies + [(view.original, view) for view in views.values()],
        scenario_limits=limits,
    )


def limiting_copies(problem: Problem) -> list[Variable]:
    """Each of `problem.copies`, with only the limits that hold in all scenarios alike."""
    if not (hidden := _by_variable(problem.scenario_limits)):
        return [twin for twin, _ in problem.copies]
    return [VariableView(v, hidden[id(v)]) if id(v) in hidden else v for v, _ in problem.copies]


def columns_of_decisions(problem: Problem) -> dict[int, int]:
    """The place in a decision vector of each first-stage variable and each copy, by id."""
    variables = problem.decisions + [twin for twin, _ in problem.copies]
    return dict(zip(map(id, variables), first_stage_columns(problem), strict=True))


def first_stage_columns(problem: Problem) -> list[int]:
    """The same places, for the decisions and then the copies in their order."""
    column_of = {id(variable): k for k, variable in enumerate(problem.decisions)}
    of_copies = [column_of[id(decision)] for _, decision in problem.copies]
    return [*range(len(problem.decisions)), *of_copies]


def decision_by_id(problem: Problem, x: Floats) -> dict[int, Value]:
    """A decision vector as `evaluate` takes it."""
    return {key: x[k] for key, k in columns_of_decisions(problem).items()}


def decision_bounds(problem: Problem) -> tuple[Floats, Floats, Bools]:
    """Each decision's bounds and integrality, within those of all its copies."""
    count, column = len(problem.decisions), np.array(first_stage_columns(problem), int)
    variables = problem.decisions + limiting_copies(problem)
    lowers, uppers, integers = bounds_of(variables, {})
    lower, upper = np.full(count, -np.inf), np.full(count, np.inf)
    with np.errstate(invalid="ignore"):
        np.maximum.at(lower, column, lowers)
        np.minimum.at(upper, column, uppers)
    for k in np.flatnonzero(np.isnan(lower) | np.isnan(upper))[:1]:
        raise DataError(f"A bound of '{variables[k].name}' is missing. Correct its data.")
    integer = np.bincount(column, integers, count) > 0
    lower[integer], upper[integer] = np.ceil(lower[integer] - 1e-9), np.floor(upper[integer] + 1e-9)
    return lower, upper, integer


def first_stage_symbols(problem: Problem) -> dict[int, Symbol]:
    """By the id of each decision, in order, and then of each copy."""
    limits = zip(*(side.tolist() for side in decision_bounds(problem)), strict=True)
    symbols = [Symbol("", low, high, integer, shared=True) for low, high, integer in limits]
    return {key: symbols[k] for key, k in columns_of_decisions(problem).items()}


def _by_variable(limits: Iterable[tuple[Variable, str]]) -> dict[int, list[str]]:
    sides = defaultdict(list)
    for variable, side in limits:
        sides[id(variable)].append(side)
    return sides


def with_bounds_of_copies(problem: Problem, groups: Iterable[dict[int, Variable]]) -> Problem:
    """Each group holds the copies of one decision, by scenario. Limits that differ become rows."""
    groups = [group for group in groups if group and not have_one_state(group.values())]
    decision_of = {id(twin): decision for twin, decision in problem.copies} if groups else {}
    limits = []
    for group in groups:
        for side in SIDES:
            if _differ([getattr(twin, side) for twin in group.values()]):
                for scenario, twin in group.items():
                    if getattr(twin, side) is not None and not twin.fixed:
                        bound = ScenarioBound(twin, side)
                        problem.templates[scenario].rows.append(Row(bound.name, bound.expr))
                        limits.append((twin, side))
        if _differ([twin.value if twin.fixed else None for twin in group.values()]):
            for scenario, twin in group.items():
                if twin.fixed and id(twin) in decision_of:
                    held = decision_of[id(twin)] == twin.value
                    problem.templates[scenario].rows.append(Row(f"fixed {twin.name}", held))
                    limits += [(twin, side) for side in (*SIDES, FIXED)]
    return without_limits(problem, limits)


def _differ(limits: list[Expression]) -> bool:
    return len({x if x.__class__ in native_types else (id(x),) for x in limits}) > 1


@contextmanager
def bounds_restored(deactivated: Iterable[Any]) -> Iterator[None]:
    """Puts back, for a while, the bounds that a counterpart states for each scenario."""
    bounds = [item for item in deactivated if isinstance(item, ScenarioBound)]
    try:
        for bound in bounds:
            bound.activate()
        yield
    finally:
        for bound in bounds:
            bound.deactivate()
