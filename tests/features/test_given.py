"""`declare_features` and `given=`."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.stats import norm

import pyomo_dro as dro
from tests.support import models

N = 40
BUSY = np.arange(N) % 2 == 1
DEMAND = tuple(np.where(BUSY, 14.0, 3.0) + np.random.default_rng(0).uniform(-1, 1, N))
KINDS = pd.DataFrame({"kind": np.where(BUSY, "busy", "quiet")})


def shop(features=KINDS, demand=DEMAND, **options):
    return dro.declare_features(models.one_scenario(demand=demand, **options), features)


def busy_share(solution):
    return solution.probabilities.to_numpy()[BUSY].sum()


@pytest.mark.parametrize("sense", models.SENSES)
@pytest.mark.parametrize("style", models.STYLES)
def test_a_telling_category_gives_the_problem_on_its_own_samples(style, sense):
    model = dro.declare_features(style(sense, DEMAND), KINDS)
    found = dro.solve(model, dro.KL(), given={"kind": "quiet"})
    q = found.probabilities.to_numpy()
    assert busy_share(found) < 1e-9
    assert found.effective_size == pytest.approx(1 / (q @ q)) == pytest.approx(N / 2, rel=0.05)
    assert found.divergence.radius == pytest.approx(norm.ppf(0.95) ** 2 / 2 * (q @ q))
    expected = models.least_loss(found.divergence, np.array(DEMAND)[q > 0], q[q > 0])
    assert found.value == pytest.approx(sense * expected, rel=1e-4)


def test_perturbations_risk_and_frontiers_follow_the_weights():
    quiet, given = np.array(DEMAND)[~BUSY], {"kind": "quiet"}
    for declare in (lambda m: m, lambda m: dro.declare_risk(m, tail=0.2, weight=0.5)):
        model, alone = declare(shop()), declare(models.one_scenario(demand=quiet))
        for moves in (dro.Box(0.5), dro.Wasserstein(0.2)):
            found = dro.solve(model, perturbation=moves, given=given)
            assert found.value == pytest.approx(dro.solve(alone, None, moves).value, rel=1e-2)
    curve = dro.frontier(model, dro.KL(), sizes=[0, 0.1], given=given).table["value"]
    assert curve.tolist() == pytest.approx(
        dro.frontier(alone, dro.KL(), sizes=[0, 0.1]).table["value"].tolist(), rel=1e-2
    )


@pytest.mark.parametrize(
    ("mean", "spread", "share"),
    [
        (lambda z: 10 + 2 * z["a"] + np.where(z["kind"] == "x", 2, -1), lambda z: 0.8, 0.85),
        (lambda z: 10 + 3 * np.sign(z["a"]) * (z["kind"] == "x"), lambda z: 0.5, 0.7),
        (lambda z: 10, lambda z: np.where(z["a"] > 0, 3, 0.2), 0.5),
    ],
    ids=["linear", "interaction", "spread"],
)
def test_decisions_come_near_the_known_conditional_optimum(mean, spread, share):
    rng = np.random.default_rng(1)
    z = pd.DataFrame(rng.normal(size=(430, 6)), columns=list("abcdef"))
    z["kind"], z["useless"] = rng.choice(list("xy"), 430), rng.choice(list("pqrs"), 430)
    mu, sigma = (np.broadcast_to(f(z), 430) for f in (mean, spread))
    model = shop(z, np.maximum(rng.normal(mu, sigma), 0))
    replay = dro.backtest(model, window=400, step=30)

    def true_cost(order):
        t = (np.ravel(order) - mu[400:]) / sigma[400:]
        return np.mean(np.ravel(order) + 3 * sigma[400:] * (norm.pdf(t) - t * norm.sf(t)))

    best, plain = true_cost((mu + sigma * norm.ppf(2 / 3))[400:]), replay.baseline_decisions
    assert true_cost(plain) - true_cost(replay.decisions) > share * (true_cost(plain) - best)


def test_useless_features_leave_the_samples_equal():
    noise = pd.DataFrame(np.random.default_rng(2).normal(size=(N, 5)))
    found = dro.solve(shop(noise), dro.KL(), given=np.zeros(5))
    assert (found.weighting, found.effective_size) == ("none", N)
    assert found.value == dro.solve(models.one_scenario(demand=DEMAND), dro.KL()).value


MONDAY = pd.Timestamp("2024-01-01")
DATES = MONDAY + pd.to_timedelta(7 * (np.arange(N) // 2) + 5 * BUSY, "D")


@pytest.mark.parametrize(
    ("column", "busy"),
    [
        (BUSY, "TRUE"),
        (pd.array(BUSY, "boolean"), 1),
        (pd.Categorical(np.where(BUSY, 7, 2)), 7.0),
        (KINDS["kind"], " Busy"),
        (np.where(BUSY, np.nan, np.arange(N)), None),
        (DATES, "2024-03-09"),
        (DATES.tz_localize("Asia/Tokyo"), pd.Timestamp("2024-03-09").date()),
        (DATES.strftime("%d.%m.%Y"), np.datetime64("2024-03-09")),
    ],
)
def test_each_kind_of_column(column, busy):
    assert busy_share(dro.solve(shop({"z": column}), given={"z": busy})) > 0.95


@pytest.mark.parametrize("kind", ["festival", None, np.nan])
def test_an_unknown_value_is_averaged_out_and_told(kind):
    found = dro.solve(shop(), given={"kind": kind, "colour": "red"})
    assert busy_share(found) == pytest.approx(0.5)
    assert "say nothing of kind" in found.remarks[1]
    assert "'colour' is not a declared feature" in found.remarks[0]


def test_without_given_every_sample_counts_and_the_solution_says_so():
    found = dro.solve(shop())
    assert found.value == pytest.approx(models.least_loss(None, DEMAND))
    assert "No given=" in str(found)


def test_declared_probabilities_and_sample_size_carry_over():
    q = np.where(np.arange(N) < 20, 3.0, 1.0) / 80
    found = dro.solve(shop(probabilities=q, sample_size=800), dro.KL(), given=["busy"])
    assert found.probabilities.tolist() == pytest.approx(2 * q * BUSY, abs=2e-3)
    assert found.effective_size == pytest.approx(400, rel=0.01)


def test_rows_are_matched_by_label_and_survive_copies(tmp_path):
    demand = pd.Series(DEMAND, DATES)
    rows = KINDS.assign(day=DATES.strftime("%Y-%m-%d"), rain=0.5 + np.arange(N) // 4)
    shuffled = rows.sample(frac=1, random_state=0)
    shuffled.to_csv(tmp_path / "days.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    for features in (shuffled.set_index("day"), tmp_path / "days.csv"):
        model = pickle.loads(pickle.dumps(shop(features, demand).clone()))
        assert busy_share(dro.solve(model, given=rows.iloc[[1]])) > 0.95


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (KINDS[1:], "39 rows of features for 40 samples"),
        (KINDS[::-1], "shuffled"),
        (pd.DataFrame(), "empty"),
        ({"z": [np.inf] * N}, "not finite"),
        ({"z": ["03/04/2024"] * N}, "day and month"),
        ({"z": [[1, 2]] * N}, "lists"),
        ("absent.csv", "Cannot read absent.csv"),
    ],
)
def test_bad_features_are_refused_and_leave_the_model_alone(features, message):
    model = shop()
    with pytest.raises(dro.DataError, match=message):
        dro.declare_features(model, features)
    assert busy_share(dro.solve(model, given="busy")) > 0.95


def test_bad_rows_are_refused():
    model = shop(KINDS.assign(rain=np.arange(N)))
    for given, message in [
        ({"kind": "busy", "rian": 1}, "lacks the feature 'rain', and has 'rian'"),
        ({"kind": "busy", "rain": "wet"}, "holds numbers"),
        (KINDS, "one row"),
        ([1, 2, 3], "3 values for 2 features"),
    ]:
        with pytest.raises(dro.DROError, match=message):
            dro.solve(model, given=given)
    with pytest.raises(dro.ModelError, match="declare_features"):
        dro.solve(models.one_scenario(), given={"kind": "busy"})
    pyo.TransformationFactory("dro.perturbation").apply_to(model, perturbation=dro.Box(1))
    with pytest.raises(dro.OptionError, match="transformed"):
        dro.solve(model, given=["busy", 1])


def test_scikit_learn_loads_only_when_needed():
    code = "import sys, pyomo_dro; pyomo_dro.backtest; sys.exit('sklearn' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["dro.divergence", "dro.perturbation"])
def test_a_transformation_says_that_it_leaves_the_features_out(name, caplog):
    with pytest.raises(dro.OptionError, match=r"dro\.solve with given="):
        pyo.TransformationFactory(name).apply_to(shop(), given="busy")
    pyo.TransformationFactory(name).apply_to(models.one_scenario())
    assert "features" not in caplog.text
    pyo.TransformationFactory(name).apply_to(shop())
    assert "The features are not used" in caplog.text


@pytest.mark.parametrize(
    "call",
    [
        lambda m: dro.evaluate(m, decision={"order": 9}),
        lambda m: dro.compare(m, {"low": {"order": 3}, "high": {"order": 9}}),
        lambda m: dro.optimality_gap(m, decision={"order": 9}),
        lambda m: dro.profile(m, 12.0),
    ],
)
def test_a_result_for_one_decision_says_that_it_leaves_the_features_out(call):
    note = "The features are not used"
    assert note in call(shop()).summary()
    assert note not in call(models.one_scenario(demand=DEMAND)).summary()
