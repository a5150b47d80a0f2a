"""The `pyomo-dro` command, as a user runs it."""

import dataclasses
import inspect
import json
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import highspy
import numpy as np
import pandas as pd
import pytest
from mpisppy.tests.examples import farmer as mpisppy_farmer

import pyomo_dro as dro
from pyomo_dro.cli import main as cli
from pyomo_dro.cli import set_flags

MODELS = Path(__file__).parents[2] / "models"
FARMER = shlex.quote(str(MODELS / "farmer.py"))
SMALL = """\
import pyomo.environ as pyo
import pyomo_dro as dro

def build(data=None, cap=100):
    m = pyo.ConcreteModel()
    m.d = pyo.Param(mutable=True, initialize=0)
    m.x = pyo.Var(bounds=(0, cap))
    m.y = pyo.Var(bounds=(0, 1))
    m.meet = pyo.Constraint(expr=m.x + m.y >= m.d)
    m.cost = pyo.Objective(expr=m.x + 2 * m.y)
    dro.declare_samples(m, samples={"d": [1, 2, 3, 9]}, first_stage=[m.x])
    return m
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder that holds the starter; returns its output and messages."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def command(line, code=0):
        assert cli.main(shlex.split(line)) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    command("init")
    return command


def bakery_profit(bake, demand):
    return (2.5 * np.minimum(demand, bake) - bake).sum(axis=1)


def value_in_highs(path):
    highs = highspy.Highs()
    highs.silent()
    highs.readModel(path)
    highs.run()
    return highs.getObjectiveValue()


@pytest.mark.parametrize(
    ("model", "table"), [("newsvendor", "restaurant_demand"), ("portfolio", "monthly_returns")]
)
def test_the_example_models_take_real_files(run, data_dir, model, table):
    paths = [shlex.quote(str(p)) for p in (MODELS / f"{model}.py", data_dir / f"{table}.csv")]
    found = run("solve {} --data {} --divergence kl --json".format(*paths))
    build = runpy.run_path(str(MODELS / f"{model}.py"))["build"]
    expected = dro.solve(build(pd.read_csv(data_dir / f"{table}.csv")), dro.KL())
    assert (found["status"], found["value"]) == ("optimal", pytest.approx(expected.value))


def test_solve_prints_decision_value_and_interval(run):
    text = run("solve")
    for part in ["bake[bread]", "worst-case value", "95% confidence interval", "Robustness costs"]:
        assert part in text


def test_json_has_the_fields_of_a_solution(run):
    found = run("solve --divergence none --json")
    names = [field.name for field in dataclasses.fields(dro.Solution)]
    assert list(found) == [name for name in names if not name.startswith("_")]
    demand = pd.read_csv("demand.csv", index_col=0).to_numpy()
    best = np.quantile(demand, 0.6, axis=0, method="inverted_cdf")  # the critical fractile
    assert found["value"] == pytest.approx(bakery_profit(best, demand).mean())


def test_json_stands_alone_whatever_the_model_prints(tmp_path):
    noise = "import os\nprint('a')\nos.write(1, b'b')\n"
    (tmp_path / "m.py").write_text(noise + SMALL)
    script = "import sys; from pyomo_dro.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "solve", "m.py", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["status"] == "optimal"
    assert done.stderr == "a\nb"
    assert [path.name for path in tmp_path.iterdir()] == ["m.py"]


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("--divergence none", 108390),
        ("--divergence total-variation --radius 1", 59950),
        ("--divergence 'CVaR(0.1)'", 59950),
        ("--radius 5", 59950),
    ],
)
def test_farmer(run, flags, value):
    assert run(f"solve {FARMER} {flags} --json")["value"] == pytest.approx(value)


@pytest.mark.parametrize(
    ("flags", "divergence", "perturbation"),
    [
        ("--divergence cressie-read --k -0.5 --rho 2", dro.CressieRead(-0.5, rho=2), None),
        ("--divergence 'chi-square(rho=1e-1)'", dro.ChiSquare(rho=0.1), None),
        (
            "--divergence Empirical_Likelihood --confidence .9",
            dro.EmpiricalLikelihood(confidence=0.9),
            None,
        ),
        ("--divergence kl --radius 1 --confidence .9", dro.KL(1), None),
        ("--perturbation ball --eps 2 --norm inf", None, dro.Ball(2, np.inf)),
        (
            "--perturbation box --eps '{d[a]: 1}' --support '{d: (0, none)}'",
            None,
            dro.Box({"d[a]": 1}, support={"d": (0, None)}),
        ),
        (
            "--perturbation polytope --A [[1],[-1]] --b [1,2]",
            None,
            dro.Polytope([[1], [-1]], [1, 2]),
        ),
        (
            "--perturbation nested --sets '[box(1), box(2)]' --probabilities 0.5,1",
            None,
            dro.Nested([dro.Box(1), dro.Box(2)], [0.5, 1]),
        ),
        (
            "--divergence 'kl(0.1)' --perturbation wasserstein --radius 2",
            dro.KL(0.1),
            dro.Wasserstein(2),
        ),
    ],
)
def test_sets_by_flags(flags, divergence, perturbation):
    options = cli._parser().parse_args(["solve", *shlex.split(flags)])
    assert list(set_flags.sets_from(options, "none").values()) == [divergence, perturbation]


def test_a_value_reads_like_a_set_and_leaves_quoted_names_alone():
    assert set_flags.value_of("[total-budget(1)]") == [dro.TotalBudget(1)]
    assert set_flags.value_of("{'north-east(kg)': 1}") == {"north-east(kg)": 1}


def test_every_public_set_has_a_name():
    for base in set_flags.BASES.values():
        public = [getattr(dro, name) for name in dro.__all__]
        sets = {one for one in public if inspect.isclass(one) and issubclass(one, base)}
        assert sets - {base} <= set(set_flags.families(base).values())


def test_a_model_file_adds_a_divergence(run):
    own = "class MySquare(dro.Divergence):\n    def f(self, t):\n        return (t - 1) ** 2\n"
    Path("own.py").write_text(Path("model.py").read_text() + own)
    values = [
        run(f"solve own.py --divergence {name} --radius 0.1 --json")["value"]
        for name in ("my-square", "chi-square")
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-5)


def test_evaluate_a_saved_decision_on_held_out_rows(run):
    run("solve --data demand.csv --train 90 --no-interval -o plan.json")
    bake = np.array(list(json.loads(Path("plan.json").read_text())["decision"].values()))
    rest = pd.read_csv("demand.csv", index_col=0).iloc[90:]
    rest.iloc[:, ::-1].rename(columns=str.upper).to_csv("rest.csv", sep=";")
    for flags in ["--train 90", "--train 90 --decision plan.json", "--train 90 --test rest.csv"]:
        found = run(f"evaluate --data demand.csv {flags} --json")
        assert found["mean"] == pytest.approx(bakery_profit(bake, rest.to_numpy()).mean())


def test_held_out_rows_reach_a_builder(run):
    Path("b.py").write_text(
        "import pyomo.environ as pyo, pyomo_dro as dro\n"
        "def one(row):\n"
        "    m = pyo.ConcreteModel()\n"
        "    m.x = pyo.Var(bounds=(1, 2))\n"
        "    m.cost = pyo.Objective(expr=row['cake'] * m.x)\n"
        "    return m\n"
        "def build(data):\n"
        "    return dro.from_builder(one, data, first_stage=['x'])\n"
    )
    found = run("evaluate b.py --data demand.csv --train 110 --json")
    assert found["mean"] == pytest.approx(pd.read_csv("demand.csv")["cake"][110:].mean())


def test_the_other_commands_agree_with_python(run):
    build = runpy.run_path("model.py")["build"]

    model = build()
    interval = dro.confidence_interval(model, 0.9, dro.KL(), "upper")
    assert (
        run("interval --divergence kl --confidence 0.9 --side upper --json") == interval.to_dict()
    )
    frontier = dro.frontier(model, perturbation=dro.Ball(1, 1), sizes=[0, 1])
    assert run("frontier --perturbation ball --norm 1 --sizes 0 1 --json") == frontier.to_dict()
    tuning = dro.tune(model, dro.KL(), sizes=[0, 0.1], folds=2, criterion="cvar", tail=0.2)
    assert run("tune --sizes 0 .1 --folds 2 --criterion cvar --worst .2 --json") == tuning.to_dict()
    coverage = dro.coverage(model, sizes=[10], replications=2, seed=3)
    assert run("coverage --n 10 --replications 2 --seed 3 --json") == coverage.to_dict()


def test_an_mpisppy_module(run):
    path = shlex.quote(mpisppy_farmer.__file__)
    found = run(f"solve {path} --scenarios 3 --option crops_multiplier=2 --divergence none --json")
    assert found["value"] == pytest.approx(-2 * 108390)
    assert "--scenarios" in run(f"solve {path}", 2)


def test_smps_files(run, data_dir):
    path = shlex.quote(str(data_dir / "smps/pgp2"))
    assert run(f"solve {path} --json")["value"] == pytest.approx(447.32436)
    assert "No confidence interval" in run(f"solve {path}")
    assert len(run(f"solve {path} --samples 20 --json")["outcomes"]) == 20


@pytest.mark.parametrize("name", ["f.lp", "f.mps"])
@pytest.mark.parametrize(("flags", "value"), [("none", 108390), ("cvar --tail 0.1", 59950)])
def test_an_exported_counterpart_solves_in_highs(run, name, flags, value):
    said = run(f"export {FARMER} --divergence {flags} -o {name}")
    assert ("negated" in said) == (name == "f.mps")
    assert value_in_highs(name) == pytest.approx(-value if name == "f.mps" else value)


@pytest.mark.parametrize("name", ["f.lp", "f.mps", "f.nl"])
def test_any_column_name_can_be_exported(run, name):
    Path("odd.csv").write_text("魚,肉,a b,a-b,=1+1\n1,2,3,4,5\n", encoding="utf-8")
    run(f"export --data odd.csv --divergence none -o {name}")
    if name != "f.nl":
        assert value_in_highs(name) == pytest.approx(1.5 * 15 * (-1 if name == "f.mps" else 1))


def test_sizes_stand_in_for_the_size_of_the_varied_set_only(run):
    values = run(f"frontier {FARMER} --divergence cvar --sizes 1 0.1 --json")["table"]["value"]
    assert list(values.values()) == pytest.approx([108390, 59950])
    assert "needs --tail" in run("frontier --divergence cvar --perturbation box --sizes 1", 2)


def test_export_nl_and_refuse_a_nonlinear_lp(run):
    assert "Write a .nl file" in run(f"export {FARMER} -o f.lp", 2)
    run(f"export {FARMER} -o f.nl")
    assert {path.name for path in Path().iterdir()} - {"model.py", "demand.csv"} == {
        "f.nl",
        "f.row",
        "f.col",
    }
    assert "acres[wheat]" in Path("f.col").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("init", "exists already"),
        ("solve none.py", "There is no file none.py"),
        ("solve --data none.csv", "Cannot read none.csv"),
        ("solve --divergence chi2", "Did you mean chi-square?"),
        ("solve --divergence box", "Use --perturbation box"),
        ("solve --divergence kl --eps 1", "--eps goes with a set such as --perturbation box"),
        ("solve --divergence 'kl(1)' --radius 1", "given twice"),
        ("solve --divergence 'kl(size=1)'", "kl takes --radius"),
        ("solve --divergence kl --perturbation wasserstein --radius 1", "Both sets take --radius"),
        ("solve --perturbation budgeted --eps 1", "needs --gamma"),
        ("solve --radius -1", "radius"),
        ("solve --radius 0,1", "radius"),
        ("solve --confidence 95", "confidence"),
        ("solve --divergence none --confidence 95", "confidence"),
        ("solve --radius 'print(1)'", "no such set"),
        ("solve --tol small", "'small' is not a number"),
        ("solve --radios 1", "pyomo-dro solve --help"),
        ("solve --train 5", "Add --data"),
        ("solve --data demand.csv --train 120", "from 1 to 119"),
        ("solve --samples 5", "does not apply"),
        ("solve --option colour=red", "which takes (data)"),
        ("solve -o out.doc", "must end in"),
        ("solve -o no/out.csv", "there is no folder"),
        ("solve --data demand.csv -o demand.csv", "would replace the data file"),
        ("solve demand.csv", "--data demand.csv"),
        ("evaluate --decision demand.csv", "holds no decision"),
    ],
)
def test_a_mistake_is_one_message(run, line, message):
    text = run(line, 2)
    assert message in text
    assert text.count("\n") <= 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("m.x + 2 * m.y", "m.x + price", "m.py, line 10: NameError"),
        ("expr=m.x + m.y >= m.d", "rule=lambda m: m.z >= 1", "m.py, line 9: AttributeError"),
        ("m.x + 2 * m.y)", "m.x + * 2)", "m.py, line 10: SyntaxError"),
        ('{"d":', '{"demand":', "m.py, line 11: The samples name 'demand'"),
        ("    return m", "    raise SystemExit(0)", "m.py, line 12: SystemExit"),
        ("    return m", "", "returned NoneType"),
        ("def build", "def make", "defines no model"),
        ("    dro.declare", "    # dro.declare", "does not say what is uncertain"),
    ],
)
def test_a_fault_in_the_model_file(run, old, new, message):
    Path("m.py").write_text(SMALL.replace(old, new))
    text = run("solve m.py", 2)
    assert text.startswith("pyomo-dro: ")
    assert message in text
    assert text.count("\n") <= 2


def test_exit_codes(run):
    Path("m.py").write_text(SMALL)
    Path("free.py").write_text(SMALL.replace("m.x + 2", "-m.x + 2"))
    Path("plain.py").write_text(SMALL + "model = build()\ndel build\n")
    assert run("solve plain.py --json")["decision"] == {"x": pytest.approx(8, abs=1)}
    run("solve m.py --solver no_such_solver", 1)
    run("solve m.py --option cap=5", 3)
    run("solve --time-limit 1e-9", 4)
    run("solve free.py --option cap=None", 5)


@pytest.mark.parametrize("command", [one for one in cli.commands.COMMANDS if one.solves])
def test_every_command_that_solves_keeps_a_time_limit(run, command):
    name = command.run.__name__.replace("_", "-")
    required = {
        "by-scenario": "--name sell",
        "duals": "--name in_stock",
        "compare": "--decisions plan.json plain.json",
    }
    if name == "compare":
        run("solve --no-interval -o plan.json")
        run("solve --no-interval --divergence none -o plain.json")
    run(f"{name} {required.get(name, '')} --time-limit 1e-9", 4)


def test_scoring_a_saved_decision_keeps_the_time_limit(run):
    run("solve --no-interval -o plan.json")
    run("evaluate --decision plan.json --time-limit 1e-9", 4)


def test_verbose_tells_the_method_and_each_note_once(run):
    Path("t.csv").write_text("day,bun\nMon,3\nTue,5\nWed,9\nTotal,17\n")
    line = "solve --data t.csv --totals drop"
    quiet, verbose = run(line), run(f"{line} --verbose")
    assert ", because " in verbose
    assert ", because " not in quiet
    assert quiet.count("Left out as totals") == verbose.count("Left out as totals") == 1
    assert run(f"{line} --verbose --json")["status"] == "optimal"
    run("init again --verbose")


def test_report(run):
    run("report --data demand.csv --train 90 --tune --sizes 0 0.1 --folds 2")
    page = Path("report.html").read_text(encoding="utf-8")
    for part in ["bake[cake]", "confidence interval", "new samples (30)", "cross-validation"]:
        assert part in page
    assert "<p>No " not in page


def test_an_interrupted_report_keeps_what_it_has(run, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(dro, "confidence_interval", interrupt)
    monkeypatch.setattr(cli.commands, "PATIENCE", -1)
    assert "Working out the confidence interval" in run("report --data demand.csv --train 90", 130)
    page = Path("report.html").read_text(encoding="utf-8")
    for part in ["bake[cake]", "new samples (30)", "No frontier: interrupted"]:
        assert part in page


def test_the_starter_needs_no_extra(run):
    extras = ["pint", "matplotlib", "casadi", "openpyxl", "pyarrow", "dask", "distributed"]
    linear = ["export", "--perturbation", "box", "--eps", "2", "--output", "box.lp"]
    code = f"""
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {extras} else find(name, *rest)
from pyomo_dro.cli.main import main
sys.exit(main(["solve", "--no-interval"]) or main(["export"]) or main({linear}))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert Path("counterpart.nl").stat().st_size > 0


