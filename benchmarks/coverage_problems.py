"""The problems of the coverage study, each with a sampler and its true optimal value."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy import integrate, optimize, stats

import pyomo_dro as dro
from benchmarks import chance_problems
from models import cvar, farmer, newsvendor, portfolio

DIMENSION = 20
CENTRES = np.arange(-6.0, 7.0, 2.0)
CVAR_TAIL = 0.1


@dataclass
class Case:
    """With no sampler the model's own samples are the population, and give the truth."""

    model: pyo.ConcreteModel
    sampler: Callable | None = None
    truth: float | None = None
    decision: dict[str, float] | None = None  # the true optimum, by variable name


def covariance(rng):
    """Standard deviations from 0.5 to 1.5, and a correlation of 0.3 between any two."""
    deviations = rng.uniform(0.5, 1.5, DIMENSION)
    return np.outer(deviations, deviations) * (0.3 + 0.7 * np.eye(DIMENSION))


def gaussian(name, mean, root, persistence, rng, n):
    """A stationary AR(1) series; independent samples if `persistence` is 0."""
    shocks = rng.normal(size=(n, len(mean)))
    if persistence:
        for t in range(1, n):
            shocks[t] = persistence * shocks[t - 1] + np.sqrt(1 - persistence**2) * shocks[t]
    return {name: mean + shocks @ root.T}


def portfolio_model(assets, low, high):
    m = portfolio.build(pd.DataFrame(np.zeros((2, assets))))
    m.weight.setlb(low)
    m.weight.setub(high)
    return m


def long_short_portfolio(signal=1.0, persistence=0.0):
    rng = np.random.default_rng(1)
    mean, root = signal * rng.normal(size=DIMENSION), np.linalg.cholesky(covariance(rng))
    best = optimize.linprog(-mean, A_eq=np.ones((1, DIMENSION)), b_eq=[1], bounds=(-10, 10))
    sampler = partial(gaussian, "returns", mean, root, persistence)
    decision = {f"weight[{j}]": weight for j, weight in enumerate(best.x)}
    return Case(portfolio_model(DIMENSION, -10, 10), sampler, -best.fun, decision)


def tied_assets(assets=5):
    sampler = partial(gaussian, "returns", np.ones(assets), np.eye(assets), 0.0)
    return Case(portfolio_model(assets, 0, 1), sampler, 1.0)


def close_calls(assets=20, mean=0.25):
    """At n = 40 each mean is 1.6 standard errors, where halving overstates the bias most."""
    m = portfolio_model(assets, -1, 1)
    m.invested.deactivate()
    sampler = partial(gaussian, "returns", np.full(assets, mean), np.eye(assets), 0.0)
    return Case(m, sampler, assets * mean)


def cash_or_risk():
    """The sample optimum is often cash, whose return does not vary at all."""
    sampler = partial(gaussian, "returns", np.array([0, 0.03]), np.diag([0, 1]), 0.0)
    return Case(portfolio_model(2, 0, 1), sampler, 0.03)


def mismatch_model(holding, backorder, budget=None, demand=None):
    demand = np.zeros((2, len(holding))) if demand is None else demand
    m = pyo.ConcreteModel("newsvendor")
    m.goods = pyo.RangeSet(0, len(holding) - 1)
    m.demand = pyo.Param(m.goods, mutable=True, initialize=0, within=pyo.Reals)
    m.order = pyo.Var(m.goods)
    m.mismatch = pyo.Var(m.goods)
    m.rows = pyo.ConstraintList()
    for j in m.goods:
        m.rows.add(m.mismatch[j] >= float(holding[j]) * (m.order[j] - m.demand[j]))
        m.rows.add(m.mismatch[j] >= float(backorder[j]) * (m.demand[j] - m.order[j]))
    first_stage = [m.order]
    if budget is not None:
        m.amount = pyo.Var(m.goods)
        first_stage.append(m.amount)
        for j in m.goods:
            m.rows.add(m.amount[j] >= m.order[j])
            m.rows.add(m.amount[j] >= -m.order[j])
        m.rows.add(sum(m.amount.values()) <= budget)
    m.cost = pyo.Objective(expr=sum(m.mismatch.values()))
    dro.declare_samples(m, samples={"demand": demand}, first_stage=first_stage)
    return m


