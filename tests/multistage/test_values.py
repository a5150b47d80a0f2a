"""Every method gives the value of an independent recursion, and every bound holds."""

import itertools

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from tests.multistage.stock import HOLD, MOST, OPENING, SHORT, Stock, worst_over

BALLS = [
    None,
    dro.KL(0.1),
    dro.ChiSquare(0.3),
    dro.Hellinger(0.05),
    dro.EmpiricalLikelihood(0.1),
    dro.Neyman(0.2),
    dro.CressieRead(3, 0.2),
    dro.TotalVariation(0.2),
    dro.CVaR(0.5),
]
METHODS = [dro.Training(method="extensive form"), dro.Training(method="SDDP")]


def counterpart_value(model, ball, solver="highs"):
    pyo.TransformationFactory("dro.divergence").apply_to(model, divergence=ball)
    pyo.assert_optimal_termination(pyo.SolverFactory(solver).solve(model))
    return pyo.value(model.dro.objective)


@pytest.mark.parametrize(("seed", "ball"), list(enumerate(BALLS)))
def test_both_methods_agree_with_the_recursion(seed, ball):
    case = Stock.random(seed, prices=seed % 2)
    expected = case.value(worst_over(ball))
    for sense, training in itertools.product((1, -1), METHODS):
        solution = dro.solve(case.model(sense), ball, training=training)
        assert (solution.status, solution.evidence) == ("optimal", "proven")
        assert [solution.value, solution.bound] == pytest.approx([sense * expected] * 2, rel=1e-5)


@pytest.mark.ipopt
@pytest.mark.parametrize(("seed", "ball"), list(enumerate(BALLS))[1:])
def test_the_transformation_agrees(seed, ball):
    case, sense = Stock.random(seed), (-1) ** seed
    found = counterpart_value(case.model(sense), ball, "dro.ipopt" if ball.smooth else "highs")
    assert found == pytest.approx(dro.solve(case.model(sense), ball).value, rel=1e-5)


def test_a_counterpart_notices_a_changed_param():
    model = Stock.random(0, prices=False).model()
    counterpart_value(model, dro.CVaR(0.5))
    model.price[2] = 9
    with pytest.raises(dro.ModelError, match=r"out of date.*price\[2\]"):
        pyo.SolverFactory("highs").solve(model)


def test_a_declared_risk_applies_at_each_node():
    case = Stock.random(3)
    expected = case.value(lambda v: 0.6 * np.mean(v) + 0.4 * np.max(v))
    model = dro.declare_risk(case.model(-1), tail=1 / 3, weight=0.4)
    for training in METHODS:
        assert dro.solve(model, training=training).value == pytest.approx(-expected, rel=1e-5)
    ball = dro.TotalVariation(0.1)
    assert dro.solve(model, ball).value == pytest.approx(counterpart_value(model, ball), rel=1e-5)


def test_two_stages_equal_the_two_stage_answer():
    case, ball = Stock.random(1, paths=30, stages=2), dro.KL()
    model = case.model()
    staged = [dro.solve(model, ball, training=training).value for training in METHODS]
    dro.declare_samples(model, case.samples(), first_stage=[model.order[1]])
    assert staged == pytest.approx([dro.solve(model, ball).value] * 2, rel=1e-5)


@pytest.mark.parametrize("training", METHODS)
def test_a_box_moves_each_stage_to_its_worst_end(training):
    case = Stock.random(4, paths=2, prices=False)
    ends = np.vstack([case.demand + move for move in ([0, -1, -1], [0, 1, 1])])
    moved = Stock(ends, np.vstack([case.price] * 2))
    expected = moved.value(lambda v: np.maximum(v[:2], v[2:]).mean())
    found = dro.solve(case.model(), perturbation=dro.Box(1.0), training=training)
    assert found.value == pytest.approx(expected, rel=1e-5)


def test_inexact_perturbations_are_refused():
    with pytest.raises(dro.UnsupportedError, match=r"'price\[2\]' is a price"):
        dro.solve(Stock.random(0).model(), perturbation=dro.Box(0.1))
    with pytest.raises(dro.UnsupportedError, match="shared between samples"):
        dro.solve(Stock.random(0).model(), perturbation=dro.Wasserstein(0.1))


def test_integers_are_exact_on_a_small_tree_and_bounded_beyond():
    case = Stock.random(2, paths=2)

    def best(t, s, opening):
        def cost(order):
            stock = opening + order - case.demand[s, t]
            later = max(best(t + 1, k, stock) for k in range(2)) if t < 2 else 0
            return case.price[s, t] * order + max(HOLD * stock, -SHORT * stock) + later

        return min(map(cost, range(int(MOST) + 1)))

    expected, model = best(0, 0, OPENING), case.model(domain=pyo.Integers)
    exact, by_cuts = (dro.solve(model, dro.CVaR(0.5), training=t) for t in METHODS)
    assert (exact.status, exact.value) == ("optimal", pytest.approx(expected))
    assert by_cuts.bound - 1e-9 <= expected <= by_cuts.value + 1e-9
    assert by_cuts.status == "stalled"
    for solution in (exact, by_cuts):
        order = solution.policy.decide(2, {"stock": 0.3}, {"demand": 5.5, "price": 1})["order[2]"]
        assert order == round(order)


