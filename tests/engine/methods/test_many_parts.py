"""Losses that are sums of many parts, with whole or with many decisions."""

import itertools
import math

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from models import facility_location
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.branch_and_cut import lp_tree
from pyomo_dro.engine.oracles.oracle import Oracle


def shop(seed, items, n, sense, domain):
    """A newsvendor with a budget, and its profits for any orders."""
    rng = np.random.default_rng(seed)
    cost = rng.uniform(1, 3, items)
    price, budget = cost * rng.uniform(1.3, 3, items), 2 * cost.sum()
    demand = rng.gamma(4, 0.7, (n, items)) * rng.uniform(0.5, 1.3, (n, 1))
    m, each = pyo.ConcreteModel(), range(items)
    m.demand = pyo.Param(each, mutable=True, initialize=0)
    m.order = pyo.Var(each, within=domain, bounds=(0, 4))
    m.sold = pyo.Var(each, bounds=lambda m, j: (0, m.demand[j]))
    m.stock = pyo.Constraint(each, rule=lambda m, j: m.sold[j] <= m.order[j])
    m.budget = pyo.Constraint(expr=sum(cost[j] * m.order[j] for j in each) <= budget)
    loss = sum(cost[j] * m.order[j] - price[j] * m.sold[j] for j in each)
    m.goal = pyo.Objective(expr=sense * loss, sense=sense)
    dro.declare_samples(m, samples={"demand": demand}, first_stage=[m.order])
    return m, cost, price, budget, demand


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("patience", [0, 5, 1500], ids=["by HiGHS", "handed over", "in one tree"])
@pytest.mark.parametrize("seed", range(3))
def test_whole_orders_match_enumeration(monkeypatch, seed, patience, sense):
    monkeypatch.setattr(lp_tree, "_PATIENCE", patience)
    m, cost, price, budget, demand = shop(seed, 6, 300, sense, pyo.Integers)
    ball = dro.KL(radius=0.05)
    found = dro.solve(m, ball)
    orders = np.array(list(itertools.product(range(5), repeat=6)))
    orders = orders[orders @ cost <= budget]
    losses = (orders @ cost)[:, None] - np.minimum(orders[:, None], demand) @ price
    best = math.inf
    for row in losses[np.argsort(losses.mean(axis=1))]:
        if row.mean() + 0.2 * row.std() < best:  # the worst case adds about 0.3 deviations
            best = min(best, dro.worst_case(row, ball).value)
    assert (found.status, found.method) == ("optimal", "branch-and-Benders-cut")
    assert found.value == pytest.approx(sense * best, rel=2e-6)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("ball", [None, dro.TotalVariation(radius=0.1), dro.CVaR(0.5)], ids=repr)
def test_many_items_match_the_written_out_counterpart(ball, sense):
    m = shop(0, 60, 90, sense, pyo.Reals)[0]
    found = dro.solve(m, ball)
    assert (found.status, found.method) == ("optimal", "disaggregated Benders")
    assert found.value == pytest.approx(dro.solve(m, ball, solver="highs").value, rel=2e-6)


def test_time_that_runs_out_in_the_relaxation_still_leaves_a_decision(monkeypatch):
    m = facility_location.build()
    optimum = dro.solve(m, dro.KL()).value
    clock, at = [0.0], Oracle.evaluate

    def slow_pass(self, x, control):
        clock[0] += 300
        return at(self, x, Control())

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(Oracle, "evaluate", slow_pass)
    found = dro.solve(m, dro.KL(), time_limit=1150)
    assert found.status == "time_limit"
    assert found.value * (1 - found.gap) <= optimum <= found.value + 1e-9
