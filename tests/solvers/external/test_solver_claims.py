"""What a Pyomo solver reports is checked, and each solver's conventions are followed."""

import shutil
import subprocess
import tempfile
import time
from functools import partial

import numpy as np
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.backends import ipopt
from pyomo_dro.control import Control
from pyomo_dro.reports.counterpart import write_counterpart
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.solvers.external.optimizer import ExternalOptimizer
from tests.solvers.external.test_external import (
    DEMAND,
    SENSES,
    least,
    run,
    stock,
    stock_losses,
    worst,
)

BALL = dro.KL(radius=0.1)
FEW = DEMAND[:5]


def needing(program, *values):
    missing = pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")
    return pytest.param(*values, marks=[pytest.mark.executables, missing])


SCIP, CBC, GLPK = needing("scip", "scip"), needing("cbc", "cbc"), needing("glpsol", "glpk")
MIXED_INTEGER = pytest.mark.parametrize("solver", ["highs", SCIP, CBC, GLPK])
LINEAR = pytest.mark.parametrize("solver", ["highs", "dro.ipopt", SCIP, CBC, GLPK])


def model(loss, rows=lambda m: [], sense=1, demand=FEW, start=None, cap=None):
    """A decision x and a recourse y, both from 0 to `cap`, and a binary recourse z."""
    m = pyo.ConcreteModel()
    m.d = pyo.Param(mutable=True, initialize=1.0)
    m.x, m.y = pyo.Var(bounds=(0, cap), initialize=start), pyo.Var(bounds=(0, cap))
    m.z = pyo.Var(within=pyo.Binary)
    m.rows = pyo.ConstraintList()
    for row in rows(m):
        m.rows.add(row)
    m.objective = pyo.Objective(expr=sense * loss(m), sense=sense)
    return dro.declare_samples(m, {"d": demand}, first_stage=[m.x])


def cover(m):
    return [m.y >= m.d - m.x]


def steep_losses(rate, x):
    y = np.maximum(FEW - x - np.log(2 / rate) / rate, 0)
    return x + 2 * y + np.exp(rate * (FEW - x - y))


def assert_optimal(found, truth):
    assert (found.status, found.value) == ("optimal", pytest.approx(truth, rel=2e-6, abs=0))
    assert found.bound <= truth + 2e-7 * abs(truth)


@pytest.mark.ipopt
@pytest.mark.parametrize(("rate", "sense"), [(12, 1), (100, -1)])  # the second overflows at zero
def test_a_steep_start_does_not_set_the_tolerance(rate, sense):
    m = model(lambda m: m.x + 2 * m.y + pyo.exp(rate * (m.d - m.x - m.y)), sense=sense)
    losses = partial(steep_losses, rate)
    assert_optimal(run(m), least(losses, None))
    found = ExternalOptimizer(describe(m)).evaluate(np.array([1.0]), Control())
    assert found.losses == pytest.approx(losses(1.0), rel=1e-6)


@pytest.mark.ipopt
def test_a_steep_start_on_a_transformed_model():
    m = model(lambda m: m.x + 2 * m.y + pyo.exp(3 * (m.d - m.x - m.y)), sense=-1)
    pyo.TransformationFactory("dro.divergence").apply_to(m, divergence=BALL)
    pyo.assert_optimal_termination(pyo.SolverFactory("dro.ipopt").solve(m))
    assert -m.dro.objective() == pytest.approx(least(partial(steep_losses, 3), BALL))


@SENSES
@pytest.mark.parametrize("hidden", [False, True])
@pytest.mark.parametrize(("solver", "power"), [("dro.ipopt", 2), ("highs", 2), ("highs", 1)])
def test_a_constant_does_not_set_the_tolerance(solver, power, hidden, sense):
    m = stock(sense, power, shift=0 if hidden else 1e8)
    if hidden:
        m.overhead = pyo.Var(bounds=(1e8, 1e8 + 1))
        m.objective.expr = m.objective.expr + sense * m.overhead
    found = run(m, BALL, solver)
    assert found.status == "optimal"
    truth = least(lambda x: stock_losses(x, power), BALL)
    assert worst(stock_losses(found.x[0], power), BALL) == pytest.approx(truth, rel=1e-3)


