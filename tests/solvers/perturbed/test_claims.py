"""What a perturbed solve says of itself: "exact", "unbounded", and which data moved."""

import itertools

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import pyomo_dro as dro
from pyomo_dro.sets.perturbation_base import SampleSet
from pyomo_dro.sets.perturbation_regions import Region
from pyomo_dro.solvers.perturbed import adversary
from pyomo_dro.transforms.perturbation import elimination, norms, recourse, rewriter
from tests.support.perturbation_models import loss_of, one_scenario
from tests.support.perturbation_oracle import solved_counterpart


@pytest.mark.parametrize(("penalty", "sense"), [(1e7, 1), (1e9, -1)])
def test_a_huge_penalty_does_not_hide_the_worst_vertex(penalty, sense, monkeypatch):
    monkeypatch.setattr(elimination, "MOST_VARIABLES", 0)
    monkeypatch.setattr(recourse, "_MOST_SOLVED", 0)
    monkeypatch.setattr(adversary.Adversary, "_climbed", lambda _, __, region: region.anchor())
    rng, rows = np.random.default_rng(2), range(6)
    mix, costs = rng.normal(size=(6, 6)).round(1), rng.uniform(1, 3, (6, 2))
    sample = rng.normal(size=(1, 6))

    def build(m, d):
        m.x.bounds = (0, 0)
        m.cheap, m.dear = (pyo.Var(rows, [0, 1], bounds=(0, top)) for top in (30, None))
        for k in rows:
            net = m.cheap[k, 0] - m.cheap[k, 1] + m.dear[k, 0] - m.dear[k, 1]
            m.rows.add(m.x + net == sum(mix[k, j] * d[j] for j in rows))
        return sum(costs[key] * m.cheap[key] + penalty * m.dear[key] for key in m.cheap)

    facets = np.vstack([np.eye(6), -np.eye(6), np.ones(6)])
    points = np.array(list(itertools.product([-1, 0, 1], repeat=6)))
    needs = (sample + points[points.sum(axis=1) <= 1]) @ mix.T
    expected = np.maximum(needs * costs[:, 0], -needs * costs[:, 1]).sum(axis=1).max()
    model = one_scenario(sample, build, sense=sense)
    solution = dro.solve(model, perturbation=dro.Polytope(facets, np.ones(13)))
    assert solution.value == pytest.approx(sense * expected)


@pytest.mark.parametrize(("rare", "sense"), [(1e-5, 1), (1e-8, 1), (1e-9, -1), (1e-14, -1)])
def test_a_total_budget_on_a_rare_sample_with_a_steep_loss(rare, sense):
    """The budget is worth 3 to the likely sample, and 2 to the rare one."""
    samples, build = [[0, 3], [0, 2 / rare]], loss_of(lambda d: d[0] * d[1])
    model = one_scenario(samples, build, sense=sense, probabilities=[1 - rare, rare])
    budget, expected = dro.TotalBudget(1, params=["d[0]"]), 3 * (1 - rare)
    solution = dro.solve(model, perturbation=budget)
    written, value = solved_counterpart(model, budget)
    assert solution.exact == written.dro.exact == (rare > 1e-6)
    assert sense * solution.bound - 1e-6 <= expected <= sense * solution.value + 1e-6
    if rare > 1e-12:
        assert (solution.value, value) == pytest.approx((sense * expected,) * 2)
    else:
        assert solution.status == "safe_bound"


def test_unbounded_is_said_only_against_every_vertex(monkeypatch):
    """Only the moves (1, 1, -1, -1) and (-1, -1, 1, 1) charge 4 for each unit of x."""
    monkeypatch.setattr(elimination, "MOST_VARIABLES", 0)

    def earning(rate):
        def build(m, d):
            m.x.bounds = (0, None)
            m.size = pyo.Var()
            for side in (1, -1):
                m.rows.add(m.size >= side * m.x * (d[0] + d[1] - d[2] - d[3]))
            return m.size - rate * m.x

        return one_scenario(np.zeros((1, 4)), build)

    assert dro.solve(earning(3), perturbation=dro.Box(1)).value == pytest.approx(0)
    with pytest.raises(dro.UnboundedError):
        dro.solve(earning(5), perturbation=dro.Box(1))
    monkeypatch.setattr(rewriter, "MOST_PIECES", 8)
    with pytest.raises(dro.LimitError, match="Bound the first-stage"):
        dro.solve(earning(3), perturbation=dro.Box(1))


def plant(*names):
    """The loss is x + up + the sum of the named Params, with weights 1, 10, ... on the entries."""
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(0, 1))
    m.up = pyo.Param(mutable=True, initialize=1, within=pyo.Binary)
    params = [pyo.Param(["a", "A"], mutable=True, initialize=0) for _ in names]
    for name, param in zip(names, params, strict=True):
        m.add_component(name, param)
    entries = [entry for param in params for entry in param.values()]
    m.cost = pyo.Objective(expr=m.x + m.up + sum(10**k * e for k, e in enumerate(entries)))
    samples = {"up": [0]} | {name: [[0, 0]] for name in names}
    dro.declare_samples(m, samples=samples, first_stage=[m.x])
    return m


