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


def service(demand, level, counts_failures, sense=1, probabilities=None):
    m = pyo.ConcreteModel()
    m.demand = pyo.Param([0, 1], mutable=True, initialize=0)
    m.order, m.flag = pyo.Var([0, 1], bounds=(0, None)), pyo.Var(within=pyo.Binary)
    fails = m.flag if counts_failures else 1 - m.flag
    m.meet = pyo.Constraint([0, 1], rule=lambda m, j: m.order[j] + 1e4 * fails >= m.demand[j])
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