@pytest.mark.ipopt
@pytest.mark.parametrize(("start", "sense"), [(None, 1), (1e8, -1)])
def test_roots_at_their_bounds(start, sense):
    demand = np.append(0.0, FEW)
    m = model(
        lambda m: m.x - 8 * m.y**0.3, lambda m: [m.y <= m.x, m.y <= m.d], sense, demand, start
    )
    assert_optimal(run(m, BALL), least(lambda x: x - 8 * np.minimum(x, demand) ** 0.3, BALL))
    assert not ExternalOptimizer(describe(m)).evaluate(np.zeros(1), Control()).losses.any()
    assert_optimal(run(model(lambda m: m.d * m.x**1.5 + m.x + m.d, start=start)), FEW.mean())


@pytest.mark.parametrize("solver", ["dro.ipopt", SCIP])
def test_an_optimum_of_zero_at_a_bound(solver):
    m = model(lambda m: 2 * m.x - 1.5 * pyo.log(1 + m.y), lambda m: [m.y <= m.x, m.y <= m.d])
    found = run(m, BALL, solver, Control(deadline=time.monotonic() + 30))
    assert (found.status, found.value) == ("optimal", pytest.approx(0, abs=1e-7))


@pytest.mark.parametrize(("solver", "sense"), [("dro.ipopt", 1), ("scip_direct", -1)])
def test_a_row_of_tiny_terms_holds(solver, sense):
    m = model(lambda m: m.x + m.y, lambda m: [pyo.exp(-m.y) <= 1e-8 * m.d], sense)
    assert_optimal(run(m, None, solver), -np.log(1e-8 * FEW).mean())
    m = model(lambda m: m.x, lambda m: [m.x**2 + m.y**2 <= -1e-8 * m.d], sense)
    with pytest.raises(dro.InfeasibleError):
        run(m, None, solver)


@pytest.mark.parametrize(("solver", "sense"), [("dro.ipopt", -1), ("scip_direct", 1)])
@pytest.mark.parametrize("ball", [None, dro.CVaR(0.4)])
def test_an_expectation_of_tiny_terms_holds(solver, sense, ball):
    m = model(lambda m: m.x + m.y, lambda m: [pyo.exp(-m.x) <= 1e-12 * m.d], sense, cap=100)
    dro.declare_expectation(m, m.rows)
    assert_optimal(run(m, ball, solver), -np.log(-1e-12 * worst(-FEW, ball)))


@pytest.mark.ipopt
@pytest.mark.parametrize(("price", "sense"), [(1e-9, 1), (1e-11, -1)])
def test_a_far_optimum_is_told_from_none(price, sense):
    m = model(lambda m: m.x + price * m.y - m.d * pyo.log(1 + m.y), sense=sense)
    assert_optimal(run(m), np.mean(FEW - price - FEW * np.log(FEW / price)))
    with pytest.raises(dro.UnboundedError):
        run(model(lambda m: m.x - m.d * pyo.log(1 + m.y), sense=sense))


@pytest.mark.parametrize("sense", [1, -1])
def test_an_unbounded_integer_model_is_not_searched_in_boxes(sense, caplog):
    m = model(lambda m: m.z - m.x + m.d * m.y, lambda m: [m.y + m.z >= m.d], sense)
    with caplog.at_level("INFO", "pyomo_dro"), pytest.raises(dro.UnboundedError):
        dro.solve(m, BALL, solver="highs")
    assert "held within" not in caplog.text


def test_a_solver_s_own_limit_leaves_its_decision():
    solver = pyo.SolverFactory("scip_direct", options={"limits/solutions": 1})
    found = run(stock(within=pyo.Integers), None, solver)
    assert (found.status, found.bound) == ("stalled", -np.inf)
    assert found.value >= min(stock_losses(x).mean() for x in range(13))


