"""Pruning and fixing by the incumbent lose no optimum, and integer recourse has a size limit."""

import itertools

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro


def stocking(demand, cost, share, sense=1):
    """Whole packs that each hold a `share` of every good, and rushed goods for the rest."""
    packs, goods = range(share.shape[0]), range(share.shape[1])
    m = pyo.ConcreteModel()
    m.demand = pyo.Param(goods, mutable=True, initialize=0)
    m.packs = pyo.Var(packs, within=pyo.Integers, bounds=(-1, 3))
    m.rushed = pyo.Var(goods, within=pyo.NonNegativeReals)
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


def trucks(demand, sizes):
    """A depot costs 3 and supplies 4. Each truck costs 1 more than its size."""
    m = pyo.ConcreteModel()
    m.demand, m.open = pyo.Param(mutable=True, initialize=0), pyo.Var(within=pyo.Binary)
    m.trucks = pyo.Var(sizes, within=pyo.NonNegativeIntegers)
    m.meet = pyo.Constraint(expr=4 * m.open + sum(k * m.trucks[k] for k in sizes) >= m.demand)
    m.cost = pyo.Objective(expr=3 * m.open + sum((k + 1) * m.trucks[k] for k in sizes))
    return dro.declare_samples(m, {"demand": demand}, first_stage=[m.open])


def test_a_lone_integer_needs_no_milp_and_so_has_no_limit():
    demand = np.random.default_rng(0).gamma(3, 2, 100_001)
    best = min(3 * x + 3 * np.ceil(np.maximum(demand - 4 * x, 0) / 2).mean() for x in (0, 1))
    assert dro.solve(trucks(demand, [2])).value == pytest.approx(best, rel=2e-5)


def test_integer_recourse_in_too_many_scenarios_is_refused():
    m = trucks(np.random.default_rng(0).gamma(3, 2, 100_001), [2, 5])
    with pytest.raises(dro.LimitError, match="100,001 scenarios; the limit is 100,000"):
        dro.solve(m, time_limit=20)
