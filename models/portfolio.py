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


def markowitz(data, rho):
    """The best value of mean - sqrt(rho * variance / n) over the same portfolios."""
    from scipy.optimize import LinearConstraint, minimize

    mean, spread = data.mean().to_numpy(), rho / len(data) * data.cov(ddof=0).to_numpy()
    start, invested = np.full(len(mean), 1 / len(mean)), LinearConstraint(np.ones(len(mean)), 1, 1)
    return -minimize(
        lambda x: np.sqrt(x @ spread @ x) - mean @ x,
        start,
        bounds=[(0, 1)] * len(mean),
        constraints=invested,
        tol=1e-12,
    ).fun


if __name__ == "__main__":
    model, rho = build(), 2.7
    solution = dro.solve(model, divergence=dro.ChiSquare(rho=rho))
    print(solution)
    # A chi-square ball charges for variance, so the two agree while no weight falls to zero.
    print(f"Markowitz at this decision: {solution.nominal + solution.variance_penalty:.6g}")
    print(f"Markowitz at its optimum:   {markowitz(synthetic(), rho):.6g}")
    print(dro.confidence_interval(model))
