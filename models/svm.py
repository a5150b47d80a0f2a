"""A linear classifier with the hinge loss.

The data has a row for each point: its features, and last its class, which takes two values.
A total budget on the features' errors gives the regularised support vector machine.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro


def synthetic(n=200, features=4, seed=0):
    """Two overlapping clouds."""
    rng = np.random.default_rng(seed)
    label = rng.choice([-1, 1], size=n)
    points = rng.normal(size=(n, features)) + np.outer(label, np.linspace(1, 0, features))
    return pd.DataFrame(points, columns=[f"x{j + 1}" for j in range(features)]).assign(label=label)


def build(data=None):
    data = synthetic() if data is None else data
    points, classes = data.iloc[:, :-1], data.iloc[:, -1]
    if classes.nunique(dropna=False) != 2 or classes.isna().any():
        raise dro.DataError(f"The last column, {classes.name!r}, must hold one of two classes.")
    labels = pd.Series(np.where(classes == classes.max(), 1, -1), data.index)

    m = pyo.ConcreteModel("svm")
    m.features = pyo.Set(initialize=list(points.columns))
    m.point = pyo.Param(m.features, mutable=True, initialize=0, within=pyo.Reals)
    # A Param whose domain is a list of values stays put under a perturbation.
    m.label = pyo.Param(mutable=True, initialize=1, within={-1, 1})

    m.weight = pyo.Var(m.features)
    m.offset = pyo.Var()
    m.hinge = pyo.Var(within=pyo.NonNegativeReals)

    score = sum(m.weight[j] * m.point[j] for j in m.features) + m.offset
    m.margin = pyo.Constraint(expr=m.hinge >= 1 - m.label * score)
    m.loss = pyo.Objective(expr=m.hinge)

    samples = {"point": points, "label": labels}
    dro.declare_samples(m, samples=samples, first_stage=[m.weight, m.offset])
    return m


if __name__ == "__main__":
    print(dro.solve(build(), perturbation=dro.TotalBudget(10.0)))
    print(dro.solve(build(), perturbation=dro.Ball(0.2)))
