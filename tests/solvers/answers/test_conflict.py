"""`InfeasibleError.rows`."""

import pickle

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from tests.support import models
from tests.support.models import DEMAND, SENSES


def build(row=None, sense=1, most=3):
    m = models.build(row, sense)
    m.shelf = pyo.Constraint(expr=m.order <= 7)
    m.patience = pyo.Constraint(expr=m.short <= most)
    m.harmless = pyo.Constraint(expr=m.order + 2 * m.short <= 100)
    return m


def declared(is_built, sense=1, demand=DEMAND, most=3):
    table = pd.DataFrame({"demand": demand}).rename(index="day{}".format)
    if is_built:
        return dro.from_builder(lambda row: build(row, sense, most), table, "order")
    return dro.declare_samples(build(None, sense, most), table, first_stage="order")


def failure(model, *sets, **options):
    with pytest.raises(dro.InfeasibleError) as caught:
        dro.solve(model, *sets, **options)
    return caught.value


@pytest.mark.parametrize("solver", [None, "highs"])
@pytest.mark.parametrize("sense", SENSES)
@pytest.mark.parametrize("is_built", [False, True])
def test_the_rows_and_their_scenario(is_built, sense, solver):
    error = failure(declared(is_built, sense), dro.KL(radius=0.1), solver=solver)
    assert sorted(error.rows) == ["cover", "patience", "shelf"]
    assert (error.scenarios, error.bounds) == (["day3"], [])
    assert "'cover' in scenario day3" in str(error)
    assert pickle.loads(pickle.dumps(error)).rows == error.rows


def test_one_bad_sample_among_many():
    demand = np.random.default_rng(0).uniform(0, 10, 20_000)
    demand[12_345] = 10.5
    assert failure(declared(False, demand=demand)).scenarios == ["day12345"]


def test_two_scenarios_that_need_different_decisions():
    m = models.written_out()
    m.short[3].setub(1)
    m.waste = pyo.Constraint(m.S, rule=lambda m, s: m.order <= m.demand[s] + 6)
    error = failure(m)
    assert sorted(error.rows) == ["cover[3]", "waste[0]"]
    assert (error.scenarios, error.bounds) == ([0, 3], ["short[3]"])


def test_the_first_stage_alone():
    m = models.one_scenario()
    m.contract = pyo.Constraint(expr=m.order >= 25)
    error = failure(m)
    assert (error.rows, error.bounds, error.scenarios) == (["contract"], ["order"], [])


def test_a_conflict_that_needs_integers():
    m = declared(False, most=4.5)
    m.order.domain = pyo.Integers
    m.shelf.set_value(2 * m.order <= 13.5)
    error = failure(m)
    assert (sorted(error.rows), error.scenarios) == (["cover", "patience", "shelf"], ["day3"])


@pytest.mark.parametrize("is_built", [False, True])
def test_a_conflict_that_needs_a_perturbation(is_built):
    error = failure(declared(is_built, most=4.5), perturbation=dro.Box(1))
    assert (sorted(error.rows), error.scenarios) == (["cover", "patience", "shelf"], ["day3"])


@pytest.mark.parametrize("moves", [dro.Box(1), dro.Ball(1)], ids=repr)
@pytest.mark.parametrize("sense", SENSES)
def test_a_builder_is_confirmed_on_the_few_scenarios_that_the_search_keeps(moves, sense):
    model = declared(True, sense, demand=[1, 2, 9.5, 3, 4], most=3)
    error = failure(model, perturbation=moves)
    assert (sorted(error.rows), error.scenarios) == (["cover", "patience", "shelf"], ["day2"])


def test_an_expectation():
    m = declared(False, most=0.5)
    dro.declare_expectation(m, m.patience)
    assert sorted(failure(m).rows) == ["cover", "patience", "shelf"]
