"""A builder's scenarios are joined when the model is looked at, and no result depends on when."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.scenarios.declaration import record_of
from tests.support.models import DEMAND, build, built, created, least_loss, losses

BALL = dro.KL(radius=0.1)


def is_joined(model):
    return record_of(model).unjoined is None


@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("declare", [built, created])
def test_a_solve_needs_no_joined_model(declare, sense):
    m = declare(sense)
    assert dro.solve(m, BALL).value == pytest.approx(sense * least_loss(BALL))
    order = m.order.value
    assert not is_joined(m)
    short = [block.short.value for block in m.scenario.values()]
    assert short == pytest.approx(np.maximum(np.array(DEMAND) - order, 0), abs=1e-6)
    assert is_joined(m)
    assert type(m) is pyo.ConcreteModel


@pytest.mark.parametrize("joined", [False, True])
def test_the_first_stage_can_be_fixed_and_bounded(joined):
    m = built()
    if joined:
        m.nconstraints()
    m.order.setub(3)
    assert dro.solve(m).value == pytest.approx(losses(3).mean())
    m.order.fix(1)
    assert dro.solve(m).value == pytest.approx(losses(1).mean())
    assert is_joined(m) == joined


def nested(m):
    outer = pyo.ConcreteModel()
    outer.inner = m
    return outer


@pytest.mark.parametrize(
    "use",
    [
        lambda m: m,
        lambda m: m.clone(),
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        nested,
    ],
)
def test_pyomo_sees_the_whole_model(use):
    m = use(built())
    pyo.SolverFactory("highs").solve(m)
    (objective,) = m.component_data_objects(pyo.Objective, active=True)
    assert objective() == pytest.approx(min(losses(order).mean() for order in DEMAND))
    assert type(m) is pyo.ConcreteModel


def test_an_added_constraint_counts():
    m = built()
    m.cap = pyo.Constraint(expr=m.order <= 3)
    assert dro.solve(m).value == pytest.approx(losses(3).mean())


def test_a_param_that_the_builder_kept_can_change():
    caps = []

    def capped(row):
        m = build(row)
        m.cap = pyo.Param(mutable=True, initialize=20)
        m.capped = pyo.Constraint(expr=m.order <= m.cap)
        caps.append(m.cap)
        return m

    m = dro.from_builder(capped, [{"demand": d} for d in DEMAND], first_stage="order")
    dro.solve(m)
    caps[-1].set_value(3)
    assert dro.solve(m).value == pytest.approx(losses(3).mean())


def test_half_a_joined_model_is_refused(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    m = built()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pyo.ConstraintList, "add", interrupt)
        m.nconstraints()
    with pytest.raises(dro.ModelError, match="interrupted"):
        dro.solve(m)


@pytest.mark.parametrize("kind", [pd.DataFrame, np.array, np.ndarray.tolist])
def test_a_builder_that_spoils_its_row_spoils_nothing_else(kind):
    numbers = np.array([[4.0, 1.0], [9.0, 1.0], [6.0, 1.0]])

    def build(row):
        m = pyo.ConcreteModel()
        m.order, m.sold = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, row[0]))
        m.in_stock = pyo.Constraint(expr=m.sold <= m.order)
        m.profit = pyo.Objective(expr=4 * m.sold - row[1] * m.order, sense=pyo.maximize)
        row[0] = 100.0
        return m

    model = dro.from_builder(build, samples := kind(numbers.copy()), first_stage=["order"])
    assert np.array_equal(samples, numbers)
    assert dro.solve(model).value == pytest.approx(4 * 19 / 3 - 9)
    # This builds each scenario again, from the rows that were kept.
    moved = dro.solve(model, perturbation=dro.Box([1.0, 0.0]))
    assert moved.value == pytest.approx(4 * 16 / 3 - 8)
