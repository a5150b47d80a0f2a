"""Birge and Louveaux's farmer: plant before the yields are known, then trade the harvest.

The data has a row for each year, and the yields of wheat, corn and beets in tons an acre.
Three columns with other names are taken in that order.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import pyomo_dro as dro

MEAN_YIELD = {"wheat": 2.5, "corn": 3.0, "beets": 20.0}
PLANTING = {"wheat": 150, "corn": 230, "beets": 260}
SELLING = {"wheat": 170, "corn": 150, "beets": 36}
BUYING = {"wheat": 238, "corn": 210}
FEED = {"wheat": 200, "corn": 240}
LAND, QUOTA, PRICE_OVER_QUOTA = 500, 6000, 10
YEARS = pd.DataFrame(MEAN_YIELD, index=["good", "average", "bad"]).mul([1.2, 1.0, 0.8], axis=0)


def synthetic(n=200, seed=0):
    """Each yield within 20% of its mean."""
    factors = np.random.default_rng(seed).uniform(0.8, 1.2, size=(n, 3))
    return pd.DataFrame(factors, columns=list(MEAN_YIELD)) * pd.Series(MEAN_YIELD)


def build(data=None):
    data = YEARS if data is None else data.rename(columns=lambda name: str(name).lower())
    if data.shape[1] == 3 and not set(data) & set(MEAN_YIELD):
        data = data.set_axis(list(MEAN_YIELD), axis=1)

    m = pyo.ConcreteModel("farmer")
    m.crops = pyo.Set(initialize=list(MEAN_YIELD))
    m.grains = pyo.Set(initialize=list(FEED))
    m.yields = pyo.Param(m.crops, mutable=True, initialize=MEAN_YIELD, within=pyo.NonNegativeReals)

    m.acres = pyo.Var(m.crops, within=pyo.NonNegativeReals)
    m.sold = pyo.Var(m.crops, within=pyo.NonNegativeReals)
    m.bought = pyo.Var(m.grains, within=pyo.NonNegativeReals)
    m.over_quota = pyo.Var(within=pyo.NonNegativeReals)
    m.sold["beets"].setub(QUOTA)

    m.land = pyo.Constraint(expr=sum(m.acres[c] for c in m.crops) <= LAND)
    m.feed = pyo.Constraint(
        m.grains, rule=lambda m, c: m.yields[c] * m.acres[c] + m.bought[c] - m.sold[c] >= FEED[c]
    )
    m.beets = pyo.Constraint(
        expr=m.sold["beets"] + m.over_quota <= m.yields["beets"] * m.acres["beets"]
    )
    m.profit = pyo.Objective(
        expr=sum(SELLING[c] * m.sold[c] - PLANTING[c] * m.acres[c] for c in m.crops)
        + PRICE_OVER_QUOTA * m.over_quota
        - sum(BUYING[c] * m.bought[c] for c in m.grains),
        sense=pyo.maximize,
    )

    dro.declare_samples(m, samples={"yields": data}, first_stage=[m.acres])
    return m


if __name__ == "__main__":
    print(dro.solve(build()))
    print(dro.solve(build(), divergence=dro.KL(radius=0.1)))
