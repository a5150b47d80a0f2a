"""The perturbation's counterpart as a Pyomo model: staleness, limits, and other sets beside it."""

import pickle
import time

import cloudpickle
import numpy as np
import pyomo.environ as pyo
import pytest
from perturbation_models import network, one_scenario
from perturbation_oracle import solved_counterpart

import pyomo_dro as dro

DEMAND = [4.0, 9.0, 6.0]


def perturb(model, perturbation):
    pyo.TransformationFactory("dro.perturbation").apply_to(model, perturbation=perturbation)
    return model


def shop(written_out):
    m = pyo.ConcreteModel()
    m.S = pyo.RangeSet(0, 2 if written_out else 0)
    m.demand = pyo.Param(m.S, mutable=True, initialize=lambda m, s: DEMAND[s])
    m.price, m.space = pyo.Param(mutable=True, initialize=5), pyo.Param(mutable=True, initialize=20)
    m.order, m.sold, m.spare = pyo.Var(bounds=(0, 30)), pyo.Var(m.S), pyo.Var()
    m.spare.fix(0)
    m.fits = pyo.Constraint(expr=m.order <= m.space)
    m.stock = pyo.Constraint(m.S, rule=lambda m, s: m.sold[s] <= m.order + m.spare)
    m.wanted = pyo.Constraint(m.S, rule=lambda m, s: m.sold[s] <= m.demand[s])
    gains = {s: m.price * m.sold[s] for s in m.S}
    m.profit = pyo.Objective(expr=sum(gains.values()) / len(m.S) - 2 * m.order, sense=pyo.maximize)
    if written_out:
        return dro.declare_scenarios(m, gains, uncertain=[m.demand])
    return dro.declare_samples(m, samples={"demand": np.c_[DEMAND]}, first_stage=[m.order])


def best_profit(price=5, spare=0, demand=DEMAND, orders=range(21)):
    """Each demand falls by 1."""
    return max(price * np.minimum(np.subtract(demand, 1), x + spare).mean() - 2 * x for x in orders)


def solved(model, solver="highs"):
    solver = pyo.SolverFactory(solver) if isinstance(solver, str) else solver
    pyo.assert_optimal_termination(solver.solve(model))
    return pyo.value(model.dro.objective)


each_style = pytest.mark.parametrize("written_out", [False, True])


@each_style
@pytest.mark.parametrize("name", ["highs", "appsi_highs", "dro.ipopt"])
def test_a_changed_param_never_gives_a_stale_answer(written_out, name):
    model, solver = perturb(shop(written_out), dro.Box(1)), pyo.SolverFactory(name)
    assert solved(model, solver) == pytest.approx(best_profit())
    model.price = 8
    for each in (solver, name):
        with pytest.raises(dro.ModelError, match=r"'price' has changed from 5 to 8\. Apply"):
            solved(model, each)
    assert solved(perturb(model, dro.Box(1)), solver) == pytest.approx(best_profit(price=8))
    with pytest.raises(dro.ModelError, match="already been applied"):
        perturb(model, dro.Box(1))


@each_style
def test_solve_rewrites_a_stale_counterpart(written_out):
    model = perturb(shop(written_out), dro.Box(1))
    model.price = 8
    assert dro.solve(model).value == pytest.approx(best_profit(price=8))
    assert pyo.value(model.dro.objective) == pytest.approx(best_profit(price=8))
    assert solved(model) == pytest.approx(best_profit(price=8))


@pytest.mark.parametrize(
    ("written_out", "change", "message"),
    [
        (False, lambda m: m.spare.fix(2), "'spare' has changed"),
        (False, lambda m: m.spare.unfix(), "'spare' is no longer fixed"),
        (True, lambda m: m.demand[1].set_value(7), r"'demand\[1\]' has changed"),
        (True, lambda m: m.order.setlb(-1), r"'order' is no longer held within \[0, 30\]"),
    ],
)
def test_copies_and_files_are_checked_too(written_out, change, message, tmp_path):
    model = perturb(shop(written_out), dro.Box(1))
    for copy in (model.clone(), pickle.loads(cloudpickle.dumps(model))):
        change(copy)
        with pytest.raises(dro.ModelError, match=message):
            copy.write(str(tmp_path / "model.lp"))
    assert solved(model) == pytest.approx(best_profit())


@each_style
def test_the_first_stage_stays_live(written_out):
    model = perturb(shop(written_out), dro.Box(1))
    model.space = 4
    assert solved(model) == pytest.approx(best_profit(orders=range(5)))
    model.order.fix(2)
    assert solved(model) == pytest.approx(best_profit(orders=[2]))


@pytest.mark.parametrize("size", [13, 40])
def test_too_many_vertices_are_refused_at_once(size):
    model = one_scenario(np.ones((50, size)), network(size))
    before = [(c.name, getattr(c, "active", True)) for c in model.component_data_objects()]
    start = time.process_time()
    with pytest.raises(dro.LimitError, match=r"4096 vertices.*Call dro\.solve"):
        solved_counterpart(model, dro.Box(0.5))
    with pytest.raises(dro.LimitError):
        perturb(model, dro.Box(0.5))
    assert time.process_time() - start < 2
    assert [(c.name, getattr(c, "active", True)) for c in model.component_data_objects()] == before
    assert not hasattr(model, "dro")
