"""Our side of each case: every way to state a problem, and to ask for its answer."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyomo.environ as pyo

import pyomo_dro as dro
from benchmarks.instances import Newsvendor
from benchmarks.timing import Answer, Side
from models import newsvendor

Build = Callable[[Any], Any]


def declared(instance: Any) -> Any:
    return instance.model()


def solved(*sets: Any, build: Build = declared, **options: Any) -> Side:
    def run(instance: Any) -> Answer:
        model = build(instance)
        return answer_of(
            dro.solve(model, *sets, progress=False, **options), instance.decision(model)
        )

    return Side("dro.solve", run)


def answer_of(solution: Any, decision: Any = None) -> Answer:
    note = "(a safe bound)" if solution.exact is False else ""
    return Answer(solution.value, decision, solution.status, note)


def worst_case_under(ball: Any) -> Callable[[Any, Any], float]:
    def judge(instance: Any, decision: Any) -> float:
        losses = instance.losses(decision)
        if not np.isfinite(losses).all():
            return instance.sense * np.inf
        return instance.sense * (
            losses.mean() if ball is None else dro.worst_case(losses, ball).value
        )

    return judge


def worst_among(moves: Any) -> Callable[[Any, Any], float]:
    """For a perturbation whose worst move is always one of these."""

    def judge(instance: Any, decision: Any) -> float:
        losses = [instance.losses(decision, move) for move in moves]
        return instance.sense * float(np.max(losses, axis=0).mean())

    return judge


def transformed(kind: str, chosen: Any, solver: str | None, build: Build = declared) -> Side:
    """Apply "dro.divergence" or "dro.perturbation"; then, given a solver, solve the result."""

    def run(instance: Any) -> Answer:
        model = build(instance)
        pyo.TransformationFactory(f"dro.{kind}").apply_to(model, **{kind: chosen})
        if solver is None:
            return Answer()
        return plainly_solved(model, solver, instance)

    return Side(f"dro.{kind} and {solver}", run)


def plainly_solved(model: Any, solver: str, instance: Any = None) -> Answer:
    ending = pyo.SolverFactory(solver).solve(model).solver.termination_condition
    (objective,) = model.component_data_objects(pyo.Objective, active=True)
    return Answer(objective(), instance and instance.decision(model), str(ending))


def written_out(instance: Newsvendor) -> Any:
    demand, price, cost = (
        a.tolist() for a in (instance.data.to_numpy(), instance.price, instance.cost)
    )
    m = pyo.ConcreteModel()
    m.days, m.goods = pyo.RangeSet(0, len(demand) - 1), pyo.RangeSet(0, len(price) - 1)
    m.order = pyo.Var(m.goods, within=pyo.NonNegativeReals)
    m.sold = pyo.Var(m.days, m.goods, within=pyo.NonNegativeReals)
    m.in_stock = pyo.Constraint(m.days, m.goods, rule=lambda m, s, j: m.sold[s, j] <= m.order[j])
    m.in_demand = pyo.Constraint(m.days, m.goods, rule=lambda m, s, j: m.sold[s, j] <= demand[s][j])
    m.sales = pyo.Expression(
        m.days, rule=lambda m, s: sum(price[j] * m.sold[s, j] for j in m.goods)
    )
    m.profit = pyo.Objective(
        expr=sum(m.sales.values()) / len(demand) - sum(cost[j] * m.order[j] for j in m.goods),
        sense=pyo.maximize,
    )
    dro.declare_scenarios(m, outcome=m.sales)
    return m


def builder_of(instance: Any) -> Callable[[Any], Any]:
    """It takes a row of the instance's DataFrame."""
    columns = instance.data.columns.tolist()
    return lambda row: instance.scenario([row[name] for name in columns])


def creator_of(instance: Any) -> Callable[[str], Any]:
    """An mpi-sppy `scenario_creator`, whose names are the samples' positions."""
    samples, (first,) = instance.data.to_numpy().tolist(), instance.first_stage

    def create(name: str) -> Any:
        m = instance.scenario(samples[int(name)])
        shared = list(m.component(first).values())
        m._mpisppy_node_list = [SimpleNamespace(name="ROOT", stage=1, nonant_vardata_list=shared)]
        return m

    return create


def from_builder(instance: Any) -> Any:
    return dro.from_builder(builder_of(instance), instance.data, first_stage=instance.first_stage)


def from_mpisppy(instance: Any) -> Any:
    return dro.from_mpisppy(creator_of(instance), map(str, range(len(instance.data))))


def interval(note: str = "") -> Side:
    def run(instance: Any) -> Answer:
        found = dro.confidence_interval(instance.model())
        return Answer(found.saa, note=f"in [{found.lower:.8g}, {found.upper:.8g}] {note}")

    return Side("dro.confidence_interval", run)


def command_line() -> Side:
    """A fresh interpreter reads a file, solves, and finds the interval."""

    def save(instance: Newsvendor) -> Path:
        path = Path(tempfile.gettempdir(), "demand.csv")
        instance.data.to_csv(path, index=False)
        return path

    def run(path: Path) -> Answer:
        program = Path(sys.executable).with_name("pyomo-dro")
        command = [program, "solve", newsvendor.__file__, "--data", path, "--divergence", "kl"]
        printed = subprocess.run([*command, "--json"], capture_output=True, check=True).stdout
        found = json.loads(printed)
        return Answer(found["value"], status=found["status"])

    return Side("pyomo-dro solve", run, save)


def importing(modules: str, *, baseline: bool = False) -> Side:
    def run(_: Any) -> Answer:
        code = (
            f"from time import perf_counter as now; t = now(); import {modules}; print(now() - t)"
        )
        printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
        return Answer(seconds=float(printed.stdout))

    return Side(f"import {modules}", run, baseline=baseline)


def on_workers(count: int, ball: Any) -> Side:
    """The cluster is up, with its imports done, before the clock starts."""

    def start(instance: Any) -> tuple[Any, Any]:
        from distributed import Client

        client = Client(
            n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
        client.run(_warm_up)
        return instance, client

    def run(given: tuple[Any, Any]) -> Answer:
        return solved(ball, client=given[1]).run(given[0])

    return Side(f"{count} Dask worker{'s' * (count > 1)}", run, start)


def _warm_up() -> None:
    dro.solve(newsvendor.build(), progress=False)