@pytest.mark.parametrize(
    ("perturbation", "value", "still"),
    [
        (dro.Box(1), 11, ["up"]),
        (dro.Box({"Demand": 1}), 11, ["up"]),
        (dro.Box(1, params=["UP", "demand[A]"]), 11, ["demand[a]"]),
        (dro.Box(pd.Series({"A": 2, "a": 1})), 21, ["up"]),
        (dro.Box(5, support={"DEMAND": (0, 1)}), 11, ["up"]),
        (dro.Wasserstein(1, params=["up", "demand"]), 10, []),
        (dro.Box(0), 0, ["up", "demand"]),
    ],
)
def test_names_match_in_any_case_and_still_data_is_named(perturbation, value, still):
    solution = dro.solve(plant("demand"), perturbation=perturbation)
    assert solution.value == pytest.approx(value)
    assert list(solution.held_still) == still
    assert (f"as given: {', '.join(still)}." in " ".join(str(solution).split())) == bool(still)
    assert solved_counterpart(plant("demand"), perturbation)[0].dro.held_still == still


def test_a_name_that_fits_two_params_must_be_exact():
    model = plant("flow", "Flow")
    assert dro.solve(model, perturbation=dro.Box({"flow": 1})).value == pytest.approx(11)
    with pytest.raises(dro.OptionError, match="could be 'Flow' or 'flow'"):
        dro.solve(model, perturbation=dro.Box({"FLOW": 1}))


def test_a_builder_is_built_at_its_worst_case():
    """The fee is due only near the worst vertex, which no fit to the samples can know."""

    def build(row):
        m = pyo.ConcreteModel()
        m.x = pyo.Var(bounds=(0, 1))
        signs = np.array([1, -1, -1, 1, 1, -1, 1, -1, -1, -1])
        load = float(signs @ np.array([row[f"d{k}"] for k in range(10)]))
        m.cost = pyo.Objective(expr=m.x + load + (100 if load > 9.5 else 0))
        return m

    noise = np.random.default_rng(0).uniform(-0.02, 0.02, (15, 10))
    samples = pd.DataFrame(noise, columns=[f"d{k}" for k in range(10)])
    model = dro.from_builder(build, samples, first_stage=["x"])
    with pytest.raises(dro.UnsupportedError):
        dro.solve(model, perturbation=dro.Box(1))


def test_a_total_budget_where_scenarios_have_different_params():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(bounds=(1, 2))
    m.a, m.b, m.c = (pyo.Param([k], mutable=True, initialize=1) for k in (0, 1, 1))
    outcomes = {0: m.a[0] * m.x, 1: (m.b[1] + 3 * m.c[1]) * m.x}
    m.cost = pyo.Objective(expr=0.5 * outcomes[0] + 0.5 * outcomes[1])
    dro.declare_scenarios(m, outcome=outcomes, first_stage=[m.x], uncertain=[m.a, m.b, m.c])
    solution = dro.solve(m, perturbation=dro.TotalBudget(1, norm=1))
    assert solution.outcomes.tolist() == pytest.approx([1, 7])
    assert solution.value == pytest.approx(4)


@pytest.mark.parametrize("sense", [1, -1])
def test_the_value_does_not_rest_on_a_norm_that_the_solver_understates(sense, monkeypatch):
    length = norms.DualWriter.length
    monkeypatch.setattr(norms.DualWriter, "length", lambda *args: length(*args).scaled(0.5))
    model = one_scenario([[0, 0]], lambda m, d: d[0] * m.x + d[1] * (4 * m.x - 8), sense=sense)
    model.x.bounds = (3, 3)
    solution = dro.solve(model, perturbation=dro.Ball(1))
    assert (solution.value, solution.status) == (pytest.approx(5 * sense), "stalled")


class Growth(SampleSet):
    def __init__(self, eps, shape=Region):
        self.eps, self.shape = eps, shape

    def within(self, sites, room):
        most = np.minimum(room.upper, self.eps * abs(sites.data))
        return self.shape(room.columns, 0 * most, most)


@pytest.mark.parametrize("sense", [1, -1])
def test_a_set_of_your_own(sense):
    """Only the first number hurts by growing, from a mean of 3 to 4.5."""
    model = one_scenario([[2, 1], [4, 1]], loss_of(lambda d: d[0] - d[1]), sense=sense)
    solution = dro.solve(model, perturbation=Growth(0.5))
    assert (solution.value, solution.exact) == (pytest.approx(3.5 * sense), True)
    assert solved_counterpart(model, Growth(0.5))[1] == pytest.approx(3.5 * sense)


def test_a_shape_with_no_counterpart_is_not_taken_for_a_box():
    class Disc(Region):
        pass

    with pytest.raises(dro.OptionError, match="returned a Disc"):
        dro.solve(one_scenario([1], loss_of(lambda d: d[0])), perturbation=Growth(1, Disc))


@pytest.mark.parametrize("moves", [dro.Box(0.2), dro.Budgeted(0.2, gamma=1)], ids=repr)
def test_a_refusal_does_not_advise_the_set_in_use(moves):
    m = pyo.ConcreteModel()
    m.need = pyo.Param(range(2), mutable=True, initialize=0)
    m.size, m.crews = pyo.Var(bounds=(0, 9)), pyo.Var(within=pyo.Integers)
    m.meet = pyo.Constraint(expr=(0, m.crews - m.need[0] - m.need[1], 1))
    m.room = pyo.Constraint(expr=m.crews <= m.size)
    m.cost = pyo.Objective(expr=m.size + m.crews)
    dro.declare_samples(m, {"need": [[1, 1], [2, 1]]}, first_stage=[m.size])
    with pytest.raises(dro.UnsupportedError, match="a smaller set") as refusal:
        dro.solve(m, None, moves)
    assert ("dro.Box" in str(refusal.value)) != isinstance(moves, dro.Box)
