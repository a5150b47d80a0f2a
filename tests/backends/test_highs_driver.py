"""The name "highs" skips Pyomo's interface for a linear model, and must answer as that does."""

import numpy as np
import pyomo.environ as pyo
import pytest

from pyomo_dro.backends.highs_driver import driver_for
from pyomo_dro.backends.pyomo_solver import Driver
from pyomo_dro.control import Control


def random_model(seed):
    rng = np.random.default_rng(seed)
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(5), initialize=0)
    for x in m.x.values():
        x.bounds = [(0, None), (-3, 4), (-6, 9), (None, 5)][rng.integers(4)]
        x.domain = pyo.Integers if seed % 2 and x.has_lb() and x.has_ub() else pyo.Reals
    m.x[4].fix(1)

    def sum_with_repeats():
        picks = zip(rng.integers(-4, 5, 6).tolist(), rng.integers(0, 5, 6).tolist(), strict=True)
        return m.x[0] / 3 + sum(a * m.x[j] for a, j in picks) + 2.5

    m.rows = pyo.ConstraintList()
    m.rows.add((-4, sum_with_repeats(), 7))
    m.rows.add(sum_with_repeats() == sum_with_repeats() + m.x[1])
    m.rows.add(sum_with_repeats() >= 1)
    m.rows.add(m.x[4] <= (0 if seed % 10 == 9 else 2))
    m.objective = pyo.Objective(expr=sum_with_repeats() + 100)
    return m


def run(driver, m, control=None):
    flags = {"convex": True, "exact_integers": False, "exact_bounds": False}
    integers = any(x.is_integer() for x in m.x.values())
    return driver.run(m, control or Control(), 0.0, integers=integers, **flags)


def test_it_agrees_with_pyomos_interface(monkeypatch):
    expected = [run(Driver("highs"), random_model(seed)) for seed in range(40)]
    monkeypatch.setattr(Driver, "attempt", None)
    for seed, other in enumerate(expected):
        found = run(driver_for("highs"), m := random_model(seed))
        assert found.loaded == other.loaded
        if found.loaded:
            assert [found.value, found.bound, m.objective()] == pytest.approx([other.value] * 3)
        else:  # Pyomo may not know which of the two it is
            assert found.ending == other.ending or other.ending == "unbounded"
    assert {answer.ending for answer in expected} == {"solved", "infeasible", "unbounded"}


def test_a_quadratic_objective_goes_through_pyomo():
    m = pyo.ConcreteModel()
    m.x = pyo.Var([0], initialize=0)
    m.objective = pyo.Objective(expr=(m.x[0] - 3) ** 2 + 1)
    assert run(driver_for("highs"), m).value == pytest.approx(1)


def test_a_solver_object_is_never_replaced():
    assert type(driver_for(pyo.SolverFactory("highs"))) is Driver
