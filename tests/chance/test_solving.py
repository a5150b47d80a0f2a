"""Chance constraints in `solve` and the transformations. tests/differential has random ones."""

import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.solvers.chance.optimizer import ChanceOptimizer
from pyomo_dro.transforms.chance.counterpart import sample_risk
from tests.support import models

DEMAND = np.arange(1.0, 21)


def orders(demand=DEMAND, sense=1, most=None, **chance):
    """The least order that covers the demand, for each column of `demand`."""
    demand = np.reshape(demand, (len(demand), -1))
    m = pyo.ConcreteModel()
    m.J = pyo.RangeSet(0, demand.shape[1] - 1)
    m.demand = pyo.Param(m.J, mutable=True, initialize=0)
    m.order = pyo.Var(m.J, bounds=(None, most))
    m.served = pyo.Constraint(m.J, rule=lambda m, j: m.order[j] >= m.demand[j])
    m.cost = pyo.Objective(expr=sense * sum(m.order[:]), sense=sense)
    dro.declare_samples(m, {"demand": demand}, first_stage=[m.order])
    return dro.declare_chance(m, m.served, **({"probability": 0.8} | chance))


@pytest.mark.parametrize(
    ("ball", "share"),
    [
        (dro.KL(radius=0.01), 0.02498114),
        (dro.ChiSquare(radius=0.01), 0.03231616),
        (dro.TotalVariation(0.01), 0.04),
        (dro.CVaR(0.5), 0.025),
        (dro.TotalVariation(0.06), 0),
    ],
)
def test_a_ball_lowers_the_share_that_may_fail(ball, share):
    assert sample_risk(0.05, ball.sized(100)) == pytest.approx(share, abs=1e-8)


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("style", models.STYLES)
def test_a_recourse_row_is_dropped_where_it_costs_most(style, sense):
    """Of the demands 2, 5, 6 and 11 the last goes uncovered, and 5 is then the best order."""
    m = dro.declare_chance(style(sense), "cover", 0.75)
    solution = dro.solve(pickle.loads(pickle.dumps(m.clone())))
    assert solution.value == pytest.approx(sense * (5 + 3 * (6 - 5) / 4))
    assert solution.reliability == {"cover": 0.75}
    assert solution.status == "optimal"


def test_the_recourse_of_a_written_out_model_is_loaded():
    m = models.written_out()
    dro.solve(dro.declare_chance(m, m.cover, 0.75))
    assert [m.short[s].value for s in m.S] == pytest.approx([0, 0, 1, 0])


def test_each_entry_of_a_written_out_model_spans_the_scenarios():
    demand = np.array([[1, 9, 4], [2, 3, 8], [7, 1, 1], [3, 2, 2]])
    m = pyo.ConcreteModel()
    m.order = pyo.Var(range(3))
    m.served = pyo.Constraint(
        range(3), range(4), rule=lambda m, j, s: m.order[j] >= int(demand[s, j])
    )
    m.cost = pyo.Objective(expr=sum(m.order[:]))
    dro.declare_scenarios(m, [0, 0, 0, 0])
    assert dro.solve(dro.declare_chance(m, m.served, 0.75)).value == pytest.approx(7 + 3 + 8)
    solution = dro.solve(dro.declare_chance(m, m.served, 0.75, each=True))
    assert solution.value == pytest.approx(3 + 3 + 4)
    assert solution.reliability["served[1]"] == solution.reliability["served"][1] == 0.75


def test_several_constraints_keep_their_own_probabilities():
    m = orders()
    m.spare = pyo.Var()
    m.backed = pyo.Constraint(expr=m.order[0] + m.spare >= 2 * m.demand[0])
    m.cost.expr += 0.5 * m.spare
    dro.declare_samples(m, {"demand": DEMAND}, first_stage=[m.order, m.spare])
    solution = dro.solve(dro.declare_chance(m, m.backed, 0.5))
    assert solution.decision == pytest.approx({"order[0]": 16, "spare": 4})
    assert solution.reliability == {"served": 0.8, "backed": 0.5}


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize(
    ("moves", "order"),
    [
        (dro.Box(0.5), 16.5),
        # Halves of the samples move by 0 and by 3: 23, 22, 21, 20, 20, 19, 19, 18 may fail.
        (dro.Nested([dro.Box(0.0), dro.Box(3.0)], [0.5, 1]), 18),
        # Two samples are above 18.5, and bringing 18 and 17 there takes (0.5 + 1.5) / 20.
        (dro.Wasserstein(0.1), 18.5),
    ],
)
def test_a_quantile_under_moves(moves, order, sense):
    solution = dro.solve(orders(sense=sense), perturbation=moves)
    assert (solution.value, solution.status) == (pytest.approx(sense * order), "optimal")
    assert list(solution.decision) == ["order[0]"]


@pytest.mark.parametrize(
    "moves", [dro.TotalBudget(2.0), dro.Wasserstein(0.1, support={"demand": (0, 20)})]
)
def test_a_form_that_is_only_safe_says_so(moves):
    solution = dro.solve(orders(), perturbation=moves)
    assert (solution.status, solution.exact) == ("safe_bound", False)
    assert solution.value == pytest.approx(18.5)
    assert "a better one may exist" in solution.summary()


