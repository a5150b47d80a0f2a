"""What every `Method` must do. A new one is tested here on each problem that it applies to."""

import logging
import threading
import time
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.engine import Engine
from pyomo_dro.engine.methods.choice import Method, applies
from tests.engine.problems import drawn, program_of
from tests.support.primal import worst_value

TAIL = 0.4
PROBLEMS = {
    "simple recourse": drawn(is_simple=True, varies="hq"),
    "linear recourse": drawn(varies="hqTW"),
    "incomplete recourse": drawn(is_complete=False),
    "integer decisions": drawn(integer_x=3),
    "mixed decisions": drawn(integer_x=2, is_complete=False),
    "integer recourse": drawn(6, integer_x=3, integer_y=2),
}


def engine_for(method, arrays):
    return Engine(program_of(arrays.model()), method=method)


PAIRS = [
    (method, name)
    for name, arrays in PROBLEMS.items()
    for method in Method
    if applies(method, engine_for(method, arrays).oracles)
]
each_pair = pytest.mark.parametrize(("method", "name"), PAIRS)
# For the slower tests: the first problem of each method, and the kinds that take their own path.
FIRST = dict(reversed(PAIRS))
FEW_PAIRS = [(m, name) for m, name in PAIRS if name in (FIRST[m], "integer recourse")]
few_pairs = pytest.mark.parametrize(("method", "name"), FEW_PAIRS)


@cache
def optimum(name, tail):
    return PROBLEMS[name].optimum(tail)


def finished(engine, risk, probabilities, **options):
    found = engine.minimise(risk, probabilities, Control(), **options)
    assert (found.method, found.status) == (engine.method, "optimal")
    assert found.bound <= found.value
    return found


def test_every_method_has_a_problem():
    assert set(FIRST) == set(Method) - {Method.INTERIOR_POINT}  # which takes no linear problem


@each_pair
def test_it_finds_the_optimum_cold_and_then_warm(method, name):
    arrays, start = PROBLEMS[name], None
    engine = engine_for(method, arrays)
    for risk, tail in ((None, 1.0), (dro.CVaR(TAIL), TAIL), (None, 1.0)):
        found = finished(engine, risk, arrays.probabilities, start=start)
        assert found.value == pytest.approx(optimum(name, tail), rel=2e-6)
        assert found.bound <= optimum(name, tail) + 1e-7
        start = found.x
    np.testing.assert_allclose(found.losses, arrays.losses(found.x), rtol=1e-6)


@each_pair
def test_it_agrees_with_the_extensive_form_under_a_smooth_divergence(method, name):
    arrays, ball = PROBLEMS[name], dro.KL(0.1)
    q = arrays.probabilities
    found = finished(engine_for(method, arrays), ball, q)
    other = Method.EXTENSIVE_FORM
    assert found.value == pytest.approx(worst_value(arrays.losses(found.x), ball, q), rel=1e-6)
    assert found.value == pytest.approx(
        finished(engine_for(other, arrays), ball, q).value, rel=2e-6
    )


@few_pairs
@pytest.mark.parametrize("constant", [1e6, -1e6])
def test_a_constant_does_not_loosen_the_answer(method, name, constant):
    arrays = replace(PROBLEMS[name], constant=constant)
    found = finished(engine_for(method, arrays), dro.CVaR(TAIL), arrays.probabilities)
    assert found.value - constant == pytest.approx(optimum(name, TAIL), rel=1e-5)


@few_pairs
def test_it_names_the_infeasible_scenario(method, name):
    arrays = PROBLEMS[name]
    h = arrays.h.copy()
    h[4] = 100
    arrays = replace(arrays, h=h, y_most=np.full(3, 5.0))
    with pytest.raises(dro.InfeasibleError, match=r"\b4\b"):
        engine_for(method, arrays).minimise(None, arrays.probabilities, Control())


@pytest.mark.parametrize(("method", "name"), FIRST.items())
def test_it_finds_an_endless_ray(method, name):
    arrays = replace(PROBLEMS[name], c=np.array([1, 1, -1.0]), x_most=np.array([4, 4, np.inf]))
    with pytest.raises(dro.UnboundedError):
        engine_for(method, arrays).minimise(dro.CVaR(TAIL), arrays.probabilities, Control())


@pytest.mark.parametrize(("method", "name"), FIRST.items())
def test_the_log_names_the_method_its_rounds_and_its_end(method, name, caplog):
    with caplog.at_level(logging.DEBUG, "pyomo_dro"):
        finished(engine_for(method, PROBLEMS[name]), dro.KL(0.1), PROBLEMS[name].probabilities)
    news = [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
    assert news[0] == f"{method}, because it was asked for"
    assert news[-1].startswith(f"{method}: optimal, at a gap of")
    assert any("round 1" in message for message in set(caplog.messages) - set(news))


class Clock:
    """It stands still until its `last` reading. Then an hour passes, or Ctrl-C is pressed."""

    def __init__(self, last=None, stop=None):
        self.last, self.stop, self.readings, self.now = last, stop, count(), 0.0

    def __call__(self):
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and next(self.readings) == self.last:
            if self.stop == "interrupted":
                raise KeyboardInterrupt
            self.now = 3600.0
        return self.now


@few_pairs
@pytest.mark.parametrize("stop", ["time_limit", "interrupted"])
def test_a_stop_at_any_moment_leaves_an_honest_result(method, name, stop, monkeypatch):
    arrays, ball, least = PROBLEMS[name], dro.CVaR(TAIL), optimum(name, TAIL)
    program, q = program_of(arrays.model()), arrays.probabilities

    def run(clock):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", clock)
            return Engine(program, method=method).minimise(ball, q, Control(deadline=100))

    run(whole := Clock())
    statuses = set()
    with_nothing = KeyboardInterrupt if stop == "interrupted" else dro.TimeLimitError
    for last in np.unique(np.linspace(0, next(whole.readings) - 1, 9).astype(int)):
        try:
            found = run(Clock(last, stop))
        except with_nothing:
            statuses.add("nothing yet")
            continue
        statuses.add(found.status)
        assert found.bound <= least + 1e-7
        # Recourse that was not finished is still feasible, so the value errs on the safe side.
        assert found.value >= worst_value(arrays.losses(found.x), ball, q) - 1e-7
        assert found.value == pytest.approx(worst_value(found.losses, ball, q))
        assert found.status == stop or found.value == pytest.approx(least, rel=2e-6)
    assert {"nothing yet"} < statuses <= {"nothing yet", stop, "optimal"}
    assert stop in statuses or method is Method.EXTENSIVE_FORM  # whose one LP is all or nothing
