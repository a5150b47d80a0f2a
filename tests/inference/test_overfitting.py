"""What the interval gives back where the halves show overfitting."""

import math

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import stats

import pyomo_dro as dro
from pyomo_dro.inference.calibration.overfitting import NOISE, Overfitting


def measured(tied, smooth):
    """A bias of tied * s + smooth * s^2, where s is 1 for all samples and sqrt 2 for half."""
    s = math.sqrt(2)
    whole, half, slope = tied + smooth, tied * s + smooth * s**2, tied + 2 * smooth * s
    return Overfitting(optimism=whole - half + s * slope, drop=half - whole)


@pytest.mark.parametrize(("tied", "smooth"), [(0, 1), (-0.5, 1.5), (-1, 3)])
def test_the_bias_is_recovered_if_it_fades_at_least_as_fast_as_one_over_n(tied, smooth):
    assert measured(tied, smooth).bias == pytest.approx(tied + smooth)


@pytest.mark.parametrize(("tied", "smooth"), [(3, 0), (1, 1)])
def test_among_ties_the_bias_is_underestimated(tied, smooth):
    assert 0 < measured(tied, smooth).bias < tied + smooth


def test_noise_earns_nothing():
    found = Overfitting(optimism=NOISE, drop=NOISE)
    assert (found.bias, found.tail_for_both(0.025)) == (0, pytest.approx(0.025))


@pytest.mark.parametrize("gap", [0.2, 1, 5, 100])
def test_both_ends_together_miss_as_often_as_promised(gap):
    z = stats.norm.isf(Overfitting(optimism=NOISE + gap).tail_for_both(0.025))
    assert stats.norm.cdf(z + gap) - stats.norm.cdf(-z) == pytest.approx(0.95)


def bets(returns, sense):
    m = pyo.ConcreteModel()
    m.assets = pyo.RangeSet(0, returns.shape[1] - 1)
    m.returns = pyo.Param(m.assets, mutable=True, initialize=0)
    m.bet = pyo.Var(m.assets, bounds=(-1, 1))
    m.goal = pyo.Objective(
        expr=-sense * sum(m.returns[j] * m.bet[j] for j in m.assets), sense=sense
    )
    return dro.declare_samples(m, {"returns": returns}, first_stage=[m.bet])


@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
def test_bets_on_noise_give_back_some_of_the_optimistic_end(sense):
    model = bets(np.random.default_rng(0).normal(size=(60, 30)), sense)
    ci = dro.confidence_interval(model)
    assert ci.lower < 0 < ci.upper
    best, l_n = (ci.lower, ci.l_n) if sense == pyo.minimize else (-ci.upper, -ci.u_n)
    assert l_n < best < sense * ci.saa
    pessimistic = ci.upper if sense == pyo.minimize else ci.lower
    assert dro.profile(model, pessimistic).p_value == pytest.approx(0.05, abs=1e-4)
