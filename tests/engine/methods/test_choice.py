import logging

import pytest

import pyomo_dro as dro
from pyomo_dro.engine.methods.assembly import MethodRunner
from pyomo_dro.engine.methods.choice import Method, applies, choose_method
from pyomo_dro.engine.oracles import bunching
from pyomo_dro.engine.oracles.outputs import Oracles
from tests.engine.problems import drawn, program_of
from tests.support.models import least_loss, one_scenario

CHOICES = {
    "small": ({}, Method.EXTENSIVE_FORM, "nonzeros"),
    "closed form": ({"scenarios": 2000, "is_simple": True}, Method.BENDERS, "cheap"),
    "few bases": ({"scenarios": 2000}, Method.BENDERS, "cheap"),
    "an LP each": ({"scenarios": 400, "varies": "hW"}, Method.MULTI_CUT, "LP solve"),
    "separable": ({"scenarios": 200, "decisions": 50, "is_simple": True}, Method.BY_PART, "part"),
    "integer": ({"scenarios": 2000, "integer_x": 1}, Method.BRANCH_AND_CUT, "integer"),
    "integer recourse under continuous decisions": (
        {"scenarios": 2000, "integer_y": 1},
        Method.BRANCH_AND_CUT,
        "integer",
    ),
    "the same in few scenarios": (
        {"scenarios": 20, "integer_y": 1},
        Method.EXTENSIVE_FORM,
        "the recourse is integer",
    ),
}


@pytest.mark.parametrize(("shape", "method", "reason"), CHOICES.values(), ids=CHOICES)
def test_the_structure_decides_and_other_methods_follow(shape, method, reason):
    oracles = Oracles(program_of(drawn(**shape).model()))
    choice = choose_method(oracles, True)
    assert choice.method is method
    assert reason in choice.reason
    tried = []
    while choice is not None:
        assert applies(choice.method, oracles) and choice.method not in tried
        tried.append(choice.method)
        choice = choose_method(oracles, True, tried)
    assert Method.EXTENSIVE_FORM in tried


def test_a_failed_method_hands_over_and_the_log_says_why(monkeypatch, caplog):
    def failing(self, method, *arguments, run=MethodRunner.run):
        if method is Method.EXTENSIVE_FORM:
            raise dro.SolverError("a breakdown")
        run(self, method, *arguments)

    monkeypatch.setattr(MethodRunner, "run", failing)
    with caplog.at_level(logging.INFO, "pyomo_dro"):
        found = dro.solve(one_scenario())
    assert (found.method, found.status) == (Method.BENDERS, "optimal")
    assert found.value == pytest.approx(least_loss())
    assert "extensive form, because it has only" in caplog.text
    assert "a breakdown" in caplog.text
    assert "Benders, because" in caplog.text


def test_multi_cut_takes_over_where_bunching_gives_way(monkeypatch):
    monkeypatch.setattr(bunching, "_MOST_BASES", 1)
    arrays = drawn(400)
    found = dro.solve(arrays.model())
    assert (found.method, found.status) == (Method.MULTI_CUT, "optimal")
    assert found.value == pytest.approx(arrays.optimum(), rel=2e-6)


def test_a_narrow_model_is_decomposed_sooner_under_a_divergence():
    oracles = Oracles(program_of(drawn(300, 1).model()))
    methods = [choose_method(oracles, is_robust).method for is_robust in (False, True)]
    assert methods == [Method.EXTENSIVE_FORM, Method.BENDERS]
