"""The result of `solve`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pyomo_dro.display import Fact, Result, label_text, percent, percentages, rounded, span
from pyomo_dro.engine.interfaces import Optimum, Status
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.labels import first_few
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.mean_bounds import spread
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.sets.risk import Risk
from pyomo_dro.solvers.chance.reliability import Reliability, fitted_fields, fitted_notes

if TYPE_CHECKING:
    from pyomo_dro.solvers.answers.names import Name
    from pyomo_dro.solvers.answers.solved import SolvedModel

_STATUS_NOTES = {
    "locally_optimal": "The model is not known to be convex, so a better decision may exist.",
    "safe_bound": "The value is safe, but the true robust optimum may be anywhere up to the bound.",
    "time_limit": "The time ran out. This is the best decision found.",
    "interrupted": "The run was interrupted. This is the best decision found.",
    "stalled": "The gap stopped closing before it reached the tolerance.",
}
_STATUS_WORDS = {
    "locally_optimal": " (locally optimal)",
    "safe_bound": " (safe, but perhaps not the best)",
    "time_limit": " (the best found in the time)",
    "interrupted": " (the best found before the interruption)",
    "stalled": " (not proven optimal)",
}
FITTED = "These scenarios chose the decision, so new ones may turn out worse."
_FEW = 20  # scenarios, below which a summary gives their whole range


class Decision(dict[str, float]):
    """First-stage values by name: "order[fish]". A Var's own name gives its entries by index."""

    def __init__(self, variables: Any = (), values: Any = ()) -> None:
        super().__init__()
        self._indexed: dict[str, dict[Any, float]] = {}
        for variable, value in zip(variables, values, strict=True):
            self[variable.name] = value
            if variable.parent_component() is not variable:
                name = variable.parent_component().name
                self._indexed.setdefault(name, {})[variable.index()] = value

    def __missing__(self, name: str) -> Any:
        return self._indexed[name]


class _OnDemand:
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Any:
        if instance is not None and callable(vars(instance)[self.name]):
            vars(instance)[self.name] = vars(instance)[self.name]()
        return None if instance is None else vars(instance)[self.name]

    def __set__(self, instance: Any, value: Any | Callable[[], Any]) -> None:
        vars(instance)[self.name] = value


