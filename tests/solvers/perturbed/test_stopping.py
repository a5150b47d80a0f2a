"""`time_limit` and Ctrl-C under a perturbation, on a clock that ticks once for each solve."""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro import control
from pyomo_dro.control import Control
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.solvers.perturbed.generation import VertexGeneration
from pyomo_dro.solvers.perturbed.solve import solve_perturbed
from pyomo_dro.transforms.perturbation import elimination
from tests.support.perturbation_models import network, one_scenario, two_routes

SAMPLES = np.random.default_rng(0).uniform(0, 2, size=(3, 4))
CASES = {
    "vertices on demand": (network(4), dro.Box(0.5)),
    "a safe bound": (two_routes(pyo.Binary), dro.Box(0.5)),
    "a shrunken set": (network(4), dro.Shrunk(dro.Box(1), 0.5)),
    "a shared budget": (two_routes(pyo.NonNegativeReals), dro.TotalBudget(1, norm=1)),
}


class Clock:
    """Each call to an optimizer takes a second, and none may be given more time than is left."""

    def __init__(self, limit, interrupts):
        self.now, self.limit, self.interrupts = 0, limit, interrupts

    def optimizer_for(self, problem):
        optimizer = optimizer_for(problem)

        def timed(method):
            def call(*args, **options):
                given = next(arg for arg in args if isinstance(arg, Control))
                if not self.interrupts:
                    assert given.deadline <= max(self.limit, self.now) + control.GRACE_SECONDS
                elif self.now == self.limit:
                    self.now += 1
                    raise KeyboardInterrupt
                given.check()
                found = method(*args, **options)
                self.now += 1
                return found

            return call

        names = ("minimise", "evaluate", "recourse")
        return SimpleNamespace(**{name: timed(getattr(optimizer, name)) for name in names})


@pytest.mark.parametrize(
    ("name", "sense", "interrupts"),
    [*zip(CASES, itertools.cycle([1, -1]), itertools.repeat(False)), ("vertices on demand", -1, 1)],
)
def test_a_stop_at_any_point_is_prompt_and_leaves_true_bounds(name, sense, interrupts, monkeypatch):
    monkeypatch.setattr(elimination, "MOST_VARIABLES", 0)
    build, perturbation = CASES[name]

    def solve(limit):
        clock = Clock(limit, interrupts)
        monkeypatch.setattr(control, "time", SimpleNamespace(monotonic=lambda: clock.now))
        problem = describe(one_scenario(SAMPLES, build, sense=sense))
        limited = Control(deadline=math.inf if interrupts else limit)
        try:
            return solve_perturbed(problem, perturbation, None, limited, clock.optimizer_for), clock
        except dro.TimeLimitError:
            return None, clock

    whole, clock = solve(math.inf)
    statuses = set()
    for limit in sorted({*range(1, min(clock.now, 5)), clock.now // 2, clock.now - 1}):
        solution, used = solve(limit)
        # One solve may be under way, and then each of the last steps has its moment of grace.
        assert used.now <= limit + 3
        if solution is not None:
            statuses.add(solution.status)
            assert sense * solution.bound <= sense * whole.value + 1e-6
            assert sense * solution.value >= sense * whole.bound - 1e-6
    assert ("interrupted" if interrupts else "time_limit") in statuses


@pytest.mark.parametrize("has_decision", [True, False])
def test_the_search_goes_on_after_the_first_master_uses_up_its_share(has_decision, monkeypatch):
    monkeypatch.setattr(elimination, "MOST_VARIABLES", 0)
    build, box = CASES["vertices on demand"]
    whole, calls = dro.solve(one_scenario(SAMPLES, build), None, box), itertools.count()

    def slow_at_first(self, control, *args, solve=VertexGeneration._solve_master):
        found = solve(self, control, *args)
        if next(calls):
            return found
        if not has_decision:
            control.stop()
        return replace(found, status="time_limit", bound=found.bound - 1)

    monkeypatch.setattr(VertexGeneration, "_solve_master", slow_at_first)
    found = dro.solve(one_scenario(SAMPLES, build), None, box)
    assert next(calls) > 1
    assert found.status == "optimal"
    assert found.value == pytest.approx(whole.value, rel=2e-6)