def normal_newsvendor(budget=10.0):
    """The truth prices the budget: each order is then a quantile of its own demand."""
    rng = np.random.default_rng(2)
    sigma = covariance(rng)
    deviations = np.sqrt(np.diag(sigma))
    holding, backorder = rng.uniform(0.5, 1.5, DIMENSION), rng.uniform(2, 4, DIMENSION)

    def scores(price):
        return stats.norm.ppf(np.maximum((backorder - price) / (backorder + holding), 0.5))

    def over_budget(price):
        return deviations @ scores(price) - budget

    z = scores(optimize.brentq(over_budget, 0, 4) if over_budget(0) > 0 else 0)
    shortage = stats.norm.pdf(z) - z * stats.norm.sf(z)
    truth = deviations @ (holding * z + (holding + backorder) * shortage)
    sampler = partial(gaussian, "demand", np.zeros(DIMENSION), np.linalg.cholesky(sigma), 0.0)
    decision = {f"order[{j}]": order for j, order in enumerate(deviations * z)}
    return Case(mismatch_model(holding, backorder, budget), sampler, truth, decision)


def lognormal_newsvendor(items, backorder=4.0):
    """Independent standard lognormal demands, whose skewness is 6.2."""
    ratio = backorder / (1 + backorder)
    truth = items * np.exp(0.5) * ((1 + backorder) * stats.norm.sf(stats.norm.ppf(ratio) - 1) - 1)
    model = mismatch_model(np.ones(items), np.full(items, backorder))
    return Case(model, lambda rng, n: {"demand": rng.lognormal(size=(n, items))}, truth)


def cvar_mixture(freedom=None):
    """Normal components with variances 2, 4, ..., 14, or Student's t around the same centres."""
    widths = np.sqrt(CENTRES + 8) if freedom is None else np.ones(len(CENTRES))
    shape = stats.norm() if freedom is None else stats.t(freedom)

    def survival(value):
        return shape.sf((value - CENTRES) / widths).mean()

    def sampler(rng, n):
        part = rng.integers(len(CENTRES), size=n)
        noise = rng.normal(size=n) if freedom is None else rng.standard_t(freedom, size=n)
        return {"loss": CENTRES[part] + widths[part] * noise}

    quantile = optimize.brentq(lambda value: survival(value) - CVAR_TAIL, -50, 50)
    truth = quantile + integrate.quad(survival, quantile, np.inf)[0] / CVAR_TAIL
    return Case(cvar.build(tail=CVAR_TAIL), sampler, truth, {"threshold": quantile})


def persistent_cvar():
    sampler = partial(gaussian, "loss", np.zeros(1), np.eye(1), 0.6)
    truth = stats.norm.pdf(stats.norm.isf(CVAR_TAIL)) / CVAR_TAIL
    return Case(cvar.build(tail=CVAR_TAIL), sampler, truth)


def shortfall(demand, order):
    """The mean of the demand beyond the order."""
    return integrate.quad(demand.sf, order, np.inf)[0]


def drawn_from(*demands):
    return lambda rng, n: {"demand": np.column_stack([d.rvs(n, random_state=rng) for d in demands])}


def stocking_model(goods):
    m = pyo.ConcreteModel()
    m.goods = pyo.RangeSet(0, goods - 1)
    m.demand = pyo.Param(m.goods, mutable=True, initialize=0, within=pyo.Reals)
    m.order = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    return m


def declared(m):
    return dro.declare_samples(m, {"demand": np.zeros((2, len(m.goods)))}, first_stage=[m.order])


def fill_rate(rate, *demands):
    """The least stock that meets this share of all demand. The goods run out equally often."""
    m = stocking_model(len(demands))
    m.short = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    m.meet = pyo.Constraint(m.goods, rule=lambda m, j: m.order[j] + m.short[j] >= m.demand[j])
    m.service = pyo.Constraint(expr=sum(m.short[:]) <= (1 - rate) * sum(m.demand[:]))
    m.cost = pyo.Objective(expr=sum(m.order[:]))
    dro.declare_expectation(declared(m), m.service)

    def unmet(chance):
        return sum(shortfall(d, d.isf(chance)) - (1 - rate) * d.mean() for d in demands)

    chance = optimize.brentq(unmet, 1e-6, 0.9, xtol=1e-12)
    return Case(m, drawn_from(*demands), sum(d.isf(chance) for d in demands))


