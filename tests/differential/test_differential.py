"""A quick share of `python -m tests.differential`, and checks of its oracle and its runner."""

import signal
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

import pyomo_dro as dro
from tests.differential.balls import POWERS, Ball, Moves, worst_weights
from tests.differential.closed_form import cases, oracle, terms
from tests.differential.families import FAMILIES, run
from tests.differential.linear.checks import Trial
from tests.differential.linear.writing import divergence_of
from tests.differential.runner import reports, summary
from tests.differential.verdicts import Report

# Rounding that misled the scaling, breakdowns of HiGHS and Ipopt, and endless rays.
HARD = [153, 504, 716, 792, 915, 956, 1273, 1302, 1356, 1539, 1979, 2013, 2375, 2605, 2954]
# A moving cost behind a variable, slow cuts on an expectation, idle terms, and far-off LPs.
HARD += [1151, 3956, 3983, 4211, 5389]
HARD += [10341, 10913]  # a total budget on a very rare sample; a slow, endless drift
HARD += [12119, 12313]  # a decision 1e-10 off a steep row; a point that the oracle could lose
HARD += [13021]  # a two-sided expectation that is only just feasible
HARD += [400380]  # infeasible only at a vertex, whose number is no sample's
HARD += [722]  # a variable that the NL file leaves out
HARD += [801861]  # a variable in nothing but the cost of an impossible scenario
HARD += [711254]  # a step so long that its cut has no digits left
HARD += [710150]  # a cost variable that holds a huge constant, beside integers
HARD += [711088]  # a bound with a Param that has no value, where the average is unbounded
HARD += [711140]  # a counterpart with no interior, on which Ipopt runs out of iterations

KNOWN = {
    13524: "rounding leaves a cost of 6e-11 on an unbounded variable, which is called a ray",
    13707: "a move crosses the bounds of a variable that nothing uses; as in Pyomo, it is ignored",
    710728: "a ray in a scenario of probability 2e-6 falls by less than the LP's tolerance",
    611316: "a scenario of probability 1e-9 breaks an expectation by 1e-8, within the tolerance",
}
PINNED = [
    pytest.param(seed, marks=pytest.mark.xfail(reason=reason, strict=True))
    for seed, reason in KNOWN.items()
]


@pytest.mark.parametrize("seed", [*range(2, 58), *HARD, *PINNED])
def test_linear_model_agrees_with_the_oracle(seed):
    assert run("linear", seed).faults == []


def test_a_level_that_is_never_reached_is_not_passed_by_rounding():
    """The value falls as 1 / x, so two of the oracle's boxes give its limit."""
    trial = Trial(711841)
    near, far = (trial.truth.oracle._minimise(reach, None)[0] for reach in (2e3, 2e4))
    found = dro.solve(trial.written.model, divergence_of(trial.case.ball))
    assert trial.disguise.loss(found.value) == pytest.approx(far - (near - far) / 9, abs=1e-5)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "linear"])
def test_model_with_a_closed_form_agrees_with_the_oracle(family, seed):
    report = run(family, seed)
    if report.verdict == "skipped":
        pytest.skip("the solver is not installed")
    assert report.faults == []


HARD_CLOSED_FORM = {
    "a constant under vertices on demand": ("convex-first", 200081),
    "samples that share their variables": ("chance", 200429),
    "one scenario's mean in a Var": ("convex-recourse", 54),
    "two waiting nodes with one bound": ("chance", 401629),
    "a root of the recourse, with a sample of zero": ("convex-recourse", 300752),
    "an optimum of zero, from a start a hair away": ("convex-recourse", 612364),
    "an optimum of zero, which SCIP misses by a hair": ("solver", 630000),
}


@pytest.mark.parametrize(("family", "seed"), HARD_CLOSED_FORM.values(), ids=HARD_CLOSED_FORM)
def test_hard_model_with_a_closed_form(family, seed):
    assert run(family, seed).faults == []


def shortage(ball, radius):
    """The loss is the demand itself at an order of 0, for demands of 1, 2, 4 and 8."""
    return replace(
        cases.both_sets(np.random.default_rng(0)),
        terms=(terms.Shortage(1.0),),
        demands=np.array([[1.0], [2], [4], [8]]),
        levels=np.zeros(4),
        probabilities=np.array([0.4, 0.3, 0.2, 0.1]),
        ball=ball,
        moves=Moves("Wasserstein", radius, has_support=True),
    )


BALLS = [Ball(name, 0.1, k) for name, k in POWERS.items()]
BALLS += [Ball("CressieRead", 0.1, 3), Ball("TotalVariation", 0.1), Ball("CVaR", 0.5)]


@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: ball.name)
def test_the_oracle_for_both_sets_agrees_with_a_search_over_distributions(ball):
    case = shortage(ball, 0.5)
    points, q = np.append(case.demands, 12), case.probabilities

    def less_worst(moved):  # the mass that each sample sends to the top of the support
        return -worst_weights(ball, points, np.append(q - moved, moved.sum())) @ points

    found = minimize(
        less_worst,
        np.full(4, 0.01),
        method="SLSQP",
        bounds=[(1e-9, mass - 1e-9) for mass in q],
        constraints={"type": "ineq", "fun": lambda moved: 0.5 - moved @ (12 - points[:4])},
        options={"ftol": 1e-10},
    )
    assert oracle.worst_case(case, np.zeros(1)) == pytest.approx(-found.fun, rel=1e-5)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        (lambda found: {"value": found.value * 1.001}, "wrong"),
        (lambda found: {"value": found.value * 0.999}, "wrong"),
        (lambda found: {"status": "stalled"}, "stalled"),
        (lambda found: {"status": "time_limit"}, "hung"),
    ],
)
def test_a_spoilt_solution_is_classified(monkeypatch, change, verdict):
    def spoilt(*arguments, solve=dro.solve, **options):
        found = solve(*arguments, **options)
        return replace(found, **change(found))

    assert run("branching", 3).verdict == "right"
    monkeypatch.setattr(dro, "solve", spoilt)
    assert run("branching", 3).verdict == verdict


def test_the_summary_counts_refusals_among_solvable_models_only():
    found = [
        Report("gdp", 0),
        Report("gdp", 1, faults=[("refused", ""), ("stalled", "")]),
        Report("gdp", 2, passed_as="out of scope"),
        Report("linear", 3, is_solvable=False),
    ]
    assert "1 of 2 solvable models" in summary(found)


@pytest.mark.skipif(not hasattr(signal, "SIGPROF"), reason="needs a timer of CPU time")
def test_the_runner_ends_a_model_at_its_limit():
    (report,) = reports([("linear", 504)], limit=0.001)
    assert (report.verdict, report.seconds) == ("hung", 0.001)
