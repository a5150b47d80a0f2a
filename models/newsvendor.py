"""The multi-item newsvendor: order before demand is known, then sell what you can.

The data has a row for each day, and a column of demand for each item.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro


def synthetic(n=200, items=5, seed=0):
    """Skewed demand, with busy and quiet days that move all items together."""
    rng = np.random.default_rng(seed)
    level = 0.2 * rng.normal(size=(n, 1)) + 0.3 * rng.normal(size=(n, items))
    demand = np.linspace(20, 60, items) * np.exp(level)
    return pd.DataFrame(demand, columns=[f"item{j + 1}" for j in range(items)])


def build(data=None):
    data = synthetic() if data is None else data
    prices = np.linspace(5, 9, data.shape[1]).tolist()

    m = pyo.ConcreteModel("newsvendor")
    m.goods = pyo.Set(initialize=list(data.columns))
    m.cost = pyo.Param(m.goods, initialize=3.0)
    m.price = pyo.Param(m.goods, initialize=dict(zip(m.goods, prices, strict=True)))
    m.demand = pyo.Param(m.goods, mutable=True, initialize=0, within=pyo.NonNegativeReals)

    m.order = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    m.sold = pyo.Var(m.goods, within=pyo.NonNegativeReals)

    m.in_stock = pyo.Constraint(m.goods, rule=lambda m, j: m.sold[j] <= m.order[j])
    m.in_demand = pyo.Constraint(m.goods, rule=lambda m, j: m.sold[j] <= m.demand[j])
    m.profit = pyo.Objective(
        expr=sum(m.price[j] * m.sold[j] - m.cost[j] * m.order[j] for j in m.goods),
        sense=pyo.maximize,
    )

    dro.declare_samples(m, samples={"demand": data}, first_stage=[m.order])
    return m


if __name__ == "__main__":
    model = build()
    print(dro.solve(model, divergence=dro.KL()))
    print(dro.confidence_interval(model))
