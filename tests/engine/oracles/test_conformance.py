"""What every oracle must do. A solver is tested here as soon as `oracles.SOLVERS` lists it."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine import oracles
from pyomo_dro.engine.oracles.closed_form import Hinges
from pyomo_dro.engine.oracles.cluster import ClusterShards
from pyomo_dro.engine.oracles.oracle import Oracle
from pyomo_dro.engine.oracles.shards import Shards
from pyomo_dro.engine.oracles.simplex import Simplex
from pyomo_dro.errors import TimeLimitError
from tests.engine.problems import X_MOST, TwoStage, drawn, program_of

N = 8
POINTS = np.array([[0.1, 0.2, 0.1], [1.3, 1.5, 1.4], [1.5, 2.5, 1.9], [X_MOST] * 3])
WEIGHTS = np.random.default_rng(0).dirichlet(np.ones(N))
LOSS_ALONE = np.ones(1)
SHAPES = {
    "right-hand sides": {},
    "costs": {"varies": "hq"},
    "decision's coefficients": {"varies": "hT"},
    "recourse's coefficients": {"varies": "hqTW"},
    "two blocks": {"blocks": 2},
    "one joining row": {"is_knapsack": True, "varies": "hT"},
    "one joining row, incomplete": {"is_knapsack": True, "is_complete": False},
    "incomplete": {"is_complete": False},
    "incomplete, with costs": {"is_complete": False, "varies": "hqT"},
}


class Subject(NamedTuple):
    build: Callable[[], Oracle]
    losses: np.ndarray  # points x scenarios, found without the package
    is_linear: bool = True


@cache
def problem(shape, is_simple):
    arrays = drawn(N, is_simple=is_simple, **SHAPES[shape])
    return program_of(arrays.model()), np.array([arrays.losses(x) for x in POINTS])


def whole_units(cost=2.0, coefficient=1.5, most=3.0):
    """Whole units cover a shortfall, and a second row limits them."""
    need = np.random.default_rng(0).uniform(0, 7, N)
    return TwoStage(
        c=np.ones(3),
        q=np.resize([[cost], [0.5]], (N, 1)),
        W=np.tile([[coefficient], [-1.0]], (N, 1, 1)),
        T=np.tile([[1.0, 0, 0], [0, 1, 0]], (N, 1, 1)),
        h=np.c_[need, np.full(N, -1.0)],
        y_most=np.array([most]),
        x_integer=np.zeros(3, bool),
        y_integer=np.ones(1, bool),
        x_most=np.full(3, X_MOST),
    )


def kinds_in(oracle):
    terms = [term for batch in oracle.shards.items for term in batch.terms]
    return {type(getattr(term, "solver", term)) for term in terms}


def only(solver, patch):
    patch.setattr(oracles, "SOLVERS", [] if solver is Simplex else [solver])
    patch.setattr(solver, "fewest_scenarios", 1)


def smooth():
    data = np.random.default_rng(0).uniform(0.2, 1, (N, 3))
    m = pyo.ConcreteModel()
    m.a, m.x = pyo.Param(range(3), mutable=True, initialize=1), pyo.Var(range(3), bounds=(0, 4))
    level = sum(m.a[j] * m.x[j] for j in m.x)
    m.goal = pyo.Objective(expr=(level - 2) ** 2 + pyo.exp(-level) + m.x[0] ** 2)
    program = program_of(dro.declare_samples(m, {"a": data}, first_stage=[m.x]))
    levels = POINTS @ data.T
    losses = (levels - 2) ** 2 + np.exp(-levels) + POINTS[:, :1] ** 2
    return Subject(partial(Oracle, program, LOSS_ALONE), losses, is_linear=False)


SUBJECTS = [
    *((Hinges, shape) for shape in SHAPES if "W" not in SHAPES[shape].get("varies", "")),
    *((kind, shape) for kind in (*oracles.SOLVERS, Simplex) for shape in SHAPES),
    (ClusterShards, "incomplete, with costs"),
    (smooth, ""),
]


@pytest.fixture(params=SUBJECTS, ids=lambda pair: f"{pair[0].__name__} {pair[1]}")
def subject(request, monkeypatch):
    kind, shape = request.param
    if kind is smooth:
        return smooth()
    program, losses = problem(shape, kind is Hinges)
    shards = Shards
    if kind is ClusterShards:
        shards = partial(ClusterShards, request.getfixturevalue("client"))
    elif kind is not Hinges:
        only(kind, monkeypatch)
    build = partial(Oracle, program, LOSS_ALONE, shards)
    if kind in oracles.SOLVERS and kind not in kinds_in(build()):
        assert kinds_in(build()) <= {Simplex, Hinges}  # which take what does not suit it
    elif kind is not ClusterShards:
        assert kind in kinds_in(build())
    return Subject(build, losses)


@pytest.mark.parametrize("solver", oracles.SOLVERS)
def test_some_shape_suits_each_solver(solver, monkeypatch):
    only(solver, monkeypatch)
    programs = [*(problem(shape, False)[0] for shape in SHAPES), program_of(whole_units().model())]
    used = (kinds_in(Oracle(program, LOSS_ALONE)) for program in programs)
    assert any(solver in kinds for kinds in used), "add a shape that it suits to SHAPES"


@pytest.mark.parametrize("is_simple", [False, True])
def test_incomplete_recourse_fails_in_all_some_and_no_scenarios(is_simple):
    counts = np.isinf(problem("incomplete", is_simple)[1]).sum(axis=1)
    assert (counts[0], counts[-1]) == (N, 0)
    assert ((counts > 0) & (counts < N)).any()


@pytest.mark.parametrize("cost", [2.0, 0.0, -1.0])
@pytest.mark.parametrize(("coefficient", "most"), [(1.5, 3.0), (1e3, 1.0), (-0.5, 4.0)])
def test_a_lone_integer_is_rounded(cost, coefficient, most):
    arrays = whole_units(cost, coefficient, most)
    oracle = Oracle(program_of(arrays.model()), LOSS_ALONE)
    assert kinds_in(oracle) == {oracles.Rounding}
    for x in POINTS:
        np.testing.assert_allclose(oracle.evaluate(x, Control()).losses, arrays.losses(x))


def evaluations(subject):
    """Each is read only once all have been made, so none may be changed by a later one."""
    oracle = subject.build()
    return zip([oracle.evaluate(x, Control()) for x in POINTS], subject.losses, strict=True)


def test_losses_are_the_best_recourse(subject):
    for found, losses in evaluations(subject):
        np.testing.assert_allclose(found.losses, losses, rtol=1e-7)


def test_cuts_touch_at_their_point_and_hold_everywhere(subject):
    for found, losses in evaluations(subject):
        is_feasible = np.isfinite(losses)
        steps, weights = POINTS - found.x, WEIGHTS * is_feasible
        slopes = found.jacobian()[:, is_feasible]
        assert (losses[is_feasible] + steps @ slopes <= subject.losses[:, is_feasible] + 1e-7).all()
        gradient = found.gradient(weights)
        np.testing.assert_allclose(gradient, slopes @ weights[is_feasible], atol=1e-9)
        if subject.is_linear:
            row, col, _, weight = found.tangents(weights).entries
            total = np.bincount(col, weight, minlength=len(found.x) + 1)
            assert row.max(initial=0) < subject.build().traits().part_count
            np.testing.assert_allclose(total[:-1], gradient, atol=1e-9)
            value = weights[is_feasible] @ losses[is_feasible]
            assert total @ np.append(found.x, 1) == pytest.approx(value)


def test_feasibility_cuts_remove_their_point_and_no_feasible_one(subject):
    for found, losses in evaluations(subject):
        for among in (np.ones(N, bool), np.arange(N) % 2 == 1):
            cuts = found.feasibility_cuts(among, Control())
            assert bool(cuts) == np.isinf(losses[among]).any()
            for slopes, limit, scenario in cuts:
                assert among[scenario] and losses[scenario] == np.inf
                assert slopes @ found.x > limit
                feasible = POINTS[np.isfinite(subject.losses[:, scenario])]
                assert (feasible @ slopes <= limit + 1e-7).all()


def test_later_evaluations_change_nothing(subject):
    def readings(found):
        is_feasible = np.isfinite(found.losses)
        arrays = found.losses, found.jacobian(), *found.recourse()
        return [array[..., is_feasible].copy() for array in arrays]

    oracle = subject.build()
    first = oracle.evaluate(POINTS[1], Control())
    before = readings(first)
    for x in POINTS[::-1]:
        readings(oracle.evaluate(x, Control()))
    for now, then in zip(readings(first), before, strict=True):
        np.testing.assert_allclose(now, then, atol=1e-9)


def test_the_recourse_has_the_loss(subject):
    program = subject.build.args[0]
    for found, losses in evaluations(subject):
        is_feasible, recourse = np.isfinite(losses), found.recourse()
        assert all((y[:, is_feasible] >= -1e-8).all() for y in recourse)
        if subject.is_linear:
            paid = program.outputs(found.x, recourse)[0]
            np.testing.assert_allclose(paid[is_feasible], losses[is_feasible], rtol=1e-7)


def test_none_starts_past_the_deadline(subject):
    with pytest.raises(TimeLimitError):
        subject.build().evaluate(POINTS[1], Control.within(0))


def test_integer_recourse_is_exact_unless_it_is_relaxed():
    whole, relaxed = drawn(N, integer_y=2), drawn(N)
    program, x = program_of(whole.model()), POINTS[0]
    for arrays, is_relaxed in ((whole, False), (relaxed, True)):
        found = Oracle(program, LOSS_ALONE, relaxed=is_relaxed).evaluate(x, Control())
        np.testing.assert_allclose(found.losses, arrays.losses(x), rtol=1e-7)
    assert (whole.losses(x) > relaxed.losses(x)).all()
