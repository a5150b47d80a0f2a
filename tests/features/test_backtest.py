"""`backtest`, and `tune` with folds in time order."""

import json
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import pyomo_dro as dro
from pyomo_dro.cli.main import main
from pyomo_dro.cli.starter import write_starter
from pyomo_dro.inference.solving import ProblemSolver
from tests.features.test_given import BUSY, DATES, DEMAND, KINDS, N, shop
from tests.support import models

HISTORY = np.random.default_rng(3).uniform(1, 18, 12)


def quantile(demand):
    """The sample average's order, where the count is no multiple of 3."""
    return np.quantile(demand, 2 / 3, method="inverted_cdf")


@pytest.mark.parametrize("sense", models.SENSES)
@pytest.mark.parametrize("style", models.STYLES)
def test_each_period_is_decided_from_its_window(style, sense):
    model, ball = style(sense, HISTORY), dro.ChiSquare(radius=0.3)
    found = dro.backtest(model, ball, window=5, periods=2)
    for k, period in enumerate([10, 11]):
        window, order = HISTORY[period - 5 : period], found.decisions.iloc[k, 0]
        least = models.least_loss(ball, window)
        assert models.worst_loss(order, ball, window) == pytest.approx(least, rel=1e-4)
        assert found.promised.iloc[k] == pytest.approx(sense * least, rel=1e-4)
        assert found.outcomes.iloc[k] == pytest.approx(
            sense * models.losses(order, HISTORY)[period]
        )
        plain = models.losses(quantile(window), HISTORY)[period]
        assert found.baseline_outcomes.iloc[k] == pytest.approx(sense * plain)
    assert found.mean == pytest.approx(found.outcomes.mean())
    assert found.gain == pytest.approx(sense * (found.baseline_mean - found.mean))


@pytest.mark.parametrize("style", models.MOVABLE_STYLES)
def test_a_growing_window_with_steps_under_a_perturbation(style):
    found = dro.backtest(style(1, HISTORY), None, dro.Box(0.5), window=4, step=3, growing=True)
    known = [4] * 3 + [7] * 3 + [10] * 2
    assert found.decisions.iloc[:, 0].tolist() == pytest.approx(
        [quantile(HISTORY[:count]) + 0.5 for count in known]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"divergence": dro.KL()},
        {"divergence": dro.KL(), "sizes": [0, 0.2], "folds": 1, "step": 2, "growing": True},
        {"perturbation": dro.Box(), "use_features": False},
    ],
)
def test_changing_a_later_row_changes_no_earlier_decision(options):
    features, demand = KINDS.assign(rain=np.arange(N) % 7.0), np.array(DEMAND)
    settings = {"window": 14, "periods": 8, "refit": 8} | options
    before = dro.backtest(shop(features, demand), **settings)
    # A period's own demand is not known either when it is decided.
    demand[-4:], features.loc[N - 3 :, ["kind", "rain"]] = 1e4, ["festival", 1e6]
    after = dro.backtest(shop(features, demand), **settings)
    assert after.decisions[:5].equals(before.decisions[:5])
    assert after.baseline_decisions[:5].equals(before.baseline_decisions[:5])
    assert not after.decisions[5:].equals(before.decisions[5:])


def test_features_decide_each_period_as_a_solve_would():
    found = dro.backtest(shop(), dro.KL(), window=30, step=10)
    past = shop(KINDS[:30], DEMAND[:30])
    for period in (30, 31, 39):
        alone = dro.solve(past, dro.KL(), given=KINDS.iloc[period])
        assert found.promised[period] == pytest.approx(alone.value, rel=1e-5)
    assert found.gain > 2 * found.standard_error > 0
    assert 0 < found.lower < found.gain < found.upper


def test_a_declared_risk_is_scored_on_the_outcomes():
    model = dro.declare_risk(models.one_scenario(demand=HISTORY), tail=0.25, weight=0.5)
    found = dro.backtest(model, periods=4)
    assert found.objective == pytest.approx((found.outcomes.mean() + found.outcomes.max()) / 2)


def test_chance_constraints_follow_the_weights_and_are_counted():
    model = shop()
    model.short.fix(0)
    dro.declare_chance(model, model.cover, probability=0.8)
    order = dro.solve(model, given="busy").decision["order"]
    assert order == pytest.approx(np.sort(DEMAND[1::2])[15])
    found = dro.backtest(model, periods=6, step=6)
    met = found.decisions["order"].to_numpy() >= DEMAND[-6:]
    assert 0 < found.reliability["cover"] == pytest.approx(met.mean())
    dro.declare_chance(model, model.cover, probability=0.8, confidence=0.8)
    with pytest.raises(dro.UnsupportedError, match="confidence="):
        dro.solve(model, given="busy")


