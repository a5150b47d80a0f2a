"""How a given decision does, on the model's samples or on new ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pyomo_dro.control import Control
from pyomo_dro.display import Fact, Result, margin_of, percent, percentages, rounded, span
from pyomo_dro.errors import InfeasibleError
from pyomo_dro.inference.arguments import SampleData
from pyomo_dro.inference.calibration.ends import IntervalEnds
from pyomo_dro.inference.calibration.unfinished import FULL_SHARE, UNFINISHED, UnfinishedEnds
from pyomo_dro.inference.fitting import Fitter
from pyomo_dro.inference.means.bounds import (
    calibrate,
    in_sense,
    rho_of,
    sample_size_of,
    supported,
    tail_of,
)
from pyomo_dro.inference.scoring.policies import score_policy
from pyomo_dro.inference.scoring.reliability import reliability_notes, reliability_table
from pyomo_dro.inference.scoring.scores import Scorer, summarise
from pyomo_dro.inference.scoring.tied_recourse import Score
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.options import number_within
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import unused_features
from pyomo_dro.scenarios.multistage.describe import is_multistage
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.scenarios.risk import with_threshold
from pyomo_dro.sets.divergences import EmpiricalLikelihood
from pyomo_dro.sets.risk import Risk, measure_of
from pyomo_dro.solvers.answers.names import Name
from pyomo_dro.solvers.answers.solved import SolvedModel
from pyomo_dro.solvers.call import SolverChoice, public_call
from pyomo_dro.solvers.chance.reliability import Reliability, shares_of
from pyomo_dro.solvers.given import GivenDecision, named_values
from pyomo_dro.solvers.load import check_defined_means
from pyomo_dro.solvers.solution import solved_model

OWN_SAMPLES = (
    "These are the model's own samples. If they chose the decision, the figures flatter it: pass "
    "samples= that it has not seen."
)


@dataclass(repr=False)
class Performance(Result):
    """A decision's outcomes, in the objective's own sense.

    With a declared `risk`, `mean`, `feasible_mean` and the interval are those of the objective,
    its blend of mean and CVaR. The plain average of the outcomes is then `outcome_mean`.
    """

    mean: float  # this and `cvar` are infinitely bad if any scenario is infeasible
    lower: float  # with `upper`, an interval for the true expected objective
    upper: float
    confidence: float
    feasible_mean: float  # this and `std` leave out the infeasible scenarios
    std: float
    quantiles: pd.Series
    cvar: float  # the mean of the worst `tail` of the outcomes
    tail: float
    infeasible: float  # the probability of having no feasible recourse
    worst_case: float | None  # over the ball that was applied to the model, if any
    expectations: dict[str, float]  # the left-hand side of each expectation constraint
    violated: list[str]
    outcomes: pd.Series
    probabilities: pd.Series
    in_sample: bool
    block_length: int
    # How far each expectation's limit could be tightened; where negative, its least violation.
    margins: dict[str, float] | None = None
    risk: Risk | None = None
    # By the name of each chance constraint, the share of the samples in which it can be met
    reliability: Reliability | None = None
    chance_constraints: pd.DataFrame | None = None  # the same, with its interval
    remarks: tuple[str, ...] = ()  # on features that were not used
    _solved: SolvedModel | None = None

    @property
    def solved(self) -> SolvedModel | None:
        """What `by_scenario` and the reports work from. A pickle leaves it out."""
        return self._solved

    def by_scenario(self, name: Name) -> pd.Series | pd.DataFrame:
        """As `Solution.by_scenario`, on the scored samples. NaN where one has no recourse."""
        return solved_model(self._solved).by_scenario(name)

    @property
    def outcome_mean(self) -> float:
        """The probability-weighted average of `outcomes`, whatever risk is declared."""
        return float(np.dot(*supported(self.outcomes.to_numpy(), self.probabilities.to_numpy())))

    def title(self) -> str:
        kind = "its own" if self.in_sample else "new"
        return f"The decision on {kind} samples ({len(self.outcomes):,})"

    def facts(self) -> list[Fact]:
        error = margin_of(self.lower, self.upper, self.mean)
        return [
            (str(self.risk or "mean"), rounded(self.mean, error)),
            (f"{100 * self.confidence:g}% interval", span(self.lower, self.upper, error)),
            ("mean", rounded(self.outcome_mean, error) if self.risk else None),
            (
                f"{'objective' if self.risk else 'mean'} where feasible",
                self.feasible_mean if self.infeasible else None,
            ),
            (f"mean of the worst {100 * self.tail:g}%", rounded(self.cvar, error)),
            ("share infeasible", percent(self.infeasible) if self.infeasible else None),
            ("Chance constraints", percentages(self.chance_constraints)),
            (
                "Expectation constraints",
                pd.DataFrame({"level": self.expectations, "margin": self.margins}),
            ),
        ]

    def diagnostics(self) -> list[Fact]:
        return [
            ("standard deviation", self.std),
            ("worst case over the ball", self.worst_case),
            ("block length", self.block_length if self.block_length > 1 else None),
            ("Quantiles", self.quantiles),
        ]

    def notes(self) -> list[str]:
        notes = [OWN_SAMPLES] if self.in_sample else []
        if self.infeasible:
            notes.append(
                f"The decision has no feasible recourse in {self.infeasible:.2%} of the samples, "
                "whose outcomes count as infinitely bad."
            )
        elif math.isinf(self.upper - self.lower):
            notes.append(
                "A finite interval needs two or more samples, and with unequal probabilities also "
                "sample_size= in the declaration."
            )
        if self.chance_constraints is not None and not self.in_sample:
            notes += reliability_notes(self.chance_constraints)
        if self.violated:
            notes.append(
                f"On these samples the decision breaks {', '.join(self.violated)}, whatever the "
                "recourse. The figures are for the best recourse among those of least violation."
            )
        elif self.expectations:
            notes.append(
                "level is the constraint's left-hand side under the best recourse. margin is how "
                "far its limit could be tightened before no recourse meets it."
            )
        return [*notes, *self.remarks]

    def to_frame(self) -> pd.DataFrame:
        return self.outcomes.to_frame().assign(probability=self.probabilities.to_numpy())


def evaluate(
    model: Model,
    samples: SampleData | None = None,
    *,
    decision: GivenDecision | None = None,
    confidence: float = 0.95,
    tail: float = 0.05,
    quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    block_length: int | None = None,
    solver: SolverChoice = None,
    time_limit: float | None = None,
    tee: bool = False,
) -> Performance:
    """The outcomes of a decision with the best recourse, on `samples` or on the model's own.

    `decision` is a Solution, the path or the JSON of a saved one, or a mapping such as
    {"order": {"fish": 12}} or {"order[fish]": 12}; by default, the values in the model.
    The samples are taken as they are: an applied perturbation does not move them. If no recourse
    meets the expectation constraints, the outcomes are those of the least violation.
    """
    miss = tail_of(confidence)
    tail = number_within(tail, "tail", 0, 1)
    levels = [number_within(level, "A quantile", 0, 1) for level in np.ravel(quantiles).tolist()]
    with public_call(time_limit=time_limit, tee=tee) as control:
        if is_multistage(model):
            problem, found, solved = score_policy(model, samples, decision, solver, control)
        else:
            problem, found, scorer = _scored(model, samples, decision, solver, control)
            solved = scorer.solved(found)
    sense, q = problem.sense, problem.probabilities
    summary = summarise(found.losses, q, tail, problem.risk)
    calibration = calibrate(problem, block_length, found.losses)
    best = math.inf if summary.infeasible else calibration.lower(found.influence, q, miss)
    worst = math.inf if summary.infeasible else calibration.upper(found.influence, q, miss)
    lower, upper = in_sense(sense, best, worst)

    worst_case = None
    applied = record_of(model).applied
    if applied is not None and applied.divergence is not None and not is_multistage(model):
        ball = measure_of(problem.risk, applied.divergence.sized(problem.sample_size))
        worst_case = sense * (math.inf if summary.infeasible else ball.worst(found.losses, q).value)

    outcomes, weights = supported(sense * found.losses, q)
    marks = np.quantile(outcomes, levels, method="inverted_cdf", weights=weights)
    names = [expectation.source.name for expectation in problem.expectations]
    reliability = chances = None
    if problem.chances and found.holds is not None:
        reliability = shares_of(problem, found.holds)
        chances = reliability_table(problem, found.holds, miss, block_length)
    return Performance(
        mean=sense * (math.inf if summary.infeasible else summary.mean),
        lower=lower,
        upper=upper,
        confidence=confidence,
        feasible_mean=sense * summary.mean,
        std=summary.std,
        quantiles=pd.Series(marks, pd.Index(levels, name="level"), name="quantile"),
        cvar=sense * (math.inf if summary.infeasible else summary.cvar),
        tail=tail,
        infeasible=summary.infeasible,
        worst_case=worst_case,
        expectations=dict(zip(names, found.levels.tolist(), strict=True)),
        violated=_violated(problem, found),
        outcomes=pd.Series(sense * found.losses, problem.labels, name="outcome"),
        probabilities=pd.Series(q, problem.labels, name="probability"),
        in_sample=samples is None,
        block_length=calibration.block_length,
        margins=dict(zip(names, found.margins.tolist(), strict=True)),
        risk=problem.risk,
        reliability=reliability,
        chance_constraints=chances,
        remarks=unused_features(model),
        _solved=solved,
    )


def _scored(
    model: Model,
    samples: SampleData | None,
    decision: GivenDecision | None,
    choice: SolverChoice,
    control: Control,
) -> tuple[Problem, Score, Scorer]:
    problem = describe(model, samples)
    # A reader builds a new model for new samples, and that one holds no decision.
    declared = problem if problem.model is model else describe(model)
    scorer = Scorer(ProblemSolver(problem, choice, control))
    found = scorer.score_named(named_values(declared, decision), declared, priced=True)
    return problem, found, scorer


def _violated(problem: Problem, found: Score) -> list[str]:
    return [problem.expectations[k].source.name for k in np.flatnonzero(found.violations)]


@dataclass(repr=False)
class OptimalityGap(Result):
    """By how much a decision's true expected objective falls short of the true optimum."""

    lower: float
    upper: float
    estimate: float  # the gap on these samples, which overstates the true one on average
    confidence: float
    in_sample: bool
    block_length: int
    violated: tuple[str, ...] = ()  # the expectation constraints that the decision breaks
    caveats: tuple[str, ...] = ()  # on the solves behind it
    finished: bool = True  # or else it is the wider interval from a time limit or Ctrl-C

    def title(self) -> str:
        return f"{100 * self.confidence:g}% confidence interval for the decision's optimality gap"

    def facts(self) -> list[Fact]:
        error = margin_of(self.lower, self.upper, self.estimate)
        return [
            ("interval", span(self.lower, self.upper, error)),
            ("gap on these samples", rounded(self.estimate, error)),
            ("block length", self.block_length if self.block_length > 1 else None),
        ]

    def notes(self) -> list[str]:
        notes = [OWN_SAMPLES] if self.in_sample else []
        if self.violated:
            notes.append(
                f"On these samples the decision breaks {', '.join(self.violated)}, which the "
                "optimum has to meet. A small gap does not make it feasible: see dro.evaluate."
            )
        return [*notes, *([] if self.finished else [UNFINISHED]), *self.caveats]

    def to_frame(self) -> pd.DataFrame:
        row = {"lower": self.lower, "estimate": self.estimate, "upper": self.upper}
        return pd.DataFrame(row, index=["gap"])