@pytest.mark.parametrize(("ball", "evidence"), [(None, "statistical"), (dro.CVaR(0.6), "proven")])
def test_bounds_hold_where_the_tree_cannot_be_swept(monkeypatch, ball, evidence):
    monkeypatch.setattr("pyomo_dro.engine.multistage.sddp.MOST_SWEEP_SOLVES", 10)
    case = Stock.random(5, paths=12, prices=False)
    expected = dro.solve(case.model(), ball, training=METHODS[0]).value
    early = dro.solve(case.model(), ball, training=dro.Training(iterations=1))
    assert (early.method, early.evidence, early.status) == ("SDDP", evidence, "stalled")
    assert early.bound < expected < early.value
    later = dro.solve(case.model(), ball, training=dro.Training(iterations=40), start=early)
    assert later.bound == pytest.approx(expected, rel=1e-3)
    assert later.bound - 1e-9 <= expected <= later.value * (1 + 1e-3)


@pytest.mark.parametrize("training", METHODS)
def test_feasibility_cuts_and_unbounded_stages(training):
    """No stock may run short, and nothing but the future limits a sale."""
    m = pyo.ConcreteModel()
    m.T = pyo.RangeSet(4)
    m.use = pyo.Param(m.T, mutable=True, initialize=0)
    m.sell, m.left = pyo.Var(m.T, bounds=(0, None)), pyo.Var(m.T)
    m.flow = pyo.Constraint(
        m.T, rule=lambda m, t: m.left[t] == (m.left[t - 1] if t > 1 else 20) - m.sell[t] - m.use[t]
    )
    m.last = pyo.Constraint(expr=m.left[4] >= 0)
    m.income = pyo.Objective(expr=sum(m.sell[t] / t for t in m.T), sense=pyo.maximize)
    dro.declare_stages(m, m.T, {"use": [[0, 1, 1, 1], [0, 3, 3, 3]]})
    expected = 11 + 1 / 2 + 1 / 3 + 1 / 4
    assert dro.solve(m, training=training).value == pytest.approx(expected)
    m.last.deactivate()
    with pytest.raises(dro.UnboundedError):
        dro.solve(m, training=training)
    m.closing = pyo.Constraint(expr=m.left[4] >= 12)
    with pytest.raises(dro.InfeasibleError, match="every path"):
        dro.solve(m, training=training)


def test_a_huge_tree_is_not_written_out():
    model = Stock.random(0, paths=20, stages=12).model()
    with pytest.raises(dro.LimitError, match="3,000,000"):
        pyo.TransformationFactory("dro.divergence").apply_to(model)
    assert model.cost.active


@pytest.mark.parametrize("sense", [1, -1])
def test_a_cost_with_a_fixed_and_an_uncertain_part(sense):
    case, fee = Stock.random(3), 0.25
    m = case.model(sense)
    m.cost.set_value(m.cost.expr + sense * fee * sum(m.order[:]))
    solution = dro.solve(m, training=dro.Training(method="SDDP"))
    assert sense * solution.value == pytest.approx(Stock(case.demand, case.price + fee).value())


@pytest.mark.parametrize("sense", [1, -1])
def test_functions_of_the_data_are_worked_out_in_each_outcome(sense):
    data = np.array([[1.0, 2.0], [4.0, 0.5], [9.0, 3.0]])
    m = pyo.ConcreteModel()
    m.T = pyo.RangeSet(2)
    m.d = pyo.Param(m.T, mutable=True, initialize=1)
    m.half = pyo.Param(mutable=True, initialize=0.5)
    m.x, m.two = pyo.Var(m.T, bounds=lambda m, t: (None, 100 * m.d[t])), pyo.Var()
    m.two.fix(2)
    m.need = pyo.Constraint(
        m.T, rule=lambda m, t: (pyo.sqrt(m.d[t]) + m.d[t] * m.two, m.x[t] / (1 + m.d[t]), None)
    )
    costs = (
        pyo.exp(-m.half * m.d[t]) * (m.x[t] + m.d[t])
        + pyo.Expr_if(m.d[t] >= 2, m.d[t] ** 2, m.half)
        for t in m.T
    )
    m.cost = pyo.Objective(expr=sense * sum(costs), sense=sense)
    dro.declare_stages(m, m.T, {"d": data})
    x = (np.sqrt(data) + 2 * data) * (1 + data)
    expected = np.exp(-data / 2) * (x + data) + np.where(data >= 2, data**2, 0.5)
    assert dro.solve(m).value == pytest.approx(sense * expected.mean(axis=0).sum())
