"""Declares a model from a function that builds one scenario from one row of data."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
from pyomo.common.modeling import unique_component_name
from pyomo.core.base import BooleanVar, ComponentUID, Constraint, Var
from pyomo.core.base.indexed_component_slice import IndexedComponent_slice

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DataError, ModelError, OptionError
from pyomo_dro.expressions.relations import differences_of
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.garbage import building_to_last
from pyomo_dro.scenarios.builder.additions import cannot_follow, carry_additions
from pyomo_dro.scenarios.builder.joining import (
    Place,
    active_entries,
    join,
    make_scenario,
    name_of,
    objective_of,
    place_of,
    places_of,
    without_logic,
)
from pyomo_dro.scenarios.builder.rows import (
    Path,
    column_name,
    component_name,
    is_complete_vector,
    is_number,
    items_of,
    lent_and_kept,
    read_rows,
    with_numbers,
)
from pyomo_dro.scenarios.builder.skeleton import Skeleton, skeleton_of
from pyomo_dro.scenarios.data.probabilities import check_sample_size, read_probabilities
from pyomo_dro.scenarios.data.sources import samples_and_probabilities
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.declare import (
    ByScenario,
    Components,
    Table,
    components,
    declare_expectation,
    entries,
)
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.problem import Expression, Model, Variable

# A scenario's row, which of its sides, and whether it is an equality.
Side = tuple[Place, int, bool]


def from_builder(
    build: Callable[[Any], Model],
    samples: Table | Iterable[object],
    first_stage: Components | None = None,
    *,
    probabilities: ByScenario | str | None = None,
    sample_size: float | None = None,
    expectations: Components | None = None,
    uncertain: str | Iterable[str] | None = None,
) -> Model:
    """Join `build(row)` for each row of `samples` into one declared model.

    `first_stage` names the variables that are chosen before the data is known. They keep their
    names in the result, and each scenario is the block `model.scenario[label]`. `expectations`
    names constraints that hold on average, not in each scenario. `uncertain` names the columns that
    a perturbation moves: by default, all that hold numbers.
    """
    if not callable(build):
        raise OptionError("Pass a function that builds one scenario's model from one row of data.")
    if first_stage is None:
        raise OptionError(
            "Name the variables that are chosen before the data is known, as in "
            "first_stage=['order']. If there are none, pass first_stage=[]."
        )
    check_sample_size(sample_size)
    recipe = Recipe(
        _Function(build),
        _names(first_stage),
        _names(expectations or []),
        None if uncertain is None else _names(uncertain),
    )
    samples, probabilities = samples_and_probabilities(samples, probabilities, paths_by_name=False)
    return recipe.assemble(samples, probabilities, sample_size)


def _names(given: Any) -> list[str]:
    if isinstance(given, IndexedComponent_slice):
        return [str(ComponentUID(given))]
    if hasattr(given, "ctype"):
        return [given.name]
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [str(given)]
    return [name for item in given for name in _names(item)]


@dataclass
class _Function:
    """Lets a lambda or a closure be cloned and pickled with its model."""

    call: Callable[[Any], Model]

    def __deepcopy__(self, memo: dict[int, Any]) -> _Function:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        from joblib import wrap_non_picklable_objects

        return _Function, (wrap_non_picklable_objects(self.call, keep_wrapper=False),)


@dataclass
class Recipe:
    """How a model was built: enough to build it again from other data."""

    function: _Function
    first_stage: list[str]
    expectations: list[str]
    uncertain: list[str] | None
    model: Model = None
    rows: Mapping[Any, Any] = field(default_factory=dict)  # by the scenario's label
    averaged: list[tuple[Any, Side]] = field(default_factory=list)  # each with the model's row
    own_rows: list[Any] = field(default_factory=list)  # the Constraints at the top that we wrote

    def build(self, row: Any) -> Model:
        return self.function.call(with_numbers(row, {}))  # a copy: the builder may change it

    def rebuild(self, samples: Any) -> Model:
        problem = describe(self.model)
        label, template = problem.labels.tolist()[0], problem.templates[0]
        block = self.model.scenario[label]
        fresh, _ = self.read_fresh(self.rows[label], label)
        if not fresh.matches(skeleton_of(block, template.rows, template.outcome)):
            raise cannot_follow(block.name)
        model = self.assemble(*samples_and_probabilities(samples, paths_by_name=False), None)
        carry_additions(problem, self.own_rows, model)
        return model

    def read_fresh(self, row: Any, label: Any) -> tuple[Skeleton, dict[Side, list[Expression]]]:
        """Build one scenario, and give its skeleton and its excess in each expectation."""
        scenario = without_logic(make_scenario(self.build, row, label), label)
        if self.expectations:
            scenario = scenario.clone()  # taking them out changes it
        terms = self.take_expectations([scenario])
        rows = active_entries(scenario, (Constraint,))
        return skeleton_of(scenario, rows, objective_of(scenario, label).expr), terms

    def assemble(self, samples: Any, probabilities: Any, sample_size: float | None) -> Model:
        with building_to_last():
            labels, rows = read_rows(samples)
            _check_rows(labels, rows, self.uncertain)
            weights = read_probabilities(None, probabilities, labels)
            rows, kept = lent_and_kept(samples, labels, rows)
            scenarios = list(self._make_scenarios(rows, labels.tolist()))
            copies: dict[Place, list[Variable]] = defaultdict(list)
            listed = _find(scenarios, self.first_stage, Var, "first_stage=")
            for scenario, variables in zip(scenarios, listed, strict=True):
                for place, variable in zip(places_of(variables, scenario), variables, strict=True):
                    copies[place].append(variable)
            terms = self.take_expectations(scenarios)
            unjoined = join(scenarios, labels, copies, weights, sample_size)
            model = unjoined.model
            averaged = [
                (_add_expectation(model, weights, side, own), side) for side, own in terms.items()
            ]
        record_of(model).source = replace(
            self,
            model=model,
            rows=kept,
            averaged=averaged,
            own_rows=[unjoined.links, *(row for row, _ in averaged)],
        )
        return model

    def _make_scenarios(self, rows: list[Any], labels: list[Any]) -> Iterator[Model]:
        """Models that are ours to take apart: copies, if the builder hands out ones it keeps."""
        trial = make_scenario(self.build, rows[0], labels[0])
        are_kept = False
        for row, label in zip(rows, labels, strict=True):
            scenario = make_scenario(self.function.call, row, label)
            are_kept |= scenario is trial
            yield without_logic(scenario.clone() if are_kept else scenario, label)

    def take_expectations(self, scenarios: list[Model]) -> dict[Side, list[Expression]]:
        """Deactivate the rows that hold on average, and give each scenario's excess in each."""
        terms: dict[Side, list[Expression]] = defaultdict(partial(list, [0.0] * len(scenarios)))
        listed = _find(scenarios, self.expectations, Constraint, "expectations=")
        for position, (scenario, rows) in enumerate(zip(scenarios, listed, strict=True)):
            for row in (row for row in rows if row.active):
                for side, (excess, is_equality) in enumerate(differences_of(row)):
                    terms[place_of(row, scenario), side, is_equality][position] = excess
                row.deactivate()
        return terms


