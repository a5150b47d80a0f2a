"""Worked examples, each with a value that is known in closed form or published."""

import math

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import minimize

import pyomo_dro as dro
from models import lasso, svm
from tests.support.perturbation_models import (
    balance,
    free_of_cost,
    largest_of,
    loss_of,
    one_scenario,
    over_under,
    sales,
    two_routes,
)
from tests.support.perturbation_oracle import solved_counterpart

both_senses = pytest.mark.parametrize("sense", [1, -1])


def agree(model, perturbation, value, exact=True, solver="highs"):
    """Both routes give the value."""
    solution = dro.solve(model, perturbation=perturbation, tol=1e-8)
    written, found = solved_counterpart(model, perturbation, solver)
    assert (solution.value, found) == pytest.approx((value, value), rel=1e-6, abs=1e-6)
    assert solution.exact == written.dro.exact == exact
    return solution


@both_senses
@pytest.mark.parametrize("build", [over_under, balance, sales])
def test_recourse_is_chosen_after_the_move(build, sense):
    solution = agree(one_scenario([10], build, sense=sense), dro.Box(2), 3 * sense)
    assert solution.decision == pytest.approx({"x": 11})
    assert solution.nominal == pytest.approx(sense)


@pytest.mark.parametrize("build", [over_under, balance, sales])
def test_the_domain_or_the_support_clips_a_move(build):
    for model, box in [
        (one_scenario([1], build, within=pyo.NonNegativeReals), dro.Box(2)),
        (one_scenario([1], build), dro.Box(2, support={"d": (0, 3)})),
    ]:
        assert agree(model, box, 2.25).decision == pytest.approx({"x": 2.25})


def test_without_a_support_demand_turns_negative():
    assert agree(one_scenario([1], over_under), dro.Box(2), 3).decision == pytest.approx({"x": 2})
    with pytest.raises(dro.InfeasibleError, match=r"sales.*d\[0\].*support="):
        dro.solve(one_scenario([1], sales), perturbation=dro.Box(2))


@both_senses
@pytest.mark.parametrize(
    ("norm", "free", "clipped"), [(math.inf, 8, 6), (1, 5, 4.5), (2, 6, 3 + 1.5 * math.sqrt(3))]
)
def test_a_maximum_of_affine_pieces(norm, free, clipped, sense):
    build = largest_of(lambda d: [3 * d[0] - 4 * d[1], d[0] + d[1]])
    for within, value in [(pyo.Reals, free), (pyo.NonNegativeReals, clipped)]:
        model = one_scenario([[1, 0.5]], build, within, sense)
        u, v = agree(model, dro.Ball(1, norm), sense * value).worst_samples.iloc[0]
        assert 3 * u - 4 * v == pytest.approx(value)


def test_parts_that_share_a_param_are_not_split():
    def build(m, d):
        m.y = pyo.Var([1, 2], bounds=(0, None))
        m.rows.add(m.y[1] >= d[0])
        m.rows.add(m.y[2] >= -d[0])
        return m.y[1] + m.y[2] + free_of_cost(m)

    agree(one_scenario([0], build), dro.Box(1), 1)


@both_senses
def test_uncertain_costs_are_not_worst_at_a_vertex(sense):
    model = one_scenario([0], two_routes(pyo.NonNegativeReals), sense=sense)
    assert agree(model, dro.Box(1), sense).worst_samples.iloc[0, 0] == pytest.approx(0, abs=1e-7)


@both_senses
def test_binary_recourse_gives_a_bound_on_each_side(sense):
    model = one_scenario([0], two_routes(pyo.Binary), sense=sense)
    solution = agree(model, dro.Box(1), 2 * sense, exact=False)
    assert (solution.bound, solution.status) == (pytest.approx(sense), "safe_bound")


def test_a_param_in_both_a_cost_and_a_row_gives_a_bound_on_each_side():
    def build(m, d):
        m.y = pyo.Var()
        m.rows.add(m.y >= 1 + d[0])
        return (1 - d[0]) * m.y + free_of_cost(m)

    solution = agree(one_scenario([0], build), dro.Box(1), 4, exact=False)
    assert solution.bound == pytest.approx(1)


