"""Plan each period's order in advance; stock and backlog then follow from the demand.

The data has a row for each season, and a column of demand for each period, in order. The balance
equations can hold under a perturbation only because stock and backlog are chosen after it.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro

ORDERING, HOLDING, BACKLOG = 1.0, 0.5, 4.0


def synthetic(n=100, periods=6, seed=0):
    """Demand that peaks in mid-season."""
    level = 40 + 30 * np.sin(np.linspace(0, np.pi, periods))
    demand = level * np.random.default_rng(seed).lognormal(0, 0.25, size=(n, periods))
    return pd.DataFrame(demand, columns=[f"week{t + 1}" for t in range(periods)])


def build(data=None):
    data = synthetic() if data is None else data

    m = pyo.ConcreteModel("inventory")
    m.periods = pyo.Set(initialize=list(data.columns))
    m.demand = pyo.Param(m.periods, mutable=True, initialize=0, within=pyo.NonNegativeReals)

    m.order = pyo.Var(m.periods, within=pyo.NonNegativeReals)
    m.stock = pyo.Var(m.periods, within=pyo.NonNegativeReals)
    m.backlog = pyo.Var(m.periods, within=pyo.NonNegativeReals)

    @m.Constraint(m.periods)
    def balance(m, t):
        carried = 0
        if t != m.periods.first():
            carried = m.stock[m.periods.prev(t)] - m.backlog[m.periods.prev(t)]
        return m.stock[t] - m.backlog[t] == carried + m.order[t] - m.demand[t]

    m.cost = pyo.Objective(
        expr=sum(
            ORDERING * m.order[t] + HOLDING * m.stock[t] + BACKLOG * m.backlog[t] for t in m.periods
        )
    )

    dro.declare_samples(m, samples={"demand": data}, first_stage=[m.order])
    return m


if __name__ == "__main__":
    print(dro.solve(build()))
    print(dro.solve(build(), perturbation=dro.Budgeted(8.0, gamma=2)))
