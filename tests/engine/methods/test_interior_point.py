"""Quadratic recourse in all scenarios at once, against Clarabel and against Benders."""

import time

import clarabel
import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import sparse
from scipy.linalg import block_diag

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.engine import Engine
from pyomo_dro.engine.methods.choice import Method
from pyomo_dro.engine.methods.kinks.rounded_risk import rounded_worst_case
from pyomo_dro.engine.methods.search import Task
from tests.engine.methods.test_conformance import Clock
from tests.engine.oracles.test_convex import RandomQuadratic
from tests.engine.problems import program_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def least_mean(problem):
    """By Clarabel on the extensive form; infinite if that is infeasible or unbounded."""
    n, kinds = problem.size, np.tile(problem.kinds, problem.size)
    rows = np.hstack([np.tile(problem.T, (n, 1)), block_diag(*[problem.W] * n)])
    lower, upper = np.r_[-2, -2, [*problem.lower] * n], np.r_[2, 2, [*problem.upper] * n]
    sides, identity = problem.sides.ravel(), np.eye(len(lower))
    matrix = np.vstack([rows[kinds != 1], -rows[kinds != 0], identity, -identity])
    limits = np.r_[sides[kinds != 1], -sides[kinds != 0], upper, -lower]
    kept, settings = np.isfinite(limits), clarabel.DefaultSettings()
    settings.verbose = False
    cost = sparse.csc_array(np.diag(np.r_[0, 0, problem.h.ravel() / n]))
    cone = [clarabel.NonnegativeConeT(kept.sum())]
    found = clarabel.DefaultSolver(
        cost,
        np.r_[0, 0, problem.q.ravel() / n],
        *(sparse.csc_array(matrix[kept]), limits[kept], cone, settings),
    ).solve()
    return found.obj_val if "Solved" in str(found.status) else np.inf


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_end_as_in_clarabel(seed):
    problem, sense = RandomQuadratic(seed), (-1) ** seed
    if (truth := least_mean(problem)) == np.inf:
        with pytest.raises((dro.InfeasibleError, dro.UnboundedError)):
            dro.solve(problem.model(sense))
        return
    found = dro.solve(problem.model(sense))
    assert found.status == "optimal"
    assert sense * found.value == pytest.approx(truth, rel=2e-6, abs=1e-6)
    assert sense * found.bound <= truth + 1e-6


def inventory(scale=1.0, constant=0.0):
    """Orders within a budget. Stock spoils at a random rate, and rush orders cost their square."""
    rng, m, periods = np.random.default_rng(0), pyo.ConcreteModel(), range(6)
    m.demand, m.kept = (pyo.Param(periods, mutable=True, initialize=1) for _ in range(2))
    m.order = pyo.Var(periods, bounds=(0, 40 * scale))
    m.rush, m.stock = (pyo.Var(periods, bounds=(0, None)) for _ in range(2))
    m.budget = pyo.Constraint(expr=sum(m.order[:]) <= 170 * scale)
    m.carry = pyo.Constraint(
        periods,
        rule=lambda m, t: (
            m.stock[t] + m.demand[t]
            == (m.stock[t - 1] if t else 0) + m.kept[t] * m.order[t] + m.rush[t]
        ),
    )
    prices = [1, 1, 1, 50, 1, 1]
    costs = (prices[t] * m.order[t] + m.rush[t] ** 2 / scale + m.stock[t] / 10 for t in periods)
    m.cost = pyo.Objective(expr=constant + sum(costs))
    data = {"demand": scale * rng.gamma(9, 3, (30, 6)), "kept": rng.uniform(0.8, 1, (30, 6))}
    return dro.declare_samples(m, data, first_stage=[m.order])


PROGRAM, EVEN = program_of(inventory()), np.full(30, 1 / 30)
BALLS = [None, dro.KL(0.1), dro.ChiSquare(1.0), dro.CVaR(0.3), dro.TotalVariation(0.1)]


@pytest.mark.parametrize("ball", BALLS, ids=repr)
def test_it_agrees_with_benders(ball):
    engine = Engine(PROGRAM)
    found = engine.minimise(ball, EVEN, Control())
    other = Engine(PROGRAM, method=Method.BENDERS).minimise(ball, EVEN, Control())
    assert (found.method, found.status) == (Method.INTERIOR_POINT, "optimal")
    assert found.value == pytest.approx(other.value, rel=2e-6)
    assert found.bound <= other.value
    np.testing.assert_allclose(found.losses, engine.evaluate(found.x, Control()).losses, rtol=1e-6)


@pytest.mark.parametrize(
    "cost", [lambda x: x**2 / 20, lambda x: -9 * pyo.sqrt(x), lambda x: pyo.exp(x / 9)]
)
def test_a_convex_first_stage_cost(cost):
    m = inventory()
    m.cost.expr += sum(cost(order) for order in m.order.values())
    found, other = (
        Engine(program_of(m), method=method).minimise(dro.KL(0.1), EVEN, Control())
        for method in (None, Method.BENDERS)
    )
    assert (found.method, found.status) == (Method.INTERIOR_POINT, "optimal")
    assert found.value == pytest.approx(other.value, rel=2e-6)


