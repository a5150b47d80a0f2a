"""`compare`: several decisions on the same samples, with the noise that they share taken out."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pyomo_dro.display import (
    Fact,
    Result,
    difference_text,
    label_text,
    margin_of,
    percent,
    rounded,
    span,
)
from pyomo_dro.errors import DROError, OptionError
from pyomo_dro.inference.arguments import SampleData
from pyomo_dro.inference.means.bounds import calibrate, in_sense, supported, tail_of
from pyomo_dro.inference.scoring.policies import score_policy
from pyomo_dro.inference.scoring.scores import Scorer, summarise
from pyomo_dro.inference.scoring.tied_recourse import Score
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.options import number_within
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import unused_features
from pyomo_dro.scenarios.multistage.describe import is_multistage
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.solvers.call import SolverChoice, public_call
from pyomo_dro.solvers.chance.reliability import missed_chances, shares_of
from pyomo_dro.solvers.given import GivenDecision, named_values
from pyomo_dro.solvers.solution import better_side, sense_name

_CHANCES = 5  # columns of reliability in a summary
_TIED = 1e-6  # relative: two solves of one problem differ by this much


@dataclass(repr=False)
class Comparison(Result):
    """Decisions side by side, in the objective's own sense.

    `table` has a row for each decision. `mean` is its objective, `cvar` the mean of its worst
    `tail`, and `infeasible` the probability that it has no recourse. `difference` is its objective
    less the baseline's, and `lower` and `upper` are the interval for the true difference.
    """

    table: pd.DataFrame
    outcomes: pd.DataFrame  # a row for each sample, and a column for each decision
    baseline: Hashable
    best: Hashable  # the best objective on these samples, among those that are not in `violated`
    violated: dict[Hashable, list[str]]  # the expectations and chance constraints that are broken
    confidence: float
    tail: float
    sense: str
    in_sample: bool
    reliability: pd.DataFrame | None = None  # a column for each chance constraint
    remarks: tuple[str, ...] = ()  # on features that were not used

    def title(self) -> str:
        kind = "the model's own" if self.in_sample else "new"
        return f"{len(self.table)} decisions on {kind} samples ({len(self.outcomes):,})"

    def facts(self) -> list[Fact]:
        return [*map(self.verdict, self.table.index[1:]), self.side_by_side()]

    def _error(self, name: Hashable) -> float:
        return margin_of(*self.table[["lower", "upper", "difference"]].T[name])

    def verdict(self, name: Hashable, subject: str = "") -> str:
        """One sentence on whether this decision beat the baseline, and whether beyond chance."""
        subject, other = subject or label_text(name), label_text(self.baseline)
        row, error = self.table.T[name], self._error(name)
        shares = row["infeasible"], self.table["infeasible"].iloc[0]
        if any(shares):
            return (
                f"{subject} has no feasible recourse in {percent(shares[0])} of the samples, "
                f"against {percent(shares[1])} for {other}."
            )
        if abs(row["difference"]) <= _TIED * abs(row["mean"]):
            return f"{subject} does the same as {other}."
        sign = math.copysign(1, row["difference"])
        low, high = sorted([sign * row["lower"], sign * row["upper"]])
        way = "better" if (sign < 0) == (self.sense == "minimise") else "worse"
        is_clear = low > 0
        ends = span(low, high, min(error, 10 * low) if is_clear else error)  # not from "0"
        sentence = (
            f"{subject} does {way} than {other} by {difference_text(row['difference'], error)}, "
            f"{'and that is beyond chance' if is_clear else 'but that may be chance'}"
        )
        if math.isfinite(error):
            sentence += f" ({100 * self.confidence:g}% interval: {ends})"
        # The cheaper decision is not the better one if it alone breaks a constraint.
        cheaper, dearer = (name, self.baseline) if way == "better" else (self.baseline, name)
        broken = [
            x for x in self.violated.get(cheaper, []) if x not in self.violated.get(dearer, [])
        ]
        if broken:
            sentence += (
                f"; however, only {label_text(cheaper)} breaks {', '.join(map(repr, broken[:5]))}"
            )
        return sentence + "."

    def side_by_side(self) -> tuple[str, pd.DataFrame]:
        """The decisions' outcomes, in the digits that their differences support."""
        errors = [error for error in map(self._error, self.table.index[1:]) if error > 0]
        names = {"mean": "objective", "cvar": f"mean of the worst {100 * self.tail:g}%"}
        shown = self.table[list(names)].map(rounded, error=min(errors, default=0.0))
        if self.table["infeasible"].any():
            shown["infeasible"] = self.table["infeasible"].map(percent)
        shown = shown.rename(columns=names).rename_axis(None)
        if self.reliability is not None:
            for chance, shares in list(self.reliability.items())[:_CHANCES]:
                shown[f"{chance!r} holds"] = list(map(percent, shares))
        return f"Outcomes ({better_side(self.sense)} is better)", shown

    def diagnostics(self) -> list[Fact]:
        return [
            ("baseline", label_text(self.baseline)),
            ("best", label_text(self.best)),
            (f"Against the baseline, with {100 * self.confidence:g}% intervals", self.table),
        ]

    def notes(self) -> list[str]:
        notes = []
        for name, rows in self.violated.items():
            listed = ", ".join(map(repr, rows))
            notes.append(f"On these samples {label_text(name)} breaks {listed}.")
        if self.in_sample:
            notes.append(
                "The samples flatter a decision that they chose. Pass samples= that none has seen."
            )
        return [*notes, *self.remarks]

    def to_frame(self) -> pd.DataFrame:
        return self.table