@dataclass(repr=False, eq=False)
class Solution(Result):
    """Every number is in the objective's own units and sense."""

    value: float  # the worst-case objective, recomputed at the decision
    bound: float  # proven: no decision does better
    gap: float
    status: Status
    nominal: float  # the decision's objective under the base probabilities
    decision: Decision
    outcomes: pd.Series  # the whole objective in each scenario, with the best recourse
    weights: pd.Series  # the worst-case probabilities
    probabilities: pd.Series
    sense: str
    method: str
    divergence: Divergence | None = None
    # value = the outcomes' mean + variance_penalty + remainder, for a smooth divergence
    variance_penalty: float | None = None
    remainder: float | None = None
    perturbation: Perturbation | None = None  # with its size resolved
    exact: bool = True  # False: `value` is only a safe bound on the decision's worst case
    worst_samples: Any = _OnDemand()
    two_state_value: float | None = None  # for a shrunken set
    shrinkage_bound: float | None = None
    held_still: Sequence[str] = ()  # the uncertain Params, or entries, that are never moved
    # With `given=`: how the samples were weighted, and the number of samples that they are worth
    weighting: str | None = None
    effective_size: float | None = None
    remarks: Sequence[str] = ()  # on features that were not used
    risk: Risk | None = None  # if declared, `value` and `nominal` blend the mean and the CVaR
    value_at_risk: float | None = None  # where the tail of `outcomes` starts, under `weights`
    _solved: SolvedModel | None = None

    @property
    def solved(self) -> SolvedModel | None:
        """What `by_scenario` and the reports work from. A pickle leaves it out."""
        return self._solved

    @solved.setter
    def solved(self, solved: SolvedModel) -> None:
        self._solved = solved

    def by_scenario(self, name: Name) -> pd.Series | pd.DataFrame:
        """A Var or a named Expression in each scenario, under that scenario's best recourse.

        The table has a row for each scenario and a column for each index, or is a Series if there
        is no index. It is worked out when first asked for, from the model as it was solved, and on
        the samples as given: a perturbation does not move them.
        """
        return solved_model(self._solved).by_scenario(name)

    def duals(self, name: Name) -> float | pd.Series | pd.DataFrame:
        """The change in the objective for each unit that a constraint's limit rises.

        For a constraint without recourse, or an expectation, it is the derivative of `value`: a
        number, or a Series by index. For a recourse constraint it is each scenario's own price,
        not weighted by its probability, laid out as in `by_scenario`. Integers stay fixed.
        """
        return solved_model(self._solved).duals(name)

    # By the name of each chance constraint, the share of the samples in which it holds
    reliability: Reliability | None = None
    met: pd.DataFrame | None = None  # whether it holds, by scenario
    chance_constraints: pd.DataFrame | None = None  # with a bound on the true reliability
    approximations: Sequence[str] = ()  # why the chance constraints are met with room to spare

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"worst_samples": self.worst_samples}

    @property
    def is_robust(self) -> bool:
        return self.divergence is not None or self.perturbation is not None

    def title(self) -> str:
        kind = "Robust" if self.is_robust else "Sample-average"
        return f"{kind} decision{_STATUS_WORDS.get(self.status, '')}"

    def facts(self) -> list[Fact]:
        return [
            ("", self.shown_decision()),
            self.outlook(),
            ("Chance constraints", percentages(self.chance_constraints)),
        ]

    def shown_decision(self) -> dict[str, float]:
        """The decision as summaries print it: in fewer digits, where a solve shows it as good."""
        solved, values = self._solved, list(self.decision.values())
        is_stopped = self.status in ("time_limit", "interrupted")
        if solved is not None and not is_stopped and np.array_equal(solved.x, values):
            values = solved.rounded(self).tolist()
        return dict(zip(self.decision, values, strict=True))

    def sampling_error(self) -> float:
        """The standard error of the outcomes' mean, or NaN if the scenarios are not samples."""
        q = self.probabilities.to_numpy()
        outcomes, q = self.outcomes.to_numpy()[q > 0], q[q > 0]
        size = self.effective_size or (len(q) if np.allclose(q, q[0]) else math.nan)
        if not np.isfinite(outcomes).all():
            return math.nan
        return spread(outcomes, q) / math.sqrt(size)

    def outlook(self) -> Fact:
        """What to expect, in the digits that the scenarios support."""
        error, count = self.sampling_error(), len(self.outcomes)
        what = "blend of mean and CVaR" if self.risk else "average"
        rows = {f"{what} over {count:,} scenario{'s' * (count > 1)}": rounded(self.nominal, error)}
        if self.is_robust:
            rows[f"{what} in the worst case"] = rounded(self.value, error)
        if self.perturbation is None and count > 1:  # or else the outcomes are of moved samples
            name, ends = ("range", [0, 1]) if count < _FEW else ("9 in 10", [0.05, 0.95])
            used = self.probabilities.to_numpy() > 0
            outcomes, q = self.outcomes.to_numpy()[used], self.probabilities.to_numpy()[used]
            low, high = np.quantile(outcomes, ends, method="inverted_cdf", weights=q)
            rows[f"{name} of the scenarios"] = span(low, high, error)
        return f"What to expect ({better_side(self.sense)} is better)", rows

    def notes(self) -> list[str]:
        notes = self.caveats()
        if len(drivers := self.drivers()[:3]):
            listed = ", ".join(
                f"{label_text(label)} ({percent(row['probability'])} to {percent(row['weight'])})"
                for label, row in drivers.iterrows()
            )
            notes.append(f"The worst case adds the most probability to scenarios {listed}.")
        return [*notes, FITTED]

    def drivers(self) -> pd.DataFrame:
        """The rows of `to_frame` to which the worst case adds probability, the most first."""
        gains = self.weights.to_numpy() - self.probabilities.to_numpy()
        order = np.argsort(-gains, kind="stable")
        return self.to_frame().iloc[order[gains[order] > 1e-12]]

    def caveats(self) -> list[str]:
        """Sentences on what the solve does not promise."""
        notes = [_STATUS_NOTES[self.status]] if self.status in _STATUS_NOTES else []
        if not self.exact and self.status != "safe_bound":
            notes.append("The value is a safe bound: the true worst case may be milder.")
        if self.chance_constraints is not None:
            notes = notes * (self.status != "safe_bound" or not self.approximations)
            notes += fitted_notes(self.chance_constraints, self.approximations)
        notes += self.remarks
        if self.held_still:
            names = first_few(self.held_still, 10)
            notes.append(f"The perturbation leaves this data as given: {names}.")
        return notes

    def diagnostics(self) -> list[Fact]:
        is_rounded = self.shown_decision() != self.decision
        return [
            ("status", self.status),
            ("worst-case value" if self.is_robust else "value", self.value),
            ("nominal value", self.nominal if self.is_robust else None),
            ("bound", self.bound if self.status != "optimal" else None),
            ("gap", float(f"{self.gap:.2g}")),
            ("decision", "rounded above, and checked to be as good" if is_rounded else None),
            ("objective", self.risk),
            ("value at risk", self.value_at_risk),
            ("weighting", self.weighting),
            ("effective samples", self.effective_size),
            ("divergence", self.divergence),
            ("variance penalty", self.variance_penalty),
            ("remainder", self.remainder),
            ("perturbation", self.perturbation),
            ("exact", self.exact if self.perturbation is not None else None),
            ("two-state value", self.two_state_value),
            ("shrinkage bound", self.shrinkage_bound),
        ]

    def to_frame(self) -> pd.DataFrame:
        """A row for each scenario."""
        return pd.DataFrame(
            {"probability": self.probabilities, "weight": self.weights, "outcome": self.outcomes}
        )