def own_binaries(probability, demand, goods=1):
    """Joint service of like goods, with the binary and the big M written by hand."""
    m = stocking_model(goods)
    m.fails = pyo.Var(within=pyo.Binary)
    big = float(demand.isf(1e-12))
    m.meet = pyo.Constraint(m.goods, rule=lambda m, j: m.order[j] + big * m.fails >= m.demand[j])
    m.service = pyo.Constraint(expr=m.fails <= 1 - probability)
    m.cost = pyo.Objective(expr=sum(m.order[:]))
    dro.declare_expectation(declared(m), m.service)
    return Case(m, drawn_from(*[demand] * goods), goods * demand.ppf(probability ** (1 / goods)))


def steep_margin(price, *demands):
    """All demand sells at 3. A unit costs 1 if it is ordered ahead, and else `price`."""
    m = stocking_model(len(demands))
    m.short = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    m.meet = pyo.Constraint(m.goods, rule=lambda m, j: m.order[j] + m.short[j] >= m.demand[j])
    profit = 3 * sum(m.demand[:]) - sum(m.order[:]) - price * sum(m.short[:])
    m.profit = pyo.Objective(expr=profit, sense=pyo.maximize)
    orders = [d.isf(1 / price) for d in demands]
    truth = sum(
        3 * d.mean() - x - price * shortfall(d, x) for d, x in zip(demands, orders, strict=True)
    )
    return Case(declared(m), drawn_from(*demands), truth)


def seven_goods():
    model, _ = chance_problems.goods(2, np.random.default_rng(0))
    demands = [stats.norm(mean, mean / 4) for mean in chance_problems.MEANS]
    return Case(model, drawn_from(*demands), chance_problems.goods_optimum())


def outside(name):
    if "PYOMO_DRO_DATA" not in os.environ:
        raise FileNotFoundError("set PYOMO_DRO_DATA to the folder of outside data")
    return Path(os.environ["PYOMO_DRO_DATA"]) / name


def lands():
    """Three independent demands, each uniform on 0, 0.04, ..., 3.96."""
    model = dro.read_smps(outside("smps/lands3/lands3.cor"), samples=2)
    return Case(model, lambda rng, n: {"rhs": 0.04 * rng.integers(100, size=(n, 3))}, 225.6294)


# The interval's constants and its search were developed on problems of these kinds.
TUNED = {
    "portfolio": long_short_portfolio,
    "weak_portfolio": partial(long_short_portfolio, signal=0.1),
    "newsvendor": normal_newsvendor,
    "skewed_newsvendor": partial(lognormal_newsvendor, 3),
    "cvar_normal": cvar_mixture,
    "cvar_t3": partial(cvar_mixture, 3),
    "cvar_t5": partial(cvar_mixture, 5),
    "tied_assets": tied_assets,
    "one_skewed_item": partial(lognormal_newsvendor, 1),
    "cash_or_risk": cash_or_risk,
    "steep_newsvendor": partial(lognormal_newsvendor, 1, 50.0),
    "heavy_tail": partial(lognormal_newsvendor, 1, 20.0),
    "close_calls": close_calls,
    "fill_rate": partial(fill_rate, 0.99, stats.lognorm(0.5)),
    "seven_goods": seven_goods,
    "own_binaries": partial(own_binaries, 0.95, stats.gamma(4)),
}
# These played no part in that choice.
UNSEEN = {
    "lands": lands,
    "farmer": lambda: Case(farmer.build(farmer.synthetic(20_000))),
    "stocks": lambda: Case(portfolio.build(pd.read_csv(outside("monthly_returns.csv")))),
    "restaurant": lambda: Case(newsvendor.build(pd.read_csv(outside("restaurant_demand.csv")))),
    "ar1_portfolio": partial(long_short_portfolio, persistence=0.6),
    "ar1_cvar": persistent_cvar,
    "rush_orders": partial(steep_margin, 80, stats.weibull_min(1.2), stats.lomax(6, scale=5)),
    "shared_fill_rate": partial(fill_rate, 0.98, stats.weibull_min(1.5), stats.invgauss(0.4)),
    "joint_binaries": partial(own_binaries, 0.9, stats.weibull_min(2), 3),
    "wide_newsvendor": partial(lognormal_newsvendor, 40),
    "many_tied_assets": partial(tied_assets, 70),
}
PROBLEMS = TUNED | UNSEEN