@both_senses
def test_a_total_budget_goes_to_one_sample_and_wasserstein_splits_mass(sense):
    model = one_scenario([0, 1], largest_of(lambda d: [d[0] - 2, 0]), sense=sense)
    solution = agree(model, dro.TotalBudget(2), 0.5 * sense)
    assert solution.worst_samples["d[0]"].tolist() == [0, 3]
    assert solution.outcomes.tolist() == pytest.approx([0, sense])
    assert "probability" in agree(model, dro.Wasserstein(1), sense).worst_samples.index.names


def test_a_support_spreads_a_total_budget():
    model = one_scenario([0, 0], loss_of(lambda d: d[0]))
    solution = agree(model, dro.TotalBudget(2, support={"d": (None, 1)}), 1, exact=False)
    assert solution.worst_samples["d[0]"].tolist() == [1, 1]
    assert solution.status == "optimal"


@both_senses
def test_nested_sets(sense):
    nested = dro.Nested([dro.Box(1), dro.Ball(2), dro.Box(4)], [0.5, 0.8, 1])
    for build in (largest_of(lambda d: [d[0], -d[0]]), loss_of(lambda d: abs(d[0]))):
        solution = agree(one_scenario([0], build, sense=sense), nested, 1.9 * sense)
        assert solution.worst_samples["d[0]"].abs().tolist() == [1, 2, 4]


@both_senses
def test_a_shrunken_set_is_optimistic_for_a_convex_loss(sense):
    shrunk = dro.Shrunk(dro.Box(1), 0.5, curvature=2)
    solution = agree(
        one_scenario([0], loss_of(lambda d: d[0] ** 2), sense=sense), shrunk, sense / 4
    )
    assert solution.two_state_value == pytest.approx(sense / 2)
    assert solution.shrinkage_bound == pytest.approx(0.25)


def test_a_shrunken_set_is_exact_for_an_affine_loss():
    model = one_scenario([[1, 2]], loss_of(lambda d: 3 * d[0] - 4 * d[1]))
    solution = agree(model, dro.Shrunk(dro.Ball(2), 0.3), -5 + 0.6 * 5)
    assert (solution.two_state_value, solution.shrinkage_bound) == (pytest.approx(-2), None)


def test_shrinking_changes_the_decision_where_the_loss_jumps():
    """Utility x, as long as x - d <= 1: both optimal values are 1 - alpha."""

    def build(m, d):
        m.rows.add(m.x - d[0] <= 1)
        return -m.x

    solution = agree(one_scenario([0], build, sense=-1), dro.Shrunk(dro.Box(1), 0.3), 0.7)
    assert solution.two_state_value == -math.inf


def test_the_budgeted_portfolio_of_rsome():
    i = np.arange(1, 151)
    m = pyo.ConcreteModel()
    m.share = pyo.Var(range(150), within=pyo.NonNegativeReals)
    m.returns = pyo.Param(range(150), mutable=True, initialize=0)
    m.whole = pyo.Constraint(expr=sum(m.share.values()) == 1)
    m.gain = pyo.Objective(expr=sum(m.returns[k] * m.share[k] for k in m.share), sense=pyo.maximize)
    dro.declare_samples(m, samples={"returns": [1.15 + 0.05 * i / 150]}, first_stage=[m.share])
    budget = dro.Budgeted(0.05 / 450 * np.sqrt(2 * 150 * 151 * i), gamma=5)
    assert dro.solve(m, perturbation=budget).value == pytest.approx(1.17089, abs=5e-6)
    assert solved_counterpart(m, budget)[1] == pytest.approx(1.17089, abs=5e-6)


def hinge_optimum(data, penalty, margin):
    """Minimise the mean of (1 + margin |w| - y (w x + b))+, plus penalty |w|, by SLSQP."""
    x, y = data.iloc[:, :-1].to_numpy(), data.iloc[:, -1].to_numpy()
    k = x.shape[1]

    def slack(z):
        return z[k + 1 :] - 1 - margin * np.linalg.norm(z[:k]) + y * (x @ z[:k] + z[k])

    return minimize(
        lambda z: z[k + 1 :].mean() + penalty * np.linalg.norm(z[:k]),
        np.ones(k + 1 + len(y)),
        bounds=[(None, None)] * (k + 1) + [(0, None)] * len(y),
        constraints={"type": "ineq", "fun": slack},
        options={"ftol": 1e-12, "maxiter": 500},
    ).fun


