import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy import stats

import pyomo_dro as dro
from benchmarks.coverage_problems import PROBLEMS, TUNED
from pyomo_dro.control import Control
from pyomo_dro.inference.fitting import Fitter
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.scenarios.describe import describe
from tests.inference.models import mix, newsvendor, written_out_newsvendor


def shares(found):
    return found.table.set_index("method")["coverage"]


def demands(rng, n):
    return {"demand": rng.normal(size=(n, 1))}


def test_cross_fitting_repairs_the_weak_portfolio():
    case = PROBLEMS["weak_portfolio"]()
    found = dro.coverage(
        case.model, case.sampler, sizes=[20], truth=case.truth, replications=40, starts=1
    )
    assert shares(found)["default"] >= 0.9
    assert shares(found)["dgn"] <= 0.3
    assert found.table["too_high"].iloc[1] >= 0.7  # it maximises, so optimism is too high a value


# Those with a binary for each sample cannot be solved at this size.
@pytest.mark.parametrize(
    "name", sorted({*TUNED, "rush_orders", "shared_fill_rate"} - {"own_binaries", "seven_goods"})
)
def test_the_studys_truths_agree_with_a_large_sample(name):
    case = PROBLEMS[name]()
    samples = case.sampler(np.random.default_rng(0), 100_000)
    problem = describe(case.model, samples)
    average = Fitter(ProblemSolver(problem, None, Control(1e-4))).average
    error = average.losses.std() / np.sqrt(100_000)
    assert abs(problem.sense * average.value - case.truth) < 4 * error


def test_the_robust_decision_converges():
    rng, errors = np.random.default_rng(0), []
    for n in (50, 50_000):
        models = [newsvendor(rng.normal(size=n)) for _ in range(4)]
        for model in models:
            dro.solve(model, dro.EmpiricalLikelihood())
        errors.append(np.mean([abs(model.x[0].value - stats.norm.ppf(0.75)) for model in models]))
    assert errors[1] < min(0.02, errors[0] / 5)


def test_the_truth_is_estimated_or_resampled():
    estimated = dro.coverage(newsvendor([0.0, 1.0]), demands, sizes=[30], replications=2)
    assert estimated.truth == pytest.approx(4 * stats.norm.pdf(stats.norm.ppf(0.75)), rel=0.02)

    losses = np.random.default_rng(0).normal([1, 3], size=(300, 2))
    found = dro.coverage(
        mix(losses, pyo.maximize), sizes=[200], replications=30, methods=["normal"]
    )
    assert (found.truth, found.truth_size) == (pytest.approx(-losses[:, 0].mean()), None)
    [row] = found.to_frame().itertuples()
    assert row.median_width == pytest.approx(3.92 * losses[:, 0].std() / np.sqrt(200), rel=0.05)
    assert row.standard_error == pytest.approx(np.sqrt(row.coverage * (1 - row.coverage) / 30))


def test_a_study_records_what_confidence_interval_returns():
    def build(samples):
        return newsvendor(samples["demand"])

    options = {"sizes": [40], "truth": 1.27, "replications": range(3, 4), "methods": "default"}
    found = dro.coverage(build, demands, sides=["both", "upper"], **options).intervals
    model = build(demands(np.random.default_rng([0, 40, 3]), 40))
    for row in found.itertuples():
        ci = dro.confidence_interval(model, side=row.side)
        assert (row.lower, row.upper) == pytest.approx((ci.lower, ci.upper), rel=1e-5)


def test_a_written_out_model_gives_the_same_study():
    demand = np.random.default_rng(0).lognormal(size=30)
    options = {"sizes": [101], "replications": 3, "methods": ["dgn", "normal"]}
    one, many = (
        dro.coverage(make(demand), **options) for make in (newsvendor, written_out_newsvendor)
    )
    pd.testing.assert_frame_equal(one.intervals, many.intervals, rtol=1e-3)


def run_both(**workers):
    model = newsvendor(np.random.default_rng(0).lognormal(size=(50, 1)))
    study = dro.coverage(model, sizes=[60, 70], replications=2, starts=0, **workers)
    return study.intervals, dro.tune(model, sizes=[0, 0.1], folds=3, **workers).table


def test_processes_give_the_same_result():
    from joblib.externals.loky import get_reusable_executor

    try:
        for alone, shared in zip(run_both(), run_both(n_jobs=2), strict=True):
            pd.testing.assert_frame_equal(alone, shared, check_exact=True)
    finally:
        get_reusable_executor().shutdown(wait=True)


def test_a_dask_cluster_gives_the_same_result(tmp_path):
    from distributed import Client, get_task_stream

    options = {
        "dashboard_address": "127.0.0.1:0",
        "local_directory": str(tmp_path),
        "host": "127.0.0.1",
    }
    with Client(n_workers=2, threads_per_worker=1, processes=True, **options) as client:
        with get_task_stream(client) as stream:
            found = run_both(client=client)
        assert len(stream.data) >= 2
    for alone, shared in zip(run_both(), found, strict=True):
        pd.testing.assert_frame_equal(alone, shared, check_exact=True)


def test_progress_goes_to_standard_error(capsys):
    dro.coverage(newsvendor([0.0, 1.0]), demands, sizes=60, truth=1, replications=1, progress=True)
    shown = capsys.readouterr()
    assert "coverage" in shown.err and not shown.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [1]}, "sizes"),
        ({"methods": ["bootstrap"]}, "not a method"),
        ({"replications": 0}, "replications"),
        ({"sampler": lambda rng, n: demands(rng, 5)}, "must return n"),
        ({"sampler": lambda n: np.zeros(n)}, r"function \(rng, n\)"),
        ({"client": "cluster"}, "Client"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(dro.OptionError, match=message):
        dro.coverage(newsvendor([0.0, 1.0, 3.0]), **options)
