"""Pruning and fixing by the incumbent lose no optimum, and integer recourse has a size limit."""

import itertools

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro


def stocking(demand, cost, share, sense=1, rushed=pyo.NonNegativeReals):
    """Whole packs that each hold a `share` of every good, and rushed goods for the rest."""
    packs, goods = range(share.shape[0]), range(share.shape[1])
    m = pyo.ConcreteModel()
    m.demand = pyo.Param(goods, mutable=True, initialize=0)
    m.packs = pyo.Var(packs, within=pyo.Integers, bounds=(-1, 3))
    m.rushed = pyo.Var(goods, within=rushed)
    held = [sum(share[k, g] * m.packs[k] for k in packs) for g in goods]
    m.meet = pyo.Constraint(goods, rule=lambda m, g: held[g] + m.rushed[g] >= m.demand[g])
    loss = sum(cost[k] * m.packs[k] for k in packs) + 3 * sum(m.rushed.values())
    m.cost = pyo.Objective(expr=sense * loss, sense=sense)
    return dro.declare_samples(m, {"demand": demand}, first_stage=[m.packs])


@pytest.mark.parametrize(("seed", "sense"), list(enumerate([1, -1] * 3)))
def test_general_integers_match_enumeration(seed, sense):
    rng = np.random.default_rng(seed)
    share, demand = rng.uniform(0, 4, (5, 4)), rng.gamma(6, 2, (1500, 4))
    cost = share.sum(axis=1) * rng.uniform(0.9, 1.2, 5)
    best = min(
        cost @ packs + 3 * np.maximum(demand - packs @ share, 0).sum() / len(demand)
        for packs in np.array(list(itertools.product(range(-1, 4), repeat=5)))
    )
    found = dro.solve(stocking(demand, cost, share, sense))
    assert (found.status, found.method) == ("optimal", "branch-and-Benders-cut")
    assert found.value == pytest.approx(sense * best, rel=2e-6)


def test_integer_recourse_in_too_many_scenarios_is_refused():
    demand = np.random.default_rng(0).gamma(6, 2, (100_001, 1))
    m = stocking(demand, np.ones(1), np.ones((1, 1)), rushed=pyo.NonNegativeIntegers)
    with pytest.raises(dro.LimitError, match="100,001 scenarios; the limit is 100,000"):
        dro.solve(m, time_limit=20)