def test_a_total_budget_is_the_regularised_svm():
    data = svm.synthetic(30, 3)
    expected = hinge_optimum(data, penalty=2 / 30, margin=0)
    solution = agree(svm.build(data), dro.TotalBudget(2), expected, solver="dro.ipopt")
    assert (solution.worst_samples["label"] == data["label"]).all()


def test_a_ball_for_each_point_widens_the_margin():
    data = svm.synthetic(30, 3)
    agree(svm.build(data), dro.Ball(0.3), hinge_optimum(data, 0, 0.3), solver="dro.ipopt")


def test_a_total_budget_is_not_the_regularised_svm_when_every_margin_is_wide():
    data = svm.synthetic(2, 1).assign(x1=[3.0, -3.0], label=[1, -1])
    model = svm.build(data)
    model.weight["x1"].fix(1)
    model.offset.fix(0)
    agree(model, dro.TotalBudget(1), 0)


def split_lasso(data, loss):
    """Minimise loss(residuals, |v|_1) with v as the difference of two positive vectors."""
    x, y = data.iloc[:, :-1].to_numpy(), data.iloc[:, -1].to_numpy()
    k = x.shape[1]
    return minimize(
        lambda z: loss(y - z[-1] - x @ (z[:k] - z[k:-1]), z[:-1].sum()),
        np.full(2 * k + 1, 0.1),
        method="SLSQP",
        bounds=[(0, None)] * (2 * k) + [(None, None)],
        options={"ftol": 1e-14, "maxiter": 500},
    ).fun


def test_column_budgets_are_the_square_root_lasso():
    data = lasso.synthetic(40, 5)
    expected = split_lasso(data, lambda r, size: np.linalg.norm(r) + 1.5 * size) ** 2 / 40
    solution = agree(lasso.build(data), dro.ColumnBudget(1.5), expected, solver="dro.ipopt")
    assert solution.decision["weight[x5]"] == pytest.approx(0, abs=1e-6)
    moves = solution.worst_samples.to_numpy() - data.to_numpy()
    assert np.linalg.norm(moves, axis=0)[[0, 1, 2, 5]] == pytest.approx([1.5, 1.5, 1.5, 0])
    assert solution.outcomes.mean() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("solver", [None, "highs"])
@pytest.mark.parametrize(("noise", "budget"), [(1, 1.5), (0, 0.3), (1, 1e6)])
def test_column_budgets_close_on_exact_fits_and_huge_budgets(noise, budget, solver):
    data = lasso.synthetic(12, 3)
    data["y"] = noise * data["y"] + (1 - noise) * (1 + 3 * data["x1"])
    if budget > 100:
        expected = data["y"].var(ddof=0)  # no feature is worth using
    elif noise:
        expected = split_lasso(data, lambda r, size: np.linalg.norm(r) + budget * size) ** 2 / 12
    else:
        expected = (3 * budget) ** 2 / 12  # the exact fit, and its penalty
    solution = dro.solve(lasso.build(data), None, dro.ColumnBudget(budget), solver=solver)
    assert (solution.status, solution.value) == ("optimal", pytest.approx(expected, rel=1e-5))


def test_a_box_for_each_point_is_not_the_lasso():
    data = lasso.synthetic(40, 3)
    box = dro.Box({"point": 0.1})
    solution = dro.solve(lasso.build(data), perturbation=box, tol=1e-8)
    *v, b = solution.decision.values()
    residuals = data["y"] - b - data.iloc[:, :-1] @ v
    value = np.mean((residuals.abs() + 0.1 * np.abs(v).sum()) ** 2)
    agree(lasso.build(data), box, value, solver="dro.ipopt")
    assert value <= split_lasso(data, lambda r, size: np.mean((abs(r) + 0.1 * size) ** 2)) + 1e-6