def _find(scenarios: list[Model], names: list[str], ctype: type, what: str) -> list[list[Any]]:
    """The named entries of each scenario. One may be missing from some, but not from all."""
    found: list[list[Any]] = [[] for _ in scenarios]
    for name in names:
        failures = []
        for scenario, own in zip(scenarios, found, strict=True):
            direct = scenario.component(name)  # parsing a name is slow
            if direct is not None and direct.ctype is ctype and not direct.is_reference():
                own.append(direct)
                continue
            try:
                own += components(scenario, name if direct is None else direct, ctype, what)
            except OptionError as error:
                failures.append(error)
        if len(failures) == len(scenarios):
            known = ", ".join(item.name for item in scenarios[0].component_objects(ctype))
            raise OptionError(f"{failures[0]} The scenarios have: {known[:200] or 'none'}.")
    _check_binaries(scenarios, found)
    return [entries(own) for own in found]


def _check_binaries(scenarios: list[Model], found: list[list[Any]]) -> None:
    """Variables correspond by name, and a transformation may number a Boolean's binary."""
    places: dict[Place, Place] = {}
    for scenario, own in zip(scenarios, found, strict=True):
        for item in (item for item in own if item.ctype is BooleanVar):
            for boolean in item.values() if item.is_indexed() else (item,):
                place = place_of(boolean.get_associated_binary(), scenario)
                if place and places.setdefault(place_of(boolean, scenario), place) != place:
                    raise ModelError(
                        f"The binary of '{boolean.name}' has different names in different "
                        "scenarios. Return the model from the builder without transforming it."
                    )


def _add_expectation(model: Model, weights: Floats, side: Side, terms: list[Expression]) -> Any:
    place, _, is_equality = side
    mean = weighted_sum(weights, terms)
    if not getattr(mean, "is_potentially_variable", bool)():
        raise ModelError(f"Expectation '{name_of(place)}' holds no variable. Remove it.")
    row = Constraint(expr=mean == 0 if is_equality else mean <= 0)
    model.add_component(unique_component_name(model, name_of(place)), row)
    declare_expectation(model, row, term=terms)
    return row


def _check_rows(labels: pd.Index, rows: list[Any], uncertain: list[str] | None) -> None:
    """Infinite numbers pass: as a bound they are valid, and elsewhere the model is refused."""
    known: dict[Path, None] = {}
    for label, row in zip(labels.tolist(), rows, strict=True):
        if uncertain is None and is_complete_vector(row):
            continue
        for path, item in items_of(row):
            if item is pd.NA or (is_number(item) and math.isnan(item)):
                raise DataError(
                    f"Sample {label!r} of '{column_name(path)}' is missing. Fill it in, or drop "
                    "that row or column."
                )
            if is_number(item):
                known[path] = None
    names = [name(path) for path in known for name in (column_name, component_name)]
    for name in uncertain or []:
        if name not in names:
            raise OptionError(
                f"uncertain= has {name!r}, which is not a column of numbers. The samples have: "
                f"{', '.join(dict.fromkeys(names))[:200] or 'none'}."
            )
