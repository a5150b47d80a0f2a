"""A bound that the optimum is far from must not change the optimum of a smooth loss."""

from functools import cache

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import pyomo_dro as dro

DEMAND = np.random.default_rng(1).gamma(9, 0.4, (30, 4))
RADIUS, BUDGET = 0.1, 10
LOSSES = {
    "square": lambda x, d, exp: (x - d) ** 2,
    "quartic": lambda x, d, exp: (x - d) ** 4,
    "exponential": lambda x, d, exp: exp(d - x) + x,
}

ALL_LOSSES = LOSSES | {"rush orders": lambda x, d, exp: x + exp(np.maximum(d - x, 0) / 2)}


def orders(loss, bounds, sense=1, is_whole=False, has_budget=False):
    m = pyo.ConcreteModel()
    m.d = pyo.Param(range(4), mutable=True, initialize=1.0)
    m.x = pyo.Var(range(4), bounds=bounds)
    if is_whole:
        m.x[0].domain = pyo.Integers
    if has_budget:
        m.budget = pyo.Constraint(expr=sum(m.x.values()) <= BUDGET)
    cost = sum(LOSSES[loss](m.x[i], m.d[i], pyo.exp) for i in range(4))
    m.goal = pyo.Objective(expr=sense * cost, sense=sense)
    return m


def solved(m, solver=None):
    decisions = [v for v in m.component_objects(pyo.Var) if v.name != "rush"]
    dro.declare_samples(m, samples={"d": DEMAND}, first_stage=decisions)
    return dro.solve(m, dro.KL(RADIUS), solver=solver)


@cache
def least_cost(loss, is_whole=False, has_budget=False):
    """By SLSQP on the dual of the KL ball, for each whole first order."""

    def dual(point):
        costs = ALL_LOSSES[loss](point[:4], DEMAND, np.exp).sum(axis=1)
        temperature = np.exp(point[4])
        return temperature * (RADIUS + logsumexp(costs / temperature, b=1 / len(costs)))

    def least(first):
        budget = [{"type": "ineq", "fun": lambda point: BUDGET - point[:4].sum()}] * has_budget
        bounds, start = [first, *[(0, 8)] * 4], [first[0], 2.5, 2.5, 2.5, 3]
        return minimize(dual, start, bounds=bounds, constraints=budget, tol=1e-11).fun

    return min(least((k, k)) for k in range(1, 7)) if is_whole else least((1, 8))


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("bounds", [(None, 1e9), (-1e9, 1e9), (-1e12, 1e12)])
@pytest.mark.parametrize("loss", LOSSES)
def test_continuous_orders(loss, bounds, has_budget, sense):
    found = solved(orders(loss, bounds, sense, has_budget=has_budget))
    assert found.status == "optimal"
    assert sense * found.value == pytest.approx(least_cost(loss, False, has_budget), rel=2e-6)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("has_budget", [False, True])
@pytest.mark.parametrize("reach", [1e4, 1e6, 1e9])
@pytest.mark.parametrize("loss", LOSSES)
def test_one_order_is_whole(loss, reach, has_budget, sense):
    found = solved(orders(loss, (-reach, reach), sense, True, has_budget))
    truth = least_cost(loss, True, has_budget)
    assert found.status == "optimal"
    assert sense * found.value == pytest.approx(truth, rel=1e-4)
    assert sense * found.bound <= truth * (1 + 1e-7)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("solver", [None, pytest.param("dro.ipopt", marks=pytest.mark.ipopt)])
@pytest.mark.parametrize(
    ("loss", "reach", "has_budget"),
    [
        ("quartic", None, False),
        ("quartic", 1e9, False),
        pytest.param("exponential", 1e6, False, marks=pytest.mark.ipopt),
        pytest.param("exponential", 1e6, True, marks=pytest.mark.ipopt),
        pytest.param("exponential", 1e12, True, marks=pytest.mark.ipopt),
    ],
)
def test_small_orders_share_a_row_with_a_huge_one(loss, reach, has_budget, solver, sense):
    m = orders(loss, (reach and -reach, reach), sense, has_budget=has_budget)
    m.bulk = pyo.Var()
    m.need = pyo.Constraint(expr=m.bulk >= 5e6 + m.x[0])
    m.goal.expr += sense * 1e-6 * m.bulk
    found = solved(m, solver)
    assert found.status == "optimal"
    assert sense * found.value == pytest.approx(least_cost(loss, False, has_budget) + 5, rel=2e-6)
    assert not has_budget or sum(x.value for x in m.x.values()) <= BUDGET + 1e-6


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("reach", [1e6, 1e9, 1e12])
def test_a_recourse_cost_that_overflows_far_out(reach, is_whole, sense):
    m = orders("square", (None, None), sense, is_whole)
    m.rush = pyo.Var(range(4), within=pyo.NonNegativeReals)
    m.covered = pyo.Constraint(range(4), rule=lambda m, i: m.x[i] + m.rush[i] >= m.d[i])
    m.room = pyo.Constraint(range(4), rule=lambda m, i: (-reach, m.x[i] + m.x[3 - i] / 10, reach))
    m.goal.expr = sense * sum(m.x[i] + pyo.exp(m.rush[i] / 2) for i in range(4))
    found = solved(m)
    assert found.status == "optimal" and "scip" not in found.method
    assert sense * found.value == pytest.approx(least_cost("rush orders", is_whole), rel=1e-5)
