"""What an expert would write by hand instead. Each solves to a relative gap of 1e-6.

The duals are those of Duchi, Glynn and Namkoong without lambda, for equally likely scenarios, with
the losses centred and scaled to unit variance at a sensible decision. Finding that scale is not
timed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from operator import methodcaller
from typing import Any

import clarabel
import numpy as np
import pyomo.environ as pyo
from pyomo.common.gc_manager import PauseGC
from pyomo.core.expr import LinearExpression
from scipy import sparse

import pyomo_dro as dro
from benchmarks.instances import Extensive, Farmer, Newsvendor, average_cost, loaded_highs
from benchmarks.timing import Answer, Side
from models import farmer

WITH_SCALE = methodcaller("with_scale")


def conic(ball: Any) -> Side:
    """Chi-square, KL or empirical likelihood."""
    return Side("Clarabel", lambda instance: _conic(instance, ball), WITH_SCALE, from_pyomo=False)


def pyomo_dual(ball: Any) -> Side:
    """Any divergence of the Cressie-Read family."""
    return Side("Pyomo dual in Ipopt", lambda instance: _pyomo_dual(instance, ball), WITH_SCALE)


def extensive_form(ball: Any = None, *, baseline: bool = False) -> Side:
    """The plain average, CVaR or total variation."""
    run = partial(_on_arrays, ball=ball)
    return Side("HiGHS extensive form", run, baseline=baseline, from_pyomo=False)


def pyomo_extensive_form(ball: Any = None, *, baseline: bool = False) -> Side:
    """The same linear program, written in Pyomo."""
    return Side("Pyomo and HiGHS", partial(_through_pyomo, ball=ball), baseline=baseline)


def pyomo_vertices(moves: Any) -> Side:
    """The newsvendor, with a copy of each sample's recourse for each move that may be the worst."""
    return Side("Pyomo vertices in HiGHS", partial(_vertices, moves=np.asarray(moves)))


def _scaled(instance: Any) -> tuple[Extensive, Any, float, float, float]:
    """The form, its cost as a row, the losses' mean and spread, and the outcomes' mean / spread."""
    form, typical = instance.extensive(), instance.typical
    cost = np.append(form.cost, np.zeros(form.outcomes.shape[1] - len(form.cost)))
    centre, spread = float(typical.mean()), float(typical.std()) or 1.0
    shift = (centre - float(form.cost @ instance.guess)) / spread
    return form, sparse.csr_array(cost[None]), centre, spread, shift


