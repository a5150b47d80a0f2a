"""A counterpart with many added norms has a safe decision before it is solved."""

import itertools
from types import SimpleNamespace

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.solvers.perturbed import first_answer
from pyomo_dro.solvers.perturbed.solve import solve_perturbed

RNG = np.random.default_rng(0)
KNOWN = RNG.uniform(0, 5, (30, 3))
DEMAND = KNOWN @ RNG.uniform(0, 3, (3, 2)) + RNG.normal(size=(30, 2))
BOX = dro.Box(0.3, params=["known"])


def order_rule(sense):
    m = pyo.ConcreteModel()
    m.known = pyo.Param(range(3), mutable=True, initialize=0)
    m.demand = pyo.Param(range(2), mutable=True, initialize=0)
    m.slope, m.loss = pyo.Var(range(3), range(2)), pyo.Var(range(2))
    short = [m.demand[g] - sum(m.slope[k, g] * m.known[k] for k in range(3)) for g in range(2)]
    m.under = pyo.Constraint(range(2), rule=lambda m, g: m.loss[g] >= 3 * short[g])
    m.over = pyo.Constraint(range(2), rule=lambda m, g: m.loss[g] >= -short[g])
    m.cost = pyo.Objective(expr=sense * sum(m.loss.values()), sense=sense)
    return dro.declare_samples(m, {"known": KNOWN, "demand": DEMAND}, first_stage=[m.slope])


def worst_loss(m, ball):
    slope = np.reshape([v.value for v in m.slope.values()], (3, 2))
    corners = np.array(list(itertools.product([-0.3, 0.3], repeat=3)))
    short = DEMAND - (KNOWN + corners[:, None]) @ slope
    losses = np.maximum(3 * short, -short).sum(axis=2).max(axis=0)
    return losses.mean() if ball is None else dro.worst_case(losses, ball).value


@pytest.mark.parametrize("ball", [None, dro.KL(radius=0.05)], ids=repr)
@pytest.mark.parametrize(
    ("sense", "error", "status"),
    [(1, dro.TimeLimitError, "time_limit"), (-1, KeyboardInterrupt, "interrupted")],
)
def test_a_stop_in_the_counterpart_leaves_a_safe_decision(monkeypatch, ball, sense, error, status):
    optimum = sense * dro.solve(order_rule(sense), ball, BOX).value
    monkeypatch.setattr(first_answer, "_MANY_ADDED", 0)

    def stop(*args, **options):
        raise error

    def stopping(problem):
        optimizer = optimizer_for(problem)
        if problem.size < len(KNOWN) or len(problem.decisions) == 6:
            return optimizer
        return SimpleNamespace(minimise=stop, evaluate=optimizer.evaluate)

    m = order_rule(sense)
    found = solve_perturbed(describe(m), BOX, ball, Control(), stopping)
    assert found.status == status
    assert 0 < sense * found.bound <= optimum <= worst_loss(m, ball) <= sense * found.value + 1e-7
    assert sense * found.value < 1.5 * optimum

    finished = dro.solve(m, ball, BOX)
    assert finished.status == "optimal"
    assert sense * finished.value == pytest.approx(optimum, rel=1e-5)
    assert worst_loss(m, ball) == pytest.approx(optimum, rel=1e-5)
