"""The long-only portfolio with the best expected return.

The data has a row for each period, and a column of returns for each asset.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro


def synthetic(n=200, assets=5, seed=0):
    """Returns with one market factor; an asset that earns more also swings more."""
    rng = np.random.default_rng(seed)
    shocks = 0.6 * rng.normal(size=(n, 1)) + 0.8 * rng.normal(size=(n, assets))
    returns = np.linspace(0.005, 0.015, assets) + np.linspace(0.02, 0.08, assets) * shocks
    return pd.DataFrame(returns, columns=[f"asset{j + 1}" for j in range(assets)])


def build(data=None):
    data = synthetic() if data is None else data
    if periods := [name for name in data if str(name).lower() in ("date", "month")]:
        data = data.set_index(periods)

    m = pyo.ConcreteModel("portfolio")
    m.assets = pyo.Set(initialize=list(data.columns))
    m.returns = pyo.Param(m.assets, mutable=True, initialize=0, within=pyo.Reals)

    m.weight = pyo.Var(m.assets, bounds=(0, 1))

    m.invested = pyo.Constraint(expr=sum(m.weight[j] for j in m.assets) == 1)
    m.gain = pyo.Objective(
        expr=sum(m.returns[j] * m.weight[j] for j in m.assets), sense=pyo.maximize
    )

    dro.declare_samples(m, samples={"returns": data}, first_stage=[m.weight])
    return m


if __name__ == "__main__":
    model = build()
    print(dro.solve(model, divergence=dro.ChiSquare()))
    print(dro.confidence_interval(model))
