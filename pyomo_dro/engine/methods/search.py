"""The loop that every method runs, and the incumbent and bound that it improves.

A relaxation gives a lower bound and a trial point. Evaluating that point gives an upper bound, and
cuts that tighten the relaxation (Benders, 1962; Kelley, 1960). The loop ends when the bounds meet.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import LEAST_SCALE, Status, gap_scale
from pyomo_dro.sets.ball import Extreme, RiskMeasure

Trial = TypeVar("Trial")

_PROGRESS = 0.01  # a method that cannot close this share of the gap in `patience` rounds is stalled
_PATIENCE_WITHOUT_GAP = 10  # times as many rounds, while there is no bound or no decision
_ROUNDING = 1e-13  # relative error of a weighted sum of losses


class Infeasible(Exception):
    """`suspects` are scenarios that are enough to cause it; None if they are not known."""

    def __init__(self, suspects: Ints | None = None) -> None:
        self.suspects = suspects


class Unbounded(Exception):
    pass


@dataclass(frozen=True)
class Task:
    """Minimise the `risk` of the losses, or else their mean, subject to the scenarios `among`."""

    risk: RiskMeasure | None
    probabilities: Floats
    among: Bools

    def weigh(self, losses: Floats) -> Extreme:
        """The worst case, for losses that are finite in the scenarios that count."""
        losses = losses if self.among.all() else np.where(self.among, losses, 0.0)
        if self.risk is None:
            return Extreme(float(self.probabilities @ losses), self.probabilities)
        return self.risk.worst(losses, self.probabilities)

    def is_feasible(self, losses: Floats) -> bool:
        return bool(losses.max(where=self.among, initial=0.0) < math.inf)

    def candidate(self, x: Floats, losses: Floats) -> Candidate | None:
        """None unless the decision is feasible."""
        return Candidate(x, losses, self.weigh(losses)) if self.is_feasible(losses) else None


@dataclass(frozen=True)
class Candidate:
    """A feasible decision."""

    x: Floats
    losses: Floats
    worst: Extreme
    terms: Floats | None = None
    point: Floats | None = None  # every column, if the recourse is not each scenario's own best
    evaluation: Any = None  # the oracle's, if one was asked

    @property
    def value(self) -> float:
        return self.worst.value


@dataclass
class Search:
    """The best decision so far, and the bound. Methods may take turns at one search."""

    task: Task
    control: Control
    unit: float = 1.0  # the size of a typical loss, which sets the tolerance at an optimum of 0
    constant: float = 0.0  # the part of the loss that no variable affects
    cutoff: float = math.inf  # a bound this high makes the search pointless
    best: Candidate | None = None
    bound: float = -math.inf
    stopped: Status | None = None
    multipliers: Floats = field(default_factory=lambda: np.empty(0))  # for each side, if known
    scale: float = 1.0  # what the gap is relative to
    seconds_to_beat: float = math.inf  # of processor time, in which another method would finish
    _spread: float = 0.0

    def inner(self, tol: float, share: float = 1.0, cutoff: float = math.inf) -> Search:
        """A search that serves this one, such as that of a relaxation."""
        return Search(self.task, self.control.inner(tol, share), self.unit, self.constant, cutoff)

    @property
    def value(self) -> float:
        return math.inf if self.best is None else self.best.value

    def offer(self, candidate: Candidate) -> bool:
        """Keep the candidate if it is the best so far. A tie goes to the later one."""
        if not candidate.value <= self.value + self.rounding:
            return False
        self.keep(candidate)
        return True

    def keep(self, candidate: Candidate) -> None:
        value, losses, weights = candidate.value, candidate.losses, candidate.worst.weights
        self.best = candidate
        self.scale = gap_scale(value, losses, weights, self.unit, self.constant)
        if self._spread < self.scale:
            self._spread = max(self._spread, float(np.ptp(losses[self.task.probabilities > 0])))

    def raise_bound(self, bound: float) -> None:
        if bound == math.inf and self.best is None:
            raise Infeasible
        self.bound = max(self.bound, min(bound, self.value))

    @property
    def rounding(self) -> float:
        return _ROUNDING * (self.scale + abs(self.constant))

    @property
    def gap(self) -> float:
        difference = self.value - self.bound
        return 0.0 if difference <= 0 else difference / self.scale if self.scale else math.inf

    @property
    def allowance(self) -> float:
        """How far the value may be from the bound.

        A cost that every decision bears, such as that of a fixed demand, must not loosen the
        answer. So a few times the losses' spread counts as the scale where it is smaller.
        """
        scale = self.scale
        if self._spread:
            scale = min(scale, max(3 * self._spread, LEAST_SCALE * scale))
        return self.control.tol * scale

    @property
    def is_closed(self) -> bool:
        return self.value - self.bound <= self.allowance

    @property
    def is_done(self) -> bool:
        return self.is_closed or self.bound >= self.cutoff or self.stopped is not None

    @property
    def status(self) -> Status:
        return "optimal" if self.gap <= self.control.tol else self.stopped or "stalled"

    @contextmanager
    def stoppable(self) -> Iterator[None]:
        """The deadline and Ctrl-C end the block, and the search keeps what it has."""
        with self.control.stoppable() as stop:
            yield
        self.stopped = self.stopped or stop.reason

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """For a last step. It may run a moment past a stop, and is dropped if it needs more."""
        control = self.control
        self.control = replace(control.with_grace(), report=None)
        try:
            with self.control.stoppable():
                yield
        finally:
            self.control = control


class _Pace:
    """Measures the gap's rate of fall, over spells that are each as long as the time to beat."""

    def __init__(self, search: Search) -> None:
        self.search, self.since, self.gap = search, time.process_time(), math.inf

    def is_too_slow(self) -> bool:
        """Whether, at the last spell's rate, the gap would still be open after two more."""
        search, now = self.search, time.process_time()
        gap = search.value - search.bound
        if now - self.since < search.seconds_to_beat:
            if self.gap == math.inf:
                self.gap = gap
            return False
        fall, self.since, self.gap = gap / self.gap, now, gap
        if is_slow := not gap * fall**2 <= search.allowance:
            logger.info("the gap is %.1e, and falls too slowly", search.gap)
        return is_slow


def close_gap(
    search: Search,
    trials: Iterable[Trial],
    evaluate: Callable[[Search, Trial], object],
    *,
    patience: float = math.inf,
    rounds: float = math.inf,
    name: str = "",
) -> None:
    """Evaluate trial points until the search is done, they run out, or they stop helping.

    Producing the next of `trials` solves the relaxation, and raises the search's bound.
    `evaluate` offers the search a candidate, and adds cuts to the relaxation.
    """
    idle, reference, pace = 0.0, math.inf, _Pace(search)
    for number, trial in enumerate(trials, start=1):
        if search.is_done:
            break
        evaluate(search, trial)
        _report(search, name, number)
        gap = search.value - search.bound
        if gap < (1 - _PROGRESS) * reference:
            idle, reference = 0.0, gap
        else:
            idle += 1 if gap < math.inf else 1 / _PATIENCE_WITHOUT_GAP
        if search.is_done or number >= rounds or idle >= patience or pace.is_too_slow():
            break
    if search.control.report is not None:
        search.control.report(search.gap)


def _report(search: Search, name: str, number: int) -> None:
    if name:
        logger.debug("%s, round %d: gap %.2e", name, number, search.gap)
    if search.control.report is not None:
        search.control.report(search.gap)
