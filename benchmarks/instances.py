"""Each problem three ways: a declared model, bare matrices for the peers, and a decision's losses.

Matrices and losses minimise; `sense` turns a loss back into the objective.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import highspy
import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy import sparse

import pyomo_dro as dro
from models import farmer, logistic, newsvendor, portfolio
from pyomo_dro.readers.smps.instance import read_instance


class MissingDataError(Exception):
    pass


@dataclass
class Extensive:
    """With z = (x, each scenario's recourse), scenario i loses cost @ x + outcomes[i] @ z."""

    cost: Any
    outcomes: Any
    lower: Any
    upper: Any
    matrix: Any
    row_lower: Any
    row_upper: Any
    integer: Any = None
    probabilities: Any = None  # equal, if left out
    softplus: bool = False  # the loss is log(1 + exp(outcome))


class Instance:
    sense = 1
    quick_to_judge = True
    first_stage: tuple[str, ...] = ()
    guess: Any  # a sensible decision, at which the peers' formulations are scaled
    typical: Any  # its losses

    def decision(self, model: Any) -> Any:
        return np.array(
            [v.value for name in self.first_stage for v in getattr(model, name).values()]
        )

    def with_scale(self) -> Self:
        self.typical = self.losses(self.guess)
        return self

    def losses(self, x: Any) -> Any:
        """Infinite where x is infeasible."""
        raise NotImplementedError


class Newsvendor(Instance):
    sense, first_stage = -1, ("order",)

    def __init__(self, n: int, items: int = 20) -> None:
        self.data = newsvendor.synthetic(n, items)
        self.price, self.cost = np.linspace(5, 9, items), np.full(items, 3.0)
        self.guess = self.data.mean().to_numpy()

    def model(self) -> Any:
        return newsvendor.build(self.data)

    def scenario(self, demand: Any) -> Any:
        """What a builder makes of one sample."""
        margins = list(enumerate(zip(self.price.tolist(), self.cost.tolist(), strict=True)))
        m, goods = pyo.ConcreteModel(), range(len(margins))
        m.order = pyo.Var(goods, within=pyo.NonNegativeReals)
        m.sold = pyo.Var(goods, bounds=lambda m, j: (0, demand[j]))
        m.in_stock = pyo.Constraint(goods, rule=lambda m, j: m.sold[j] <= m.order[j])
        profit = sum(price * m.sold[j] - cost * m.order[j] for j, (price, cost) in margins)
        m.profit = pyo.Objective(expr=profit, sense=pyo.maximize)
        return m

    def losses(self, x: Any, move: Any = 0.0) -> Any:
        x = np.maximum(x, 0)
        return self.cost @ x - np.clip(self.data.to_numpy() + move, 0, x) @ self.price

    def extensive(self) -> Extensive:
        n, items = self.data.shape
        each = sparse.eye_array(items)
        return Extensive(
            self.cost,
            _after(items, sparse.kron(sparse.eye_array(n), -self.price[None])),
            np.zeros(items * (n + 1)),
            np.append(np.full(items, np.inf), self.data.to_numpy()),
            sparse.hstack([sparse.kron(np.ones((n, 1)), -each), sparse.eye_array(n * items)]),
            np.full(n * items, -np.inf),
            np.zeros(n * items),
        )


class Portfolio(Instance):
    sense, first_stage = -1, ("weight",)

    def __init__(self, n: int, assets: int = 20, *, interior: bool = False) -> None:
        self.data = portfolio.synthetic(n, assets)
        if interior:  # independent assets of like merit, so that most are worth holding
            noise = np.random.default_rng(0).normal(size=(n, assets))
            self.data[:] = np.linspace(0.0095, 0.0105, assets) + 0.05 * noise
        self.guess = np.full(assets, 1 / assets)

    def model(self) -> Any:
        return portfolio.build(self.data)

    def losses(self, x: Any) -> Any:
        x = np.maximum(x, 0)
        return -self.data.to_numpy() @ (x / x.sum())

    def extensive(self) -> Extensive:
        zeros, one = np.zeros(self.data.shape[1]), np.ones(1)
        outcomes, invested = sparse.csr_array(-self.data.to_numpy()), sparse.csr_array([zeros + 1])
        return Extensive(zeros, outcomes, zeros, zeros + np.inf, invested, one, one)


class Farmer(Instance):
    sense, first_stage = -1, ("acres",)
    guess = np.array([120.0, 80.0, 300.0])
    planting, feed = np.array([*farmer.PLANTING.values()]), np.array([*farmer.FEED.values(), 0])
    selling = np.array([*farmer.SELLING.values()])
    buying = np.array([*farmer.BUYING.values()])

    def __init__(self, n: int) -> None:
        self.data = farmer.synthetic(n)

    def model(self) -> Any:
        return farmer.build(self.data)

    def losses(self, x: Any, move: Any = 0.0) -> Any:
        x = np.maximum(x, 0)
        x = x * min(1, farmer.LAND / x.sum())
        spare = (self.data.to_numpy() + move) * x - self.feed
        over_quota = np.maximum(spare[:, 2] - farmer.QUOTA, 0)
        income = np.maximum(spare, 0) @ self.selling + np.minimum(spare[:, :2], 0) @ self.buying
        return self.planting @ x - income + (self.selling[2] - farmer.PRICE_OVER_QUOTA) * over_quota

    def extensive(self) -> Extensive:
        """The recourse is three sales, two purchases and the beets over quota, in hundreds."""
        n, each = len(self.data), sparse.eye_array(len(self.data))
        uses = np.hstack([-np.eye(3), np.diag([1, 1, -1])])
        prices = np.concatenate([-self.selling, self.buying, [-farmer.PRICE_OVER_QUOTA]])
        places = np.arange(3 * n), np.tile(np.arange(3), n)
        harvest = sparse.coo_array((self.data.to_numpy().ravel() / 100, places))
        most = np.where(np.arange(6) == 2, farmer.QUOTA / 100, np.inf)
        return Extensive(
            self.planting,
            _after(3, sparse.kron(each, 100 * prices[None])),
            np.zeros(3 + 6 * n),
            np.append(np.full(3, np.inf), np.tile(most, n)),
            sparse.block_array([[np.ones((1, 3)) / 100, None], [harvest, sparse.kron(each, uses)]]),
            np.append(-np.inf, np.tile(self.feed / 100, n)),
            np.append(farmer.LAND / 100, np.full(3 * n, np.inf)),
        )


class Logistic(Instance):
    first_stage = ("weight", "intercept")

    def __init__(self, n: int, features: int = 20) -> None:
        self.data = logistic.synthetic(n, features)
        self.guess = np.append(np.linspace(-1, 1, features), 0.5)

    def model(self) -> Any:
        return logistic.build(self.data)

    def losses(self, x: Any) -> Any:
        return np.logaddexp(0, self._against() @ x)

    def extensive(self) -> Extensive:
        zeros, none = np.zeros(len(self.guess)), np.empty(0)
        outcomes, matrix = sparse.csr_array(self._against()), sparse.csr_array((0, len(zeros)))
        return Extensive(
            zeros, outcomes, zeros - np.inf, zeros + np.inf, matrix, none, none, softplus=True
        )

    def _against(self) -> Any:
        return self.data.assign(label=1).to_numpy() * (1 - 2 * self.data[["label"]].to_numpy())


@dataclass
class Stages:
    """One scenario's program, the decision first. Sample i adds shifts[i] to rows `moved`."""

    core: Extensive  # its `cost` covers both stages, and it has no `outcomes`
    first: int
    moved: Any
    shifts: Any

    def recourse_rows(self) -> Any:
        used = np.diff(self.core.matrix[:, self.first :].indptr) > 0
        used[self.moved] = True
        return used


class RandomSides(Instance):
    """A linear problem whose right-hand sides alone are random."""

    quick_to_judge = False

    def stages(self) -> Stages:
        raise NotImplementedError

    def extensive(self, count: int | None = None) -> Extensive:
        stages = self.stages()
        core, first, later = stages.core, stages.first, stages.recourse_rows()
        n = count or len(stages.shifts)
        each, shifts = sparse.eye_array(n), np.zeros((n, len(later)))
        shifts[:, stages.moved] = stages.shifts[:n]
        top, bottom = core.matrix[~later], core.matrix[later]
        linking = sparse.kron(np.ones((n, 1)), bottom[:, :first])

        def columns(values: Any) -> Any:
            return np.append(values[:first], np.tile(values[first:], n))

        return Extensive(
            core.cost[:first],
            _after(first, sparse.kron(each, core.cost[None, first:])),
            columns(core.lower),
            columns(core.upper),
            sparse.block_array(
                [[top[:, :first], None], [linking, sparse.kron(each, bottom[:, first:])]]
            ),
            np.append(core.row_lower[~later], (core.row_lower + shifts)[:, later]),
            np.append(core.row_upper[~later], (core.row_upper + shifts)[:, later]),
            columns(core.integer),
            None if count else core.probabilities,
        )

    def with_scale(self) -> Self:
        """At the best decision for three samples, in a few more."""
        highs = loaded_highs(form := self.extensive(3), average_cost(form))
        highs.run()
        self.guess = np.array(highs.getSolution().col_value[: len(form.cost)])
        self.typical = self.losses(self.guess, 10)
        return self

    def losses(self, x: Any, count: int | None = None) -> Any:
        stages = self.stages()
        core, first, moved = stages.core, stages.first, stages.moved.astype(np.int32)
        highs = loaded_highs(core, core.cost)
        x = np.clip(x, core.lower[:first], core.upper[:first])
        highs.changeColsBounds(first, np.arange(first, dtype=np.int32), x, x)
        highs.setOptionValue("primal_feasibility_tolerance", 1e-5)  # a peer's x is not exact
        losses = []
        for shift in stages.shifts[:count]:
            sides = core.row_lower[moved] + shift, core.row_upper[moved] + shift
            highs.changeRowsBounds(len(moved), moved, *sides)
            highs.run()
            solved = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
            losses.append(highs.getObjectiveValue() if solved else np.inf)
        return np.array(losses)


class Smps(RandomSides):
    """Reading and sampling the files is part of every side's time."""

    first_stage = ("x",)

    def __init__(self, name: str, n: int | None = None) -> None:
        self.path = Path(os.environ.get("PYOMO_DRO_DATA", ""), "smps", name, f"{name}.cor")
        self.n = n
        if not self.path.exists():
            raise MissingDataError(f"set PYOMO_DRO_DATA to the folder that holds smps/{name}.")

    def model(self) -> Any:
        return dro.read_smps(self.path, samples=self.n, seed=0)

    def stages(self) -> Stages:
        read = read_instance(self.path, None, None)
        table = read.enumerate() if self.n is None else read.sample(self.n, 0)
        core, is_first = read.core, read.stages.first_columns
        assert is_first[: is_first.sum()].all() and core.sense == 1 and not core.constant
        assert all(entry.kind == "rhs" for entry in read.entries)
        moved = np.array([core.names.rows[entry.row] for entry in read.entries])
        parts = core.lower, core.upper, core.matrix, core.row_lower, core.row_upper
        program = Extensive(core.cost, None, *parts, core.integer, table.probabilities)
        return Stages(program, int(is_first.sum()), moved, table.values - core.rhs[moved])


class Network(RandomSides):
    """Stock some depots, then ship to shops. The recourse does not fall into parts."""

    first_stage = ("stock",)
    stocking, shortage = 2.0, 12.0

    def __init__(self, n: int, depots: int = 4, shops: int = 6) -> None:
        self.depots, self.shops = depots, shops
        rng = np.random.default_rng(1)
        self.freight = rng.uniform(0.5, 5, (self.depots, self.shops))
        self.data = pd.DataFrame(rng.gamma(4, 5, (n, self.shops)))

    def model(self) -> Any:
        m = pyo.ConcreteModel()
        depots, shops = range(self.depots), range(self.shops)
        m.demand = pyo.Param(shops, mutable=True, initialize=0)
        m.stock = pyo.Var(depots, bounds=(0, None))
        m.ship = pyo.Var(depots, shops, bounds=(0, None))
        m.short = pyo.Var(shops, bounds=(0, None))
        m.sent = pyo.Constraint(depots, rule=lambda m, i: sum(m.ship[i, :]) <= m.stock[i])
        m.met = pyo.Constraint(
            shops, rule=lambda m, j: sum(m.ship[:, j]) + m.short[j] >= m.demand[j]
        )
        m.cost = pyo.Objective(
            expr=self.stocking * sum(m.stock.values())
            + sum(float(self.freight[route]) * m.ship[route] for route in m.ship)
            + self.shortage * sum(m.short.values())
        )
        dro.declare_samples(m, samples={"demand": self.data}, first_stage=[m.stock])
        return m

    def scenario(self, demand: Any) -> Any:
        """What a builder makes of one sample."""
        m, freight = pyo.ConcreteModel(), self.freight.tolist()
        depots, shops = range(self.depots), range(self.shops)
        m.stock = pyo.Var(depots, bounds=(0, None))
        m.ship = pyo.Var(depots, shops, bounds=(0, None))
        m.short = pyo.Var(shops, bounds=(0, None))
        m.sent = pyo.Constraint(
            depots, rule=lambda m, i: sum(m.ship[i, j] for j in shops) <= m.stock[i]
        )
        m.met = pyo.Constraint(
            shops, rule=lambda m, j: sum(m.ship[i, j] for i in depots) + m.short[j] >= demand[j]
        )
        m.cost = pyo.Objective(
            expr=self.stocking * sum(m.stock.values())
            + sum(freight[i][j] * m.ship[i, j] for i in depots for j in shops)
            + self.shortage * sum(m.short.values())
        )
        return m

    def stages(self) -> Stages:
        depots, shops = np.eye(self.depots), np.eye(self.shops)
        sent, received = np.kron(depots, np.ones(self.shops)), np.tile(shops, self.depots)
        rows = [[depots, -sent, None], [None, received, sparse.csr_array(shops)]]
        matrix = sparse.block_array(rows, format="csr")
        cost = np.r_[
            [self.stocking] * self.depots, self.freight.ravel(), [self.shortage] * self.shops
        ]
        zeros, sides = np.zeros(len(cost)), np.zeros(matrix.shape[0])
        core = Extensive(
            cost, None, zeros, zeros + np.inf, matrix, sides, sides + np.inf, zeros > 0
        )
        return Stages(core, self.depots, self.depots + np.arange(self.shops), self.data.to_numpy())


def average_cost(form: Extensive) -> Any:
    n = form.outcomes.shape[0]
    cost = (np.full(n, 1 / n) if form.probabilities is None else form.probabilities) @ form.outcomes
    cost[: len(form.cost)] += form.cost
    return cost


def loaded_highs(form: Extensive, cost: Any) -> Any:
    highs, matrix = highspy.Highs(), sparse.csr_array(form.matrix)
    highs.silent()
    highs.setOptionValue("mip_rel_gap", 1e-6)
    every = np.arange(len(cost), dtype=np.int32)
    highs.addVars(len(cost), form.lower, form.upper)
    highs.changeColsCost(len(cost), every, cost)
    starts = matrix.indptr[:-1]
    highs.addRows(
        len(starts), form.row_lower, form.row_upper, matrix.nnz, starts, matrix.indices, matrix.data
    )
    if form.integer is not None and form.integer.any():
        highs.changeColsIntegrality(len(cost), every, form.integer.astype(np.uint8))
    return highs


def _after(columns: int, matrix: Any) -> Any:
    """With this many empty columns in front."""
    return sparse.hstack([sparse.csr_array((matrix.shape[0], columns)), matrix], format="csr")