def optimality_gap(
    model: Model,
    samples: SampleData | None = None,
    *,
    decision: GivenDecision | None = None,
    confidence: float = 0.95,
    block_length: int | None = None,
    solver: SolverChoice = None,
    tol: float = 1e-6,
    time_limit: float | None = None,
    tee: bool = False,
) -> OptimalityGap:
    """An interval for what the decision loses against the best one. Arguments as in `evaluate`.

    Each loss is measured from the decision's own in the same sample, so shared noise cancels.
    """
    miss = tail_of(confidence)
    with public_call(tol=tol, time_limit=time_limit, tee=tee) as control:
        problem, found, _ = _scored(model, samples, decision, solver, control)
        n = sample_size_of(problem, "An interval")
        if (infeasible := np.isinf(found.losses)).any():
            raise InfeasibleError(
                f"The decision has no feasible recourse in scenario "
                f"{problem.labels.tolist()[infeasible.argmax()]!r}, so its gap is infinite. "
                "dro.evaluate gives the share of such scenarios."
            )
        check_defined_means(problem, solver, control)
        full = ProblemSolver(with_threshold(problem), solver, control.inner(share=FULL_SHARE))
        ball = EmpiricalLikelihood(rho=rho_of(miss)).sized(n)
        ends: IntervalEnds | UnfinishedEnds
        with control.stoppable() as stop:
            ends = IntervalEnds(Fitter(full, found.influence), ball, block_length)
        if stop.reason:
            ends = UnfinishedEnds(full, control, block_length, found.influence)
    caveats = ends.fitter.caveats if isinstance(ends, IntervalEnds) else ()
    return OptimalityGap(
        lower=max(0.0, -ends.upper(miss)),
        upper=max(0.0, -ends.lower(miss)),
        estimate=max(0.0, -ends.average.value),
        confidence=confidence,
        in_sample=samples is None,
        block_length=ends.calibration.block_length,
        violated=tuple(_violated(problem, found)),
        caveats=(*caveats, *unused_features(model)),
        finished=stop.reason is None,
    )
