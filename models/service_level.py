"""A newsvendor with a service level: the cheapest order that meets a share of each item's demand.

The share is met on average, not on each day. The data has a row for each day, and a column of
demand for each item.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro

PURCHASE, DISPOSAL = 3.0, 0.5


def synthetic(n=200, items=3, seed=0):
    demand = np.random.default_rng(seed).gamma(8, np.linspace(2, 6, items), size=(n, items))
    return pd.DataFrame(demand, columns=[f"item{j + 1}" for j in range(items)])


def build(data=None, fill_rate=0.95):
    data = synthetic() if data is None else data

    m = pyo.ConcreteModel("service-level newsvendor")
    m.goods = pyo.Set(initialize=list(data.columns))
    m.demand = pyo.Param(m.goods, mutable=True, initialize=0, within=pyo.NonNegativeReals)

    m.order = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    m.short = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    m.left = pyo.Var(m.goods, within=pyo.NonNegativeReals)

    m.balance = pyo.Constraint(
        m.goods, rule=lambda m, j: m.order[j] + m.short[j] - m.left[j] == m.demand[j]
    )
    m.service = pyo.Constraint(
        m.goods, rule=lambda m, j: m.short[j] <= (1 - fill_rate) * m.demand[j]
    )
    m.cost = pyo.Objective(expr=sum(PURCHASE * m.order[j] + DISPOSAL * m.left[j] for j in m.goods))

    dro.declare_samples(m, samples={"demand": data}, first_stage=[m.order])
    dro.declare_expectation(m, m.service)
    return m


if __name__ == "__main__":
    print(dro.solve(build(), divergence=dro.KL()))
