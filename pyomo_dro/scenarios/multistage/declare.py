"""`declare_stages`: the time-indexed model as a multistage problem."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import pandas as pd
from pyomo.core.base import Param, Var
from pyomo.core.base.set import SetData

from pyomo_dro.errors import OptionError
from pyomo_dro.options import whole_number
from pyomo_dro.scenarios.data.lost_data import note_data
from pyomo_dro.scenarios.data.probabilities import check_sample_size, read_probabilities, storable
from pyomo_dro.scenarios.data.samples import read_table
from pyomo_dro.scenarios.data.sources import samples_and_probabilities
from pyomo_dro.scenarios.declare import components, entries, open_record
from pyomo_dro.scenarios.multistage.placement import FIRST, Placement
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.scenarios.stages import TimeIndexed

StageRule = Callable[[Any], Hashable | None] | Mapping[Any, Any]


def declare_stages(
    model: Model,
    stages: Iterable[Hashable],
    samples: Any,
    *,
    ahead: Any = None,
    stage_of: StageRule | None = None,
    regimes: int | None = None,
    probabilities: Any = None,
    sample_size: float | None = None,
) -> Model:
    """Declare that the model covers a horizon whose data arrives by stages. Returns the model.

    `stages` is the Set, or a list, of the stages in order. `samples` maps each uncertain Param's
    name to a table with a row for each path. A variable or a Param entry belongs to the stage in
    its index, or in its Block's. Variables with no stage are chosen first, those in `ahead` just
    before their stage's data is seen, and all others just after.

    `stage_of` covers other layouts. It is a function from a Var's or a Param's entry to its stage,
    or None for no stage. Or it is a mapping, from finer periods to their stages, and from names of
    components to a stage, None or such a function.

    Stages are drawn independently from the rows, unless `regimes` asks for a Markov chain with
    that many states, fitted to the rows.
    """
    record = open_record(model)
    if isinstance(stages, str) or not isinstance(stages, Iterable):
        raise OptionError("stages= must be a Set, or a list of the stages' labels in order.")
    if isinstance(stages, set | frozenset) or not getattr(stages, "isordered", lambda: True)():
        raise OptionError("stages= has no order. Pass an ordered Set, or a list.")
    stages = stages if isinstance(stages, SetData) else list(stages)
    labels = list(stages)
    if not labels or len(set(labels)) < len(labels):
        raise OptionError("stages= must name at least one stage, and each only once.")
    if regimes is not None:
        whole_number(regimes, "regimes", 1)
    check_sample_size(sample_size)
    samples, probabilities = samples_and_probabilities(samples, probabilities)
    declaration = TimeIndexed(stages, samples, components(model, ahead, Var, "ahead="))
    rules = _rules(model, stage_of, declaration)
    table = read_table(model, with_known_data(model, declaration, samples))
    params = [column.param for column in table.columns]
    if callable(stage_of):
        rules = [(entry, stage_of) for entry in (*model.component_data_objects(Var), *params)]
    position = {label: k for k, label in enumerate(labels)} | {None: FIRST}
    declaration.placed = [(entry, _position(entry, rule, position)) for entry, rule in rules]
    declaration.probabilities = storable(model, probabilities, table.labels)
    read_probabilities(model, declaration.probabilities, table.labels)
    declaration.regimes, declaration.sample_size = int(regimes or 1), sample_size
    record.expectations, record.expectation_names = [], set()
    record.declaration, record.source = declaration, None
    note_data(model, record, params)
    return model


def _rules(model: Model, stage_of: Any, declaration: TimeIndexed) -> list[tuple[Any, Any]]:
    """The entries that a mapping names, each with its rule. Its other keys are finer periods."""
    if stage_of is None or callable(stage_of):
        return []
    if not isinstance(stage_of, Mapping | pd.Series):
        raise OptionError("stage_of= must be a function of a Var's or Param's entry, or a mapping.")
    named = {item.name: item for item in model.component_objects((Var, Param))}
    rules = []
    for key, rule in stage_of.items():
        component = key if hasattr(key, "ctype") else named.get(key)
        if component is not None:
            rules += [(entry, rule) for entry in entries([component])]
        elif isinstance(rule, Hashable) and rule in list(declaration.stages):
            declaration.periods[key] = rule
        else:
            raise OptionError(
                f"stage_of= maps {key!r} to {rule!r}. Map the name of a Var or Param, or map a "
                "period to one of the stages."
            )
    return rules


def _position(entry: Any, rule: Any, position: dict[Any, int]) -> int:
    try:
        label = rule(entry) if callable(rule) else rule
    except (TypeError, IndexError, KeyError, AttributeError) as error:
        raise OptionError(
            f"stage_of= fails on '{entry.name}'. It is given each entry of a Var or Param, as in "
            "lambda entry: entry.index() // 24, and returns None for one with no stage."
        ) from error
    if not isinstance(label, Hashable) or label not in position:
        raise OptionError(f"stage_of= gives {label!r} for '{entry.name}', which is not a stage.")
    return position[label]


def with_known_data(model: Model, declaration: TimeIndexed, samples: Any) -> Any:
    """A table may leave out the first stage's columns, which then keep the model's values."""
    if not isinstance(samples, Mapping):
        return samples
    filled, placement = dict(samples), Placement(model, declaration)
    for key, table in samples.items():
        param = model.component(key) if isinstance(key, str) else key
        if isinstance(table, pd.DataFrame) and getattr(param, "ctype", None) is Param:
            indices = set(param.index_set()) if param.is_indexed() and param.mutable else set()
            if set(table.columns) < indices:
                missing = [param[index] for index in indices - set(table.columns)]
                if all(placement.stage(entry) == 0 for entry in missing):
                    filled[key] = table = table.copy()
                    for entry in missing:
                        table[entry.index()] = entry(exception=False)
    return filled
