"""What the methods share: the question, the answer, and when to stop."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.engine.optimizer import Effort, Status, gap_scale
from pyomo_dro.engine.program import Box
from pyomo_dro.sets.ball import Divergence, Extreme

EXPECTATION_TOLERANCE = 1e-8


class Infeasible(Exception):
    """`suspects` are scenarios that are enough to cause it; None if they are not known."""

    def __init__(self, suspects: Ints | None = None) -> None:
        self.suspects = suspects


class Unbounded(Exception):
    pass


class OutOfScale(Exception):
    """A smooth loss has led to this decision, so far out that the master takes slopes for zero."""

    def __init__(self, x: Floats) -> None:
        self.x = x


class Side(NamedTuple):
    """sign * E[term of the expectation] <= limit."""

    expectation: int
    sign: int
    limit: float

    def is_met_by(self, value: float) -> bool:
        return value <= self.limit + EXPECTATION_TOLERANCE + 1e-12 * abs(self.limit)


def sides_of(expectations: Box) -> list[Side]:
    return [
        Side(k, sign, sign * limit)
        for k, limits in enumerate(zip(*expectations, strict=True))
        for sign, limit in zip((-1, 1), limits, strict=True)
        if math.isfinite(limit)
    ]


@dataclass
class Question:
    divergence: Divergence | None
    probabilities: Floats
    among: Bools
    effort: Effort
    start: Floats | None = None

    def weigh(self, losses: Floats) -> Extreme:
        """The worst case, for losses that are finite wherever they have weight."""
        if self.divergence is None:
            return Extreme(float(self.probabilities @ losses), self.probabilities)
        return self.divergence.worst(losses, self.probabilities)


@dataclass
class Candidate:
    x: Floats
    losses: Floats
    worst: Extreme
    terms: Floats | None = None
    point: Floats | None = None  # of the extensive form; None: each scenario's own best recourse

    @property
    def value(self) -> float:
        return self.worst.value


@dataclass
class Search:
    """The best decision so far, and the bound. The program is scaled, so its unit is about 1."""

    question: Question
    best: Candidate | None = None
    bound: float = -math.inf
    unit: float = 1.0
    looseness: float = 1.0  # a factor on the tolerance, for a search that serves another
    method: str = ""
    stopped: Status = "stalled"  # why, if the gap is still open at the end
    multipliers: Floats = field(default_factory=lambda: np.empty(0))  # for each side
    scale: float = 1.0
    _spread: float = 0.0

    @property
    def value(self) -> float:
        return math.inf if self.best is None else self.best.value

    def offer(self, candidate: Candidate, slack: float = 0.0) -> bool:
        """Keep the candidate if it is the best so far, or within `slack` of that."""
        if not candidate.value < self.value + slack:
            return False
        losses, weights = candidate.losses, candidate.worst.weights
        self.best = candidate
        self.scale = gap_scale(candidate.value, losses, weights, self.unit)
        if self._spread < self.scale:
            self._spread = max(self._spread, float(np.ptp(losses[self.question.probabilities > 0])))
        return True

    @property
    def rounding(self) -> float:
        return 1e-13 * self.scale

    @property
    def gap(self) -> float:
        return max(self.value - self.bound, 0.0) / self.scale

    @property
    def allowance(self) -> float:
        """A constant in the objective must not loosen the answer, so the spread counts too."""
        scale = self.scale
        if self._spread:
            scale = min(scale, max(3 * self._spread, 1e-6 * scale))
        return self.looseness * self.question.effort.tol * scale

    @property
    def is_closed(self) -> bool:
        return self.value - self.bound <= self.allowance

    def report(self) -> None:
        if self.question.effort.report is not None:
            self.question.effort.report(self.gap)
