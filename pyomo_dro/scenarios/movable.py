"""Gives every template the columns of data that a perturbation moves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from pyomo.common.gc_manager import PauseGC
from pyomo.core.base import Param

from pyomo_dro.control import Control
from pyomo_dro.errors import DataError, ModelError, UnsupportedError
from pyomo_dro.expressions.walker import evaluate, leaves_in
from pyomo_dro.labels import index_parts, label_starts
from pyomo_dro.scenarios.builder.joining import name_of
from pyomo_dro.scenarios.builder.recovery import recover_templates
from pyomo_dro.scenarios.contents import blocks_around
from pyomo_dro.scenarios.declaration import Scenarios, record_of
from pyomo_dro.scenarios.declare import entries
from pyomo_dro.scenarios.first_stage_bounds import limiting_copies
from pyomo_dro.scenarios.problem import Column, Expression, Problem, Template, Variable
from pyomo_dro.scenarios.written_out.ownership import Axes


def with_movable_data(problem: Problem, control: Control | None = None) -> Problem:
    """Every template of the result has `columns` and `data`, with the same names in one order."""
    if all(template.columns for template in problem.templates):
        return problem
    record = record_of(problem.model)
    declaration = record.declaration
    with PauseGC():
        if record.source is not None:
            return recover_templates(problem, record.source, control or Control())
        if not isinstance(declaration, Scenarios) or not declaration.uncertain:
            raise ModelError(
                "A perturbation moves data, and this model does not say which. List its mutable "
                "Params in dro.declare_scenarios(..., uncertain=[...]); if it holds raw numbers, "
                "use dro.from_builder."
            )
        return _with_declared_columns(problem, declaration)


def _with_declared_columns(problem: Problem, declaration: Scenarios) -> Problem:
    params = {id(param): param for param in entries(declaration.uncertain)}
    owners = _owners(problem, params)
    labels = problem.labels.tolist()
    position = {label: k for k, label in enumerate(labels)}
    by_component = defaultdict(list)
    for param in params.values():
        by_component[id(param.parent_component())].append(param)

    axes = Axes(declaration)
    found: list[dict[str, Column]] = [{} for _ in labels]
    used = set()
    for group in by_component.values():
        for scenario, column in _columns(group, owners, axes, labels, position):
            if found[scenario].setdefault(column.name, column) is not column:
                raise ModelError(
                    f"Scenario {labels[scenario]!r} has two uncertain Params that would both be "
                    f"called '{column.name}'. Rename one."
                )
        if any(id(param) in owners for param in group):
            used.add(group[0].parent_component().local_name)
    for group in by_component.values():
        if group[0].parent_component().local_name not in used:
            raise ModelError(
                f"The uncertain Param '{group[0].parent_component().name}' appears in no scenario. "
                "Use the Param itself in the constraints, not value(...), or drop it from "
                "uncertain=."
            )

    # Where a scenario has no such entry at all, an idle Param keeps the columns in step.
    every = {name: column for own in found for name, column in own.items()}
    first = dict.fromkeys(found[0]) | every
    templates = []
    for template in problem.templates:
        own = found[template.members[0]]
        columns = [own[name] if name in own else _idle(every[name]) for name in first]
        data = np.array([[evaluate(column.param, {}) for column in columns]], float)
        if not np.isfinite(data).all():
            param = columns[int(np.isfinite(data).argmin())].param
            raise DataError(f"The uncertain Param '{param.name}' is not finite. Correct it.")
        templates.append(replace(template, columns=columns, data=data))
    return replace(problem, templates=templates)


def _owners(problem: Problem, params: dict[int, Any]) -> dict[int, int]:
    """The scenario that uses each Param, by the Param's id."""
    labels = problem.labels.tolist()
    owners: dict[int, int] = {}
    in_outputs: dict[int, set[int]] = defaultdict(set)  # 0: the outcomes, k + 1: expectation k
    copy_bounds = [(copy.name, _bounds(copy)) for copy in limiting_copies(problem)]
    for template in problem.templates:
        scenario = int(template.members[0])
        for output, expr in expressions_of(template):
            for key in _params_in([expr], params):
                if owners.setdefault(key, scenario) != scenario:
                    raise UnsupportedError(
                        f"The uncertain Param '{params[key].name}' is shared by the scenarios "
                        f"{labels[owners[key]]!r} and {labels[scenario]!r}, but each sample moves "
                        "on its own. Index it by the scenario, or drop it from uncertain=."
                    )
                in_outputs[output].add(key)

    def refuse_outside(where: str, exprs: Iterable[Expression], allowed: set[int]) -> None:
        for key in _params_in(exprs, params):
            if key not in allowed:
                raise UnsupportedError(
                    f"The uncertain Param '{params[key].name}' is used in {where}, outside its "
                    "scenario. Move that part into the scenario's constraints, outcome or term, or "
                    "drop the Param from uncertain=."
                )

    for row in [*problem.rows, *problem.nominal]:
        refuse_outside(f"'{row.name}'", [row.expr], set())
    for name, bounds in [*copy_bounds, *((v.name, _bounds(v)) for v in problem.decisions)]:
        refuse_outside(f"a bound of '{name}'", bounds, set())
    # A subset of the scenarios leaves the others' Params in the whole expressions.
    if problem.size == len(getattr(record_of(problem.model).declaration, "labels", ())):
        wholes = [problem.objective, *(item.source for item in problem.expectations)]
        for output, whole in enumerate(wholes):
            refuse_outside(f"'{whole.name}'", [whole.expr], in_outputs[output])
        for item in problem.definitions:
            refuse_outside(f"'{item.row.name}'", [item.row.expr], in_outputs[0])
    return owners


