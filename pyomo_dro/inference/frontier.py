"""What robustness costs and what it buys, over a range of sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pyomo_dro.arrays import Floats
from pyomo_dro.display import Fact, Result, percent, rounded_columns
from pyomo_dro.inference.arguments import SampleData
from pyomo_dro.inference.parallel import counted
from pyomo_dro.inference.scoring.reliability import (
    fitted_columns,
    reliability_columns,
    reliability_table,
)
from pyomo_dro.inference.scoring.scores import Scorer, summarise
from pyomo_dro.inference.scoring.tied_recourse import Score
from pyomo_dro.inference.solving import DEFAULT_TOL, ProblemSolver, stop
from pyomo_dro.inference.sweep import SizeGrid, plan_sweep, unsolvable
from pyomo_dro.options import number_within
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import Given
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.call import SolverChoice, public_call
from pyomo_dro.solvers.features.conditioning import conditioned
from pyomo_dro.solvers.load import check_defined_means

GRID = SizeGrid(points=20, widest_rho=100)


@dataclass(repr=False)
class Frontier(Result):
    """Both tables have a row for each size, and are in the objective's own sense."""

    varied: str  # as in "KL radius"
    tail: float
    table: pd.DataFrame
    decisions: pd.DataFrame  # a column for each first-stage variable
    required: dict[str, float] | None = None  # the probability of each chance constraint

    def title(self) -> str:
        return f"Robust decisions by {self.varied}"

    def facts(self) -> list[Fact]:
        table, worst = self.table, f"worst {100 * self.tail:g}%"
        names = {"nominal": "in sample", "cvar": worst}
        names |= {"test_mean": "held out", "test_cvar": f"held-out {worst}"}
        shown = rounded_columns(table.filter(list(names))).rename(columns=names)
        for name in self.required or ():
            for prefix, where in (("", "in sample"), ("test_", "held out")):
                if (column := f"{prefix}reliability[{name}]") in table:
                    shown[f"{name} holds, {where}"] = table[column].map(percent)
        if "test_infeasible" in table and table["test_infeasible"].any():
            shown["held out, infeasible"] = table["test_infeasible"].map(percent)
        return [("The objective, and the mean of the worst outcomes", shown)]

    def diagnostics(self) -> list[Fact]:
        shown = self.table
        if (shown["status"] == "optimal").all():
            shown = shown.drop(columns=["gap", "status"])
        facts: list[Fact] = [
            ("", rounded_columns(shown)),
            "value is the worst case; nominal, std and cvar (the mean of the worst "
            f"{100 * self.tail:g}%) describe the outcomes in the samples that chose the decision.",
        ]
        if "test_mean" in self.table:
            facts.append("The test columns are from the held-out samples with feasible recourse.")
        if self.required:
            facts.append(
                "reliability_lower bounds the true reliability with 95% confidence. With held-out "
                "samples, test_reliability_lower and test_reliability_upper are a 95% interval."
            )
        return facts

    def notes(self) -> list[str]:
        notes = []
        if "test_violation" in self.table and (self.table["test_violation"] > 0).any():
            notes.append(
                "Where test_violation is positive, no recourse meets the expectation constraints "
                "in the held-out samples. The test columns are then for the least violation."
            )
        statuses = self.table["status"]
        if stalled := int((statuses == "stalled").sum()):
            notes.append(
                f"The solve stalled at {stalled} of the sizes. Those rows describe a decision that "
                "may miss the best one by its gap."
            )
        if left := int((statuses == "time_limit").sum()):
            notes.append(f"The time ran out with {left} of the sizes left. Raise time_limit.")
        if left := int((statuses == "interrupted").sum()):
            notes.append(f"The work was interrupted with {left} of the sizes left.")
        return notes

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def frontier(
    model: Model,
    divergence: Divergence | None = None,
    perturbation: Perturbation | None = None,
    *,
    sizes: Sequence[float] | Floats | None = None,
    vary: str | None = None,
    samples: SampleData | None = None,
    given: Given | None = None,
    tail: float = 0.05,
    solver: SolverChoice = None,
    tol: float | None = None,
    time_limit: float | None = None,
    progress: bool | None = None,
    tee: bool = False,
) -> Frontier:
    """Solve for each of `sizes`: radii of the divergence, or sizes of the perturbation.

    With both sets, `vary` names the one that ranges, by default "perturbation". With neither, the
    applied sets are used, or else chi-square. Each decision is also scored on held-out `samples`,
    if given. `tol` is by default 1e-6, and from 2,000 samples on a twentieth of a standard error,
    up to 1e-4. After `time_limit` seconds, the sizes that are left have the status "time_limit".
    `given` is one row of features, as in `solve`. The model's variables keep their values.
    """
    tail = number_within(tail, "tail", 0, 1)
    with public_call(
        tol=DEFAULT_TOL if tol is None else tol, time_limit=time_limit, tee=tee
    ) as control:
        problem = conditioned(describe(model), given, control).problem
        sweep = plan_sweep(model, problem, divergence, perturbation, sizes, vary, GRID)
        check_defined_means(problem, solver, control)
        robust = ProblemSolver(problem, solver, control)
        own = Scorer(robust)
        test = None if samples is None else Scorer(robust.on(describe(model, samples)))
        names = [variable.name for variable in problem.decisions]
        rows: list[dict[str, Any]] = []
        decisions: list[dict[str, float]] = []
        points = sweep.solve(robust, tol, stall_gap=math.inf)  # each row shows its gap
        with control.stoppable() as stopped:
            for point in counted(points, len(sweep.sizes), "frontier", progress):
                row: dict[str, Any] = {"value": problem.sense * point.value}
                named = {}
                if point.x is not None:
                    named = dict(zip(names, point.x.tolist(), strict=True))
                    losses = own.score(point.x).losses if point.losses is None else point.losses
                    row |= _columns(problem, losses, tail, ["nominal", "std", "cvar"])
                    if problem.chances:
                        row |= fitted_columns(own, point.x)
                    if test is not None:
                        row |= _test_columns(test.problem, test.score_named(named, problem), tail)
                rows.append(row | {"gap": point.gap, "status": point.status})
                decisions.append(named)
    if all("nominal" not in row for row in rows):
        if stopped.reason:
            stop(control)
        raise unsolvable(rows[0]["status"])
    left = len(sweep.sizes) - len(rows)
    rows += [{"status": stopped.reason}] * left
    decisions += [{}] * left
    index = pd.Index(sweep.sizes, name="size")
    table = pd.DataFrame(rows, index, max(map(list, rows), key=len))
    required = {chance.name: chance.probability for chance in problem.chances} or None
    return Frontier(sweep.name, tail, table, pd.DataFrame(decisions, index, names), required)


def _columns(problem: Problem, losses: Floats, tail: float, names: list[str]) -> dict[str, float]:
    mean, std, cvar, infeasible = summarise(losses, problem.probabilities, tail, problem.risk)
    figures = problem.sense * mean, std, problem.sense * cvar, infeasible
    return dict(zip(names, figures, strict=False))


def _test_columns(problem: Problem, found: Score, tail: float) -> dict[str, float]:
    names = ["test_mean", "test_std", "test_cvar", "test_infeasible"]
    columns = _columns(problem, found.losses, tail, names)
    if problem.chances and found.holds is not None:
        columns |= reliability_columns(reliability_table(problem, found.holds), "test_")
    if problem.expectations:
        columns["test_violation"] = found.violations.max()
    for k, expectation in enumerate(problem.expectations):
        columns[f"test_level[{expectation.source.name}]"] = found.levels[k]
        columns[f"test_margin[{expectation.source.name}]"] = found.margins[k]
    return columns