class _Cones:
    """Gathers `rows @ variables + offset in cone`, where the rows come in blocks by variable."""

    def __init__(self, **widths: int) -> None:
        self.widths = widths
        self.rows: list[Any] = []
        self.offsets: list[Any] = []
        self.cones: list[Any] = []

    def affine(self, height: int, offset: Any = 0.0, **blocks: Any) -> tuple[Any, Any]:
        """A number stands for a column of it, or for that multiple of the identity."""
        parts = []
        for name, width in self.widths.items():
            block = blocks.get(name, sparse.csr_array((height, width)))
            if np.isscalar(block):
                block = block * (np.ones((height, 1)) if width == 1 else sparse.eye_array(width))
            parts.append(sparse.csr_array(block))
        return sparse.hstack(parts, format="csr"), np.broadcast_to(offset, height)

    def add(self, kind: Any, *parts: tuple[Any, Any]) -> None:
        rows = sparse.vstack([rows for rows, _ in parts], format="csr")
        offsets = np.concatenate([offset for _, offset in parts])
        if kind is clarabel.ExponentialConeT:  # one cone for each row of the three parts
            order = np.arange(len(offsets)).reshape(3, -1).T.ravel()
            rows, offsets = rows[order], offsets[order]
            self.cones += [kind()] * (len(offsets) // 3)
        elif len(offsets):
            self.cones.append(kind(len(offsets)))
        self.rows.append(rows)
        self.offsets.append(offsets)

    def within(self, matrix: Any, lower: Any, upper: Any) -> None:
        equal, matrix = lower == upper, sparse.csr_array(matrix)
        self.add(clarabel.ZeroConeT, self.affine(equal.sum(), -lower[equal], z=matrix[equal]))
        for sign, side in ((1, lower), (-1, upper)):
            kept = np.isfinite(side) & ~equal
            part = self.affine(kept.sum(), -sign * side[kept], z=sign * matrix[kept])
            self.add(clarabel.NonnegativeConeT, part)

    def minimise(self, objective: Any, gap: float) -> Any:
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, gap, 0.0
        matrix = -sparse.vstack(self.rows, format="csc")
        nothing = sparse.csc_array((len(objective), len(objective)))
        offsets = np.concatenate(self.offsets)
        return clarabel.DefaultSolver(
            nothing, objective, matrix, offsets, self.cones, settings
        ).solve()


def _conic(instance: Any, ball: Any) -> Answer:
    form, cost, centre, spread, shift = _scaled(instance)
    (n, width), r = form.outcomes.shape, ball.sized(form.outcomes.shape[0]).r
    extra = n if form.softplus else 0
    cones = _Cones(z=width, eta=1, t=1, w=n, loss=extra, u=extra, v=extra)
    affine, exponential = cones.affine, clarabel.ExponentialConeT
    cones.within(form.matrix, form.row_lower, form.row_upper)
    cones.within(sparse.eye_array(width), form.lower, form.upper)
    if form.softplus:
        cones.add(exponential, affine(n, loss=-1), affine(n, 1.0), affine(n, u=1))
        cones.add(exponential, affine(n, z=form.outcomes, loss=-1), affine(n, 1.0), affine(n, v=1))
        cones.add(clarabel.NonnegativeConeT, affine(n, 1.0, u=-1, v=-1))
        excess = affine(n, -shift, loss=1 / spread, eta=-1)
    else:
        excess = affine(n, -shift, z=form.outcomes / spread, eta=-1)
    mean, w = np.full((1, n), 1 / n), affine(n, w=1)
    if ball.k == 2:
        cones.add(clarabel.NonnegativeConeT, (w[0] - excess[0], -excess[1]))
        cones.add(clarabel.SecondOrderConeT, affine(1, t=1), affine(n, w=n**-0.5))
        price = math.sqrt(1 + r)
    elif ball.k == 1:
        cones.add(exponential, excess, affine(n, t=1), w)
        cones.add(clarabel.NonnegativeConeT, affine(1, t=1, w=-mean))
        price = r / 2
    else:
        cones.add(exponential, w, affine(n, t=1), (-excess[0], -excess[1]))
        cones.add(clarabel.NonnegativeConeT, affine(1, w=mean))
        price = -math.exp(-r / 2)
    objective = affine(1, z=cost / spread, eta=1, t=price)[0].toarray()[0]
    found = cones.minimise(objective, 1e-6 * abs(centre) / spread)
    value = instance.sense * spread * (found.obj_val + shift)
    return Answer(value, np.array(found.x[: len(form.cost)]), str(found.status))


def _pyomo_dual(instance: Any, ball: Any) -> Answer:
    form, cost, _, spread, shift = _scaled(instance)
    n, first = form.outcomes.shape[0], len(form.cost)
    with PauseGC():
        m, z = _in_pyomo(form)
        if form.softplus:
            losses = [pyo.log(1 + pyo.exp(u)) / spread - shift for u in _sums(form.outcomes, z)]
        else:
            losses = [outcome - shift for outcome in _sums(form.outcomes / spread, z)]
        worst = _write_dual(m, losses, ball.k, ball.sized(n).r)
        m.objective = pyo.Objective(expr=100 * (_sums(cost / spread, z)[0] + worst))
    results = pyo.SolverFactory("dro.ipopt").solve(m, options={"tol": 1e-8})
    value = instance.sense * spread * (m.objective() / 100 + shift)
    return Answer(
        value, np.array([v.value for v in z[:first]]), str(results.solver.termination_condition)
    )


def _in_pyomo(form: Extensive) -> tuple[Any, list[Any]]:
    """A model with the form's variables and rows."""
    m = pyo.ConcreteModel()
    bounds = list(zip(form.lower.tolist(), form.upper.tolist(), strict=True))
    m.z = pyo.Var(range(len(bounds)), bounds=lambda m, j: bounds[j], initialize=0.0)
    z = list(m.z.values())
    m.rows = pyo.ConstraintList()
    for low, body, high in zip(form.row_lower, _sums(form.matrix, z), form.row_upper, strict=True):
        m.rows.add((float(low), body, float(high)))
    return m, z


def _write_dual(m: Any, losses: list[Any], k: float, r: float) -> Any:
    m.eta = pyo.Var(initialize=0)
    m.t = pyo.Var(bounds=(1e-8, None), initialize=1)
    m.w = pyo.Var(range(len(losses)), bounds=(1e-8, None), initialize=1)
    t, ws, n = m.t, list(m.w.values()), len(losses)
    for loss, w in zip(losses, ws, strict=True):
        room = 2 * t * (pyo.log(w) - pyo.log(t)) if k == 1 else w if k > 1 else -w
        m.rows.add(loss <= m.eta + room)
    if k == 1:
        return m.eta + r * t + 2 * (sum(ws) / n - t)
    if k == 0:
        m.rows.add(t * (pyo.log(t) - sum(map(pyo.log, ws)) / n) <= 0)
        return m.eta - math.exp(-r / 2) * t
    power, price = k / (k - 1), (1 + k * (k - 1) * r / 2) ** (1 / k)
    moment = sum(w**power for w in ws) / n * t ** (1 - power)
    m.rows.add(moment >= t if k < 0 else moment <= t)
    return m.eta + (price if k > 1 else -price) * t


def _sums(matrix: Any, variables: list[Any]) -> list[Any]:
    matrix = sparse.csr_array(matrix)
    starts, values = matrix.indptr.tolist(), matrix.data.tolist()
    used = [variables[j] for j in matrix.indices.tolist()]
    return [
        LinearExpression(linear_coefs=values[a:b], linear_vars=used[a:b])
        for a, b in pairwise(starts)
    ]


def _linear_program(instance: Any, ball: Any) -> tuple[Extensive, Any]:
    form = instance.extensive()
    (n, width), first = form.outcomes.shape, len(form.cost)
    cost = average_cost(form)
    if ball is not None:  # the new variables are eta, lambda, and an excess for each scenario
        one, cvar = np.ones((n, 1)), isinstance(ball, dro.CVaR)
        rows = [
            [form.matrix, None, None, None],
            [form.outcomes, -one, 0 * one, -sparse.eye_array(n)],
        ]
        rows += [] if cvar else [[None, None, -one, sparse.eye_array(n)]]
        added = n * (len(rows) - 1)
        prices = [1.0, 0.0, 1 / n / ball.tail] if cvar else [1.0, ball.radius, 1 / n]
        cost = np.r_[form.cost, np.zeros(width - first), np.repeat(prices, [1, 1, n])]
        form = Extensive(
            form.cost,
            None,
            np.r_[form.lower, -np.inf, np.zeros(n + 1)],
            np.r_[form.upper, np.full(n + 2, np.inf)],
            sparse.block_array(rows),
            np.r_[form.row_lower, np.full(added, -np.inf)],
            np.r_[form.row_upper, np.zeros(added)],
        )
    return form, cost


def _on_arrays(instance: Any, ball: Any) -> Answer:
    form, cost = _linear_program(instance, ball)
    highs = loaded_highs(form, cost)
    highs.run()
    decision = np.array(highs.getSolution().col_value[: len(form.cost)])
    return Answer(instance.sense * highs.getObjectiveValue(), decision)


def _through_pyomo(instance: Any, ball: Any) -> Answer:
    form, cost = _linear_program(instance, ball)
    with PauseGC():
        m, z = _in_pyomo(form)
        m.objective = pyo.Objective(expr=_sums(cost[None], z)[0])
        pyo.SolverFactory("highs").solve(m)
    return Answer(instance.sense * m.objective(), np.array([v.value for v in z[: len(form.cost)]]))


def _vertices(instance: Newsvendor, moves: Any) -> Answer:
    demand = (instance.data.to_numpy()[:, None] + moves).tolist()
    price, cost = instance.price.tolist(), instance.cost.tolist()
    days, corners, goods = range(len(demand)), range(len(moves)), range(len(price))
    with PauseGC():
        m = pyo.ConcreteModel()
        m.order = pyo.Var(goods, bounds=(0, None))
        m.sold = pyo.Var(days, corners, goods, bounds=lambda m, s, k, j: (0, demand[s][k][j]))
        m.in_stock = pyo.Constraint(
            days, corners, goods, rule=lambda m, s, k, j: m.sold[s, k, j] <= m.order[j]
        )

        def sales(s: int, k: int) -> Any:
            return sum(price[j] * m.sold[s, k, j] for j in goods)

        if len(corners) == 1:
            total = sum(sales(s, 0) for s in days)
        else:
            m.least = pyo.Var(days)
            m.at_most = pyo.Constraint(
                days, corners, rule=lambda m, s, k: m.least[s] <= sales(s, k)
            )
            total = sum(m.least.values())
        profit = total / len(days) - sum(cost[j] * m.order[j] for j in goods)
        m.profit = pyo.Objective(expr=profit, sense=pyo.maximize)
        pyo.SolverFactory("highs").solve(m)
    return Answer(m.profit(), instance.decision(m))


def rsome(allowed: Callable[[Any], list[Any]]) -> Side:
    """The newsvendor or the farmer. `allowed(move)` lists the constraints on a sample's move."""
    return Side("RSOME", lambda instance: _rsome(instance, allowed), from_pyomo=False)


def _rsome(instance: Newsvendor | Farmer, allowed: Callable[[Any], list[Any]]) -> Answer:
    from rsome import E
    from rsome.dro import Model

    samples = instance.data.to_numpy()
    n, width = samples.shape
    model = Model(n)
    data, ambiguity = model.rvar(width), model.ambiguity()
    x, sold = model.dvar(width), model.dvar(width)
    recourse = [sold, model.dvar(3)] if isinstance(instance, Farmer) else [sold]
    for i, sample in enumerate(samples):
        ambiguity[i].suppset(*allowed(data - sample))
        for variable in recourse:
            variable.adapt(i)
    ambiguity.probset(model.p == 1 / n)
    if isinstance(instance, Farmer):  # under a box, recourse that ignores the move is exact
        other, signs = recourse[1], np.array([1, 1, -1])
        prices = np.append(-instance.buying, farmer.PRICE_OVER_QUOTA)
        model.maxinf(E(instance.selling @ sold + prices @ other - instance.planting @ x), ambiguity)
        model.st(data * x + signs * other - sold >= instance.feed, other >= 0)
        model.st(x.sum() <= farmer.LAND, sold[2] <= farmer.QUOTA)
    else:
        sold.adapt(data)
        model.maxinf(E(instance.price @ sold - instance.cost @ x), ambiguity)
        model.st(sold <= x, sold <= data)
    model.st(x >= 0, sold >= 0)
    model.solve(display=False)
    return Answer(model.get(), x.get())
