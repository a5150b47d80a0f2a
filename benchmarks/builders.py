"""Declaring and solving from a builder or an mpi-sppy creator, beside that function's own calls.

The target is against a plain loop that keeps no model, on rows that are ready. The calls take
longer where the models are kept, as any extensive form must keep them, and that is shown too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import pyomo.environ as pyo
from pyomo.common.gc_manager import PauseGC

from benchmarks import routes
from benchmarks.comparison import Case
from benchmarks.instances import Network, Newsvendor
from benchmarks.targets import KL
from benchmarks.timing import Answer, Side

SCENARIOS, MOST_RATIO = 1000, 1.5
_repeated = partial(replace, repeat_seconds=2.0)


def _call_each(given: tuple[Callable[[Any], Any], Iterable[Any]]) -> Answer:
    function, arguments = given
    for argument in arguments:
        function(argument)
    return Answer()


def _keep_each(given: tuple[Callable[[Any], Any], Iterable[Any]]) -> Answer:
    list(map(*given))
    return Answer()


def _builder_and_rows(instance: Any) -> tuple[Callable[[Any], Any], list[Any]]:
    return routes.builder_of(instance), [row for _, row in instance.data.iterrows()]


def _creator_and_names(instance: Any) -> tuple[Callable[[Any], Any], list[str]]:
    return routes.creator_of(instance), list(map(str, range(len(instance.data))))


def _joined_by_hand(instance: Any) -> Answer:
    (name,), samples = instance.first_stage, instance.data.to_numpy().tolist()
    with PauseGC():
        m, outcomes = pyo.ConcreteModel(), []
        m.links = pyo.ConstraintList()
        for k, sample in enumerate(samples):
            m.add_component(f"scenario{k}", block := instance.scenario(sample))
            (objective,) = block.component_data_objects(pyo.Objective)
            objective.deactivate()
            outcomes.append(objective.expr)
            for index, copy in block.component(name).items() if k else ():
                m.links.add(copy == m.scenario0.component(name)[index])
        m.mean = pyo.Objective(expr=sum(outcomes) / len(outcomes), sense=objective.sense)
        return routes.plainly_solved(m, "highs")


JOINED_BY_HAND = Side("the builder's plain average in HiGHS", _joined_by_hand, baseline=True)

BUILDERS = {
    "builders": [
        Case(
            f"{route}-{name}-{SCENARIOS}",
            partial(kind, SCENARIOS),
            _repeated(routes.solved(KL, build=declare)),
            [_repeated(Side(f"the {route}'s own calls", _call_each, calls, baseline=True))],
            target=1 / MOST_RATIO,
            judge=routes.worst_case_under(KL),
            others=[_repeated(Side("with the models kept", _keep_each, calls, baseline=True))],
        )
        for name, kind in (
            ("newsvendor", partial(Newsvendor, items=5)),
            ("newsvendor-of-20", Newsvendor),
            ("network", Network),
            ("network-of-10-by-30", partial(Network, depots=10, shops=30)),
        )
        for route, declare, calls in (
            ("builder", routes.from_builder, _builder_and_rows),
            ("creator", routes.from_mpisppy, _creator_and_names),
        )
    ]
}