def compare(
    model: Model,
    decisions: Mapping[Hashable, GivenDecision | None],
    samples: SampleData | None = None,
    *,
    confidence: float = 0.95,
    tail: float = 0.05,
    block_length: int | None = None,
    solver: SolverChoice = None,
    time_limit: float | None = None,
    tee: bool = False,
) -> Comparison:
    """Score each of `decisions` on `samples`, or on the model's own, against the first of them.

    `decisions` maps names to decisions, in any form that `evaluate` takes. Each interval comes from
    the differences sample by sample, and holds by itself with this `confidence`. `tail` is the
    share of worst outcomes behind the column `cvar`.
    """
    if not isinstance(decisions, Mapping) or len(decisions) < 2:
        raise OptionError(
            "compare takes two or more decisions by name, as in {'today': plan, 'robust': "
            "solution}. dro.evaluate scores a single one."
        )
    tail_of(confidence)  # a bad one is refused before the work
    tail = number_within(tail, "tail", 0, 1)
    with public_call(time_limit=time_limit, tee=tee) as control:
        scores, has_policies = {}, is_multistage(model)
        if not has_policies:
            problem = describe(model, samples)
            declared = problem if problem.model is model else describe(model)
            scorer = Scorer(ProblemSolver(problem, solver, control))
        for name, decision in decisions.items():
            try:
                if has_policies:
                    problem, scores[name], *_ = score_policy(
                        model, samples, decision, solver, control
                    )
                else:
                    named = named_values(declared, decision)
                    scores[name] = scorer.score_named(named, declared, priced=True)
            except DROError as error:
                error.args = (f"Decision {name!r}: {error}",)
                raise
    found = comparison_of(
        problem, scores, confidence, tail, block_length, in_sample=samples is None
    )
    return replace(found, remarks=unused_features(model))


def comparison_of(
    problem: Problem,
    scores: Mapping[Hashable, Score],
    confidence: float,
    tail: float,
    block_length: int | None = None,
    *,
    in_sample: bool = False,
) -> Comparison:
    """Of scores on the samples of `problem`, against the first."""
    sense, q, miss = problem.sense, problem.probabilities, tail_of(confidence)
    baseline, rows = next(iter(scores)), {}
    losses = {name: float(np.dot(*supported(score.influence, q))) for name, score in scores.items()}
    for name, score in scores.items():
        summary, difference = summarise(score.losses, q, tail), losses[name] - losses[baseline]
        ends = difference, difference
        if name is baseline:
            difference, ends = 0.0, (0.0, 0.0)
        elif math.isfinite(difference):
            with np.errstate(invalid="ignore"):  # a scenario of no probability may be infeasible
                paired = score.influence - scores[baseline].influence
            calibration = calibrate(problem, block_length, paired)
            ends = calibration.lower(paired, q, miss), calibration.upper(paired, q, miss)
        cvar = math.inf if summary.infeasible else summary.cvar
        figures = sense * losses[name], sense * cvar, summary.infeasible, sense * difference
        rows[name] = (*figures, *in_sense(sense, *ends))
    names = pd.Index(list(scores), name="decision", tupleize_cols=False)
    columns = ["mean", "cvar", "infeasible", "difference", "lower", "upper"]
    violated = {name: own for name, score in scores.items() if (own := _broken(problem, score))}
    outcomes = sense * np.column_stack([score.losses for score in scores.values()])
    shares = [shares_of(problem, x.holds) for x in scores.values() if x.holds is not None]
    return Comparison(
        table=pd.DataFrame(list(rows.values()), names, columns) + 0.0,
        outcomes=pd.DataFrame(outcomes + 0.0, problem.labels, names),
        baseline=baseline,
        best=min(scores, key=lambda name: (name in violated, losses[name])),
        violated=violated,
        confidence=confidence,
        tail=tail,
        sense=sense_name(sense),
        in_sample=in_sample,
        reliability=pd.DataFrame(shares, names) if problem.chances else None,
    )


def _broken(problem: Problem, score: Score) -> list[str]:
    names = [problem.expectations[k].source.name for k in np.flatnonzero(score.violations)]
    if score.holds is None:
        return names
    return names + missed_chances(problem, shares_of(problem, score.holds))