@pytest.mark.parametrize("sense", [1, -1])
def test_the_cvar_approximation_covers_the_mean_of_the_tail(sense):
    solution = dro.solve(orders(sense=sense, method="cvar"))
    assert solution.value == pytest.approx(sense * np.mean([17, 18, 19, 20]))
    assert (solution.status, solution.reliability["served"]) == ("safe_bound", 0.9)


@pytest.mark.parametrize(
    ("sense", "stop", "status"),
    [(1, dro.TimeLimitError, "time_limit"), (-1, KeyboardInterrupt, "interrupted")],
)
def test_a_stop_in_the_exact_form_leaves_the_cvar_decision(sense, stop, status, monkeypatch):
    def stopping(self, *args, minimise=ChanceOptimizer._minimise_plain):
        if self.problem.chances[0].method != "cvar":
            raise stop
        return minimise(self, *args)

    monkeypatch.setattr("pyomo_dro.solvers.chance.optimizer._MANY_BINARIES", 1)
    monkeypatch.setattr(ChanceOptimizer, "_minimise_plain", stopping)
    solution = dro.solve(orders(sense=sense), time_limit=60)
    assert solution.value == pytest.approx(sense * np.mean([17, 18, 19, 20]))
    assert solution.status == status


def test_a_nonlinear_row_needs_no_bound_if_it_is_separable():
    m = orders()
    m.served[0] = pyo.sqrt(m.order[0]) >= m.demand[0]
    m.order.setlb(1)
    if not pyo.SolverFactory("scip").available(exception_flag=False):
        pytest.skip("SCIP is not installed")
    assert dro.solve(m, solver="scip").value == pytest.approx(256, rel=1e-5)


def test_a_missing_bound_is_named():
    m = orders(np.column_stack([DEMAND, DEMAND[::-1]]))
    m.served[0] = m.demand[0] * m.order[0] + m.demand[1] * m.order[1] >= 1
    with pytest.raises(dro.ModelError, match=r"Give 'order\[0\]' a lower bound"):
        dro.solve(m)


def test_an_infeasible_level_names_the_constraint():
    with pytest.raises(dro.InfeasibleError, match=r"No decision meets 'served'.* 80\.0%"):
        dro.solve(orders(most=15))


def test_a_counterpart_goes_stale_with_the_rows_behind_its_big_ms():
    m = models.one_scenario()
    m.least = pyo.Constraint(expr=m.order >= 1)
    dro.declare_chance(m, m.cover, 0.75)
    pyo.TransformationFactory("dro.divergence").apply_to(m, divergence=dro.CVaR(1.0))
    assert dro.solve(m).value == pytest.approx(5.75)
    assert pyo.value(m.dro.objective) == pytest.approx(5.75)
    m.least.deactivate()
    with pytest.raises(dro.ModelError, match="'least' has been deactivated"):
        pyo.SolverFactory("highs").solve(m)


def test_a_declared_risk_and_an_expectation_hold_beside_it():
    m = dro.declare_risk(dro.declare_chance(models.one_scenario(), "cover", 0.75), 0.25, 1)
    assert dro.solve(m).value == pytest.approx(6)
    m = models.written_out()
    m.little = pyo.Constraint(expr=sum(m.short[:]) / 4 <= 0.125)
    dro.declare_expectation(m, m.little, term=m.short)
    assert dro.solve(dro.declare_chance(m, m.cover, 0.75)).value == pytest.approx(5.5 + 3 / 8)
    assert [m.short[s].value for s in m.S] == pytest.approx([0, 0, 0.5, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probability": 95}, "probability must be"),
        ({"confidence": 1}, "confidence must be"),
        ({"probability": 1, "confidence": 0.9}, "No samples can show"),
        ({"method": "fast"}, "method must be"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(dro.OptionError, match=message):
        orders(**options)


def test_a_builder_is_judged_on_other_samples():
    m = dro.declare_chance(models.built(), "cover", 0.75)
    found = dro.evaluate(m, pd.DataFrame({"demand": [1.0, 4]}), decision={"order": 2})
    assert (found.mean, found.reliability) == (pytest.approx(5), {"cover": 1.0})


@pytest.mark.parametrize("sense", [1, -1])
def test_a_big_m_of_a_nonlinear_term_takes_bounds_from_the_data(sense):
    """The row is order >= demand + spare**2 / demand, where spare is from demand / 2 to demand."""
    m = orders(sense=sense, most=40)
    m.spare = pyo.Var(bounds=(m.demand[0] / 2, m.demand[0]))
    m.order[0].setlb(0)
    m.served[0].set_value(m.order[0] >= m.demand[0] + m.spare**2 / m.demand[0])
    assert dro.solve(m).value == pytest.approx(sense * 1.25 * 16, rel=1e-4)


@pytest.mark.parametrize("term", [lambda x, y: x**y, lambda x, y: x / (y - 2)])
def test_a_term_of_unknown_range_has_no_big_m(term):
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(bounds=(1, 5)), pyo.Var(bounds=(1, 3))
    m.d = pyo.Param(mutable=True, initialize=1)
    m.fits = pyo.Constraint(expr=m.d * term(m.x, m.y) <= 20 + m.d**2 * m.y)
    m.gain = pyo.Objective(expr=m.x + m.y, sense=pyo.maximize)
    dro.declare_samples(m, {"d": np.arange(1.0, 11)}, first_stage=[m.x, m.y])
    with pytest.raises(dro.ModelError, match=r"'fits'.*no big M. Put its nonlinear terms"):
        dro.solve(dro.declare_chance(m, m.fits, 0.8))
