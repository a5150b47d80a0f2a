"""A `Problem` as plain Pyomo: every scenario's variables and rows, on one block.

The objective and the expectation constraints are left to the caller, who gets their pieces.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pyomo.common.gc_manager import PauseGC
from pyomo.common.numeric_types import native_types
from pyomo.core import ConcreteModel, Constraint, Integers, Var, value
from pyomo.core.base.constraint import ConstraintData
from pyomo.core.expr.relational_expr import InequalityExpression
from pyomo.core.expr.visitor import sizeof_expression

from pyomo_dro.errors import DataError, InfeasibleError, LimitError
from pyomo_dro.expressions.private import (
    VariableView,
    given_bounds,
    put_copy,
    put_row,
    set_given_bounds,
)
from pyomo_dro.expressions.relations import holds
from pyomo_dro.expressions.writing import Substitution, as_bound
from pyomo_dro.labels import index_from
from pyomo_dro.scenarios.declaration import Samples, record_of
from pyomo_dro.scenarios.first_stage_bounds import ScenarioBound, limiting_copies
from pyomo_dro.scenarios.problem import Expression, Problem, Row, Template, Variable
from pyomo_dro.transforms.bulk_components import ComponentCopies, indexed_rows

ROUNDING = 1e-9  # how far a row of data alone may be off, since no solver has touched it
SIZE_LIMIT = 30_000_000  # variables, numbers and operators: about 2 GB of Pyomo objects


@dataclass
class Written:
    """The problem's pieces, in the variables that a solver of `block` will see."""

    block: Any
    decisions: list[Variable]  # in the order of `Problem.decisions`
    recourse: list[list[list[Variable]]]  # by template, then member, then variable
    cost: Expression
    outcomes: list[Expression]  # by scenario, in the objective's own sense
    firsts: list[Expression]  # by expectation
    terms: list[list[Expression]]  # by expectation, then scenario
    scenario_rows: list[list[Any]]  # by scenario: its ConstraintData
    replaced: list[Any]  # the user's constraints that must not stay active beside `block`
    shared_rows: list[Any] = field(default_factory=list)  # on `block`, and in no one scenario


def write_out(problem: Problem, block: Any) -> Written:
    """Write on `block` what the user's model lacks. The model itself is not changed.

    The model's first stage is reused, and so are its scenarios if it writes them all out.
    """
    if problem.written_out:
        return _as_it_stands(problem, block)
    return _ScenarioCopier(problem, block, in_place=True).write()


def stand_alone(problem: Problem) -> Written:
    """A fresh model that shares no variable or Param with the user's. `Written.block` is it."""
    return _ScenarioCopier(problem, ConcreteModel(), in_place=False).write()


def as_problem(problem: Problem, written: Written) -> Problem:
    """What was written in place, as a problem of its own, without the model's first-stage rows."""
    templates = [
        Template(
            np.array([scenario]),
            variables,
            written.scenario_rows[scenario],
            written.outcomes[scenario],
            [terms[scenario] for terms in written.terms],
        )
        for template, members in zip(problem.templates, written.recourse, strict=True)
        for scenario, variables in zip(template.members.tolist(), members, strict=True)
    ]
    pairs = zip(problem.expectations, written.firsts, strict=True)
    return replace(
        problem,
        decisions=written.decisions,
        cost=written.cost,
        rows=written.shared_rows,
        templates=templates,
        expectations=[replace(expectation, first=first) for expectation, first in pairs],
        written_out=True,
        copies=[(v, _in_model(x)) for v, x in problem.copies if v is not _in_model(x)],
        definitions=(),
    )


def check_size(problem: Problem) -> None:
    """Refuse a problem too large to write out."""
    size = sum(len(template.members) * _size(template) for template in problem.templates)
    if size > SIZE_LIMIT:
        raise LimitError(
            f"Written out, these {problem.size:,} scenarios take {size:,} variables, numbers and "
            f"operators, and the limit is {SIZE_LIMIT:,}. Call dro.solve without solver=, which "
            f"copies no scenario of a linear model, or use at most "
            f"{problem.size * SIZE_LIMIT // size:,} scenarios."
        )


def _size(template: Template) -> int:
    if len(template.members) == 1:  # it is in memory already, so a rough count will do
        return len(template.variables) + 3 * len(template.rows)
    pieces = [template.outcome, *template.terms, *(row.expr for row in template.rows)]
    return len(template.variables) + sum(map(sizeof_expression, pieces))


