import warnings

import pyomo.environ as pyo
import pytest

import pyomo_dro as dro

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # mpi-sppy warns that MPI is missing
    from mpisppy.scenario_tree import ScenarioNode
    from mpisppy.tests.examples import farmer

NAMES = ["scen0", "scen1", "scen2"]


@pytest.mark.parametrize("sense", [pyo.minimize, pyo.maximize])
def test_its_own_farmer(sense):
    m = dro.from_mpisppy(farmer.scenario_creator, NAMES, sense=sense, num_scens=3)
    assert dro.solve(m).value == pytest.approx(-108_390 * sense)
    assert m.DevotedAcreage["WHEAT0"].value == pytest.approx(170)
    robust = dro.solve(m, divergence=dro.KL(radius=10))
    assert robust.value == pytest.approx(-59_950 * sense)
    assert robust.weights["scen0"] == pytest.approx(1)


def creator(name, probabilities=None, change=None):
    m = farmer.scenario_creator(name)
    if probabilities:
        m._mpisppy_probability = probabilities[NAMES.index(name)]
    if change:
        change(m)
    return m


@pytest.mark.parametrize(
    ("probabilities", "value"),
    [(None, -108_390), (["uniform"] * 3, -108_390), ([1, 0, 0], -59_950)],
)
def test_probabilities(probabilities, value):
    m = dro.from_mpisppy(creator, NAMES, probabilities=probabilities)
    assert dro.solve(m).value == pytest.approx(value)


def test_surrogates_are_left_out():
    def add_surrogate(m):
        m.planted = pyo.Var()
        m.total = pyo.Constraint(expr=m.planted == sum(m.DevotedAcreage[:]))
        m._mpisppy_node_list = [
            ScenarioNode("ROOT", 1, 1, 0, [m.DevotedAcreage], m, surrogate_nonant_list=[m.planted])
        ]

    solution = dro.solve(dro.from_mpisppy(creator, NAMES, change=add_surrogate))
    assert (len(solution.decision), solution.value) == (3, pytest.approx(-108_390))


def add_stage(m):
    m._mpisppy_node_list.append(ScenarioNode("ROOT_0", 1, 2, 0, [m.QuantityPurchased], m))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"change": add_stage}, "'scen0' has 3 stages"),
        ({"change": lambda m: delattr(m, "_mpisppy_node_list")}, "attach_root_node"),
        ({"probabilities": [0.5, 0.5, None]}, "'scen2' has no number"),
        ({"probabilities": [0.5, 0.4, 0.2]}, "sum to 1.1"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(dro.DROError, match=message):
        dro.from_mpisppy(creator, NAMES, **options)