def test_a_long_file_with_probabilities_and_faults(run):
    rows = ["lo,bun,0.9,10", "lo,pie,0.9,20", "hi,bun,0.1,30", "hi,pie,0.1,60", "Total,,,120"]
    Path("long.csv").write_text("\n".join(["scenario,item,prob,sales", *rows]))
    Path("test.csv").write_text(
        "scenario,item,prob,sales\na,PIE,0.25,0\na,bun,0.25,0\nb,PIE,0.75,99\nb,bun,0.75,40"
    )
    flags = "--data long.csv --probability-column prob --totals drop"
    assert "--totals drop" in run("solve --data long.csv", 2)
    assert "Left out as totals: row 6" in run(f"solve {flags} --no-interval")
    assert run(f"solve {flags} --json")["value"] == pytest.approx(1.5 * 30)  # bake the low demand
    held_out = run(f"evaluate {flags} --test test.csv --json")
    assert held_out["mean"] == pytest.approx(0.75 * 2.5 * 30 - 30)


def test_probabilities_are_never_lost_on_the_way(run):
    Path("p.csv").write_text("prob,bun\n0.9,10\n0.1,30\n")
    assert "--probability-column" in run("solve --data p.csv", 2)
    Path("bare.py").write_text(Path("model.py").read_text().replace(": data}", ": data.values}"))
    assert "does not use" in run("solve bare.py --data p.csv --probability-column prob", 2)


def test_missing_codes_on_the_command_line(run):
    Path("gaps.csv").write_text("bun,pie\n10,-99.99\n4,6\n-999,3\n")
    found = run(
        "solve --data gaps.csv --missing -99.99 -999 --skip-incomplete --divergence none --json"
    )
    assert found["value"] == pytest.approx(1.5 * 10)


@pytest.mark.parametrize(
    "line",
    [
        "tune --worst 2",
        "backtest --window 0",
        "tune --folds 1",
        "tune --jobs 0",
        "solve --risk-tail 2",
        "solve --risk-weight 2",
        "solve --time-limit -1",
    ],
)
def test_a_number_out_of_range_names_its_flag(run, line):
    command, flag, value = line.split()
    printed = run(f"{command} model.py {flag} {value}", cli.BAD_INPUT)
    assert f"pyomo-dro: {flag} must be" in printed
