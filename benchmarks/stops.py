"""How long a solve goes on after its time limit, or after Ctrl-C."""

from __future__ import annotations

import _thread
import threading
import time
from functools import partial
from typing import Any

import pyomo_dro as dro
from benchmarks.comparison import Case
from benchmarks.instances import Network, Smps
from benchmarks.planning import Planning, named
from benchmarks.timing import Answer, Side
from benchmarks.wide import _quadratic_recourse


def stopped(after: float, *sets: Any, by_ctrl_c: bool = False, build: Any = Planning.model) -> Side:
    """Its time is how long the call goes on after the stop. It must still give a decision."""

    def run(model: Any) -> Answer:
        if by_ctrl_c:
            (timer := threading.Timer(after, _thread.interrupt_main)).start()
        began = time.perf_counter()
        try:
            limit = None if by_ctrl_c else after
            solution = dro.solve(model, *sets, time_limit=limit, progress=False)
        except KeyboardInterrupt:
            return Answer(status="without a decision")
        late = max(time.perf_counter() - began - after, 1e-3)
        if by_ctrl_c:
            timer.cancel()
        note = f"({solution.status}, gap {solution.gap:.2%})"
        return Answer(solution.value, None, "optimal" if late <= 1 else "late", note, late)

    return Side("dro.solve", run, build, once=True)


def _cases(
    name: str, instance: Any, ctrl_c: float, *sets: Any, build: Any = Planning.model
) -> list[Case]:
    """Ctrl-C comes after `ctrl_c` seconds, by which there should be a decision."""
    return [
        Case(
            f"{name}-{how}",
            instance,
            stopped(after, dro.KL(), *sets, by_ctrl_c=how == "ctrl-c", build=build),
        )
        for how, after in (("limit", 10), ("ctrl-c", ctrl_c))
    ]


STOPS = {
    "stops": [
        *_cases(*named("depots", 200), 1),
        *_cases(*named("depots", 1000), 1),
        *_cases(*named("depots", 200, 30, 60), 2),
        *_cases(*named("commitment", 50), 5),
        *_cases(*named("commitment", 200), 5),
        *_cases(*named("commitment", 200, 24), 5),
        *_cases(*named("order_rule", 600), 0.03),
        *_cases(*named("order_rule", 6000), 0.2),
        *_cases("order_rule-200-box", partial(Planning, "order_rule", 200), 4, dro.Box(0.5)),
        *_cases("quadratic-recourse-2000", partial(Network, 2000), 0.5, build=_quadratic_recourse),
        *_cases("20term-1000", partial(Smps, "20term", 1000), 1, build=Smps.model),
    ]
}
