"""What a user added to a model after `from_builder`, and how it carries over to other data."""

from __future__ import annotations

import operator
from collections import defaultdict
from functools import partial
from typing import Any

from pyomo.common.modeling import unique_component_name
from pyomo.core.base import Constraint, Objective, Var
from pyomo.core.expr.visitor import identify_variables, replace_expressions

from pyomo_dro.errors import UnsupportedError
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.scenarios.builder.joining import (
    SIDES,
    Place,
    at_place,
    name_of,
    place_of,
)
from pyomo_dro.scenarios.builder.skeleton import Skeleton, SkeletonWriter
from pyomo_dro.scenarios.contents import read_contents
from pyomo_dro.scenarios.declaration import Scenarios, record_of
from pyomo_dro.scenarios.declare import declare_expectation
from pyomo_dro.scenarios.problem import Expression, Model, Problem, Row, Variable


def cannot_follow(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{name}' was added or changed after from_builder, so how it depends on the data is not "
        "known. State it in the builder; if it holds on average, name it in expectations=[...]."
    )


def common_term(problem: Problem, position: int) -> Skeleton:
    """The term of an added expectation, if it reads the same in every scenario."""
    labels = problem.labels.tolist()
    skeletons = []
    for template in problem.templates:
        skeletons.append(Skeleton(problem.model.scenario[labels[template.members[0]]]))
        skeletons[-1].add(("term", position, 0), template.terms[position])
        if not skeletons[-1].matches(skeletons[0]):
            raise cannot_follow(problem.expectations[position].source.name)
    return skeletons[0]


def scenario_around(entry: Any, model: Model) -> Any:
    """The scenario's block that holds the entry, or None."""
    while entry is not None and entry.parent_component() is not model.scenario:
        entry = entry.parent_block()
    return entry


def carry_additions(problem: Problem, own_rows: list[Any], new: Model) -> None:
    """Give `new` the first-stage rows, bounds, costs and expectations that were added."""
    old = problem.model
    own = set(map(id, own_rows))
    copies = defaultdict(list)
    for copy, shared in problem.copies:
        copies[id(shared)].append(copy)
    twins = {}
    for variable in read_contents(old, record_of(old)).variables:
        if scenario_around(variable, old) is None:
            twins[id(variable)] = _twin(variable, copies[id(variable)], old, new)
    twins |= {id(copy): twins[id(shared)] for copy, shared in problem.copies if id(shared) in twins}

    def moved(expr: Expression, name: str) -> Expression:
        if any(id(variable) not in twins for variable in identify_variables(expr)):
            raise cannot_follow(name)
        return replace_expressions(expr, twins)

    def add(name: str, expr: Expression) -> Any:
        row = Constraint(expr=expr)
        new.add_component(unique_component_name(new, name), row)
        return row

    for row in [*problem.rows, *problem.nominal, *(r for t in problem.templates for r in t.rows)]:
        source: Any = row
        if isinstance(row, Row):
            continue  # it restates a bound of the builder's
        if id(source.parent_component()) not in own and scenario_around(row, old) is None:
            add(row.name, moved(row.expr, row.name))

    objective = next(new.component_data_objects(Objective, active=True))
    if objective.sense != problem.sense:
        raise cannot_follow(problem.objective.name)
    objective.expr += moved(problem.cost, problem.objective.name)

    declaration = record_of(new).declaration
    assert isinstance(declaration, Scenarios)
    for position, expectation in enumerate(problem.expectations):
        if id(expectation.source) in own:
            continue
        name, skeleton = expectation.source.name, common_term(problem, position)
        terms = [
            SkeletonWriter(skeleton, skeleton.numbers, partial(_variable, block)).write(
                ("term", position, 0)
            )
            for block in new.scenario.values()
        ]
        body = moved(expectation.first, name) + weighted_sum(declaration.probabilities, terms)
        declare_expectation(new, add(name, (expectation.lower, body, expectation.upper)), terms)


def _twin(variable: Variable, copies: list[Variable], old: Model, new: Model) -> Variable:
    twin = at_place(new, place_of(variable, old))
    if twin is None:
        twin = Var()
        new.add_component(unique_component_name(new, variable.name), twin)
    twin.domain = variable.domain
    # A bound that the builder gave every scenario, but not every new one, comes from the data.
    twin.bounds = [
        None
        if copies and all(c.bounds[side] == bound for c in copies) and twin.bounds[side] != bound
        else bound
        for side, bound in enumerate(variable.bounds)
    ]
    twin.set_value(variable.value, skip_validation=True)
    twin.fixed = variable.fixed
    if copies:
        _state_common_limits(twin, new)
    return twin


def _state_common_limits(shared: Variable, model: Model) -> None:
    """A limit from the data is each scenario's constraint, even if all new rows agree on it."""
    place = place_of(shared, model)
    pairs = [(block, at_place(block, place)) for block in model.scenario.values()]
    pairs = [(block, copy) for block, copy in pairs if copy is not None]
    for side, relation in enumerate((operator.ge, operator.le)):
        limits = {copy.value if copy.fixed else copy.bounds[side] for _, copy in pairs}
        if len(limits) == 1 and not limits & {None, shared.bounds[side]}:
            (limit,) = limits
            for block, copy in pairs:
                row = Constraint(expr=relation(shared, limit))
                block.add_component(unique_component_name(block, f"the bound of {shared}"), row)
                setattr(copy, SIDES[side], None)


def _variable(block: Any, place: Place) -> Variable:
    for root in (block, block.model()):
        if (variable := at_place(root, place)) is not None:
            return variable
    raise cannot_follow(name_of(place))
