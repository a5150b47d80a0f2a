"""How often l_n is the global minimum, on problems small enough to enumerate.

    python -m benchmarks.coverage_search

The loss under fixed weights is least at a vertex of the simplex, or where each order equals one
of its item's demands. So the least best case over those decisions is the true l_n.
"""

import itertools

import numpy as np
import pandas as pd

import pyomo_dro as dro
from benchmarks.coverage_problems import mismatch_model
from models import portfolio

N, INSTANCES = 20, 100


def random_portfolio(rng, assets):
    returns = 0.2 * rng.normal(size=assets) + rng.uniform(0.5, 2, assets) * rng.normal(
        size=(N, assets)
    )
    ci = dro.confidence_interval(portfolio.build(pd.DataFrame(returns)))
    return -ci.u_n, -returns.T, ci.divergence  # it maximises, so the search is for u_n


def random_newsvendor(rng, items):
    demand = rng.lognormal(0, 0.5, size=(N, items))
    holding, backorder = rng.uniform(0.5, 2, items), rng.uniform(1, 4, items)
    ci = dro.confidence_interval(mismatch_model(holding, backorder, demand=demand))
    excess = np.array(list(itertools.product(*demand.T)))[:, None] - demand
    return ci.l_n, np.maximum(holding * excess, -backorder * excess).sum(axis=2), ci.divergence


def main():
    for instance, size, label in (
        (random_portfolio, 5, "portfolio, 5 assets"),
        (random_portfolio, 20, "portfolio, 20 assets"),
        (random_newsvendor, 1, "newsvendor, 1 item"),
        (random_newsvendor, 2, "newsvendor, 2 items"),
    ):
        hits = 0
        for seed in range(INSTANCES):
            found, candidates, ball = instance(np.random.default_rng([1, seed]), size)
            least = min(dro.best_case(losses, ball).value for losses in candidates)
            hits += found <= least + 1e-6 * abs(least)
        print(f"{label}: {hits} of {INSTANCES}", flush=True)


if __name__ == "__main__":
    main()
