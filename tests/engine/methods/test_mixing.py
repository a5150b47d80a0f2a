"""A service level with the user's own binary and big M."""

from itertools import product

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from pyomo_dro.engine.methods.search import Task
from tests.engine.problems import program_of
from tests.support.primal import worst_value

COSTS = np.array([1.0, 2.0])


def service(demand, level, counts_failures, sense=1, probabilities=None, big=1e4):
    m = pyo.ConcreteModel()
    m.demand = pyo.Param([0, 1], mutable=True, initialize=0)
    m.order, m.flag = pyo.Var([0, 1], bounds=(0, None)), pyo.Var(within=pyo.Binary)
    fails = m.flag if counts_failures else 1 - m.flag
    m.meet = pyo.Constraint([0, 1], rule=lambda m, j: m.order[j] + big * fails >= m.demand[j])
    m.service = pyo.Constraint(expr=m.flag <= 1 - level if counts_failures else m.flag >= level)
    m.goal = pyo.Objective(expr=sense * (m.order[0] + 2 * m.order[1]), sense=sense)
    dro.declare_samples(m, {"demand": demand}, first_stage=[m.order], probabilities=probabilities)
    return dro.declare_expectation(m, m.service)


@pytest.mark.parametrize("counts_failures", [True, False])
@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize(("seed", "ball"), [(0, None), (1, None), (2, dro.KL(0.02))], ids=repr)
def test_against_enumeration(counts_failures, sense, seed, ball):
    rng = np.random.default_rng(seed)
    demand = rng.integers(1, 12, (8, 2)).astype(float)
    q = rng.dirichlet(np.full(8, 3)) if seed else np.full(8, 1 / 8)
    costs = []
    for order in product(*map(np.unique, demand.T)):
        fails = (demand > order).any(axis=1).astype(float)
        is_varied = ball is not None and np.ptp(fails) > 0
        if (worst_value(fails, ball, q) if is_varied else q @ fails) <= 0.375 + 1e-9:
            costs.append(COSTS @ order)
    found = dro.solve(service(demand, 0.625, counts_failures, sense, q), ball)
    assert (found.status, found.value) == ("optimal", pytest.approx(sense * min(costs)))


@pytest.mark.parametrize("counts_failures", [True, False])
def test_the_relaxation_reaches_each_quantile_whatever_the_big_m(counts_failures):
    demand = np.random.default_rng(0).gamma(4, size=(100, 2))
    program = program_of(service(demand, 0.9, counts_failures))
    form = ExtensiveForm(program)
    form._set_task(Task(None, np.full(100, 0.01), np.ones(100, bool)))
    form.master.solve(Control())
    assert (form.master.decision >= np.sort(demand, axis=0)[89] - 1e-6).all()


@pytest.mark.parametrize("big", [1e6, 1e9, 1e12])
def test_a_big_m_times_one_minus_the_binary_sets_no_tolerance(big):
    demand, new = np.random.default_rng(0).normal(1, 0.2, (2, 20, 2))
    tight, loose = (service(demand, 0.9, False, big=each) for each in (10, big))
    assert dro.solve(loose).value == pytest.approx(dro.solve(tight).value, abs=1e-14 * big)
    served = (new <= 1.1).all(axis=1).mean()
    found = dro.evaluate(loose, {"demand": new}, decision={"order[0]": 1.1, "order[1]": 1.1})
    assert found.margins["service"] == pytest.approx(served - 0.9)


@pytest.mark.parametrize("counts_failures", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_many_big_ms_do_not_outvote_the_only_limit(counts_failures, seed):
    """The safe asset never loses, and the other's share is capped by the second worst sample."""
    losses = np.random.default_rng(seed).uniform(1, 2, (6, 5))
    m = pyo.ConcreteModel()
    m.loss = pyo.Param(range(5), mutable=True, initialize=0)
    m.safe, m.risky, m.flag = pyo.Var(), pyo.Var(), pyo.Var(within=pyo.Binary)
    fails = m.flag if counts_failures else 1 - m.flag
    m.budget = pyo.Constraint(expr=m.safe + m.risky == 1)
    m.solvent = pyo.Constraint(
        range(5), rule=lambda m, t: m.loss[t] * m.risky - m.safe <= 1e8 * fails
    )
    m.service = pyo.Constraint(expr=fails <= 0.2)
    m.goal = pyo.Objective(expr=m.risky, sense=pyo.maximize)
    dro.declare_samples(m, {"loss": losses}, first_stage=[m.safe, m.risky])
    dro.declare_expectation(m, m.service)
    assert dro.solve(m).value == pytest.approx(1 / (1 + np.sort(losses.max(axis=1))[-2]))
    assert dro.evaluate(m).margins["service"] == pytest.approx(0.2 - 1 / 6)


def test_a_row_that_is_off_only_in_the_last_digit_of_m_holds():
    m, order = service(np.ones((2, 2)), 1.0, False, big=1e10), 1 - np.spacing(1e10)
    assert not dro.evaluate(m, decision={"order[0]": order, "order[1]": 1}).violated


def test_a_binary_that_its_bounds_fix_keeps_m_out_of_the_tolerance():
    m = service(np.array([[1.0, 1.5], [1.2, 0.9]]), 0.5, False, big=1e8)
    m.flag.setlb(1)
    assert dro.solve(m).value == pytest.approx(4.2)
    assert dro.evaluate(m, decision={"order[0]": 1.1, "order[1]": 1.5}).infeasible == 0.5
