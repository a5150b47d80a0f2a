"""Each lower bound of an integer master, against the transformed model in HiGHS."""

import logging

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.engine import Engine
from pyomo_dro.engine.methods import choice
from pyomo_dro.engine.methods.branch_and_cut import BranchAndCut, lp_tree
from pyomo_dro.engine.methods.branch_and_cut import method as trees
from pyomo_dro.engine.methods.choice import LowerBound, Method
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from tests.engine.problems import program_of

N = 12
BALL = dro.CVaR(0.4)


def sites(seed, sense, domain=pyo.NonNegativeReals):
    """Open sites and ship. Odd seeds have no shortfall, so some decisions are infeasible."""
    rng, m = np.random.default_rng(seed), pyo.ConcreteModel()
    places, towns = range(5), range(6)
    m.demand = pyo.Param(towns, mutable=True, initialize=0)
    m.open, m.flow = pyo.Var(places, within=pyo.Binary), pyo.Var(places, towns, within=domain)
    m.short = pyo.Var(towns, bounds=(0, 0 if seed % 2 else None))
    size, freight = rng.integers(12, 30, 5).tolist(), rng.uniform(1, 6, (5, 6))
    m.meet = pyo.Constraint(towns, rule=lambda m, j: sum(m.flow[:, j]) + m.short[j] >= m.demand[j])
    m.room = pyo.Constraint(places, rule=lambda m, i: sum(m.flow[i, :]) <= size[i] * m.open[i])
    cost = sum(freight[k] * m.flow[k] for k in m.flow) + 9 * sum(m.short[:])
    cost += sum(rng.uniform(10, 40) * m.open[i] for i in places)
    m.goal = pyo.Objective(expr=sense * cost, sense=sense)
    return dro.declare_samples(m, {"demand": rng.uniform(1, 10, (N, 6))}, first_stage=[m.open])


def units(seed, sense, ramp=6):
    """Commit three units for six hours."""
    rng, m = np.random.default_rng(seed), pyo.ConcreteModel()
    plants, hours = range(3), range(6)
    m.need = pyo.Param(hours, mutable=True, initialize=0)
    m.on, m.power = (
        pyo.Var(plants, hours, within=pyo.Binary),
        pyo.Var(plants, hours, bounds=(0, None)),
    )
    m.shed, m.rows = pyo.Var(hours, bounds=(0, None)), pyo.ConstraintList()
    for g, t in m.on:
        m.rows.add(m.power[g, t] <= (7 + g) * m.on[g, t])
        if t:
            m.rows.add((-ramp, m.power[g, t] - m.power[g, t - 1], ramp))
    m.balance = pyo.Constraint(hours, rule=lambda m, t: sum(m.power[:, t]) + m.shed[t] == m.need[t])
    cost = sum((8 - 2 * g) * m.on[g, t] + (1 + g) * m.power[g, t] for g, t in m.on)
    m.goal = pyo.Objective(expr=sense * (cost + 20 * sum(m.shed[:])), sense=sense)
    need = rng.uniform(4, 16, 6) + rng.uniform(0, 4, (N, 6))
    return dro.declare_samples(m, {"need": need}, first_stage=[m.on])


def written_out_loss(model, sense):
    plain = pyo.TransformationFactory("dro.divergence").create_using(model, divergence=BALL)
    pyo.SolverFactory("highs").solve(plain, options={"mip_rel_gap": 1e-8})
    return sense * pyo.value(next(plain.component_data_objects(pyo.Objective, active=True)))


@pytest.fixture
def loose_parts(monkeypatch):
    """Parts that miss some of the value must still lead to the optimum."""
    monkeypatch.setattr("pyomo_dro.engine.methods.integer.benders._LOOSEST_IF_NARROW", 0.02)


CASES = {
    "sites": (sites, LowerBound.GROUP_MEANS),
    "whole loads": (lambda *a: sites(*a, pyo.NonNegativeIntegers), LowerBound.GROUP_MEANS),
    "units": (units, LowerBound.UNCOUPLED_PARTS),
    "slow units": (lambda *a: units(*a, ramp=0.5), LowerBound.GROUP_MEANS),
}


@pytest.mark.parametrize(("seed", "sense"), [(0, 1), (1, -1)])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("loose_parts")
def test_the_optimum_and_the_bound_that_ran(name, seed, sense, caplog):
    build, kind = CASES[name]
    engine = Engine(program_of(build(seed, sense)), method=Method.BRANCH_AND_CUT)
    with caplog.at_level(logging.INFO, "pyomo_dro"):
        found = engine.minimise(BALL, np.full(N, 1 / N), Control())
    assert (found.method, found.status) == (Method.BRANCH_AND_CUT, "optimal")
    assert kind in [line for line in caplog.messages if "the master gets" in line][-1]

    assert found.value == pytest.approx(written_out_loss(build(seed, sense), sense), rel=2e-6)


