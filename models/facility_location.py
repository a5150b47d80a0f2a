"""Facility location with integer recourse: open sites, then serve each customer from one of them.

The data has a row for each day, and a column of demand for each customer. Sites and customers lie
at seeded points of the unit square.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro

OPENING, OVERTIME = 12.0, 3.0


def synthetic(n=20, customers=6, seed=0):
    demand = np.random.default_rng(seed).poisson(10, size=(n, customers))
    return pd.DataFrame(demand, columns=[f"customer{j + 1}" for j in range(customers)])


def build(data=None, sites=3, capacity=35):
    data = synthetic() if data is None else data
    rng = np.random.default_rng(0)

    m = pyo.ConcreteModel("facility location")
    m.sites = pyo.Set(initialize=[f"site{i + 1}" for i in range(sites)])
    m.customers = pyo.Set(initialize=list(data.columns))
    site_at = {i: rng.random(2) for i in m.sites}
    customer_at = {j: rng.random(2) for j in m.customers}
    m.distance = pyo.Param(
        m.sites, m.customers, initialize=lambda m, i, j: np.hypot(*site_at[i] - customer_at[j])
    )
    m.demand = pyo.Param(m.customers, mutable=True, initialize=0, within=pyo.NonNegativeReals)

    m.open = pyo.Var(m.sites, within=pyo.Binary)
    m.serves = pyo.Var(m.sites, m.customers, within=pyo.Binary)
    m.overtime = pyo.Var(m.sites, within=pyo.NonNegativeReals)

    m.served = pyo.Constraint(m.customers, rule=lambda m, j: sum(m.serves[:, j]) == 1)
    m.if_open = pyo.Constraint(
        m.sites, m.customers, rule=lambda m, i, j: m.serves[i, j] <= m.open[i]
    )

    @m.Constraint(m.sites)
    def within_capacity(m, i):
        return sum(m.demand[j] * m.serves[i, j] for j in m.customers) <= capacity + m.overtime[i]

    m.cost = pyo.Objective(
        expr=sum(OPENING * m.open[i] + OVERTIME * m.overtime[i] for i in m.sites)
        + sum(m.distance[i, j] * m.demand[j] * m.serves[i, j] for i, j in m.serves)
    )

    dro.declare_samples(m, samples={"demand": data}, first_stage=[m.open])
    return m


if __name__ == "__main__":
    print(dro.solve(build(), divergence=dro.KL()))