def sense_name(sense: int) -> str:
    return "minimise" if sense > 0 else "maximise"


def better_side(sense: str) -> str:
    return "lower" if sense == "minimise" else "higher"


def solved_model(found: SolvedModel | None) -> SolvedModel:
    if found is None:
        raise UnsupportedError(
            "This result does not hold its model, which a pickle leaves out. For the recourse, "
            "call dro.evaluate(model, decision=solution).by_scenario(...). For duals, call "
            "dro.solve(model, ..., start=solution)."
        )
    return found


def solution_of(problem: Problem, optimum: Optimum, divergence: Divergence | None) -> Solution:
    sense, probabilities, losses = problem.sense, problem.probabilities, optimum.losses
    mean = float(probabilities @ losses)
    weights, penalty, remainder, value_at_risk = optimum.weights, None, None, None
    if (risk := problem.risk) is not None:
        mean = float(probabilities @ risk.scores(losses, probabilities))
        if np.isfinite(losses).all():
            threshold, weights, _ = risk.under(divergence).saddle(losses, probabilities)
            value_at_risk = sense * threshold + 0.0
    elif divergence is not None and divergence.smooth and math.isfinite(divergence.r):
        size = math.sqrt(divergence.r) * spread(losses, probabilities)
        penalty, remainder = sense * size, sense * (optimum.value - mean - size)

    def series(values: Any, name: str) -> pd.Series:
        return pd.Series(values, index=problem.labels, name=name)

    return Solution(
        value=sense * optimum.value + 0.0,
        bound=sense * optimum.bound + 0.0,
        gap=optimum.gap,
        status=optimum.status,
        nominal=sense * mean + 0.0,
        decision=Decision(problem.decisions, (optimum.x + 0.0).tolist()),
        outcomes=series(sense * losses + 0.0, "outcome"),
        weights=series(weights, "weight"),
        probabilities=series(probabilities, "probability"),
        sense=sense_name(sense),
        method=optimum.method,
        divergence=divergence,
        variance_penalty=penalty,
        remainder=remainder,
        risk=risk,
        value_at_risk=value_at_risk,
        **fitted_fields(problem, optimum),
    )