@pytest.mark.parametrize(("seed", "sense", "ramp"), [(0, 1, 6), (1, -1, 5), (2, 1, 5)])
@pytest.mark.usefixtures("loose_parts")
def test_milps_on_the_parts_alone_take_up_the_whole_cuts(seed, sense, ramp, monkeypatch, caplog):
    monkeypatch.setattr(lp_tree, "_PATIENCE", 0)
    engine = Engine(program_of(units(seed, sense, ramp)), method=Method.BRANCH_AND_CUT)
    with caplog.at_level(logging.INFO, "pyomo_dro"):
        found = engine.minimise(BALL, np.full(N, 1 / N), Control())
    assert (found.method, found.status) == (Method.BRANCH_AND_CUT, "optimal")
    assert LowerBound.GROUP_MEANS not in caplog.text
    assert found.value == pytest.approx(written_out_loss(units(seed, sense, ramp), sense), rel=2e-6)


@pytest.mark.parametrize("method", [Method.BRANCH_AND_CUT, Method.EXTENSIVE_FORM])
def test_a_start_is_kept_when_nothing_better_is_asked_for(method):
    program, weights = program_of(units(0, 1)), np.full(N, 1 / N)
    best = Engine(program).minimise(BALL, weights, Control())
    rough = Engine(program, method=method).minimise(BALL, weights, Control(0.9), start=best.x)
    assert rough.value == pytest.approx(best.value, rel=1e-6)


def shifts(pool):
    """Any number of staff on shifts of three hours, and a pool of overtime."""
    m, hours = pyo.ConcreteModel(), range(14)
    m.need = pyo.Param(hours, mutable=True, initialize=0)
    m.staff = pyo.Var(range(5), within=pyo.NonNegativeIntegers)
    m.extra, m.short = pyo.Var(hours, bounds=(0, 2)), pyo.Var(hours, bounds=(0, None))
    m.cover = pyo.Constraint(
        hours, rule=lambda m, h: m.staff[h // 3] + m.extra[h] + m.short[h] >= m.need[h]
    )
    m.pool = pyo.Constraint(expr=sum(m.extra[:]) <= pool)
    m.cost = pyo.Objective(expr=3 * sum(m.staff[:]) + 2 * sum(m.extra[:]) + 5 * sum(m.short[:]))
    need = np.random.default_rng(0).uniform(5, 12, (N, 14))
    return dro.declare_samples(m, {"need": need}, first_stage=[m.staff])


@pytest.mark.parametrize(("pool", "is_binding"), [(26, False), (5, True)])
def test_unbounded_decisions_keep_their_uncoupled_parts(pool, is_binding, caplog):
    engine = Engine(program_of(shifts(pool)), method=Method.BRANCH_AND_CUT)
    with caplog.at_level(logging.INFO, "pyomo_dro"):
        found = engine.minimise(BALL, np.full(N, 1 / N), Control())
    assert LowerBound.UNCOUPLED_PARTS in caplog.text
    assert (LowerBound.GROUP_MEANS in caplog.text) == is_binding
    assert (found.method, found.status) == (Method.BRANCH_AND_CUT, "optimal")
    assert found.value == pytest.approx(written_out_loss(shifts(pool), 1), rel=2e-6)


@pytest.fixture(scope="module")
def least_for_sites():
    return written_out_loss(sites(0, 1), 1)


@pytest.mark.parametrize(
    ("rounds", "method"), [(40, Method.BRANCH_AND_CUT), (1, Method.EXTENSIVE_FORM)]
)
def test_a_small_model_tries_the_tree_for_some_rounds(rounds, method, least_for_sites, monkeypatch):
    monkeypatch.setattr(choice, "_TRIAL_ROUNDS", rounds)
    found = dro.solve(sites(0, 1), BALL)
    assert (found.method, found.status) == (method, "optimal")
    assert found.value == pytest.approx(least_for_sites, rel=2e-6)


def test_a_guess_in_the_middle_of_the_tree_loses_no_optimum(least_for_sites, monkeypatch, caplog):
    monkeypatch.setattr(trees, "_POOR_GAP", 0)
    monkeypatch.setattr(trees, "_SECONDS_BEFORE_GUESS", 0)
    monkeypatch.setattr(Control, "for_at_most", lambda self, seconds: self)
    with caplog.at_level(logging.INFO, "pyomo_dro"):
        found = dro.solve(sites(0, 1), BALL)
    assert caplog.text.count("give a guess") == 1
    assert (found.method, found.status) == (Method.BRANCH_AND_CUT, "optimal")
    assert found.value == pytest.approx(least_for_sites, rel=2e-6)


def test_fixed_weights_give_a_decision_before_the_robust_milp(least_for_sites, monkeypatch):
    monkeypatch.setattr(BranchAndCut, "run", lambda self, search, *_, **__: search.control.stop())
    engine = Engine(program_of(sites(0, 1)), method=Method.EXTENSIVE_FORM)
    found = engine.minimise(BALL, np.full(N, 1 / N), Control())
    assert found.bound - 1e-6 <= least_for_sites <= found.value + 1e-6
    assert found.gap < 0.1


def test_writing_out_the_scenarios_stops_at_the_deadline():
    with pytest.raises(dro.TimeLimitError):
        ExtensiveForm(program_of(sites(0, 1)), Control.within(0))