def _bounds(variable: Variable) -> list[Expression]:
    return [variable.lower, variable.upper]


def expressions_of(template: Template) -> Iterator[tuple[int, Expression]]:
    """Each with 0 for the outcome, k + 1 for the term of expectation k, and otherwise -1."""
    yield from enumerate([template.outcome, *template.terms])
    for row in template.rows:
        yield -1, row.expr
    for variable in template.variables:
        yield from ((-1, bound) for bound in _bounds(variable))


def _params_in(exprs: Iterable[Expression], params: dict[int, Any]) -> Iterator[int]:
    return (id(leaf) for leaf in leaves_in(exprs) if id(leaf) in params)


def _columns(
    group: list[Any],
    owners: dict[int, int],
    axes: Axes,
    scenario_labels: list[Any],
    position: dict[Any, int],
) -> Iterator[tuple[int, Column]]:
    """Each entry of one Param with its scenario, named without the scenario's index."""
    component = group[0].parent_component()
    name = component.local_name
    indices = [index_parts(param.index()) for param in group]
    users = [owners.get(id(param)) for param in group]
    own = [None if user is None else index_parts(scenario_labels[user]) for user in users]

    def named(scenario: int, param: Any, index: tuple[Any, ...]) -> tuple[int, Column]:
        return scenario, Column(param, name_of(((name, index or None),)), name)

    def label_in(index: tuple[Any, ...], offset: int) -> Any:
        return index[offset] if axes.width == 1 else index[offset : offset + axes.width]

    blocks = blocks_around(component)[:-1]
    scenarios = {user for user in users if user is not None}
    # The Param as a whole belongs to one scenario if a block around it does.
    by_block = [position.get(block.index()) for block in blocks]
    whole = next((s for s in by_block if s is not None and scenarios <= {s}), None)
    if whole is None and (len(scenarios) > 1 or not blocks):
        for offset in label_starts(indices, own):
            labels = [label_in(index, offset) for index in indices]
            if all(label in axes.position for label in labels):
                for param, index, label in zip(group, indices, labels, strict=True):
                    if label in position:
                        rest = index[:offset] + index[offset + axes.width :]
                        yield named(position[label], param, rest)
                return
        if len(scenarios) > 1:
            raise ModelError(
                f"No index of the uncertain Param '{component.name}' holds the scenarios' labels. "
                "Index it by the same labels as the outcomes."
            )
    if whole is None:
        whole = next(iter(scenarios), None)
    if whole is not None:
        yield from (named(whole, *pair) for pair in zip(group, indices, strict=True))


def _idle(column: Column) -> Column:
    domain = column.param.parent_component().domain
    param = Param(
        name=column.name, mutable=True, initialize=evaluate(column.param, {}), within=domain
    )
    param.construct()
    return column._replace(param=param)
