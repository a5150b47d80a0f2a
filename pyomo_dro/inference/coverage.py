"""How often the intervals hold the truth: a Monte Carlo study."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pyomo.core.base.block import BlockData

from pyomo_dro.arrays import Ints, positions_by_group
from pyomo_dro.control import Control
from pyomo_dro.display import Result
from pyomo_dro.errors import InfeasibleError, OptionError, UnboundedError, UnsupportedError
from pyomo_dro.inference.arguments import SampleData, one_or_more
from pyomo_dro.inference.calibration.chance import ChanceEnds
from pyomo_dro.inference.fitting import Fitter, subject_of
from pyomo_dro.inference.interval import IntervalRecipe, family_for
from pyomo_dro.inference.means.bounds import tail_of
from pyomo_dro.inference.parallel import run_jobs
from pyomo_dro.inference.solving import DEFAULT_TOL, ProblemSolver, check_time, stop
from pyomo_dro.options import number_within, whole_number
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.divergences import EmpiricalLikelihood, checked_divergence
from pyomo_dro.solvers.call import SolverChoice, public_call

if TYPE_CHECKING:
    from distributed import Client

METHODS = ("default", "dgn", "normal")
CHUNK = 10  # replications in one job
# An estimate of the truth from 200 times the samples is off by a fourteenth of a standard error.
TRUTH_FACTOR = 200
TRUTH_SIZES = (20_000, 2_000_000)


@dataclass(repr=False)
class Coverage(Result):
    truth: float
    truth_size: int | None  # the samples behind an estimate of the truth; None if it is exact
    confidence: float
    replications: int
    table: pd.DataFrame  # a row for each n, side and method
    _intervals: pd.DataFrame
    unfinished: int = 0  # the samples, over all sizes, that the time limit left out

    @property
    def intervals(self) -> pd.DataFrame:
        """Every interval: n, replication, side, method, lower, upper and saa."""
        return self._intervals

    def title(self) -> str:
        return f"Coverage of {100 * self.confidence:g}% intervals"

    def facts(self) -> list[tuple[str, object]]:
        keys = ["n", "side", "method"] if self.table["side"].nunique() > 1 else ["n", "method"]
        shown = self.table.set_index(keys)[["coverage", "standard_error", "median_width"]]
        return [("truth", self.truth), ("replications", self.replications), ("Coverage", shown)]

    def notes(self) -> list[str]:
        notes = ["default is [lower, upper], dgn is [l_n, u_n], and normal the normal interval."]
        if self.truth_size is not None:
            notes.append(f"The truth is an estimate from {self.truth_size:,} samples.")
        if self.table["unsolved"].any():
            notes.append("Some samples were infeasible or unbounded; they count as misses.")
        if self.table["infinite"].any():
            notes.append(
                "Some intervals have an infinite end; the column infinite has their share."
            )
        if self.unfinished:
            notes.append(
                f"The time ran out, or Ctrl-C came, with {self.unfinished:,} samples left. The "
                "table has the finished ones, and its column replications counts them."
            )
        return notes

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def coverage(
    model: BlockData | Callable[..., BlockData],
    sampler: Callable[[np.random.Generator, int], SampleData] | None = None,
    *,
    sizes: Sequence[int] = (20, 40, 100),
    truth: float | None = None,
    replications: int | range = 1000,
    confidence: float = 0.95,
    divergence: Divergence | None = None,
    sides: Sequence[str] = ("both",),
    methods: Sequence[str] = METHODS,
    block_length: int | None = None,
    starts: int | None = None,
    seed: int = 0,
    solver: SolverChoice = None,
    tol: float = 1e-6,
    time_limit: float | None = None,
    n_jobs: int | None = None,
    client: Client | None = None,
    progress: bool | None = None,
    tee: bool = False,
) -> Coverage:
    """Draw samples of each size many times, and count the intervals that hold the true optimum.

    `sampler(rng, n)` returns n samples for `model`, which is a declared model or a function from
    samples to one. `truth` is estimated from a large sample if left out. With no sampler, the
    model's own scenarios are the population, and their optimum is the truth.

    Each replication has its own stream of random numbers, so the result does not depend on
    `n_jobs` or a Dask `client`, and a `range` of replications continues an earlier study. After
    `time_limit` seconds, the result has the replications that are finished.
    """
    sizes = list(
        dict.fromkeys(whole_number(n, "Each of sizes", 2) for n in one_or_more(sizes, "sizes"))
    )
    sides, methods = one_or_more(sides, "sides"), one_or_more(methods, "methods")
    for side in sides:
        tail_of(confidence, side)
    if unknown := [method for method in methods if method not in METHODS]:
        raise OptionError(f"{unknown[0]!r} is not a method. Choose among {', '.join(METHODS)}.")
    if not isinstance(replications, range) or not replications or min(replications) < 0:
        replications = range(whole_number(replications, "replications", 1))
    if isinstance(model, BlockData):
        family = family_for(model, divergence)
    elif callable(model) and sampler is not None:
        family = checked_divergence(divergence or EmpiricalLikelihood())
    else:
        raise OptionError(
            "coverage takes a declared model, or a function from samples to a declared model "
            f"together with a sampler, not {type(model).__name__}."
        )
    if sampler is not None and not _takes_two(sampler):
        raise OptionError("sampler must be a function (rng, n) that returns n samples.")

    seed = whole_number(seed, "seed", 0)
    with public_call(tol=tol, time_limit=time_limit, tee=tee) as control:
        recipe = IntervalRecipe(float(confidence), family, block_length, starts)
        study = _Study(model, sampler, seed, sides, recipe, solver, control)
        truth_size = None
        if truth is None:
            if sampler is not None:
                truth_size = int(np.clip(TRUTH_FACTOR * max(sizes), *TRUTH_SIZES))
            whole = study.draw(truth_size, 0) if truth_size else study.solver_of(model)
            precise = replace(whole, control=control.inner(min(tol, DEFAULT_TOL)))
            problem = whole.problem
            if problem.chances:
                truth = problem.sense * ChanceEnds(precise, 1).average.value
            else:
                truth = problem.sense * Fitter(precise).average.value
        truth = number_within(truth, "truth", -math.inf, math.inf)

        chunks = [replications[k : k + CHUNK] for k in range(0, len(replications), CHUNK)]
        jobs = [(n, chunk) for n in sizes for chunk in chunks]
        found = run_jobs(study, jobs, n_jobs, client, "coverage", progress)
    columns = ["n", "replication", "side", "method", "lower", "upper", "saa"]
    rows = [row for part in found for row in part if row[3] in methods]
    if not rows:
        stop(control)
    intervals = pd.DataFrame(rows, columns=columns)
    table = tabulate(intervals, truth)
    unfinished = len(sizes) * len(replications) - len({row[:2] for row in rows})
    return Coverage(truth, truth_size, confidence, len(replications), table, intervals, unfinished)


def tabulate(intervals: pd.DataFrame, truth: float) -> pd.DataFrame:
    """Coverage and width for each n, side and method. A bound's width is measured from `saa`."""
    lower, upper, saa = intervals["lower"], intervals["upper"], intervals["saa"]
    slack = 1e-9 * abs(truth)
    marks = intervals.assign(
        held=(lower <= truth + slack) & (truth - slack <= upper),
        too_high=lower > truth + slack,
        too_low=upper < truth - slack,
        width=upper.mask(intervals["side"] == "lower", saa)
        - lower.mask(intervals["side"] == "upper", saa),
        unsolved=saa.isna(),
        infinite=lambda marks: np.isinf(marks["width"]),
    )
    table = marks.groupby(["n", "side", "method"], sort=False).agg(
        coverage=("held", "mean"),
        median_width=("width", "median"),
        too_high=("too_high", "mean"),
        too_low=("too_low", "mean"),
        unsolved=("unsolved", "mean"),
        infinite=("infinite", "mean"),
        replications=("held", "size"),
    )
    share = table["coverage"]
    table.insert(1, "standard_error", np.sqrt(share * (1 - share) / table["replications"]))
    return table.reset_index()


