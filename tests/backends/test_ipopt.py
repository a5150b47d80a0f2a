"""`dro.ipopt` uses an executable if there is one, and CasADi if not. Both must pass."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from models import newsvendor
from pyomo_dro.backends import ipopt

pytestmark = pytest.mark.ipopt


def solve(m, **keywords):
    return pyo.SolverFactory("dro.ipopt").solve(m, **keywords)


def disc(sense=1, size=1.0):
    """The least x + y on a disc of squared radius 2: -2, with a dual of -1/2."""
    m = pyo.ConcreteModel()
    m.x, m.y = pyo.Var(), pyo.Var()
    m.inside = pyo.Constraint(expr=m.x**2 + m.y**2 <= 2)
    m.total = pyo.Objective(expr=sense * size * (m.x + m.y), sense=sense)
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    return m


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
@pytest.mark.parametrize("sense", [1, -1])
def test_values_and_duals_in_any_units(sense, size, capfd):
    m = disc(sense, size)
    assert pyo.check_optimal_termination(solve(m))
    assert (m.x.value, m.y.value) == pytest.approx((-1, -1))
    assert m.dual[m.inside] / size == pytest.approx(-sense / 2)
    assert capfd.readouterr() == ("", "")


def test_loading_later():
    m = disc()
    results = solve(m, load_solutions=False)
    assert m.x.value is None
    m.solutions.load_from(results)
    assert (m.x.value, m.dual[m.inside]) == pytest.approx((-1, -0.5))


def test_without_an_objective_or_without_rows():
    m = disc()
    m.total.deactivate()
    m.x.setlb(1.2)
    solve(m)
    assert 1.2 <= m.x.value <= 2**0.5
    m.inside.deactivate()
    m.near = pyo.Objective(expr=(m.x - 3) ** 2 + pyo.exp(m.y) - m.y)
    solve(m)
    assert (m.x.value, m.y.value) == pytest.approx((3, 0), abs=1e-6)


def test_failures_load_nothing():
    m = disc()
    assert solve(m, options={"max_iter": 1}).solver.termination_condition == "maxIterations"
    assert solve(m, timelimit=1e-9).solver.termination_condition == "maxTimeLimit"
    m.x.setlb(5)
    assert solve(m).solver.termination_condition == "infeasible"
    m.inside.deactivate()
    assert solve(m).solver.termination_condition == "unbounded"
    m.x.fix(5)
    m.small = pyo.Constraint(expr=m.x <= 1)
    assert solve(m).solver.termination_condition == "infeasible"
    assert m.y.value is None


def test_refusals():
    m = disc()
    with pytest.raises(dro.DROError, match="no_such"):
        solve(m, options={"no_such": 1})
    m.x.domain = pyo.Integers
    with pytest.raises(dro.UnsupportedError, match="'x' is integer"):
        solve(m)
    m.x.fix(0)
    solve(m)
    assert m.y.value == pytest.approx(-(2**0.5))
    m.second = pyo.Objective(expr=m.y)
    with pytest.raises(dro.ModelError, match="'second'"):
        solve(m)


@pytest.fixture
def nowhere(monkeypatch, tmp_path):
    """No Ipopt on the PATH, none in CasADi, and an empty folder for IDAES."""
    monkeypatch.setattr(ipopt.Executable("ipopt").__class__, "path", lambda self: None)
    monkeypatch.setitem(sys.modules, "casadi", None)
    monkeypatch.setenv("IDAES_DATA", str(tmp_path))


def test_a_missing_ipopt_lists_the_ways_to_get_one(nowhere):
    assert not pyo.SolverFactory("dro.ipopt").available(exception_flag=False)
    with pytest.raises(dro.SolverError, match=r"conda-forge.*idaes.*casadi.*\[ipopt\]"):
        solve(disc())


def test_the_idaes_executable_is_found_and_a_crash_leaves_nothing(nowhere, tmp_path, monkeypatch):
    program = tmp_path / "bin" / ("ipopt.bat" if os.name == "nt" else "ipopt")
    program.parent.mkdir()
    program.write_text("#!/bin/sh\nexit 3\n")
    program.chmod(0o755)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    m = disc()
    with pytest.raises(dro.SolverError, match="code 3"):
        solve(m)
    assert m.x.value is None
    assert list(tmp_path.iterdir()) == [program.parent]


def test_two_threads():
    def least(size):
        m = disc(size=size)
        solve(m)
        return m.total()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(least, range(1, 9))) == pytest.approx(range(-2, -18, -2))


@pytest.mark.parametrize("sense", [1, -1])
def test_export_suffixes_do_not_change_the_answer(sense):
    m = disc(sense)
    m.scaling_factor = pyo.Suffix(direction=pyo.Suffix.EXPORT)
    m.scaling_factor.update([(m.x, 2), (m.y, 0.5), (m.inside, 10)])
    m.priority = pyo.Suffix(direction=pyo.Suffix.EXPORT, datatype=pyo.Suffix.INT)
    m.priority[m.x] = 1
    assert pyo.check_optimal_termination(solve(m))
    assert (m.x.value, m.y.value, m.dual[m.inside]) == pytest.approx((-1, -1, -sense / 2))


@pytest.mark.parametrize("has_duals", [False, True])
def test_a_counterparts_simple_rows_go_as_bounds_unless_duals_are_wanted(has_duals):
    data = newsvendor.synthetic(6, 2)
    data.iloc[0, 0] = 0.0
    expected, m = dro.solve(newsvendor.build(data), dro.KL()).value, newsvendor.build(data)
    pyo.TransformationFactory("dro.divergence").apply_to(m, divergence=dro.KL())
    if has_duals:
        m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    results = solve(m)
    assert m.dro.objective() == pytest.approx(expected, rel=1e-6)
    assert results.problem.number_of_constraints == 6 + 12 + 12 * has_duals
    rows = list(m.dro.recourse_rows.in_demand.values())
    assert all(row.active and (not has_duals or row in m.dual) for row in rows)
    assert {variable.bounds for variable in m.dro.recourse.sold.values()} == {(0, None)}
