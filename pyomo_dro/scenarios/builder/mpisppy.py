"""Reads the scenarios of an mpi-sppy `scenario_creator`, from the attributes that it sets."""

from __future__ import annotations

import gc
import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import pandas as pd
from pyomo.core import value

from pyomo_dro.errors import DataError, ModelError, OptionError
from pyomo_dro.garbage import building_to_last
from pyomo_dro.scenarios.builder.joining import Place, join, make_scenario, place_of, without_logic
from pyomo_dro.scenarios.data.probabilities import check_sample_size, read_probabilities
from pyomo_dro.scenarios.multistage.from_files import declare_tree, tree_nodes
from pyomo_dro.scenarios.problem import Model, Variable


def from_mpisppy(
    scenario_creator: Callable[..., Model],
    names: Iterable[str],
    /,
    *,
    sample_size: float | None = None,
    scenario_creator_kwargs: Mapping[str, Any] | None = None,
    **creator_kwargs: Any,
) -> Model:
    """Join `scenario_creator(name, **creator_kwargs)` for each name into one declared model.

    The root node's variables become the first stage, under their own names, and each scenario is
    the block `model.scenario[name]`. `sample_size` is the number of observations behind unequal
    probabilities. The creator's keywords may also come in `scenario_creator_kwargs`, as in
    mpi-sppy. It is called once for each name, in order. Later nodes that scenarios share make a
    multistage model.
    """
    if not callable(scenario_creator) or isinstance(names, str) or not isinstance(names, Iterable):
        raise OptionError("Pass the scenario_creator function, and then a list of scenario names.")
    check_sample_size(sample_size)
    labels = pd.Index(list(names), tupleize_cols=False)
    if labels.empty or not labels.is_unique:
        raise DataError("Name at least one scenario, and each only once.")
    keys = labels.tolist()
    create = partial(scenario_creator, **{**(scenario_creator_kwargs or {}), **creator_kwargs})
    with building_to_last():
        scenarios = _make_scenarios(create, keys)
        is_tree = _has_later_stages(scenarios, keys)
        probabilities = read_probabilities(None, _probabilities(scenarios, keys), labels)
        joined = join(scenarios, labels, _copies(scenarios, keys), probabilities, sample_size)
        if not is_tree:
            return joined.model
        nodes, parents = tree_nodes(scenarios, keys, _listed)
        shared = {id(copy): variable for copy, variable in joined.copies}
        joined.join()
        firsts = [shared[id(group[0])] for group in nodes[0].copies]
        return declare_tree(joined.model, nodes, parents, firsts, joined.links)


def creator_keywords(
    module: Mapping[str, Any], count: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The creator's keywords for `count` scenarios, from the globals of an mpi-sppy module.

    Options that the module's `inparser_adder` defines go through its `kw_creator`, with their
    defaults. Any other goes to the creator as it is.
    """
    takes = inspect.signature(module["scenario_creator"]).parameters
    keywords = {"num_scens": count} if "num_scens" in takes else {}
    if "kw_creator" not in module:
        return keywords | dict(options)
    try:
        from mpisppy.utils.config import Config  # type: ignore[import-untyped]
    except ImportError:
        raise ModelError("The module's kw_creator needs mpi-sppy's Config. Install it.") from None
    config = Config()
    if "inparser_adder" in module:
        module["inparser_adder"](config)
    config.quick_assign("num_scens", int, count)
    rest = {}
    for name, given in options.items():
        if name not in config:
            rest[name] = given
            continue
        try:
            config[name] = given
        except ValueError:
            raise OptionError(f"The module's option {name!r} cannot be {given!r}.") from None
    return keywords | module["kw_creator"](config) | rest


def _make_scenarios(create: Callable[[str], Model], names: list[str]) -> list[Model]:
    """Models that are ours to take apart: copies, if the creator keeps its own.

    A creator may draw random numbers, so it cannot be asked twice. It keeps its models if the
    first outlives our hold on it. With collection paused, that is in the youngest generation.
    """
    made = make_scenario(create, names[0], names[0])
    scenarios, original = [made.clone()], weakref.ref(made)
    del made
    gc.collect(0)
    are_kept = original() is not None
    for name in names[1:]:
        made = make_scenario(create, name, name)
        scenarios.append(made.clone() if are_kept else made)
    return list(map(without_logic, scenarios, names))


def _has_later_stages(scenarios: list[Model], names: list[str]) -> bool:
    """A later node that serves one scenario, or holds no variable, is no stage of its own."""
    users: Counter[str] = Counter()
    for scenario, name in zip(scenarios, names, strict=True):
        nodes = getattr(scenario, "_mpisppy_node_list", None)
        if not nodes:
            raise ModelError(
                f"Scenario {name!r} has no _mpisppy_node_list. Call sputils.attach_root_node in "
                "the scenario_creator, or use dro.from_builder."
            )
        users.update({node.name for node in nodes[1:] if _listed(node)})
    return max(users.values(), default=0) > 1


def _listed(node: Any) -> list[Variable]:
    return [*node.nonant_vardata_list, *getattr(node, "nonant_ef_suppl_vardata_list", ())]


def _copies(scenarios: list[Model], names: list[str]) -> dict[Place, list[Variable]]:
    """As in mpi-sppy, the root nodes' variables correspond by position, and surrogates are free."""
    count = len(_listed(scenarios[0]._mpisppy_node_list[0]))
    places: dict[int, Place] = {}
    copies: dict[Place, list[Variable]] = {}
    for scenario, name in zip(scenarios, names, strict=True):
        root = scenario._mpisppy_node_list[0]
        variables = _listed(root)
        if len(variables) != count:
            raise ModelError(
                f"Scenario {name!r} has {len(variables)} first-stage variables, but "
                f"{names[0]!r} has {count}. List the same ones at each root node."
            )
        surrogates = set(map(id, getattr(root, "surrogate_vardatas", ())))
        for position, variable in enumerate(variables):
            if id(variable) not in surrogates:
                if position not in places:
                    places[position] = place_of(variable, scenario)
                copies.setdefault(places[position], []).append(variable)
    return copies


def _probabilities(scenarios: list[Model], names: list[str]) -> list[float] | None:
    """Divided by their sum, as in mpi-sppy, since the names may be some of a larger set."""
    given = [getattr(scenario, "_mpisppy_probability", None) for scenario in scenarios]
    uniform = [item is None or (isinstance(item, str) and item == "uniform") for item in given]
    if all(uniform):
        return None
    if any(uniform):
        raise DataError(
            f"Scenario {names[uniform.index(True)]!r} has no number in _mpisppy_probability, but "
            f"{names[uniform.index(False)]!r} has. Give one to all scenarios, or to none."
        )
    try:
        numbers = [float(value(item)) for item in given]
    except (TypeError, ValueError):
        raise DataError("_mpisppy_probability must be a number, or 'uniform'.") from None
    total = sum(numbers)
    if not 0 < total < math.inf:
        raise DataError(f"_mpisppy_probability sums to {total} over these scenarios. Correct it.")
    return [number / total for number in numbers]
