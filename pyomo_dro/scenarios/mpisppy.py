"""Reads the scenarios of an mpi-sppy `scenario_creator`, from the attributes that it sets."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pandas as pd
from pyomo.common.gc_manager import PauseGC

from pyomo_dro.errors import DataError, ModelError, OptionError, UnsupportedError
from pyomo_dro.scenarios.joining import Place, join, make_scenarios, place_of
from pyomo_dro.scenarios.probabilities import check_sample_size, read_probabilities
from pyomo_dro.scenarios.problem import Model, Variable


def from_mpisppy(
    scenario_creator: Callable[..., Model],
    names: Iterable[str],
    /,
    *,
    sample_size: float | None = None,
    **creator_kwargs: Any,
) -> Model:
    """Join `scenario_creator(name, **creator_kwargs)` for each name into one declared model.

    The root node's variables become the first stage, under their own names, and each scenario is
    the block `model.scenario[name]`. `sample_size` is the number of observations behind unequal
    probabilities.
    """
    if not callable(scenario_creator) or isinstance(names, str) or not isinstance(names, Iterable):
        raise OptionError("Pass the scenario_creator function, and then a list of scenario names.")
    check_sample_size(sample_size)
    labels = pd.Index(list(names), tupleize_cols=False)
    if labels.empty or not labels.is_unique:
        raise DataError("Name at least one scenario, and each only once.")
    keys = labels.tolist()
    with PauseGC():
        scenarios = []
        copies: dict[Place, list[Variable]] = {}
        made = make_scenarios(partial(scenario_creator, **creator_kwargs), keys, labels)
        for scenario, name in zip(made, keys, strict=True):
            variables = _first_stage(scenario, name)
            scenarios.append(scenario)
            if len(scenarios) == 1:
                places = [place_of(variable, scenario) for variable in variables]
            if len(variables) != len(places):
                raise ModelError(
                    f"Scenario {name!r} has {len(variables)} first-stage variables, but "
                    f"{keys[0]!r} has {len(places)}. List the same ones at each root node."
                )
            # As in mpi-sppy, the scenarios' variables correspond by position.
            for place, variable in zip(places, variables, strict=True):
                copies.setdefault(place, []).append(variable)
        probabilities = read_probabilities(None, _probabilities(scenarios, keys), labels)
        return join(scenarios, labels, copies, probabilities, sample_size)


def _first_stage(scenario: Model, name: str) -> list[Variable]:
    nodes = getattr(scenario, "_mpisppy_node_list", None)
    if not nodes:
        raise ModelError(
            f"Scenario {name!r} has no _mpisppy_node_list. Call sputils.attach_root_node in the "
            "scenario_creator, or use dro.from_builder."
        )
    if len(nodes) > 1:
        raise UnsupportedError(
            f"Scenario {name!r} has {len(nodes) + 1} stages, and only two are supported. Keep the "
            "root node alone, if all later decisions may see the whole scenario."
        )
    surrogates = set(map(id, getattr(nodes[0], "surrogate_vardatas", ())))
    listed = [*nodes[0].nonant_vardata_list, *getattr(nodes[0], "nonant_ef_suppl_vardata_list", ())]
    return [variable for variable in listed if id(variable) not in surrogates]


def _probabilities(scenarios: list[Model], names: list[str]) -> list[Any] | None:
    given = [getattr(scenario, "_mpisppy_probability", None) for scenario in scenarios]
    uniform = [item is None or (isinstance(item, str) and item == "uniform") for item in given]
    if all(uniform):
        return None
    if any(uniform):
        raise DataError(
            f"Scenario {names[uniform.index(True)]!r} has no number in _mpisppy_probability, but "
            f"{names[uniform.index(False)]!r} has. Give one to all scenarios, or to none."
        )
    return given
