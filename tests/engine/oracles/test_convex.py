"""Recourse with separable convex costs, against Clarabel and against roots found by hand."""

import clarabel
import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import optimize, sparse

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.component import UnboundedRecourse
from pyomo_dro.engine.oracles.oracle import Oracle
from tests.engine.problems import program_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class RandomQuadratic:
    """Small whole numbers, which make ties, with every kind of row and of bound."""

    def __init__(self, seed, size=6):
        rng, self.size = np.random.default_rng(seed), size
        rows, width = rng.integers(1, 6), rng.integers(2, 8)
        self.W = rng.integers(-2, 3, (rows, width)) * 1.0
        self.W[:, 0] = 1.0
        self.T, self.kinds = rng.integers(-1, 2, (rows, 2)) * 1.0, rng.choice(3, rows)
        self.sides = rng.integers(-3, 4, (size, rows)) * 1.0
        self.q = rng.integers(-2, 5, (size if seed % 3 == 0 else 1, width)) * np.ones((size, 1))
        self.h = rng.choice([0, 0, 1, 3], (size if seed % 4 == 0 else 1, width)) * np.ones(
            (size, 1)
        )
        self.h[:, 0] += 1
        self.lower = rng.choice([0, 0, -1, -np.inf], width)
        self.upper = rng.choice([0, 2, 5, np.inf, np.inf], width)

    def model(self, sense=1):
        (rows, width), m = self.W.shape, pyo.ConcreteModel()
        m.side = pyo.Param(range(rows), mutable=True, initialize=0)
        m.q, m.h = (pyo.Param(range(width), mutable=True, initialize=1) for _ in range(2))
        m.x = pyo.Var(range(2), bounds=(-2, 2))
        m.y = pyo.Var(range(width), bounds=lambda m, j: (self.lower[j], self.upper[j]))
        m.rows = pyo.ConstraintList()
        for i, kind in enumerate(self.kinds):
            body = sum(
                a * v for a, v in zip([*self.W[i], *self.T[i]], [*m.y[:], *m.x[:]], strict=True)
            )
            m.rows.add([body <= m.side[i], body >= m.side[i], body == m.side[i]][kind])
        cost = sum(m.q[j] * m.y[j] + m.h[j] / 2 * m.y[j] ** 2 for j in m.y)
        m.cost = pyo.Objective(expr=sense * cost, sense=sense)
        data = {"side": self.sides, "q": self.q, "h": self.h}
        return dro.declare_samples(m, data, first_stage=[m.x])

    def loss(self, x, k):
        room, identity = self.sides[k] - self.T @ x, np.eye(self.W.shape[1])
        below, above = self.kinds != 1, self.kinds != 0
        matrix = np.vstack([self.W[below], -self.W[above], identity, -identity])
        sides = np.r_[room[below], -room[above], self.upper, -self.lower]
        kept, settings = np.isfinite(sides), clarabel.DefaultSettings()
        settings.verbose = False
        rows = sparse.csc_array(matrix[kept]), sides[kept], [clarabel.NonnegativeConeT(kept.sum())]
        hessian = sparse.csc_array(np.diag(self.h[k]))
        if optimize.linprog(0 * self.q[k], matrix[kept], sides[kept], bounds=(None, None)).status:
            return np.inf
        found = clarabel.DefaultSolver(hessian, self.q[k], *rows, settings).solve()
        return found.obj_val if "Solved" in str(found.status) else -np.inf


POINTS = np.array([[0.0, 0.0], [1.0, -2.0], [0.3, 1.7]])


@pytest.mark.parametrize("seed", range(24))
def test_quadratic_values_are_optimal_and_cuts_hold_everywhere(seed):
    problem = RandomQuadratic(seed)
    oracle = Oracle(program_of(problem.model()), np.ones(1))
    truth = np.array([[problem.loss(x, k) for k in range(problem.size)] for x in POINTS])
    for x, losses in zip(POINTS, truth, strict=True):
        if (losses == -np.inf).any():
            with pytest.raises(UnboundedRecourse):
                oracle.evaluate(x, Control())
            continue
        found, is_feasible = oracle.evaluate(x, Control()), np.isfinite(losses)
        np.testing.assert_allclose(found.losses, losses, atol=1e-5, rtol=1e-6)
        cuts = found.losses + (POINTS - x) @ found.jacobian()
        assert (cuts <= truth + 1e-5)[:, is_feasible].all()
        assert bool(found.feasibility_cuts(np.ones(problem.size, bool), Control())) != all(
            is_feasible
        )