def test_scenarios_that_are_left_out_still_get_their_losses():
    among, engine = np.arange(30) < 20, Engine(PROGRAM)
    found = engine.minimise(dro.KL(0.1), among / 20, Control(), among=among)
    alone = Engine(PROGRAM.subset(among), method=Method.BENDERS)
    assert found.value == pytest.approx(
        alone.minimise(dro.KL(0.1), np.full(20, 1 / 20), Control()).value, rel=2e-6
    )
    np.testing.assert_allclose(found.losses, engine.evaluate(found.x, Control()).losses, rtol=1e-6)


@pytest.mark.parametrize(("scale", "constant"), [(1e-4, 0), (1e4, 0), (1, 1e7)])
def test_units_and_constants_do_not_change_the_answer(scale, constant):
    usual, found = (dro.solve(m, dro.KL()) for m in (inventory(), inventory(scale, constant)))
    assert found.status == "optimal"
    assert (found.value - constant) / scale == pytest.approx(usual.value, rel=2e-6)


@pytest.mark.parametrize("has_budget", [True, False])
@pytest.mark.parametrize("bounds", [(20, 20), (None, None), (-1e9, 1e9)])
def test_fixed_and_free_decisions(bounds, has_budget):
    m = inventory()
    m.order[3].fix(0)
    for t in (0, 1, 2, 4, 5):
        m.order[t].bounds = bounds
    if not has_budget:
        m.budget.deactivate()
    found, other = (
        Engine(program_of(m), method=method).minimise(dro.KL(0.1), EVEN, Control())
        for method in (None, Method.BENDERS)
    )
    assert (found.method, found.status) == (Method.INTERIOR_POINT, "optimal")
    assert found.value == pytest.approx(other.value, rel=2e-6)


def test_an_unused_decision_is_exactly_zero():
    dro.solve(m := inventory(), dro.KL())
    assert m.order[3].value == 0


def test_a_stop_leaves_the_true_value_of_the_latest_decision(monkeypatch):
    engine, ball = Engine(PROGRAM), dro.KL(0.1)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", Clock(8, "time_limit"))
        found = engine.minimise(ball, EVEN, Control(deadline=100))
    assert (found.method, found.status) == (Method.INTERIOR_POINT, "time_limit")
    np.testing.assert_allclose(found.losses, engine.evaluate(found.x, Control()).losses)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("penalty", [1e4, 1e5, 1e6])
@pytest.mark.parametrize("seed", range(4))
def test_a_steep_penalty_does_not_part_the_value_from_the_decision(sense, penalty, seed):
    """The best order just covers the highest demand, and the dear source stays at its bound."""
    m, demands = pyo.ConcreteModel(), np.random.default_rng(seed).uniform(0.1, 1, 3)
    m.demand = pyo.Param(mutable=True, initialize=1)
    m.cheap, m.dear = pyo.Var(bounds=(0, 9)), pyo.Var(bounds=(0, 9))
    m.short, m.sold, m.kept = (pyo.Var(bounds=(0, None)) for _ in range(3))
    m.balance = pyo.Constraint(expr=m.cheap + m.dear + m.short - m.sold - m.kept == m.demand)
    cost = m.cheap + 1.5 * m.dear + penalty * m.short + m.sold**2 + m.kept**2
    m.cost = pyo.Objective(expr=sense * cost, sense=sense)
    found = dro.solve(dro.declare_samples(m, {"demand": demands}, first_stage=[m.cheap, m.dear]))
    over = m.cheap.value + m.dear.value - demands
    recourse = np.where(over < 0, -penalty * over, over**2 / 2).mean()
    assert (found.method, found.status) == (Method.INTERIOR_POINT, "optimal")
    assert sense * found.value == pytest.approx(
        m.cheap.value + 1.5 * m.dear.value + recourse, rel=1e-6
    )


@pytest.mark.parametrize("ball", [dro.CVaR(0.25), dro.CVaR(0.3), dro.TotalVariation(0.2)], ids=repr)
@pytest.mark.parametrize("width", [1e-9, 1e-18, 1e-40])
def test_rounded_weights_stay_in_the_ball_when_the_losses_span_many_widths(ball, width):
    losses, even = np.random.default_rng(0).normal(size=12), np.full(12, 1 / 12)
    terms = rounded_worst_case(Task(ball, even, np.ones(12, bool)), losses, width)
    worst = ball.worst(losses, even)
    np.testing.assert_allclose(sum(term.weights for term in terms), worst.weights, atol=1e-9)
    assert sum(term.value for term in terms) == pytest.approx(worst.value)
