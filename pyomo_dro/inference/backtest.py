"""A replay of history, in which each period is decided from the samples before it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.display import Fact, Result, difference_text, label_text, percent, rounded
from pyomo_dro.errors import DataError, InfeasibleError, OptionError, UnboundedError
from pyomo_dro.inference.folds import check_time_order
from pyomo_dro.inference.means.bounds import Calibration, supported
from pyomo_dro.inference.means.dependence import choose_block_length
from pyomo_dro.inference.parallel import counted
from pyomo_dro.inference.scoring.scores import Scorer, summarise
from pyomo_dro.inference.solving import ProblemSolver, stop
from pyomo_dro.inference.sweep import plan_sweep
from pyomo_dro.inference.tuning import GRID, CrossValidation, check_separable
from pyomo_dro.options import whole_number
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import features_of
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.divergences import checked_divergence
from pyomo_dro.sets.perturbations import Perturbation, checked_perturbation
from pyomo_dro.solvers.call import SolverChoice, public_call
from pyomo_dro.solvers.chance.reliability import Reliability, missed_chances, shares_of
from pyomo_dro.solvers.features.conditioning import learn_neighbours, reweighted
from pyomo_dro.solvers.solution import better_side, sense_name
from pyomo_dro.solvers.solve import applied_sets

Sets: TypeAlias = tuple[Divergence | None, Perturbation | None]

NEW_SHARE = 0.1  # of the window, after which the weighting and the size are learnt again
MISS = 0.025  # of each end of the gain's interval
SCORED_TOGETHER = 16  # periods that are compiled at once; each decision is scored on them all


@dataclass(repr=False, eq=False)
class Backtest(Result):
    """What the decisions would have cost or earned, in the objective's own units and sense.

    Each Series and DataFrame has a row for each period. An outcome is infinitely bad where the
    decision has no feasible recourse. The baseline is the sample average over the same windows,
    with no set and no features.

    Attributes:
        mean: of the outcomes.
        cvar: the mean of the worst `tail` share of the outcomes.
        objective: the outcomes' blend of mean and CVaR, if the model declares one.
        infeasible: the share of periods with no feasible recourse.
        reliability: by the name of each chance constraint, the share of periods in which it held.
        missed: the chance constraints that held less often than they must.
        gain: by how much the mean, or the declared objective, is better than the baseline's.
        standard_error: of the gain, allowing for serial dependence.
        lower: with `upper`, a 95% interval for the true gain, as in `compare`.
        outcomes: the whole objective in each period, with the best recourse.
        decisions: a column for each first-stage variable.
        promised: the value of the solve behind each decision.
        sizes: of the tuned set, or None without tuning.
        effective_sizes: the number of samples that each decision's weights are worth.
        status: "finished", or "time_limit" or "interrupted" if the last periods are missing.
    """

    mean: float
    cvar: float
    objective: float | None
    infeasible: float
    reliability: Reliability
    baseline_mean: float
    baseline_cvar: float
    baseline_objective: float | None
    baseline_infeasible: float
    baseline_reliability: Reliability
    gain: float
    standard_error: float
    outcomes: pd.Series
    decisions: pd.DataFrame
    baseline_outcomes: pd.Series
    baseline_decisions: pd.DataFrame
    promised: pd.Series
    sizes: pd.Series | None
    effective_sizes: pd.Series
    policy: str
    window: int
    growing: bool
    step: int
    tail: float
    sense: str
    status: str
    lower: float = -math.inf
    upper: float = math.inf
    missed: Sequence[str] = ()
    baseline_missed: Sequence[str] = ()

    def title(self) -> str:
        return f"Backtest of {self.policy}"

    def facts(self) -> list[Fact]:
        first, last = map(label_text, self.outcomes.index[[0, -1]])
        amounts = {
            "mean": (self.mean, self.baseline_mean),
            f"mean of the worst {100 * self.tail:g}%": (self.cvar, self.baseline_cvar),
        }
        if self.objective is not None and self.baseline_objective is not None:
            amounts["declared objective"] = (self.objective, self.baseline_objective)
        rows = {name: [rounded(x, self.standard_error) for x in xs] for name, xs in amounts.items()}
        if self.infeasible or self.baseline_infeasible:
            rows["share infeasible"] = [percent(self.infeasible), percent(self.baseline_infeasible)]
        for name, share in self.reliability.items():
            rows[f"reliability of {name}"] = [
                percent(share),
                percent(self.baseline_reliability[name]),
            ]
        return [
            *self._misses(),
            *self._verdict(),
            (
                f"Outcomes ({better_side(self.sense)} is better)",
                pd.DataFrame(rows, index=["this policy", "sample average"]).T,
            ),
            ("periods", f"{len(self.outcomes):,}, from {first} to {last}"),
            ("window", f"{self.window:,} samples, {'growing' if self.growing else 'rolling'}"),
            ("step", self.step if self.step > 1 else None),
            ("mean promised", rounded(float(self.promised.mean()), self.standard_error)),
        ]

    def _misses(self) -> list[str]:
        sides = {"This policy": self.missed, "The sample average": self.baseline_missed}
        return [
            f"{side} met {', '.join(map(repr, names[:5]))}{' and others' * (len(names) > 5)} "
            "less often than required."
            for side, names in sides.items()
            if names
        ]

    def _verdict(self) -> list[str]:
        gain, error = self.gain, self.standard_error
        if not gain or not math.isfinite(error):
            return []
        is_clear = self.lower > 0 or self.upper < 0
        doubt = "that is beyond chance" if is_clear else "that may be chance"
        size, spread = difference_text(gain, error), rounded(error, error)
        if not (self.missed if gain > 0 else self.baseline_missed):
            return [
                f"Per period, this policy did {size} {'better' if gain > 0 else 'worse'} than the "
                f"sample average, with a standard error of {spread}, so {doubt}."
            ]
        way = "lower" if (gain > 0) == (self.sense == "minimise") else "higher"
        return [
            f"Per period, this policy's objective was {size} {way} than the sample average's, with "
            f"a standard error of {spread}. That names no winner, since the side that is ahead "
            "missed a chance constraint."
        ]

    def notes(self) -> list[str]:
        if self.status == "finished":
            return []
        cause = "The time ran out" if self.status == "time_limit" else "It was interrupted"
        return [f"{cause}, so the later periods are missing."]

    def to_frame(self) -> pd.DataFrame:
        """A row for each period: the outcomes, and then the decision."""
        figures = [self.outcomes, self.baseline_outcomes, self.promised, self.effective_sizes]
        sizes = [] if self.sizes is None else [self.sizes]
        return pd.concat([*figures, *sizes, self.decisions], axis=1)


def backtest(
    model: Model,
    divergence: Divergence | None = None,
    perturbation: Perturbation | None = None,
    *,
    window: int | None = None,
    step: int = 1,
    growing: bool = False,
    periods: int | None = None,
    use_features: bool = True,
    refit: int | None = None,
    tune: bool = False,
    sizes: Sequence[float] | Floats | None = None,
    vary: str | None = None,
    folds: int = 5,
    criterion: str = "mean",
    tail: float = 0.05,
    solver: SolverChoice = None,
    tol: float = 1e-6,
    time_limit: float | None = None,
    progress: bool | None = None,
    tee: bool = False,
) -> Backtest:
    """Replay history: decide each period from earlier samples only, and record its outcome.

    The samples must run from the oldest to the newest. The sets, `solver`, `tol`, `progress` and
    `tee` are as in `solve`. The model's variables keep their values.

    Args:
        window: the number of samples that a decision learns from; by default half of them, or all
            those before the `periods`.
        step: the window moves on after this many periods. Without features, the decision stays
            the same meanwhile; with them, each period still has its own.
        growing: the window keeps its first sample, and so grows.
        periods: replay only the last so many; by default, all those after the first window.
        use_features: decide each period with its own features, if the model declares any.
        refit: learn the features' weighting, and the tuned size, again after this many periods; by
            default a tenth of the window.
        tune: choose the set's size within the window, as `dro.tune(..., time_order=True)` does
            with `sizes`, `vary`, `folds`, `criterion` and `tail`. Giving `sizes` implies it.
        tail: the share of the worst outcomes behind `cvar`.
        time_limit: in seconds. After it, or Ctrl-C, the periods that are finished are returned.
    """
    validation = CrossValidation(folds, criterion, tail, time_order=True, tol=tol)
    tune = tune or sizes is not None
    if not tune and (vary is not None or criterion != "mean"):
        raise OptionError("vary= and criterion= are for tuning. Add tune=True (--tune).")
    with public_call(tol=tol, time_limit=time_limit, tee=tee) as control:
        divergence, perturbation = applied_sets(model, divergence, perturbation)
        problem = describe(model)
        check_separable(problem)
        features = features_of(problem)
        check_time_order(problem, features, "A backtest")
        replay = _Replay(
            ProblemSolver(problem, solver, control),
            _windows(problem.size, window, step, growing, periods, refit),
            None if divergence is None else checked_divergence(divergence),
            None if perturbation is None else checked_perturbation(perturbation),
            features if use_features else None,
            _Tuner(validation, sizes, vary) if tune else None,
        )
        done: list[_Period] = []
        with control.stoppable() as stopped:
            count = problem.size - replay.windows.first
            for period in counted(replay.periods(), count, "backtest", progress):
                done.append(period)
        if not done:
            stop(control)
    return _result(replay, done, validation.tail, stopped.reason or "finished")


class _Windows(NamedTuple):
    first: int  # the first period's position
    length: int
    step: int
    growing: bool
    refit: int  # a multiple of the step

    def before(self, period: int) -> Ints:
        return np.arange((self.first if self.growing else period) - self.length, period)


def _windows(
    n: int, window: int | None, step: int, growing: bool, periods: int | None, refit: int | None
) -> _Windows:
    if n < 2:
        raise DataError("A backtest needs at least two samples: one to learn from, one to decide.")
    known = n - (1 if periods is None else whole_number(periods, "periods", 1, n - 1))
    if window is None:
        window = n // 2 if periods is None else known
    if (window := whole_number(window, "window", 1)) > known:
        raise OptionError(
            f"window={window} is too long: of the {n:,} samples, only {known:,} come before the "
            f"{'last one' if periods is None else 'periods'}. Shorten it."
        )
    step = whole_number(step, "step", 1)
    refit = math.ceil(NEW_SHARE * window) if refit is None else whole_number(refit, "refit", 1)
    first = window if periods is None else known
    return _Windows(first, window, step, bool(growing), step * math.ceil(refit / step))


class _Tuner(NamedTuple):
    validation: CrossValidation
    sizes: Sequence[float] | Floats | None
    vary: str | None


class _Decided(NamedTuple):
    x: Floats
    value: float  # as a loss
    effective_size: float


class _Period(NamedTuple):
    choice: _Decided
    baseline: _Decided
    losses: list[float]  # of those two
    holds: list[Bools]  # for each of the two, whether it meets each chance constraint
    size: float


@dataclass
class _Replay:
    """Each window is compiled by itself, since later samples would even change the scaling."""

    whole: ProblemSolver
    windows: _Windows
    divergence: Divergence | None
    perturbation: Perturbation | None
    features: pd.DataFrame | None
    tuner: _Tuner | None
    tuned: str = field(default="", init=False)  # as in "KL radius"

    def periods(self) -> Iterator[_Period]:
        problem, windows, features = self.whole.problem, self.windows, self.features
        sets, size = (self.divergence, self.perturbation), math.nan
        choice = baseline = neighbours = None
        is_tied = Scorer(self.whole).holds_recourse.any()
        for count, period in enumerate(range(windows.first, problem.size)):
            if is_moved := count % windows.step == 0:
                samples = windows.before(period)
                window = self._window(samples, period)
                baseline = self._decide(window, (None, None), baseline, period)
            if count % windows.refit == 0:
                if self.tuner is not None:
                    sets, size = self._tune(self.tuner, window, samples)
                if features is not None:
                    offset = samples[0]
                    table = features.iloc[offset : period + windows.refit]
                    neighbours = learn_neighbours(
                        window.problem, table, samples - offset, window.control
                    )
            assert baseline is not None
            if neighbours is not None and neighbours.weighting.parts:
                q = window.problem.probabilities
                weights = neighbours.weights(period - offset, samples - offset, q)
                given = window.on(reweighted(window.problem, weights))
                choice = self._decide(given, sets, choice, period)
            elif is_moved:
                choice = self._decide(window, sets, choice, period) if any(sets) else baseline
            assert choice is not None
            if is_tied or count % SCORED_TOGETHER == 0:
                # Where an expectation ties the recourse, the period shares it with its window.
                ahead = np.arange(period, problem.size)[:SCORED_TOGETHER]
                scored = np.append(samples, period) if is_tied else ahead
                scorer = Scorer(self.whole.on(problem.subset(scored)))
            place = np.searchsorted(scored, period)
            own = scorer.score(choice.x)
            scores = own, own if choice is baseline else scorer.score(baseline.x)
            holds = [np.empty(0, bool) if s.holds is None else s.holds[:, place] for s in scores]
            yield _Period(choice, baseline, [s.losses[place] for s in scores], holds, size)

    def _window(self, samples: Ints, period: int) -> ProblemSolver:
        problem = self.whole.problem
        if not problem.probabilities[samples].any():
            raise DataError(
                f"Every sample in the window before {label_text(problem.labels[period])} has "
                "probability 0. Use a longer window."
            )
        return self.whole.on(problem.subset(samples))

    def _tune(self, tuner: _Tuner, window: ProblemSolver, samples: Ints) -> tuple[Sets, float]:
        problem, sets = window.problem, (self.divergence, self.perturbation)
        sweep = plan_sweep(problem.model, problem, *sets, tuner.sizes, tuner.vary, GRID)
        features = None if self.features is None else self.features.iloc[samples]
        found = tuner.validation.run(window, sweep, features)
        self.tuned = found.varied
        return (found.divergence, found.perturbation), found.size

    def _decide(
        self, solver: ProblemSolver, sets: Sets, last: _Decided | None, period: int
    ) -> _Decided:
        try:
            point = solver.decide(*sets, solver.control.tol, start=last and last.x)
        except (InfeasibleError, UnboundedError) as error:
            label = label_text(self.whole.problem.labels[period])
            error.args = (f"Period {label} cannot be decided from its window. {error}",)
            raise
        assert point.x is not None
        return _Decided(point.x, point.value, solver.problem.effective_size)

    @property
    def policy(self) -> str:
        sets = " and ".join(repr(one) for one in (self.divergence, self.perturbation) if one)
        name = f"a tuned {self.tuned}" if self.tuned else sets or "the sample average"
        return name if self.features is None else f"{name}, with features"


def _result(replay: _Replay, done: list[_Period], tail: float, status: str) -> Backtest:
    problem, windows = replay.whole.problem, replay.windows
    span, sense = slice(windows.first, windows.first + len(done)), problem.sense
    labels, q = problem.labels[span], problem.probabilities[span]
    q = q / q.sum() if q.any() else np.full(len(q), 1 / len(q))
    choices, baselines, losses, holds, sizes = zip(*done, strict=True)
    both, met = np.transpose(losses), np.stack(holds, axis=-1)
    scores = both if problem.risk is None else np.array([problem.risk.scores(x, q) for x in both])

    def figures(k: int) -> tuple[float, float, float | None, float, Reliability]:
        own, objective = summarise(both[k], q, tail), summarise(both[k], q, tail, problem.risk).mean
        mean, cvar, objective = (
            sense * (math.inf if own.infeasible else x) for x in (own.mean, own.cvar, objective)
        )
        declared = None if problem.risk is None else objective
        return mean, cvar, declared, own.infeasible, shares_of(problem, met[k], q)

    with np.errstate(invalid="ignore"):  # both may be infeasible
        gains, weights = supported(scores[1] - scores[0], q)
        gain, error = float(weights @ gains), math.nan
    ends = -math.inf, math.inf
    if math.isfinite(gain) and len(gains) > 1:
        calibration = Calibration(1 / float(weights @ weights) - 1, choose_block_length(gains))
        error = calibration.standard_error(gains, weights)
        ends = calibration.lower(gains, weights, MISS), calibration.upper(gains, weights, MISS)

    def series(values: object, name: str) -> pd.Series:
        return pd.Series(np.array(values, float) + 0.0, labels, name=name)

    def table(made: Sequence[_Decided]) -> pd.DataFrame:
        names = [variable.name for variable in problem.decisions]
        return pd.DataFrame(np.array([choice.x for choice in made]) + 0.0, labels, names)

    return Backtest(
        *figures(0),
        *figures(1),
        gain=gain,
        standard_error=error,
        outcomes=series(sense * both[0], "outcome"),
        decisions=table(choices),
        baseline_outcomes=series(sense * both[1], "baseline_outcome"),
        baseline_decisions=table(baselines),
        promised=series([sense * choice.value for choice in choices], "promised"),
        sizes=None if replay.tuner is None else series(sizes, "size"),
        effective_sizes=series([choice.effective_size for choice in choices], "effective_size"),
        policy=replay.policy,
        window=windows.length,
        growing=windows.growing,
        step=windows.step,
        tail=tail,
        sense=sense_name(sense),
        status=status,
        lower=ends[0],
        upper=ends[1],
        missed=missed_chances(problem, shares_of(problem, met[0], q)),
        baseline_missed=missed_chances(problem, shares_of(problem, met[1], q)),
    )