@LINEAR
@pytest.mark.parametrize("scale", [1e-9, 1e10])
def test_data_of_any_size(solver, scale):
    def build(cap):
        return model(lambda m: m.x + 3 * m.y, cover, -1, scale * FEW, cap=cap)

    found = run(build(None), None, solver)
    assert_optimal(found, scale * least(lambda x: x + 3 * np.maximum(FEW - x, 0), None))
    assert found.x[0] == pytest.approx(scale * np.sort(FEW)[3], rel=1e-5, abs=0)
    with pytest.raises(dro.InfeasibleError):
        run(build(scale), None, solver)


@pytest.mark.parametrize("solver", ["highs", "dro.ipopt"])
@pytest.mark.parametrize("scale", [1e-9, 1e10])
def test_an_expectation_of_any_size(solver, scale):
    m = model(lambda m: m.x, lambda m: [*cover(m), m.y <= 0.5 * scale], demand=scale * FEW)
    dro.declare_expectation(m, m.rows[2])
    found = run(m, None, solver)
    x = found.x[0] / scale
    assert np.maximum(FEW - x, 0).mean() == pytest.approx(0.5)
    assert found.multipliers == pytest.approx([1 / np.mean(x < FEW)])
    short = np.maximum(FEW - run(m, BALL, solver).x[0] / scale, 0)
    assert worst(short, BALL) == pytest.approx(0.5, rel=1e-5)


@MIXED_INTEGER
@pytest.mark.parametrize("big", [1e7, 1e12])
def test_any_big_m(solver, big):
    m = model(lambda m: 2 * m.x + m.y + 5 * m.z, lambda m: [*cover(m), m.y <= big * m.z], -1)

    def losses(x):
        return 2 * x + np.where(x < FEW, FEW - x + 5, 0)

    assert_optimal(run(m, None, solver), min(losses(x).mean() for x in [0, *FEW]))
    found = ExternalOptimizer(describe(m), solver).evaluate(np.array([4.0]), Control())
    assert found.losses == pytest.approx(losses(4.0))


@MIXED_INTEGER
def test_a_loose_limit_beside_rows_with_integers_sets_no_unit(solver):
    def rows(m):
        return [m.x + m.y + 1e6 * m.z >= m.d / 100, m.y <= 1_234_567]

    m = model(lambda m: 2 * m.x + m.y + 5 * m.z, rows)
    assert_optimal(run(m, None, solver), FEW.mean() / 100)


@MIXED_INTEGER
def test_infeasible_is_told_from_unbounded(solver):
    def build(total):
        m = pyo.ConcreteModel()
        m.d, m.u = pyo.Param(mutable=True, initialize=0), pyo.Var(bounds=(0, None))
        m.n = pyo.Var(range(3), within=pyo.Integers, bounds=(0, 9))
        m.exactly = pyo.Constraint(expr=7 * m.n[0] + 11 * m.n[1] + 13 * m.n[2] == total)
        m.objective = pyo.Objective(expr=sum(m.n.values()) + m.d * m.u)
        return dro.declare_samples(m, {"d": [-2, -1, 2.0]}, first_stage=[m.n, m.u])

    assert run(build(31), dro.KL(radius=0.3), solver).value == pytest.approx(3)
    with pytest.raises(dro.UnboundedError):
        run(build(31), None, solver)
    with pytest.raises(dro.InfeasibleError):
        run(build(15), None, solver)


@MIXED_INTEGER
def test_stopping_at_a_gap_leaves_a_true_bound(solver):
    rng = np.random.default_rng(0)
    sizes = rng.integers(100, 1000, (3, 14))
    prices, room = sizes.mean(0) + rng.uniform(0, 100, (4, 14)), sizes.sum(1) // 2
    m = pyo.ConcreteModel()
    m.p, m.x = pyo.Param(range(14), mutable=True), pyo.Var(range(14), within=pyo.Binary)
    m.fits = pyo.Constraint(
        range(3), rule=lambda m, j: sum(int(sizes[j, i]) * m.x[i] for i in m.x) <= int(room[j])
    )
    m.objective = pyo.Objective(expr=sum(m.p[i] * m.x[i] for i in m.x), sense=pyo.maximize)
    dro.declare_samples(m, {"p": prices}, first_stage=[m.x])
    choices = (np.arange(2**14)[:, None] >> np.arange(14)) & 1
    best = (choices[(choices @ sizes.T <= room).all(axis=1)] @ prices.mean(0)).max()
    found = dro.solve(m, solver=solver, tol=0.4)
    assert found.status == "optimal"
    assert found.value - 1e-6 <= best <= found.bound + 1e-6


