"""`declare_chance`, and how its constraints are found among a problem's rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

from pyomo.core.base import Block, Constraint

from pyomo_dro.errors import ModelError, OptionError, UnsupportedError
from pyomo_dro.labels import index_parts, label_starts
from pyomo_dro.options import number_within
from pyomo_dro.scenarios.builder.joining import Place, name_of, place_of
from pyomo_dro.scenarios.contents import blocks_around
from pyomo_dro.scenarios.declaration import Samples, Scenarios
from pyomo_dro.scenarios.declare import Components, components, open_record
from pyomo_dro.scenarios.problem import Chance, Model, Problem

EVERY = ...  # as an index in a place: all the entries of that component


def declare_chance(
    model: Model,
    constraint: Components,
    probability: float = 0.95,
    *,
    each: bool = False,
    confidence: float | None = None,
    method: Literal["exact", "cvar"] = "exact",
    name: str | None = None,
) -> Model:
    """Declare that a constraint need only hold with this `probability`. Returns the model.

    Write the constraint as if it had to hold in every scenario, with no binary and no big M. All
    its entries, or all those of a list of constraints, must hold together. With `each`, every entry
    is a chance constraint of its own. In a model from `from_builder` or `from_mpisppy`, give the
    name that the constraint has in one scenario.

    With `confidence`, the decision meets the probability under the distribution that the samples
    came from, with that confidence. `method="cvar"` solves a safe convex approximation, which needs
    no binaries and no bounds. `name` is the key in `reliability`, by default the constraint's own
    name. Declaring a constraint again replaces its earlier declaration.
    """
    record = open_record(model)
    if record.declaration is None:
        raise ModelError("Call dro.declare_scenarios or dro.declare_samples first.")
    if not isinstance(record.declaration, Samples | Scenarios):
        raise UnsupportedError(
            "A multistage model cannot have chance constraints. Price each violation in the "
            "objective."
        )
    probability = number_within(probability, "probability", 1e-6, 1)
    if confidence is not None:
        confidence = number_within(confidence, "confidence", 0.5, 1, below=True)
        if probability == 1:
            raise OptionError("No samples can show a probability of 1. Lower probability=.")
    if method not in ("exact", "cvar"):
        raise OptionError(f"method must be 'exact' or 'cvar', not {method!r}.")
    if each not in (True, False):
        raise OptionError(f"each must be True or False, not {each!r}.")
    places = list(dict.fromkeys(_places(model, constraint, record.declaration)))
    if not places:
        raise OptionError("Name at least one constraint, as in dro.declare_chance(m, m.served).")
    names = list(dict.fromkeys(place[-1][0] for place in places))
    is_entry = len(places) == 1 and places[0][-1][1] is not EVERY
    own = name_of(places[0][-1:]) if is_entry else ", ".join(names)
    declared = ChanceDeclaration(name or own, places, probability, each, confidence, method)
    kept = [item for item in record.reformulations if getattr(item, "places", None) != places]
    others = [item for item in kept if isinstance(item, ChanceDeclaration)]
    taken = {id(row) for item in others for row in item.rows(model)}
    for row in (row for row in declared.rows(model) if id(row) in taken):
        raise ModelError(
            f"'{row.name}' is already in another chance constraint. To require both, write the "
            "constraint a second time under another name."
        )
    if any(item.name == declared.name for item in others):
        raise OptionError(f"A chance constraint is already called '{declared.name}'. Pass name=.")
    record.reformulations = [*kept, declared]
    return model


def _places(model: Model, given: Any, declaration: Samples | Scenarios) -> Iterator[Place]:
    """Names outlast a builder's model, which is built anew for other samples."""
    blocks: Any = model.component("scenario") if isinstance(declaration, Scenarios) else None
    is_joined = isinstance(blocks, Block) and blocks.is_indexed()
    for item in given if isinstance(given, list | tuple) else [given]:
        found = []
        if is_joined and isinstance(item, str):
            found = [
                x for block in blocks.values() if (x := block.find_component(item)) is not None
            ]
        for component in components(model, found or item, Constraint, "The constraint"):
            place = list(_place_of_whole(component, model))
            if is_joined and place[0][0] == "scenario":
                place[0] = ("scenario", EVERY)
            yield tuple(place)


