"""Badly scaled and degenerate problems, on both routes: dro.solve, and the dual in Ipopt."""

import numpy as np
import pyomo.environ as pyo
import pytest
from primal import Triangular

import pyomo_dro as dro

CASES = [
    "ordinary",
    "times 1e6",
    "times 1e-6",
    "plus 1e6",
    "constant",
    "huge radius",
    "ties",
    "zero probabilities",
    "tiny radius",
    "skewed probabilities",
    "rare disaster",
]


def portfolio(m):
    m.x = pyo.Var(range(3), bounds=(0, 1))
    m.budget = pyo.Constraint(expr=sum(m.x.values()) == 1)
    return sum((m.xi[j] * (j + 1) - 1 - j / 2) * m.x[j] for j in range(3))


def newsvendor(m):
    m.x = pyo.Var(within=pyo.NonNegativeReals)
    m.cost = pyo.Var()
    demand = 20 + 5 * m.xi[0]
    m.over = pyo.Constraint(expr=m.cost >= m.x - demand)
    m.under = pyo.Constraint(expr=m.cost >= 3 * (demand - m.x))
    return 2 + m.cost


def cvar(m):
    m.x = pyo.Var()
    m.excess = pyo.Var(within=pyo.NonNegativeReals)
    m.tail = pyo.Constraint(expr=m.excess >= m.xi[0] + 2 - m.x)
    return m.x + m.excess / 0.2


def build(loss, case, n):
    rng = np.random.default_rng(n)
    data, q = rng.normal(size=(n, 3)), np.ones(n)
    if case == "constant":
        data[:] = data[0]
    elif case == "ties":
        data = data.round().clip(-1, 1)
    elif case == "zero probabilities":
        q[::3], data[::3] = 0, 2 * data[::3]
    elif case == "skewed probabilities":
        q = np.geomspace(1, 1e-6, n)
    elif case == "rare disaster":
        q[0], data[0] = 1e-13, 6
    factor = {"times 1e6": 1e6, "times 1e-6": 1e-6}.get(case, 1)
    m = pyo.ConcreteModel()
    m.xi = pyo.Param(range(3), mutable=True, initialize=0)
    m.loss = pyo.Objective(expr=factor * loss(m) + 1e6 * (case == "plus 1e6"))
    return dro.declare_samples(m, {"xi": data}, first_stage=[m.x], probabilities=q / q.sum())


def check(loss, case, n, ball):
    ball = ball.resized({"huge radius": 1e3, "tiny radius": 1e-5}.get(case, 3.84 / n))
    m = build(loss, case, n)
    rewritten = pyo.TransformationFactory("dro.divergence").create_using(m, divergence=ball)
    assert pyo.check_optimal_termination(pyo.SolverFactory("dro.ipopt").solve(rewritten))
    solution = dro.solve(m, ball)
    assert solution.status == "optimal"
    assert rewritten.dro.objective() == pytest.approx(solution.value, rel=1e-5, abs=0)
    if case == "plus 1e6":  # the shift must not hide an error in the rest
        plain = dro.solve(build(loss, "ordinary", n), ball).value
        assert rewritten.dro.objective() - 1e6 == pytest.approx(plain, rel=1e-5)


@pytest.mark.parametrize("n", [pytest.param(30, marks=pytest.mark.ipopt), 300])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("loss", [portfolio, newsvendor, cvar])
@pytest.mark.parametrize("k", [3, 2, 1.5, 1, 0.5, 0, -1])
def test_both_routes_agree(k, loss, case, n):
    check(loss, case, n, dro.CressieRead(k))


@pytest.mark.ipopt
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("loss", [portfolio, newsvendor, cvar])
def test_both_routes_agree_on_a_users_divergence(loss, case):
    check(loss, case, 30, Triangular())