DEMAND = np.random.default_rng(1).uniform(2, 10, 150)
# Each is a cost of the sales s given the demand d, in an algebra such as NumPy's or Pyomo's.
COSTS = {
    "square": lambda s, d, _: (d - s) ** 2,
    "power": lambda s, d, _: s**1.5 - 6 * s,
    "falling price": lambda s, d, _: -(d - 0.7 * s) * s,
    "utility": lambda s, d, algebra: -d * algebra.log(1 + s),
    "root and exponential": lambda s, d, algebra: algebra.exp(s - d) - 8 * algebra.sqrt(s),
}


def stall(cost, demand, sense, domain):
    m = pyo.ConcreteModel()
    m.d = pyo.Param(mutable=True, initialize=demand)
    m.order, m.sold = pyo.Var(bounds=(0, 12), within=domain), pyo.Var(bounds=(0, None))
    m.stocked = pyo.Constraint(expr=m.sold <= m.order)
    m.wanted = pyo.Constraint(expr=m.sold <= m.d)
    m.cost = pyo.Objective(expr=sense * (m.order + cost(m.sold, m.d, pyo)), sense=sense)
    return m


def least_mean(cost, orders):
    """By ternary search for each sample's sales."""
    low, high = 0.0, np.minimum(orders[:, None], DEMAND)
    for _ in range(60):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        falls = cost(left, DEMAND, np) > cost(right, DEMAND, np)
        low, high = np.where(falls, left, low), np.where(falls, high, right)
    return (orders + cost(low, DEMAND, np).mean(axis=1)).min()


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize(("sense", "domain"), [(1, pyo.Reals), (-1, pyo.Reals), (-1, pyo.Integers)])
def test_a_lone_variable_with_a_convex_cost(name, sense, domain):
    m = stall(COSTS[name], 1.0, sense, domain)
    found = dro.solve(dro.declare_samples(m, {"d": DEMAND}, first_stage=[m.order]))
    near = m.order.value + np.linspace(-0.05, 0.05, 41) * (domain is pyo.Reals)
    truth = least_mean(COSTS[name], np.append(np.arange(13.0), near.round(9).clip(0)))
    assert found.status == "optimal" and "Benders" in found.method
    assert sense * found.value == pytest.approx(truth, rel=2e-6)


def two_plants(demand=1.0):
    """A square of several variables, which needs a variable of the engine's own."""
    m = pyo.ConcreteModel()
    m.d = pyo.Param(mutable=True, initialize=demand)
    m.order, m.made = pyo.Var(bounds=(0, 12)), pyo.Var(range(2), bounds=(0, 1))
    missed = m.order + m.made[0] + m.made[1] - m.d
    m.cost = pyo.Objective(expr=m.order + m.made[0] + 2 * m.made[1] + missed**2 + m.order**2 / 9)
    return m


@pytest.mark.parametrize("is_built", [False, True])
def test_a_square_of_several_variables(is_built):
    demand, m = DEMAND[:10] if is_built else DEMAND, two_plants()
    if is_built:
        m = dro.from_builder(two_plants, demand.tolist(), first_stage=["order"])
    else:
        dro.declare_samples(m, {"d": demand}, first_stage=[m.order])

    def losses(order):
        cheap, dear = np.clip(demand - order - 0.5, 0, 1), np.clip(demand - order - 2, 0, 1)
        return order + order**2 / 9 + cheap + 2 * dear + (order + cheap + dear - demand) ** 2

    ball = dro.KL(radius=0.1)
    truth = optimize.minimize_scalar(lambda x: dro.worst_case(losses(x), ball).value, (0, 12))
    found = dro.solve(m, ball)
    assert (found.status, found.method) == ("optimal", "interior point")
    assert found.value == pytest.approx(truth.fun, rel=2e-6)
    assert found.by_scenario("made").shape == (len(demand), 2)
