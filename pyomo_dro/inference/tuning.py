"""Choosing a set's size by cross-validation."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control
from pyomo_dro.display import Fact, Result, difference_text, rounded, rounded_columns, text_of
from pyomo_dro.errors import (
    DataError,
    InfeasibleError,
    OptionError,
    UnboundedError,
    UnsupportedError,
)
from pyomo_dro.inference.folds import (
    Fold,
    check_time_order,
    folds_in_time_order,
    pooled,
    random_folds,
    weighted_part,
)
from pyomo_dro.inference.means.bounds import Calibration, calibrate, sample_size_of
from pyomo_dro.inference.parallel import run_jobs
from pyomo_dro.inference.scoring.decisions import SLACK
from pyomo_dro.inference.scoring.policies import score_fold
from pyomo_dro.inference.scoring.reliability import pooled_reliability
from pyomo_dro.inference.scoring.scores import Scorer, no_recourse, summarise
from pyomo_dro.inference.scoring.tied_recourse import Score
from pyomo_dro.inference.solving import DEFAULT_TOL, ProblemSolver
from pyomo_dro.inference.sweep import COARSE, SizeGrid, Sweep, plan_sweep, unsolvable
from pyomo_dro.options import number_within, whole_number
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import features_of
from pyomo_dro.scenarios.multistage.describe import describe_horizon, is_multistage
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.call import SolverChoice, public_call
from pyomo_dro.solvers.features.conditioning import learn_neighbours, reweighted
from pyomo_dro.solvers.load import check_defined_means
from pyomo_dro.solvers.multistage.compile import paths_problem

if TYPE_CHECKING:
    from distributed import Client

GRID = SizeGrid(points=10, widest_rho=math.inf)
MOST_DECIDED_ALONE = 100  # held-out samples with features, since each takes a solve for each size


@dataclass(repr=False)
class Tuning(Result):
    """Pass `divergence` and `perturbation` to `dro.solve`."""

    varied: str  # as in "KL radius"
    size: float
    divergence: Divergence | None
    perturbation: Perturbation | None
    score: float  # of the chosen size, on held-out samples, in the objective's own sense
    criterion: str
    tail: float
    folds: int
    block_length: int
    table: pd.DataFrame  # by size; standard_error is that of the difference from the best
    time_order: bool = False  # each fold was decided from earlier samples only

    def title(self) -> str:
        order = " in time order" if self.time_order else ""
        return f"{self.varied} by {self.folds}-fold cross-validation{order}"

    def facts(self) -> list[Fact]:
        score = (
            f"mean of the worst {100 * self.tail:g}%"
            if self.criterion == "cvar"
            else self.criterion
        )
        return [
            ("best size", float(f"{self.size:.3g}")),
            (f"held-out {score}", rounded(self.score, self.table["standard_error"].max())),
        ]

    def diagnostics(self) -> list[Fact]:
        return [
            ("block length", self.block_length if self.block_length > 1 else None),
            ("Held-out scores", rounded_columns(self.table)),
        ]

    def notes(self) -> list[str]:
        first, notes = self.table.iloc[0], []
        least = text_of(self.table.index[0])
        if self.size == self.table.index[0]:
            notes.append(f"More robustness than size {least} did not pay on these samples.")
        elif first["infeasible"] > self.table["infeasible"].min():
            notes.append(
                f"Size {least} more often left a held-out sample with no feasible recourse."
            )
        elif first.get("violation", 0) > 0:
            notes.append(f"Size {least} broke an expectation constraint on the held-out samples.")
        elif first.get("reliability_gap", 0) > 0:
            notes.append(f"Size {least} missed a chance constraint on the held-out samples.")
        else:
            gain, error = abs(first["score"] - self.score), first["standard_error"]
            doubt = "" if gain > 2 * error else ", so that may be chance"
            notes.append(
                f"It beats size {least} by {difference_text(gain, error)}, with a standard "
                f"error of {rounded(error, error)}{doubt}."
            )
        if self.table.loc[self.size].get("reliability_gap", 0) > 0:
            notes.append(
                "No size meets the chance constraints on the held-out samples. Add samples, try a "
                "set such as dro.Box, or pass confidence= to dro.declare_chance."
            )
        if len(self.table) > 1 and self.size == self.table.index[-1]:
            notes.append("The most robust size tried is the best: try further with sizes=.")
        return notes

    def to_frame(self) -> pd.DataFrame:
        return self.table.copy()


def tune(
    model: Model,
    divergence: Divergence | None = None,
    perturbation: Perturbation | None = None,
    *,
    sizes: Sequence[float] | Floats | None = None,
    vary: str | None = None,
    folds: int = 5,
    time_order: bool = False,
    use_features: bool = True,
    criterion: str = "mean",
    tail: float = 0.05,
    block_length: int | None = None,
    seed: int = 0,
    solver: SolverChoice = None,
    tol: float | None = None,
    time_limit: float | None = None,
    n_jobs: int | None = None,
    client: Client | None = None,
    progress: bool | None = None,
    tee: bool = False,
) -> Tuning:
    """The size whose decisions do best on held-out samples. The sets are as in `frontier`.

    `criterion` is "mean", or "cvar" for the mean of the worst `tail`; under `declare_risk`, "mean"
    stands for the declared objective. Feasibility comes first: only the sizes that are least often
    infeasible, and then least break the expectation and chance constraints, compete. Dependent
    samples are held out in blocks.

    With `time_order`, the folds are runs of the later half of the samples, and each is decided
    from earlier samples only. If the model has features, each held-out sample is decided with its
    own, unless `use_features` is False. The folds run on `n_jobs` processes, or on a Dask
    `client`. After `time_limit` seconds it raises `TimeLimitError`.
    """
    validation = CrossValidation(folds, criterion, tail, time_order, block_length, seed, tol)
    with public_call(
        tol=DEFAULT_TOL if tol is None else tol, time_limit=time_limit, tee=tee
    ) as control:
        is_staged = is_multistage(model)
        problem = paths_problem(describe_horizon(model)) if is_staged else describe(model)
        if is_staged:  # each row is a whole path, and finding blocks would take a policy
            validation.block_length = 1 if block_length is None else block_length
        check_separable(problem)
        features = features_of(problem)
        if time_order:
            check_time_order(problem, features, "time_order=True")
        sweep = plan_sweep(model, problem, divergence, perturbation, sizes, vary, GRID)
        check_defined_means(problem, solver, control)

        def in_parallel(work: FoldWork, parts: list[Fold]) -> list[list[FoldScores]]:
            job = partial(_on_model, work, model)
            if is_staged:
                job = partial(_policy_fold, model, sweep, solver, control)
            return run_jobs(job, parts, n_jobs, client, "tune", progress)

        features = features if use_features else None
        return validation.run(ProblemSolver(problem, solver, control), sweep, features, in_parallel)


def check_separable(problem: Problem) -> None:
    if problem.nominal:
        raise UnsupportedError(
            f"Constraint '{problem.nominal[0].name}' ties all the scenarios together, so none "
            "can be held out. Declare it with dro.declare_expectation, or use dro.frontier."
        )


class FoldScores(NamedTuple):
    """Samples that share their decisions. There is a score and a status for each size."""

    fold: Fold
    scores: list[Score]
    statuses: list[str]


FoldWork: TypeAlias = Callable[[Problem, Fold], list[FoldScores]]


@dataclass
class CrossValidation:
    """The settings of `tune`, which a backtest applies to each of its windows."""

    folds: int
    criterion: str
    tail: float
    time_order: bool
    block_length: int | None = None
    seed: int = 0
    tol: float | None = None

    def __post_init__(self) -> None:
        if self.criterion not in ("mean", "cvar"):
            raise OptionError(f"criterion must be 'mean' or 'cvar', not {self.criterion!r}.")
        self.tail = number_within(self.tail, "tail", 1e-9, 1)
        self.folds = whole_number(self.folds, "folds", 1 if self.time_order else 2)
        self.seed = whole_number(self.seed, "seed", 0)

    def run(
        self,
        solver: ProblemSolver,
        sweep: Sweep,
        features: pd.DataFrame | None,
        run_folds: Callable[[FoldWork, list[Fold]], list[list[FoldScores]]] | None = None,
    ) -> Tuning:
        problem, calibration = solver.problem, _calibration(solver, self.block_length)
        if features is not None and Scorer(solver).holds_recourse.any():
            raise UnsupportedError(
                "With features each held-out sample has its own decision, and an expectation "
                "constraint ties their recourse together. Pass use_features=False (--no-features)."
            )
        q, rng = problem.probabilities, np.random.default_rng(self.seed)
        folds = (
            folds_in_time_order(q, self.folds)
            if self.time_order
            else random_folds(q, calibration, self.folds, rng)
        )
        if not folds:
            raise DataError("Cross-validation needs at least two samples.")
        work = partial(self._run_fold, sweep, features, solver.choice, solver.control)
        by_fold = run_folds(work, folds) if run_folds else [work(problem, fold) for fold in folds]
        found = list(chain.from_iterable(by_fold))
        if not any(set(held.statuses) - {"infeasible", "unbounded"} for held in found):
            raise unsolvable(found[0].statuses[0])
        by_size = zip(*(held.scores for held in found), strict=True)
        parts = [held.fold for held in found]
        results, weights = zip(*(_pooled(scores, parts) for scores in by_size), strict=True)
        calibration = replace(calibration, size=calibration.size * (share := weights[0].sum()))
        table, best = _compare(
            problem, results, weights[0] / share, self.criterion, self.tail, calibration
        )
        table[["score", "mean", "cvar"]] *= problem.sense
        table.index = pd.Index(sweep.sizes, name="size")
        size = sweep.sizes[best]
        return Tuning(
            sweep.name,
            size,
            *sweep.sets_at(size),
            score=float(table["score"].iloc[best]),
            criterion="objective" if problem.risk and self.criterion == "mean" else self.criterion,
            tail=self.tail,
            folds=len(folds),
            block_length=calibration.block_length,
            table=table,
            time_order=self.time_order,
        )

    def _run_fold(
        self,
        sweep: Sweep,
        features: pd.DataFrame | None,
        choice: SolverChoice,
        control: Control,
        problem: Problem,
        fold: Fold,
    ) -> list[FoldScores]:
        def held_out(training: Problem, held: Floats) -> FoldScores:
            solver = ProblemSolver(training, choice, control)
            test = Scorer(solver.on(weighted_part(problem, held)))
            points = list(sweep.solve(solver, self.tol))
            scores = [no_recourse(test.problem) if p.x is None else test.score(p.x) for p in points]
            return FoldScores(fold._replace(held=held), scores, [point.status for point in points])

        positions, rows = np.arange(problem.size), np.flatnonzero(fold.held)
        # A scenario of probability zero is in no fold, but its constraints hold.
        kept = (problem.probabilities == 0) & (positions < (rows[0] if self.time_order else np.inf))
        training = weighted_part(problem, fold.training, keep=kept)
        if features is None:
            return [held_out(training, fold.held)]
        samples = np.flatnonzero((fold.training > 0) | kept)
        neighbours = learn_neighbours(training, features, samples, control)
        if not neighbours.weighting.parts:
            return [held_out(training, fold.held)]
        rng = np.random.default_rng(self.seed)  # even steps could meet one weekday alone
        return [
            held_out(
                reweighted(training, neighbours.weights(row, samples, training.probabilities)),
                fold.held * (positions == row),
            )
            for row in rng.permutation(rows)[: math.ceil(MOST_DECIDED_ALONE / self.folds)]
        ]


def _policy_fold(
    model: Model, sweep: Sweep, solver: SolverChoice, control: Control, fold: Fold
) -> list[FoldScores]:
    return [FoldScores(fold, *score_fold(model, sweep, solver, control, fold))]


def _on_model(work: FoldWork, model: Model, fold: Fold) -> list[FoldScores]:
    """A model can be sent to another process, and its description cannot."""
    return work(describe(model), fold)


def _calibration(solver: ProblemSolver, block_length: int | None) -> Calibration:
    problem = solver.problem
    sample_size_of(problem, "Cross-validation")
    series = []
    if block_length is None and problem.ordered:
        with contextlib.suppress(InfeasibleError, UnboundedError):  # a robust size may still do
            average = solver.minimise(None, problem.probabilities, COARSE)
            series += [average.losses, *average.terms]
    return calibrate(problem, block_length, *series)


def _pooled(scores: Sequence[Score], folds: list[Fold]) -> tuple[Score, Floats]:
    """All folds as one weighted sample, so that one's margin makes up for another's violation."""
    losses, weights = pooled(folds, [score.losses for score in scores])
    pairs = zip(scores, folds, strict=True)
    shares = np.array([held[held > 0] @ np.isfinite(score.losses) for score, (_, held) in pairs])
    used = np.flatnonzero(shares).tolist()
    holds = None
    if own := [score.holds for score in scores if score.holds is not None and len(score.holds)]:
        holds = np.array([pooled(folds, list(rows))[0] for rows in zip(*own, strict=True)], bool)
    if not used:
        return replace(scores[0], losses=losses, influence=losses, holds=holds), weights
    figures = [np.vstack([scores[k].levels, scores[k].sizes, scores[k].slack]) for k in used]
    means = np.average(figures, axis=0, weights=shares[used])
    levels, sizes, slack = means[0], means[1], means[2:]
    slack = np.where(np.abs(slack) > SLACK * sizes, slack, 0.0)
    return Score(losses, losses, levels, sizes, slack, holds), weights


def _compare(
    problem: Problem,
    results: Sequence[Score],
    weights: Floats,
    criterion: str,
    tail: float,
    calibration: Calibration,
) -> tuple[pd.DataFrame, int]:
    """The table of scores, as losses, and the position of the best size."""
    summaries = [summarise(result.losses, weights, tail, problem.risk) for result in results]
    table = pd.DataFrame(summaries).drop(columns="std")
    table.insert(0, "score", table[criterion])
    # No size can meet an equality on new samples, so those do not count.
    one_sided = np.array([e.lower < e.upper for e in problem.expectations], dtype=bool)
    if one_sided.any():
        violations = [result.violations for result in results]
        table["violation"] = np.array(violations)[:, one_sided].max(axis=1)
    if problem.chances:
        table = table.join(pooled_reliability(problem, results, weights, calibration))
    competing = table
    for column in table.columns.intersection(["infeasible", "violation", "reliability_gap"]):
        competing = competing[competing[column] <= competing[column].min() + 1e-12]
    # Within rounding of the best, the least robust size wins.
    scores = competing["score"]
    best = int((scores <= scores.min() + 1e-9 * abs(scores.min())).idxmax())

    def influence(losses: Floats, shares: Floats) -> Floats:
        if criterion == "mean":
            return losses if problem.risk is None else problem.risk.scores(losses, shares)
        threshold = np.quantile(losses, 1 - tail, method="inverted_cdf", weights=shares)
        return np.maximum(losses - threshold, 0) / tail

    errors = np.full(len(results), math.nan)
    for k, result in enumerate(results):
        both = np.isfinite(result.losses) & np.isfinite(results[best].losses)
        if both.sum() > calibration.block_length:
            shares = weights[both] / weights[both].sum()
            own, least = (influence(each.losses[both], shares) for each in (result, results[best]))
            errors[k] = calibration.standard_error(own - least, shares)
    table.insert(1, "standard_error", errors)
    return table, best
