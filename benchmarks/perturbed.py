"""Planning models under sets with far too many vertices to list: a safe decision, and soon."""

from __future__ import annotations

from functools import partial
from typing import Any

import pyomo_dro as dro
from benchmarks.comparison import Case
from benchmarks.planning import Planning
from benchmarks.stops import stopped
from benchmarks.timing import Answer, Side

SECONDS, GAP, MEMORY_MB = 10, 0.05, 1024


def _within_the_limit(sets: tuple[Any, Any], model: Any) -> Answer:
    solution = dro.solve(model, *sets, time_limit=SECONDS, progress=False)
    status = "optimal" if solution.gap < GAP else "open"
    return Answer(solution.value, None, status, f"({solution.status}, gap {solution.gap:.2%})")


def _to_the_end(sets: tuple[Any, Any], model: Any) -> Answer:
    solution = dro.solve(model, *sets, progress=False)
    return Answer(solution.value, None, solution.status, "(exact)" * solution.exact)


def _cases(name: str, instance: Any, sets: tuple[Any, Any]) -> list[Case]:
    limited, whole = (
        Side("dro.solve", partial(run, sets), Planning.model)
        for run in (_within_the_limit, _to_the_end)
    )
    return [
        Case(f"{name}-limit", instance, limited, cap=SECONDS + 1, memory_mb=MEMORY_MB),
        Case(f"{name}-ctrl-c", instance, stopped(3, *sets, by_ctrl_c=True)),
        Case(f"{name}-whole", instance, whole, memory_mb=MEMORY_MB),
    ]


_MODELS = (
    ("depots-budgeted", partial(Planning, "depots", 100, 10, 30), dro.Budgeted(5, gamma=3)),
    ("chain-box", partial(Planning, "chain", 50), dro.Box(3)),
)

PERTURBED = {
    "perturbed": [
        case
        for name, instance, perturbation in _MODELS
        for suffix, divergence in (("", None), ("-kl", dro.KL()))
        for case in _cases(name + suffix, instance, (divergence, perturbation))
    ]
}