def _takes_two(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # a compiled function that shows no signature
        pass
    return True


@dataclass(eq=False)  # joblib hashes it
class _Study:
    """All that a worker needs."""

    model: Any
    sampler: Any
    seed: int
    sides: list[str]
    recipe: IntervalRecipe
    choice: SolverChoice
    control: Control

    def __call__(self, job: tuple[int, range]) -> list[tuple[Any, ...]]:
        n, replications = job
        rows = []
        with self.control.stoppable():
            check_time(self.control)
            population = None if self.sampler else self.solver_of(self.model)
            for replication in replications:
                for side, ends, saa in self._replicate(self.draw(n, replication, population)):
                    pairs = zip(METHODS, ends, strict=True)
                    rows += [(n, replication, side, method, *pair, saa) for method, pair in pairs]
        return rows

    def solver_of(self, model: BlockData, samples: SampleData | None = None) -> ProblemSolver:
        return subject_of(model, self.choice, self.control, samples).solver

    def draw(self, n: int, replication: int, whole: ProblemSolver | None = None) -> ProblemSolver:
        """n samples from the sampler, or else from the scenarios of `whole`."""
        rng = np.random.default_rng([self.seed, n, replication])
        if whole is not None:
            picks = rng.choice(whole.problem.size, n, p=whole.problem.probabilities)
            return whole.on(_resampled(whole.problem, picks))
        samples = self.sampler(rng, n)
        if isinstance(self.model, BlockData):
            solver = self.solver_of(self.model, samples)
        else:
            solver = self.solver_of(self.model(samples))
        if solver.problem.sample_size != n:
            raise OptionError(
                f"sampler(rng, {n}) led to {solver.problem.size} scenarios. It must return n "
                "equally likely samples."
            )
        return solver

    def _replicate(
        self, solver: ProblemSolver
    ) -> list[tuple[str, list[tuple[float, float]], float]]:
        try:
            found = self.recipe.intervals(solver, self.sides)
        except (InfeasibleError, UnboundedError):
            return [(side, [(math.nan, math.nan)] * len(METHODS), math.nan) for side in self.sides]
        return [(c.side, [(c.lower, c.upper), (c.l_n, c.u_n), c.normal], c.saa) for c in found]


def _resampled(problem: Problem, picks: Ints) -> Problem:
    """The problem on these scenarios, which may repeat, all equally likely."""
    if problem.nominal:
        raise UnsupportedError(
            f"Constraint '{problem.nominal[0].name}' ties particular scenarios together, so they "
            "cannot be resampled. Pass a function that builds the model, and a sampler."
        )
    owner, row = np.empty((2, problem.size), dtype=int)
    for k, template in enumerate(problem.templates):
        owner[template.members], row[template.members] = k, np.arange(len(template.members))
    groups = positions_by_group(owner[picks], len(problem.templates))
    templates = [
        replace(template, members=members, data=template.data[row[picks[members]]])
        for template, members in zip(problem.templates, groups, strict=True)
        if len(members)
    ]
    n = len(picks)
    return replace(
        problem,
        templates=templates,
        labels=pd.RangeIndex(n),
        probabilities=np.full(n, 1 / n),
        sample_size=n,
        written_out=False,
    )
