from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.oracle import Oracle
from pyomo_dro.engine.program.scaling import scaled
from tests.engine.problems import drawn, program_of

PLAIN = drawn(varies="hqT", is_complete=False)
ONES = np.ones(3)
UNITS = {
    "tiny money": (ONES, ONES, ONES, 1e-8),
    "huge money": (ONES, ONES, ONES, 1e9),
    "rows": (ONES, ONES, np.array([1e-7, 1, 1e8]), 1),
    "variables": (np.array([1e6, 1, 1e-6]), np.array([1e-5, 1e7, 1]), ONES, 1),
    "all": (np.array([1e6, 1, 1e-6]), np.array([1e-5, 1e7, 1]), np.array([1e-4, 1, 1e4]), 1e5),
}
each_unit = pytest.mark.parametrize("units", UNITS.values(), ids=UNITS)


def in_units(x, y, rows, money):
    """The same problem, with each quantity multiplied by its factor."""
    return replace(
        PLAIN,
        c=money * PLAIN.c / x,
        q=money * PLAIN.q / y,
        W=rows[:, None] * PLAIN.W / y,
        T=rows[:, None] * PLAIN.T / x,
        h=rows * PLAIN.h,
        x_most=PLAIN.x_most * x,
        y_most=PLAIN.y_most * y,
    )


@each_unit
def test_the_scaled_program_is_the_same_with_numbers_near_1(units):
    program, found = scaled(program_of(in_units(*units).model()))
    assert (np.log2(np.r_[found.decisions, *found.recourse, found.outputs]) % 1 == 0).all()
    [batch] = program.batches
    sizes = np.abs(batch.entries.weight * batch.values[batch.entries.source, 0])
    assert (np.abs(np.log10(sizes)) < 3).all()
    x = np.array([2.5, 2.2, 3.0])
    losses = Oracle(program, np.ones(1)).evaluate(x * units[0] / found.decisions, Control()).losses
    np.testing.assert_allclose(losses * found.outputs[0], units[3] * PLAIN.losses(x), rtol=1e-7)


@each_unit
@pytest.mark.parametrize("sense", [1, -1])
def test_units_do_not_change_the_answer(units, sense):
    found = dro.solve(in_units(*units).model(sense), dro.CVaR(0.4))
    assert found.status == "optimal"
    assert found.value == pytest.approx(sense * units[3] * PLAIN.optimum(0.4), rel=2e-6, abs=0)


def test_integers_keep_their_unit():
    whole = replace(in_units(*UNITS["all"]), x_integer=ONES > 0, y_integer=ONES > 0)
    _, found = scaled(program_of(whole.model()))
    assert set(np.r_[found.decisions, *found.recourse]) == {1}


@pytest.mark.parametrize("sense", [1, -1])
def test_the_middle_of_a_long_chain_takes_the_unit_of_its_ends(sense):
    """Each chain passes the largest demand on, one in a tiny unit and the others in a huge one."""
    m, units = pyo.ConcreteModel(), [1e-9, 1e9, 1e9]
    m.demand = pyo.Param(mutable=True, initialize=0)
    m.level = pyo.Var(range(3), range(40), bounds=(0, None))
    m.rising = pyo.Constraint(
        m.level.index_set(),
        rule=lambda m, j, k: m.level[j, k] >= (m.level[j, k - 1] if k else units[j] * m.demand),
    )
    m.cost = pyo.Objective(
        expr=sense * sum(m.level[j, 39] / units[j] for j in range(3)), sense=sense
    )
    dro.declare_samples(m, {"demand": [1.1, 2.3]}, first_stage=[m.level])
    found = scaled(program_of(m))[1].decisions.reshape(3, 40)
    assert (np.abs(np.log2(found.T / units)) < 6).all()
    assert dro.solve(m).value == pytest.approx(sense * 3 * 2.3)
