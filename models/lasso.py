"""Least squares with an intercept.

The data has a row for each observation: its features, and last the response.
A budget on each feature's errors gives the square-root Lasso.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro


def synthetic(n=200, features=8, seed=0):
    """Only the first three features matter."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(n, features))
    response = 1 + points[:, :3] @ [3.0, -2.0, 1.0][:features] + rng.normal(size=n)
    return pd.DataFrame(points, columns=[f"x{j + 1}" for j in range(features)]).assign(y=response)


def build(data=None):
    data = synthetic() if data is None else data
    points, response = data.iloc[:, :-1], data.iloc[:, -1]

    m = pyo.ConcreteModel("lasso")
    m.features = pyo.Set(initialize=list(points.columns))
    m.point = pyo.Param(m.features, mutable=True, initialize=0, within=pyo.Reals)
    m.response = pyo.Param(mutable=True, initialize=0, within=pyo.Reals)

    m.weight = pyo.Var(m.features)
    m.intercept = pyo.Var()

    fit = m.intercept + sum(m.weight[j] * m.point[j] for j in m.features)
    m.loss = pyo.Objective(expr=(m.response - fit) ** 2)

    samples = {"point": points, "response": response}
    dro.declare_samples(m, samples=samples, first_stage=[m.weight, m.intercept])
    return m


if __name__ == "__main__":
    print(dro.solve(build()))
    print(dro.solve(build(), perturbation=dro.ColumnBudget(2.0)))
