"""Logistic regression: a smooth loss, with no recourse.

The data has a row for each observation. The column "label", or else the last one, holds two
classes, of which the later in sorted order is the positive one. The others are features.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro


def synthetic(n=500, features=4, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, features))
    score = x @ np.linspace(-1, 1, features) + 0.5
    data = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(features)])
    return data.assign(label=(score + rng.logistic(size=n) > 0).astype(int))


def build(data=None):
    data = synthetic() if data is None else data
    target = "label" if "label" in data else data.columns[-1]
    features, classes = data.drop(columns=target), sorted(data[target].dropna().unique())
    if len(classes) != 2:
        raise dro.DataError(f"Column '{target}' must hold two classes, not {len(classes)}.")
    signs = data[target].map({classes[0]: -1.0, classes[1]: 1.0})

    m = pyo.ConcreteModel("logistic regression")
    m.features = pyo.Set(initialize=list(features.columns))
    m.x = pyo.Param(m.features, mutable=True, initialize=0, within=pyo.Reals)
    m.label = pyo.Param(mutable=True, initialize=1, within={-1, 1})  # so no perturbation moves it

    m.weight = pyo.Var(m.features, initialize=0)
    m.intercept = pyo.Var(initialize=0)

    score = m.intercept + sum(m.weight[j] * m.x[j] for j in m.features)
    m.loss = pyo.Objective(expr=pyo.log(1 + pyo.exp(-m.label * score)))

    dro.declare_samples(
        m, samples={"x": features, "label": signs}, first_stage=[m.weight, m.intercept]
    )
    return m


if __name__ == "__main__":
    print(dro.solve(build(), divergence=dro.KL()))