@pytest.mark.parametrize("solver", [SCIP])
def test_another_solver_supplies_missing_duals(solver, monkeypatch):
    def build(power):
        m = model(lambda m: m.x**power, lambda m: [*cover(m), m.y <= 0.5], cap=100)
        dro.declare_expectation(m, m.rows[2])
        return m

    x = run(build(1)).x[0]
    assert run(build(1), None, solver).multipliers == pytest.approx([1 / np.mean(x < FEW)])
    monkeypatch.setattr(ipopt, "available", lambda *_: False)
    assert dro.solve(build(2), solver=solver).value == pytest.approx(x**2, rel=1e-5)
    with pytest.raises(dro.DROError, match="duals"):
        dro.confidence_interval(build(2), solver=solver)


def test_a_time_limit_reaches_a_solver_that_drops_pyomo_s():
    class Legacy:
        name = "gurobi_direct"

        def available(self, exception_flag):
            return True

        def solve(self, model, options, **_):
            self.limit = options["TimeLimit"]
            return pyo.SolverFactory("highs").solve(model, load_solutions=False)

    run(stock(power=1), None, solver := Legacy(), Control(deadline=time.monotonic() + 50))
    assert 40 < solver.limit <= 50


@pytest.mark.parametrize("program", [needing("ipopt", "ipopt")])
def test_an_old_ipopt_a_space_and_repeated_equalities(program, tmp_path, monkeypatch):
    folder = tmp_path / "two words"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    old = folder / "ipopt"
    old.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "Ipopt 3.13.2 (Linux)" && exit\n'
        f'grep -q max_wall_time ipopt.opt && exit 1\nexec "{shutil.which(program)}" "$@"\n'
    )
    old.chmod(0o755)
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(2))
    m.budget = pyo.Constraint(range(3), rule=lambda m, _: m.x[0] + m.x[1] == 1)
    m.objective = pyo.Objective(expr=m.x[0] ** 2 + 3 * m.x[1] ** 2)
    pyo.SolverFactory("dro.ipopt", executable=str(old)).solve(m, timelimit=30)
    assert m.objective() == pytest.approx(0.75)


@SENSES
@pytest.mark.parametrize("suffix", [".mps", ".lp"])
@pytest.mark.parametrize("program", [needing("cbc", "cbc"), needing("glpsol", "glpsol")])
def test_an_exported_file_is_read_rightly(program, suffix, sense, tmp_path):
    m = stock(sense, power=1, shift=7.0, within=pyo.Integers)
    m.name = "a model"
    m.add_component("long" * 60, below := pyo.Var(bounds=(None, -2)))
    m.whole = pyo.Var(within=pyo.Integers)
    m.floor = pyo.Constraint(expr=m.whole >= -3.5)
    m.objective.expr = m.objective.expr + sense * (m.whole - below)
    ball, path, out = dro.CVaR(0.3), tmp_path / f"model{suffix}", tmp_path / "out"
    write_counterpart(m, ball, None, path)
    if program == "cbc":
        command = [path, "solve", "solution", out]
    else:
        command = ["--freemps" if suffix == ".mps" else "--lp", path, "-w", out]
    subprocess.run([program, *command], check=True, capture_output=True)
    line = next(line for line in out.read_text().splitlines() if not line.startswith("c"))
    truth = min(worst(stock_losses(x, 1), ball) for x in range(13)) + 7 - 3 + 2
    assert float(line.split()[-1]) == pytest.approx(truth if suffix == ".mps" else sense * truth)
