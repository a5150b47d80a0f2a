"""A builder's first stage: bounds from the data, wildcards, and disjunctions."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from pyomo.gdp import Disjunct, Disjunction

import pyomo_dro as dro

SENSES = pytest.mark.parametrize("sense", [1, -1])
CAPS = np.random.default_rng(0).uniform(50, 150, 12)


def capped(style, sense):
    def build(cap):
        m = pyo.ConcreteModel()
        m.x = pyo.Var(bounds=(0, cap if style == "bound" else None))
        if style == "param":
            m.cap = pyo.Param(mutable=True, initialize=cap)
            m.x.setub(m.cap)
        elif style == "row":
            m.cap = pyo.Constraint(expr=m.x <= cap)
        m.cost = pyo.Objective(expr=-3 * sense * m.x, sense=sense)
        return m

    return build


@SENSES
@pytest.mark.parametrize("style", ["bound", "param"])
@pytest.mark.parametrize("train", [CAPS, [100.0] * 3], ids=["varied", "equal"])
def test_data_in_a_bound_is_scored_as_a_constraint(train, style, sense):
    m = dro.from_builder(capped(style, sense), train, ["x"])
    assert dro.solve(m).value == pytest.approx(-3 * sense * min(train))
    for test, share in [([20.0, 40, 160, 170], 0.5), ([20.0, 20], 1), ([30.0], 1), ([200.0], 0)]:
        assert dro.evaluate(m, test).infeasible == pytest.approx(share)
    assert dro.evaluate(m, [105.0, 120], decision={"x": 110}).infeasible == pytest.approx(0.5)
    moved = dro.solve(m, perturbation=dro.Box(5))
    assert moved.value == pytest.approx(-3 * sense * (min(train) - 5))


@SENSES
def test_data_in_a_bound_gives_the_constraints_interval(sense):
    bound, row = (
        dro.confidence_interval(dro.from_builder(capped(style, sense), CAPS, ["x"]))
        for style in ("bound", "row")
    )
    assert (bound.lower, bound.upper) == pytest.approx((row.lower, row.upper))


def test_a_bound_that_the_user_adds_carries_over():
    m = dro.from_builder(capped("bound", 1), CAPS, ["x"])
    m.x.setub(10)
    with pytest.raises(dro.InfeasibleError, match="bounds of 'x'"):
        dro.evaluate(m, [200.0, 300], decision={"x": 11})


@pytest.mark.parametrize(("limit", "order"), [(lambda x, cap: x.setub(cap), 3), (None, 9)])
def test_first_stage_limits_outlast_a_perturbation_of_other_data(limit, order):
    def build(row):
        m = pyo.ConcreteModel()
        m.x = pyo.Var(bounds=(0, 20))
        limit(m.x, row.cap) if limit else m.x.fix(9)
        m.cost = pyo.Objective(expr=-row.price * m.x)
        return m

    table = pd.DataFrame({"price": [2.0, 4], "cap": [3.0, 7]})
    m = dro.from_builder(build, table, ["x"], uncertain=["price"])
    assert dro.solve(m, perturbation=dro.Box(1)).value == pytest.approx(-2 * order)


def two_periods(demand):
    m = pyo.ConcreteModel()
    m.buy = pyo.Var(["a", "b"], [1, 2], within=pyo.NonNegativeReals)
    m.met = pyo.Constraint(["a", "b"], rule=lambda m, j: sum(m.buy[j, :]) >= demand)
    m.cost = pyo.Objective(expr=sum(m.buy[:, 1]) + 2 * sum(m.buy[:, 2]))
    return m


KEPT = two_periods(0)


@pytest.mark.parametrize("names", ["buy[*,1]", ["buy[a,1]", "buy[*,1]"], [KEPT.buy[:, 1]]])
def test_wildcards(names):
    solution = dro.solve(dro.from_builder(two_periods, [1.0, 2, 6], names))
    assert dict(solution.decision) == pytest.approx({"buy[a,1]": 2, "buy[b,1]": 2})
    assert solution.value == pytest.approx(2 * (2 + 2 * 4 / 3))


LOADS = np.array([2.0, 3, 5, 9])


def call_out(transformation, sense=1, most=12):
    """Buy capacity at 1. On a day whose load exceeds it, pay 12, or 2 with a contract for 2.75."""

    def build(load):
        m = pyo.ConcreteModel()
        m.size, m.fee = pyo.Var(bounds=(0, most)), pyo.Var(bounds=(0, 20))
        m.covered, m.insured, m.exposed = Disjunct(), Disjunct(), Disjunct()
        m.covered.row = pyo.Constraint(expr=m.size <= 12)
        m.covered.enough = pyo.Constraint(expr=m.size >= load)
        m.insured.row = pyo.Constraint(expr=m.fee >= 2)
        m.exposed.row = pyo.Constraint(expr=m.fee >= 12)
        m.either = Disjunction(expr=[m.covered, m.insured, m.exposed])
        m.contract = pyo.Var(within=pyo.Binary)
        m.needs = pyo.Constraint(expr=m.insured.binary_indicator_var <= m.contract)
        m.cost = pyo.Objective(expr=sense * (m.size + m.fee + 7 * m.contract), sense=sense)
        if transformation:
            pyo.TransformationFactory(transformation).apply_to(m)
        return m

    return build


def call_out_cost(size, loads, contract=False):
    return size + 7 * contract + (2 if contract else 12) * np.mean(loads > size + 1e-9)


def least_call_out_cost(loads):
    return min(call_out_cost(x, loads, c) for x in [0, *loads] for c in (False, True))


@SENSES
@pytest.mark.parametrize("transformation", [None, "gdp.bigm", "gdp.hull"])
def test_disjunctions(transformation, sense):
    m = dro.from_builder(call_out(transformation, sense), LOADS, ["size", "contract"])
    solution = dro.solve(m)
    assert solution.value == pytest.approx(sense * least_call_out_cost(LOADS))
    assert dict(solution.decision) == pytest.approx({"size": 5, "contract": 0})
    assert dro.evaluate(m, LOADS + 1).mean == pytest.approx(sense * call_out_cost(5, LOADS + 1))
    moved = dro.solve(m, perturbation=dro.Box(0.5))
    assert moved.value == pytest.approx(sense * least_call_out_cost(LOADS + 0.5))


@pytest.mark.parametrize("transformation", [None, "gdp.hull"])
@pytest.mark.parametrize("name", ["covered.binary_indicator_var", "covered.indicator_var"])
def test_a_disjunct_may_be_chosen_first(name, transformation):
    m = dro.from_builder(call_out(transformation), LOADS, ["size", "contract", name])
    assert dro.solve(m).value == pytest.approx(min(LOADS.max(), 7 + 2))
    m.covered.binary_indicator_var.fix(0)
    m.contract.fix(0)
    assert dro.solve(m).value == pytest.approx(12)


def test_a_disjunction_without_bounds_is_refused():
    with pytest.raises(dro.ModelError, match="Bound every variable in a Disjunct"):
        dro.from_builder(call_out(None, most=None), LOADS, ["size"])


def with_booleans(load):
    """Serve all loads, or none at a fee of 4.5. Large loads bring a Boolean of their own."""
    m = pyo.ConcreteModel()
    m.size = pyo.Var(bounds=(0, 10))
    if load > 4:
        m.large = pyo.BooleanVar()
        m.is_large = pyo.LogicalConstraint(expr=m.large.equivalent_to(True))
    m.serve = pyo.BooleanVar()
    m.either = Disjunction(expr=[[m.size >= load], [m.size <= 0]])
    served, refused = m.either.disjuncts
    m.link = pyo.LogicalConstraint(expr=m.serve.equivalent_to(served.indicator_var))
    m.cost = pyo.Objective(expr=m.size + 4.5 * refused.binary_indicator_var)
    return m


def test_a_boolean_may_be_chosen_first():
    solution = dro.solve(dro.from_builder(with_booleans, LOADS, ["serve"]))
    assert solution.value == pytest.approx(min(LOADS.mean(), 4.5))
    assert dict(solution.decision) == {"serve_binary": 0}

    def transformed(load):
        return pyo.TransformationFactory("gdp.bigm").create_using(with_booleans(load))

    with pytest.raises(dro.ModelError, match="binary of 'serve' has different names"):
        dro.from_builder(transformed, LOADS, ["serve"])


def test_a_value_fixed_by_the_data_is_scored_as_a_constraint():
    def build(level):
        m = pyo.ConcreteModel()
        m.x, m.y = pyo.Var(), pyo.Var()
        m.x.fix(level)
        m.above = pyo.Constraint(expr=m.y >= m.x)
        m.cost = pyo.Objective(expr=m.y)
        return m

    m = dro.from_builder(build, [3.0, 3], ["x"])
    dro.solve(m)
    tests = [3.0, 3], [4.0, 4], [3.0, 4], [4.0]
    assert [dro.evaluate(m, test).infeasible for test in tests] == [0, 1, 0.5, 1]


@SENSES
def test_two_decisions_that_a_builder_holds_equal_stay_two(sense):
    def build(cap):
        m = pyo.ConcreteModel()
        m.x = pyo.Var([0, 1], bounds=(0, None))
        m.alike = pyo.Constraint(expr=m.x[0] == m.x[1])
        m.cap = pyo.Constraint(expr=m.x[0] + 3 * m.x[1] <= cap)
        m.cost = pyo.Objective(expr=-sense * m.x[0], sense=sense)
        return m

    m = dro.from_builder(build, CAPS, ["x"])
    assert len(m.scenario) == len(CAPS)  # which joins them
    found = dro.solve(m, perturbation=dro.Box(5))
    each = pytest.approx((min(CAPS) - 5) / 4)
    assert (found.decision, -sense * found.value) == ({"x[0]": each, "x[1]": each}, each)
