"""Intervals under steep penalties and expectation constraints, and on costly problems."""

import math
import re

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import stats

import pyomo_dro as dro
from benchmarks.coverage_problems import PROBLEMS, drawn_from
from models import logistic
from pyomo_dro.inference.means.dependence import choose_block_length
from pyomo_dro.inference.solving import ProblemSolver
from tests.inference.models import finish, newsvendor

senses = pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])


def as_losses(sense, ci):
    return (ci.lower, ci.upper) if sense == pyo.minimize else (-ci.upper, -ci.lower)


def quantiles(law, n):
    """A typical sample, in an order that shows no dependence."""
    return np.random.default_rng(0).permutation(law.ppf((np.arange(n) + 0.5) / n))


def service(demand, sense, binary):
    """Written as a lower limit when maximising, and as an upper one when minimising."""
    m = pyo.ConcreteModel()
    m.d = pyo.Param(mutable=True, initialize=0)
    m.x = pyo.Var(bounds=(0, 100))
    m.short = pyo.Var(within=pyo.Binary if binary else pyo.NonNegativeReals)
    m.meet = pyo.Constraint(expr=m.x + (100 if binary else 1) * m.short >= m.d)
    term, limit = (m.short, 0.05) if binary else (m.short - 0.01 * m.d, 0)
    m.service = pyo.Constraint(expr=term <= limit if sense == pyo.minimize else -term >= -limit)
    finish(m, m.x, sense, {"d": demand}, [m.x])
    dro.declare_expectation(m, m.service)
    return m


def samples_asked_for(ci):
    found = re.search(r"meets 'service'.* Roughly ([\d,]+) samples", " ".join(ci.notes()))
    return int(found[1].replace(",", ""))


@senses
def test_a_sample_that_lacks_the_tail_of_a_steep_penalty(sense):
    demand = np.minimum(quantiles(stats.lognorm(1), 50), np.linspace(4.5, 5, 50))
    ci = dro.confidence_interval(newsvendor(demand, sense, backorder=50))
    low, high = as_losses(sense, ci)
    assert max(abs(ci.l_n), abs(ci.u_n)) < 5
    assert low < PROBLEMS["steep_newsvendor"]().truth < high < math.inf


@senses
def test_a_fill_rate_needs_enough_shortfalls(sense):
    law, truth = stats.lognorm(0.5), PROBLEMS["fill_rate"]().truth
    few = dro.confidence_interval(service(quantiles(law, 40), sense, False), starts=0)
    low, high = as_losses(sense, few)
    assert -math.inf < low < truth and high == math.inf
    enough = service(quantiles(law, samples_asked_for(few)), sense, False)
    low, high = as_losses(sense, dro.confidence_interval(enough, starts=0))
    assert low < truth < high < 3 * truth


@senses
def test_binaries_against_the_order_statistics_of_a_quantile(sense):
    demand = quantiles(stats.gamma(4), 150)
    low, high = as_losses(sense, dro.confidence_interval(service(demand, sense, True)))
    # The number of samples above the true 95% quantile is Binomial(150, 0.05).
    fewest, most = stats.binom.ppf([0.025, 0.975], 150, 0.05).astype(int)
    ordered = np.sort(demand)[::-1]
    assert ordered[most + 5] <= low <= ordered[most] + 1e-6
    assert ordered[fewest - 1] - 1e-6 <= high <= ordered[0] + 1e-6


@senses
def test_too_few_samples_for_a_probability(sense):
    ci = dro.confidence_interval(service(quantiles(stats.gamma(4), 40), sense, True))
    low, high = as_losses(sense, ci)
    assert math.isfinite(low) and high == math.inf
    assert 1 <= samples_asked_for(ci) / math.log(0.025, 0.95) < 1.4


@senses
def test_a_tie_among_the_worst_samples_proves_no_probability(sense):
    low, high = as_losses(
        sense, dro.confidence_interval(service(np.tile([1, 3, 2, 3], 5), sense, True))
    )
    assert low <= 3 and high == math.inf


def test_the_truth_with_binaries_has_its_probability():
    case = PROBLEMS["joint_binaries"]()
    demand = case.sampler(np.random.default_rng(0), 200_000)["demand"]
    assert (demand <= case.truth / 3).all(axis=1).mean() == pytest.approx(0.9, abs=0.003)


def test_a_classifier_that_a_few_samples_would_separate():
    ci = dro.confidence_interval(logistic.build(logistic.synthetic(60)), starts=0)
    assert ci.lower < dro.solve(logistic.build(logistic.synthetic(20_000))).value < ci.upper


@pytest.mark.parametrize("floor", [0, 3.6, 7.4])
def test_independent_skewed_samples_seldom_get_blocks(floor):
    samples = np.maximum(np.random.default_rng(0).lognormal(size=(600, 400)), floor)
    assert np.mean([choose_block_length(each) > 1 for each in samples]) <= 0.03


@senses
def test_a_costly_problem_takes_four_solves(sense, monkeypatch):
    calls, minimise = [], ProblemSolver.minimise
    monkeypatch.setattr(ProblemSolver, "minimise", lambda *a: calls.append(a) or minimise(*a))
    demand = drawn_from(*[stats.lognorm(1)] * 40)(np.random.default_rng(0), 100)["demand"]
    ci = dro.confidence_interval(newsvendor(demand, sense, backorder=4), tol=1e-3)
    low, high = as_losses(sense, ci)
    assert len(calls) == 4
    assert low < PROBLEMS["wide_newsvendor"]().truth < high < 1.5 * low


def stall(demand, counts_failures):
    m = pyo.ConcreteModel()
    m.x, m.flag = pyo.Var(bounds=(0, 100)), pyo.Var(within=pyo.Binary)
    m.d = pyo.Param(mutable=True, initialize=demand)
    m.meet = pyo.Constraint(expr=m.x + 100 * (m.flag if counts_failures else 1 - m.flag) >= m.d)
    m.service = pyo.Constraint(expr=m.flag <= 0.3 if counts_failures else m.flag >= 0.7)
    m.floor = pyo.Constraint(expr=m.x >= m.d / 2)
    m.y = pyo.Var(bounds=(0, 1))  # more decisions let more samples be put back
    m.cost = pyo.Objective(expr=m.x + m.y)
    return m


@pytest.mark.parametrize("counts_failures", [True, False])
def test_a_builder_gets_the_interval_of_the_same_samples(counts_failures):
    demand, stages = quantiles(stats.uniform(5, 5), 24), {"first_stage": ["x", "y"]}
    built = dro.from_builder(
        lambda d: stall(d, counts_failures), demand.tolist(), expectations=["service"], **stages
    )
    sampled = dro.declare_samples(stall(0, counts_failures), {"d": demand}, **stages)
    dro.declare_expectation(sampled, sampled.service)
    found, expected = (dro.confidence_interval(m, starts=0) for m in (built, sampled))
    assert (found.lower, found.upper) == pytest.approx((expected.lower, expected.upper))


@pytest.mark.parametrize("counts_failures", [True, False])
def test_a_chance_constraint_leaves_a_builders_levels_as_written(counts_failures):
    m = dro.from_builder(
        lambda d: stall(d, counts_failures), [5, 6, 7, 8], ["x", "y"], expectations=["service"]
    )
    dro.declare_chance(m, "floor", 0.5)
    level = dro.evaluate(m, decision={"x": 7, "y": 0}).expectations["service"]
    assert level == pytest.approx(0.25 if counts_failures else 0.75)
