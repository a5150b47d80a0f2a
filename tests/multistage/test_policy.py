"""Deciding, scoring, tuning, saving and resuming."""

import itertools
import json

import numpy as np
import pytest

import pyomo_dro as dro
from models import hydrothermal, reordering
from tests.multistage.stock import HOLD, OPENING, SHORT, Stock, worst_over

CASE, NEW = (Stock.random(seed, paths=4, stages=4, prices=False) for seed in (1, 2))
SDDP = dro.Training(method="SDDP")


@pytest.mark.parametrize("sense", [1, -1])
def test_evaluate_follows_decide(sense):
    model = CASE.model(sense)
    solution, totals = dro.solve(model, dro.KL(0.1)), []
    for path in NEW.demand:
        step, stock, total = None, OPENING, 0
        for t, demand in enumerate(path, 1):
            step = solution.policy.decide(t, step, {"demand": demand})
            stock += step["order"][t] - demand
            total += CASE.price[0, t - 1] * step["order"][t] + max(HOLD * stock, -SHORT * stock)
        totals.append(sense * total)
    found = dro.evaluate(model, NEW.demand, decision=solution)
    assert found.outcomes.tolist() == pytest.approx(totals)
    assert found.by_scenario("stock")[4].iloc[-1] == pytest.approx(stock)
    assert dro.evaluate(model, decision=solution).mean == pytest.approx(solution.on_paths)


def test_decide_takes_names_or_indices():
    policy = dro.solve(hydrothermal.build(hydrothermal.synthetic(3), months=3)).policy
    by_name = policy.decide(
        2, {"stored[1,0]": 50, "stored[1,1]": 9}, {"inflow[2,0]": 30, "inflow[2,1]": 4}
    )
    assert by_name == pytest.approx(policy.decide(2, {"stored": {0: 50, 1: 9}}, [30, 4]))
    used = by_name["stored[2,1]"] + by_name["hydro[2,1]"] + by_name["spill[2,1]"]
    assert used == pytest.approx(13)
    with pytest.raises(dro.DataError, match=r"no value for stored\[1,1\]"):
        policy.decide(2, {"stored[1,0]": 50}, [30, 4])
    with pytest.raises(dro.OptionError, match="not one of the stages"):
        policy.decide(9)


def test_a_saved_policy_loads_and_resumes(tmp_path):
    model, ball, path = CASE.model(), dro.ChiSquare(), tmp_path / "policy.json"
    solution = dro.solve(model, ball, training=SDDP)
    solution.policy.save(path)
    assert json.loads(path.read_text())["version"] == 1
    policy = dro.load_policy(path, CASE.model())
    scores = [dro.evaluate(model, NEW.demand, decision=each).mean for each in (policy, solution)]
    assert scores[0] == pytest.approx(scores[1])
    resumed = dro.solve(model, ball, start=policy)
    assert resumed.value == pytest.approx(solution.value, rel=1e-5)
    with pytest.raises(dro.OptionError, match="other sets"):
        dro.solve(model, dro.KL(), start=policy)
    with pytest.raises(dro.OptionError, match="another model"):
        dro.load_policy(path, NEW.model())
    path.write_text(path.read_text().replace('"first"', '"last"'))
    with pytest.raises(dro.DataError, match="damaged"):
        dro.load_policy(path, model)


def test_tune_scores_policies_on_paths_that_they_have_not_seen():
    data = reordering.synthetic(4, weeks=2)
    tuning = dro.tune(reordering.build(data), dro.KL(), sizes=[0, 0.2], folds=4, block_length=1)
    scores = []
    for k in data.index:
        model = reordering.build(data.drop(k))
        scores.append(dro.evaluate(model, data.loc[[k]], decision=dro.solve(model)).mean)
    assert tuning.table.loc[0, "score"] == pytest.approx(np.mean(scores), rel=1e-3)


def test_workers_share_their_cuts(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("pyomo_dro.engine.multistage.training._PASSES_APART", 2)
    with distributed.Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address="127.0.0.1:0"
    ) as client:
        found = dro.solve(CASE.model(), training=SDDP, client=client)
    assert found.value == pytest.approx(CASE.value(), rel=1e-5)


def test_plots():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    solution = dro.solve(CASE.model(-1), training=SDDP)
    assert dro.plot_bounds(solution, ax=figure.add_subplot()).lines[0].get_ydata()[-1] == (
        pytest.approx(solution.bound, rel=1e-4)
    )
    median = dro.plot_states(solution, ax=figure.add_subplot()).lines[0].get_ydata()
    assert median[1] == pytest.approx(solution.policy.simulate()["stock[2]"].median())


@pytest.mark.parametrize("seed", [0, 11])
def test_a_branch_outside_the_tail_chooses_well_and_is_saved_so(seed, tmp_path):
    case, ball = Stock.random(seed, paths=3, stages=4), dro.CVaR(0.6)
    model = case.model(sense := (-1) ** seed)
    solution = dro.solve(model, ball)
    solution.policy.save(tmp_path / "policy.json")
    picks = np.array([(0, *rest) for rest in itertools.product(range(3), repeat=3)])
    paths = Stock(case.demand[picks, range(4)], case.price[picks, range(4)]).samples()
    found, loaded = (
        sense * dro.evaluate(model, paths, decision=decision).outcomes.to_numpy()
        for decision in (solution, tmp_path / "policy.json")
    )
    assert loaded == pytest.approx(found)
    worst = worst_over(ball)
    for k, branch in enumerate(found.reshape(3, 3, 3)):
        # The same stock problem, for a planner who knows that the second stage turns out so.
        demand, price = case.demand.copy(), case.price.copy()
        first = solution.decision["order[1]"]
        stock = OPENING + first - demand[0, 0]
        spent = price[0, 0] * first + max(HOLD * stock, -SHORT * stock)
        demand[:, 1], price[:, 1] = demand[k, 1] + OPENING - stock, price[k, 1]
        best = spent + Stock(demand[:, 1:], price[:, 1:]).value(worst)
        assert worst(np.array([worst(row) for row in branch])) == pytest.approx(best, rel=1e-5)


def test_decide_refuses_data_outside_the_domain():
    policy = dro.solve(hydrothermal.build(hydrothermal.synthetic(3), months=3)).policy
    with pytest.raises(dro.DataError, match=r"inflow\[2,1\] is -4, outside .* NonNegativeReals"):
        policy.decide(2, {"stored": {0: 50, 1: 9}}, [30, -4])


def test_a_tie_is_settled_the_same_way_whatever_was_asked_before():
    """After a few passes, the cuts rate water in either reservoir alike in many states."""
    model = hydrothermal.build(months=8)
    policy = dro.solve(model, training=dro.Training(iterations=3)).policy
    paths = hydrothermal.paths(hydrothermal.synthetic(20, seed=1), 8)
    assert policy.simulate(paths).equals(policy.simulate(paths[::-1])[::-1])