def _blank(problem: Problem, block: Any) -> Written:
    size = problem.size
    terms: list[list[Expression]] = [[0.0] * size for _ in problem.expectations]
    return Written(block, [], [], 0.0, [0.0] * size, [], terms, [[]] * size, [])


def _as_it_stands(problem: Problem, block: Any) -> Written:
    written = _blank(problem, block)
    written.decisions, written.cost = list(map(_in_model, problem.decisions)), problem.cost
    written.firsts = [expectation.first for expectation in problem.expectations]
    written.replaced = [expectation.source for expectation in problem.expectations]
    written.replaced += [definition.row for definition in problem.definitions]
    if problem.definitions:
        means = [item.variable == item.expr for item in problem.definitions]
        block.means = indexed_rows(range(len(means)), means)
    for template in problem.templates:
        scenario = int(template.members[0])
        written.recourse.append([template.variables])
        written.outcomes[scenario] = template.outcome
        written.scenario_rows[scenario] = template.rows
        for terms, term in zip(written.terms, template.terms, strict=True):
            terms[scenario] = term
    return written


def _in_model(decision: Variable) -> Variable:
    return decision.original if isinstance(decision, VariableView) else decision


class _ScenarioCopier(Substitution):
    def __init__(self, problem: Problem, block: Any, in_place: bool) -> None:
        super().__init__()
        check_size(problem)
        self.problem = problem
        self.root = problem.model.model() if in_place else None
        self.written = _blank(problem, block)
        self.shared = ComponentCopies(block, "first_stage", Var)
        self.shared_rows = ComponentCopies(block, "first_stage_rows", Constraint)
        self.recourse = ComponentCopies(block, "recourse", Var)
        self.recourse_rows = ComponentCopies(block, "recourse_rows", Constraint)
        self.bodies: dict[int, Expression] = {}  # the current scenario's named expressions
        self.record = record_of(problem.model)
        self.starts = {id(variable): start for variable, start in self.record.starts}

    def write(self) -> Written:
        problem, written = self.problem, self.written
        with PauseGC():
            written.decisions = [self.walk(decision) for decision in problem.decisions]
            if self.root is None:
                self.merge_copies()
            written.cost = self.walk(problem.cost)
            written.firsts = [self.walk(expectation.first) for expectation in problem.expectations]
            links = [] if self.root is None else problem.links
            kept = {id(row) for row in self.share([*problem.rows, *links])}
            written.recourse = [self.write_members(template) for template in problem.templates]
            kept.update(id(row) for row in self.share(problem.nominal))
            if self.root is not None:
                active = problem.model.component_data_objects(Constraint, active=True)
                written.replaced = [row for row in active if id(row) not in kept]
                if isinstance(self.record.declaration, Samples):  # its Params hold no sample
                    written.replaced += [ScenarioBound(*x) for x in problem.scenario_limits]
        return written

    def merge_copies(self) -> None:
        """Let each first-stage variable stand for its copies, within the bounds of them all."""
        pairs = zip(self.problem.copies, limiting_copies(self.problem), strict=True)
        for (copy, decision), twin in pairs:
            merged = self.known[id(copy)] = self.walk(decision)
            lower, upper = (twin.value, twin.value) if twin.fixed else twin.bounds
            if not twin.is_continuous() and merged.is_continuous():
                merged.bounds, merged.domain = merged.bounds, Integers
            if lower is not None and (merged.lb is None or lower > merged.lb):
                merged.lower = lower
            if upper is not None and (merged.ub is None or upper < merged.ub):
                merged.upper = upper

    def share(self, rows: list[Row]) -> Iterator[Row]:
        """Write rows that belong to no one scenario, and yield those that serve as they are."""
        for row in rows:
            relation = self.walk(row.expr)
            if isinstance(row, ConstraintData) and relation is row.expr and self.reuses(row):
                yield row
            elif _binds(relation, row):
                component, index = self.shared_rows.place(row, ())
                self.written.shared_rows.append(put_row(component, index_from(index), relation))

    def write_members(self, template: Template) -> list[list[Variable]]:
        written, stand_ins = self.written, self.known
        params = [id(column.param) for column in template.columns]
        units = [self.units_of(column.param) for column in template.columns]
        has_units = any(unit is not None for unit in units)
        variable_places: list[tuple[Any, tuple[Any, ...]]] = []
        row_places: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        recourse: list[list[Variable]] = []
        simple = set() if self.root is None else _limits_of_one_variable(template)
        for scenario, data in zip(template.members.tolist(), template.data.tolist(), strict=True):
            self.bodies.clear()
            if has_units:
                data = [x if u is None else x * u for x, u in zip(data, units, strict=True)]
            stand_ins.update(zip(params, data, strict=True))
            variables, rows = [], []
            try:
                for position, original in enumerate(template.variables):
                    if not recourse:
                        variable_places.append(self.recourse.place(original, (scenario,)))
                    component, index = variable_places[position]
                    key = (scenario, *index) if index else scenario
                    variables.append(self.new_variable(original, component, key))
                for position, row in enumerate(template.rows):
                    relation = self.walk(row.expr)
                    if position in simple and (bounded := as_bound(relation)):
                        set_given_bounds(*bounded)
                    elif _binds(relation, row):
                        if position not in row_places:
                            row_places[position] = self.recourse_rows.place(row, (scenario,))
                        component, index = row_places[position]
                        key = (scenario, *index) if index else scenario
                        rows.append(put_row(component, key, relation))
                written.outcomes[scenario] = self.walk(template.outcome)
                for terms, term in zip(written.terms, template.terms, strict=True):
                    terms[scenario] = self.walk(term)
            except InfeasibleError as error:
                label = self.problem.labels[scenario]
                raise InfeasibleError(f"In scenario {label}: {error}") from None
            except (ArithmeticError, ValueError) as error:
                raise DataError(
                    f"The model cannot be evaluated at the data of scenario "
                    f"{self.problem.labels[scenario]} ({error}). Correct or drop that sample."
                ) from error
            written.scenario_rows[scenario] = rows
            recourse.append(variables)
        for param in params:
            stand_ins.pop(param, None)
        self.bodies.clear()
        return recourse

    def units_of(self, param: Any) -> Any:
        component = param.parent_component()
        return None if self.root is None or component is None else component.get_units()

    def reuses(self, item: Any) -> bool:
        return self.root is not None and item.model() is self.root

    def new_variable(self, original: Variable, component: Any, key: Any) -> Variable:
        copy = self.known[id(original)] = put_copy(component, key, original)
        if self.starts and copy.value is None:
            copy.set_value(self.starts.get(id(original)), skip_validation=True)
        lower, upper = given_bounds(copy)
        if type(lower) not in native_types or type(upper) not in native_types:
            set_given_bounds(copy, self.walk(lower), self.walk(upper))
        return copy

    def named(self, expr: Expression) -> Expression:
        if id(expr) not in self.bodies:
            body = super().named(expr)
            self.bodies[id(expr)] = expr if body is expr.expr and self.reuses(expr) else body
        return self.bodies[id(expr)]

    def leaf(self, leaf: Any) -> Expression:
        found = self.known[id(leaf)] = self.first_met(leaf)
        return found

    def first_met(self, leaf: Any) -> Expression:
        """What stands for a leaf that is the same in every scenario."""
        if not leaf.is_component_type():  # a unit or a constant
            return value(leaf) if self.root is None else leaf
        if self.reuses(leaf):
            return _in_model(leaf)
        if not leaf.is_variable_type():
            return value(leaf)
        component, index = self.shared.place(leaf, ())
        return self.new_variable(leaf, component, index_from(index))


def _limits_of_one_variable(template: Template) -> set[int]:
    """The positions of a rewrite's rows with a recourse variable alone on one side.

    A solver is quicker with them as bounds. The user's own rows stay, for their names and duals.
    """
    own = set(map(id, template.variables))
    return {
        position
        for position, row in enumerate(template.rows)
        if isinstance(row, Row) and row.expr.__class__ is InequalityExpression
        if not own.isdisjoint(map(id, row.expr.args))
    }


def _binds(relation: Expression, row: Row) -> bool:
    """Whether any variable or Param is left in a row. If none is, the row must hold."""
    sides = relation.args
    for side in sides:
        if type(side) not in native_types:
            return True
    if not holds(relation, ROUNDING):
        raise InfeasibleError(f"Constraint '{row.name}' has no variable left, and does not hold.")
    return False
