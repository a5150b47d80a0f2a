"""Expr_if on data is a choice between two expressions, made for each sample."""

import shutil
import subprocess
import sys

import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.expressions.walker import is_constant

BALL = dro.CVaR(0.75)


def model(sense, condition):
    """The cost is 2 d where the condition holds, and otherwise 1 / (6 - d)."""
    m = pyo.ConcreteModel()
    m.d, m.limit = pyo.Param(mutable=True, initialize=0), pyo.Param(mutable=True, initialize=5)
    m.x, m.y = pyo.Var(bounds=(1, 2)), pyo.Var()
    m.need = pyo.Constraint(expr=m.y >= pyo.Expr_if(condition(m), 2 * m.d * m.x, 1 / (6 - m.d)))
    m.cost = pyo.Objective(expr=sense * m.y, sense=sense)
    return m


def value_by(name, m):
    pyo.assert_optimal_termination(pyo.SolverFactory(name).solve(m))
    return pyo.value(m.dro.objective)


SOLVERS = pytest.mark.parametrize(
    "name", ["highs", pytest.param("dro.ipopt", marks=pytest.mark.ipopt)]
)


@SOLVERS
@pytest.mark.parametrize("sense", [1, -1])
@pytest.mark.parametrize("condition", [lambda m: m.d >= 5, lambda m: pyo.inequality(5, m.d, 10)])
def test_each_sample_takes_its_branch(condition, sense, name):
    m = dro.declare_samples(model(sense, condition), {"d": [2, 4, 6, 9]}, first_stage=["x"])
    expected = pytest.approx(sense * (1 / 2 + 12 + 18) / 3)
    assert dro.solve(m, BALL).value == expected
    pyo.TransformationFactory("dro.divergence").apply_to(m, divergence=BALL)
    assert value_by(name, m) == expected


@SOLVERS
@pytest.mark.parametrize("sense", [1, -1])
def test_a_mutable_threshold_stays_live(sense, name):
    m = model(sense, lambda m: m.d >= m.limit)
    dro.declare_samples(m, {"d": [2, 4, 7, 9]}, first_stage=[m.x])
    pyo.TransformationFactory("dro.divergence").apply_to(m, divergence=BALL)
    assert value_by(name, m) == pytest.approx(sense * (1 / 2 + 14 + 18) / 3)
    m.limit = 3
    assert value_by(name, m) == pytest.approx(sense * (8 + 14 + 18) / 3)


def test_a_condition_on_data_does_not_make_others_constant():
    m = model(1, lambda m: m.d >= 5)
    assert is_constant(pyo.Expr_if(m.d >= 5, 1, 0))
    assert not is_constant(pyo.Expr_if(m.x >= 5, 1, 0))


@pytest.mark.ipopt
def test_ipopt_on_the_first_condition_of_a_process():
    script = """
import pyomo.environ as pyo, pyomo_dro
m = pyo.ConcreteModel()
m.d, m.x = pyo.Param(mutable=True, initialize=7), pyo.Var()
m.cost = pyo.Objective(expr=(m.x - pyo.Expr_if(m.d >= 5, m.d, 0)) ** 2)
pyo.SolverFactory("dro.ipopt").solve(m)
print(m.x.value)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert float(run.stdout) == pytest.approx(7)


def lopsided(x, d):
    return pyo.Expr_if(x >= d, (x - d) ** 2, 3 * (x - d) ** 2)


def declared_with_a_condition_on_the_decision(style, sense):
    def build(d):
        m = pyo.ConcreteModel()
        m.x, m.d = pyo.Var(bounds=(0, 9), initialize=1), pyo.Param(mutable=True, initialize=d)
        m.cost = pyo.Objective(expr=sense * lopsided(m.x, m.d), sense=sense)
        return m

    if style == "builder":
        return dro.from_builder(build, [2.0, 6.0], ["x"])
    m = build(0.0)
    if style == "samples":
        return dro.declare_samples(m, {"d": [2.0, 6.0]}, first_stage=[m.x])
    m.outcome = pyo.Expression([2, 6], rule=lambda m, d: sense * lopsided(m.x, d))
    m.cost.expr = sum(m.outcome.values()) / 2
    return dro.declare_scenarios(m, m.outcome, first_stage=[m.x])


@pytest.mark.skipif(not shutil.which("ipopt"), reason="needs the Ipopt executable")
@pytest.mark.parametrize("style", ["samples", "builder", "written out"])
@pytest.mark.parametrize("sense", [1, -1])
def test_a_condition_on_a_variable_goes_to_the_solver(style, sense):
    """(x - 2)**2 + 3 (x - 6)**2 is least at 5, where it is 12."""
    found = dro.solve(declared_with_a_condition_on_the_decision(style, sense), solver="ipopt")
    assert found.value == pytest.approx(6 * sense)


@pytest.mark.parametrize("style", ["samples", "builder"])
def test_a_condition_on_a_variable_has_no_counterpart(style):
    with pytest.raises(dro.UnsupportedError, match="neither monotone nor convex"):
        dro.solve(declared_with_a_condition_on_the_decision(style, 1), None, dro.Box(0.1))
