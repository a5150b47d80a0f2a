"""Joins models of one scenario each into one declared model that writes them all out.

Each becomes a block of `model.scenario`. Its first-stage variables stay there as copies, tied by
`model.non_anticipativity` to shared variables that carry the same names at the top.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import groupby, repeat
from typing import Any, TypeAlias

import pandas as pd
from pyomo.common.modeling import unique_component_name
from pyomo.common.numeric_types import native_types
from pyomo.core import base
from pyomo.core.base.block import BlockData
from pyomo.gdp import Disjunct, Disjunction, GDP_Error

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DROError, ModelError
from pyomo_dro.expressions.private import (
    components_by_kind,
    given_state,
    have_one_state,
    stored_index,
)
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.labels import index_parts
from pyomo_dro.scenarios.builder.unjoined import Unjoined
from pyomo_dro.scenarios.declaration import Scenarios, record_of
from pyomo_dro.scenarios.declare import declare_scenarios
from pyomo_dro.scenarios.problem import Expression, Model, Variable

# Where a component sits in its scenario: (name, index) for each block around it, then for itself.
Place: TypeAlias = tuple[tuple[str, Hashable], ...]

SIDES = ("lower", "upper")
_RESERVED = ("scenarios", "scenario", "outcome")


def place_of(entry: Any, root: Any) -> Place:
    steps = []
    while entry is not root and entry is not None:
        component = entry.parent_component()
        steps.append((component.local_name, entry.index()))
        entry = component.parent_block()
    return tuple(reversed(steps))


def places_of(entries: list[Any], root: Any) -> list[Place]:
    """Quicker than `place_of` where entries of one component follow each other."""
    places: list[Place] = []
    for _, run in groupby(entries, lambda entry: id(entry.parent_component())):
        first, *others = run
        places.append(place := place_of(first, root))
        blocks, (name, _) = place[:-1], place[-1]
        places += [(*blocks, (name, index)) for index in map(stored_index, others)]
    return places


def at_place(root: Any, place: Place) -> Any:
    """None if there is nothing."""
    for name, index in place:
        component = root.component(name)
        if component is None or index not in component:
            return None
        root = component[index]
    return root


def name_of(place: Place) -> str:
    def step(name: str, index: Hashable) -> str:
        return name if index is None else f"{name}[{','.join(map(str, index_parts(index)))}]"

    return ".".join(step(*item) for item in place)


def make_scenario(make: Callable[[Any], Model], argument: Any, label: Any) -> Model:
    try:
        scenario = make(argument)
    except Exception as error:
        if not isinstance(error, DROError):
            error.add_note(f"This came up while building scenario {label!r}.")
        raise
    if not isinstance(scenario, BlockData) or not scenario.is_constructed():
        raise ModelError(
            f"The function gave {type(scenario).__name__} for scenario {label!r}. It must return a "
            "ConcreteModel; for an AbstractModel, return create_instance(...)."
        )
    return scenario


def without_logic(scenario: Model, label: Any) -> Model:
    """The scenario, or a copy with its disjunctions and logical constraints as big-M rows.

    The scenario holds its own numbers, so each M is right for it.
    """
    logic = (Disjunct, Disjunction, base.LogicalConstraint)
    if not active_entries(scenario, logic):
        return scenario
    import pyomo.environ  # noqa: F401  # registers the transformation

    scenario = scenario.clone()
    # Pyomo would number the Booleans' binaries, and not alike in scenarios that differ.
    for boolean in list(scenario.component_objects(base.BooleanVar, descend_into=base.Block)):
        if all(entry.get_associated_binary() is None for entry in boolean.values()):
            block = boolean.parent_block()
            binary = base.Var(boolean.index_set(), within=base.Binary, dense=False)
            name = unique_component_name(block, f"{boolean.local_name}_binary")
            block.add_component(name, binary)
            for index, entry in boolean.items():
                entry.associate_binary_var(binary[index])
                if entry.fixed:
                    binary[index].fix(int(entry.value))
    try:
        base.TransformationFactory("gdp.bigm").apply_to(scenario)
    except GDP_Error as error:
        raise ModelError(
            f"gdp.bigm cannot transform scenario {label!r}. Bound every variable in a Disjunct, "
            "put every Disjunct in a Disjunction, or apply a GDP transformation in the function."
        ) from error
    return scenario


def active_entries(block: Any, kinds: tuple[type, ...]) -> list[Any]:
    """As `component_data_objects`, whose fixed cost is a fifth of building a small scenario."""
    if components_by_kind(block, base.Block):
        return list(block.component_data_objects(kinds, active=True))
    found: dict[int, Any] = {}
    for kind in kinds:
        for component in components_by_kind(block, kind):
            found |= {id(entry): entry for entry in component.values() if entry.active}
    return list(found.values())


def objective_of(scenario: Any, label: Any) -> Any:
    objectives = active_entries(scenario, (base.Objective,))
    if len(objectives) != 1:
        raise ModelError(
            f"Scenario {label!r} has {len(objectives)} active objectives. Give it exactly one, "
            "with the costs of both stages."
        )
    return objectives[0]


def join(
    scenarios: list[Model],
    labels: pd.Index,
    copies: dict[Place, list[Variable]],
    probabilities: Floats,
    sample_size: float | None,
) -> Unjoined:
    """The declared model, with the rest of the joining put off until it is looked at."""
    keys = labels.tolist()
    objectives = [objective_of(*pair) for pair in zip(scenarios, keys, strict=True)]
    for objective, label in zip(objectives, keys, strict=True):
        if objective.sense != objectives[0].sense:
            raise ModelError(
                f"One of the scenarios {keys[0]!r} and {label!r} minimises, and the other "
                "maximises. Give all the same sense."
            )
    model = base.ConcreteModel(scenarios[0].local_name)
    model.scenarios = base.Set(initialize=keys)
    model.scenario = base.Block(model.scenarios, dense=False)
    model.outcome = base.Expression(model.scenarios)
    for label, objective in zip(keys, objectives, strict=True):
        model.outcome[label] = objective.expr
    pairs: list[tuple[Variable, Variable]] = []
    for place, group in copies.items():
        shared = _add_shared(model, place, group)
        pairs += zip(group, repeat(shared))
    decisions = list(model.component_data_objects(base.Var))
    links = base.ConstraintList()
    model.add_component(unique_component_name(model, "non_anticipativity"), links)
    mean = base.Objective(
        expr=weighted_sum(probabilities, list(model.outcome.values())), sense=objectives[0].sense
    )
    model.add_component(unique_component_name(model, "objective"), mean)
    declare_scenarios(
        model,
        outcome=model.outcome,
        probabilities=probabilities,
        first_stage=decisions,
        sample_size=sample_size,
    )
    declaration = record_of(model).declaration
    assert isinstance(declaration, Scenarios)
    unjoined = Unjoined(model, declaration, mean, links, scenarios, objectives, decisions, pairs)
    unjoined.postpone()
    return unjoined


def is_joined(model: Model) -> bool:
    """Whether `join` made the model. Asking does not make it join."""
    return record_of(model).unjoined is not None or (
        hasattr(model, "non_anticipativity") and all(hasattr(model, name) for name in _RESERVED)
    )


def _add_shared(model: Model, place: Place, copies: list[Variable]) -> Variable:
    if place[0][0] in _RESERVED:
        raise ModelError(
            f"The joined model needs the name '{place[0][0]}' for itself. Rename that component."
        )
    entry, first = model, copies[0]
    for depth, (name, index) in enumerate(place, 1):
        if entry.component(name) is None:
            kind = base.Block if depth < len(place) else base.Var
            options = {"units": first.get_units()} if kind is base.Var else {}
            indices = [] if index is None else [base.Set(dimen=None)]
            entry.add_component(name, kind(*indices, **options))
        component = entry.component(name)
        if index is not None and index not in component.index_set():
            component.index_set().add(index)
        entry = component[index]
    # What only some scenarios ask for stays with their copies.
    copies = [first] if have_one_state(copies) else copies
    copies = list({tuple(map(id, given_state(copy))): copy for copy in copies}.values())
    if all(copy.domain is first.domain for copy in copies):
        entry.domain = first.domain
    entry.bounds = [_common([getattr(copy, side) for copy in copies]) for side in SIDES]
    entry.set_value(first.value, skip_validation=True)
    return entry


def _common(bounds: list[Expression]) -> float | None:
    """The bound that all copies have, unless it holds a Param, which may change."""
    is_common = all(bound.__class__ in native_types and bound == bounds[0] for bound in bounds)
    return bounds[0] if is_common else None