def test_an_infeasible_period_counts_and_an_infeasible_window_is_named():
    model = models.one_scenario(demand=[3, 4, 9, 5, 25, 1])
    model.short.setub(0)
    with pytest.raises(dro.InfeasibleError, match="Period 5"):
        dro.backtest(model, window=2)
    found = dro.backtest(model, window=2, step=4)
    assert found.outcomes.tolist() == [np.inf, np.inf, np.inf, 4]
    assert (found.mean, found.infeasible) == (np.inf, 0.75)
    assert "3 infeasible" in dro.plot_backtest(found, ax=Figure().subplots()).get_xlabel()


def test_a_stop_keeps_the_finished_periods(monkeypatch):
    minimise, calls = ProblemSolver.minimise, iter(range(3))

    def interrupted(*arguments, **options):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return minimise(*arguments, **options)

    model = models.one_scenario(demand=HISTORY)
    with pytest.raises(dro.TimeLimitError):
        dro.backtest(model, time_limit=0)
    monkeypatch.setattr(ProblemSolver, "minimise", interrupted)
    found = dro.backtest(model)
    assert (found.status, found.outcomes.index.tolist()) == ("interrupted", [6, 7, 8])


def test_bad_histories_and_windows_are_refused():
    with pytest.raises(dro.DataError, match="oldest to the newest"):
        dro.backtest(models.one_scenario(demand=pd.Series(DEMAND, DATES[::-1])))
    with pytest.raises(dro.DataError, match="oldest to the newest"):
        dro.tune(shop({"day": DATES[::-1].strftime("%Y-%m-%d")}), time_order=True)
    for options in ({"window": N}, {"window": 30, "periods": 11}, {"step": 0}, {"vary": "x"}):
        with pytest.raises(dro.OptionError, match=next(iter(options))):
            dro.backtest(shop(), **options)


def test_folds_in_time_order_learn_from_the_past_alone():
    demand = np.random.default_rng(4).uniform(1, 18, 14)
    found = dro.tune(models.one_scenario(demand=demand), sizes=[0], folds=2, time_order=True)
    first = models.losses(quantile(demand[:7]), demand[7:11])
    second = models.losses(quantile(demand[:11]), demand[11:])
    assert found.score == pytest.approx(np.mean([*first, *second]))


def test_tuning_decides_each_held_out_sample_with_its_features():
    options = {"sizes": [0], "folds": 1, "time_order": True}
    demand = np.array(DEMAND)
    orders = np.where(BUSY, quantile(demand[1:20:2]), quantile(demand[:20:2]))
    expected = models.losses(orders, demand)[20:].mean()
    assert dro.tune(shop(), **options).score == pytest.approx(expected, rel=1e-2)
    assert dro.tune(shop(), **options, use_features=False).score > 1.3 * expected


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_starter(tmp_path)
    pd.DataFrame({"bread": DEMAND}).to_csv("sales.csv", index=False)
    KINDS.to_csv("days.csv", index=False)
    KINDS[:1].to_csv("today.csv", index=False)

    def run(line):
        code = main([*line.split(), "--data", "sales.csv", "--features", "days.csv", "--json"])
        out, err = capsys.readouterr()
        assert code == 0, err
        return json.loads(out)

    assert run("solve --given kind=busy")["decision"]["bake[bread]"] > 13
    assert run("solve --given today.csv --train 30")["decision"]["bake[bread]"] < 4
    found = run("backtest --window 30 --step 10 --output periods.csv")
    assert pd.read_csv("periods.csv")["outcome"].mean() == pytest.approx(found["mean"])
    assert found["gain"] > 0
    plain = run("backtest --periods 3 --no-features --sizes 0 --folds 1 --output page.html")
    assert plain["gain"] == pytest.approx(0, abs=1e-4)
    assert "<img" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert run("tune --time-order --no-features --sizes 0 0.1")["time_order"]


@pytest.mark.parametrize("sense", models.SENSES)
def test_a_side_that_misses_its_chance_constraint_is_no_winner(sense):
    """Demand rises by 1 a period: the window's highest always falls short, and 2 more never."""
    model = models.one_scenario(sense, np.arange(1.0, 13))
    model.short.fix(0)
    dro.declare_chance(model, model.cover, probability=0.9)
    found = dro.backtest(model, perturbation=dro.Box(2), window=4)
    assert (found.missed, found.baseline_missed) == ([], ["cover"])
    text = " ".join(replace(found, standard_error=0.1).summary().split())
    assert "The sample average met 'cover' less often than required" in text
    assert f"2.00 {'higher' if sense > 0 else 'lower'} than" in text
    assert "worse" not in text
    ahead = replace(found, gain=2.0, standard_error=0.1)
    assert "better than" in " ".join(ahead.summary().split())