def _place_of_whole(component: Any, model: Model) -> Place:
    if component.parent_component() is not component:
        return place_of(component, model)
    return (*place_of(component.parent_block(), model), (component.local_name, EVERY))


@dataclass
class ChanceDeclaration:
    """A `Reformulation` that marks rows. They stay in their scenarios until a solver takes over."""

    name: str
    places: list[Place]
    probability: float
    each: bool
    confidence: float | None
    method: str

    def rows(self, model: Model) -> list[Any]:
        found = []
        for place in self.places:
            items = [model]
            for name, index in place:
                parts = [part for item in items if (part := item.component(name)) is not None]
                items = [
                    entry
                    for part in parts
                    for entry in (part.values() if index is EVERY else _entry(part, index))
                ]
            found += items
        return found

    def apply(self, problem: Problem) -> Problem:
        rows = self.rows(problem.model)
        if not rows or any(row.ctype is not Constraint for row in rows):
            raise ModelError(
                f"The chance constraint '{self.name}' has been deleted, or has no entries. "
                "Deactivate it instead, or declare a model without it."
            )
        own = {id(row): row for row in rows}
        outside = [item.source for item in problem.expectations] + problem.nominal
        for row in (row for row in outside if id(row) in own):
            raise ModelError(
                f"'{row.name}' is a chance constraint, so it cannot also be an expectation or tie "
                "scenarios together. Write it for one scenario at a time."
            )
        for row in (row for row in problem.rows if id(row) in own and problem.written_out):
            raise ModelError(
                f"The chance constraint '{row.name}' belongs to no one scenario. Index it by the "
                "scenarios' labels, or put it in their blocks."
            )
        # A transformation deactivates rows that the problem still has.
        stated = {id(row) for template in problem.templates for row in template.rows}
        stated.update(map(id, problem.rows))
        for row in (row for row in rows if id(row) not in stated and _is_in_disjunct(row)):
            raise ModelError(
                f"The chance constraint '{row.name}' is inside a Disjunct. State it outside."
            )
        entry_of = _entry_names(problem, [row for row in rows if id(row) in stated])
        groups: dict[str, dict[int, str]] = defaultdict(dict)
        for key, entry in entry_of.items():
            groups[entry if self.each else self.name][key] = entry
        result = copy(problem)  # unlike `replace`, this keeps the terms that were read
        result.chances = [
            *problem.chances,
            *(
                Chance(name, self.probability, self.confidence, self.method, entries)
                for name, entries in groups.items()
            ),
        ]
        return result


def _is_in_disjunct(row: Any) -> bool:
    return any(block.ctype.__name__ == "Disjunct" for block in blocks_around(row))


def _entry(component: Any, index: Any) -> list[Any]:
    return [component[index]] if index in component else []


def _entry_names(problem: Problem, rows: list[Any]) -> dict[int, str]:
    """By the id of each row, its name without its scenario's label: "served[fish]"."""
    places = {id(row): place_of(row, problem.model) for row in rows}
    if not problem.written_out:
        return {key: name_of(place) for key, place in places.items()}
    labels = problem.labels.tolist()
    by_component = defaultdict(list)
    for template in problem.templates:
        label = index_parts(labels[template.members[0]])
        for key in filter(places.__contains__, map(id, template.rows)):
            by_component[tuple(name for name, _ in places[key])].append((key, label))
    names = {}
    for group in by_component.values():
        spots = (
            (step, start)
            for step in range(len(places[group[0][0]]))
            for start in label_starts(
                [index_parts(places[k][step][1]) for k, _ in group], [s for _, s in group]
            )
        )
        spot = next(spots, None)
        for key, label in group:
            place = list(places[key])
            if spot is not None:
                step, start = spot
                index = index_parts(place[step][1])
                rest = index[:start] + index[start + len(label) :]
                is_block = step < len(place) - 1
                place[step : step + 1] = (
                    [] if is_block and not rest else [(place[step][0], rest or None)]
                )
            names[key] = name_of(tuple(place))
    return names
