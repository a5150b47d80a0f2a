"""What every solution method offers. Everything here minimises: a loss is sense x objective."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control
from pyomo_dro.sets.ball import RiskMeasure

LEAST_SCALE = 1e-6  # of the value: a tolerance on anything smaller would be lost in its rounding

Status: TypeAlias = Literal[
    "optimal", "locally_optimal", "safe_bound", "time_limit", "interrupted", "stalled"
]


@dataclass(frozen=True)
class ScenarioValues:
    """A decision in every scenario. Where it has no feasible recourse, the loss is infinite."""

    losses: Floats  # the whole objective, first stage included
    terms: Floats  # expectations x scenarios: first + term, as each constraint is written


@dataclass(frozen=True)
class Optimum:
    x: Floats  # in the order of `Problem.decisions`
    value: float  # weights @ losses
    bound: float  # proven; -inf if there is none
    gap: float
    status: Status
    losses: Floats
    weights: Floats
    terms: Floats
    # For each expectation, without a divergence: the optimum also minimises
    # weights @ (losses + multipliers @ terms). Positive at an upper side, negative at a lower.
    multipliers: Floats = field(default_factory=lambda: np.empty(0))
    method: str = ""
    point: Floats | None = None  # for `recourse`, where that is not each scenario's own best
    constant: float = 0.0  # the part of the loss that no variable affects, which sets no tolerance

    @staticmethod
    def at(x: Floats, q: Floats) -> Optimum:
        """A stand-in for `Optimizer.recourse`, in which only the decision means anything."""
        return Optimum(x, math.nan, math.nan, math.nan, "optimal", q, q, q)


class Optimizer(Protocol):
    """A compiled problem. It keeps what it learns, so later calls are faster than the first."""

    def minimise(
        self,
        risk: RiskMeasure | None,
        probabilities: Floats,
        control: Control,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        """Minimise the worst case around `probabilities`, or with no `risk` their average.

        A divergence is already sized. A scenario of probability zero keeps its constraints,
        unless `among` leaves it out; `losses` still covers every scenario. Raises
        `InfeasibleError`, `UnboundedError`, `SolverError` or `TimeLimitError`.
        """

    def evaluate(
        self, x: Floats, control: Control, multipliers: Floats | None = None
    ) -> ScenarioValues:
        """Each scenario alone, with the recourse that minimises loss + multipliers @ terms."""

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        """The recourse behind an optimum of its own: members x variables, for each template."""


def gap_scale(
    value: float, losses: Floats, weights: Floats, unit: float = 0.0, constant: float = 0.0
) -> float:
    """|value|, less its `constant` if that is smaller.

    A scale that is nearly zero gives way to one from the losses, or the objective's natural unit.
    """
    typical = float(weights @ np.abs(np.where(weights > 0, losses, 0.0)))
    scale = max(abs(value), 1e-3 * typical, 1e-4 * unit)
    if not constant:
        return scale
    varying = gap_scale(value - constant, losses - constant, weights, unit)
    return min(scale, max(varying, LEAST_SCALE * scale))


def relative_gap(value: float, bound: float, like: Optimum) -> float:
    """On the scale of an optimum of the same problem."""
    if value <= bound:
        return 0.0
    scale = gap_scale(value, like.losses, like.weights, constant=like.constant)
    return (value - bound) / scale if scale > 0 else math.inf
