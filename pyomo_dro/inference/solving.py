"""The one way in which inference solves: under the caller's `Control`, and never unfinished."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, NoReturn

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import Optimizer, Optimum, ScenarioValues
from pyomo_dro.errors import SolverError, TimeLimitError
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.answers.resolve import resolve
from pyomo_dro.solvers.call import SolverChoice
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.solvers.solution import Solution

DEFAULT_TOL = 1e-6


class Point(NamedTuple):
    status: str
    value: float = math.nan  # the worst-case loss
    gap: float = math.nan
    x: Floats | None = None
    losses: Floats | None = None  # in the samples as they are, where the solve yields them


class StalledError(SolverError):
    """A solve stopped short of the gap that its caller needs."""


@dataclass
class ProblemSolver:
    """Compiles a problem once. It raises where an `Optimizer` would return its best so far."""

    problem: Problem
    choice: SolverChoice
    control: Control
    first: Optimum | None = field(default=None, init=False)  # finished or not

    def on(self, problem: Problem) -> ProblemSolver:
        return replace(self, problem=problem)

    @cached_property
    def optimizer(self) -> Optimizer:
        check_time(self.control)
        return optimizer_for(self.problem, self.choice)

    def minimise(
        self,
        ball: Divergence | None,
        weights: Floats,
        tol: float,
        stall_gap: float = 0.0,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        """A solve that stalls short of `tol` still serves if its gap is within `stall_gap`."""
        check_time(self.control)
        control = self.control.inner(tol)
        found = self.optimizer.minimise(ball, weights, control, start=start, among=among)
        self.first = self.first or found
        self._check_finished(found, max(tol, stall_gap))
        return found

    def decide(
        self,
        divergence: Divergence | None,
        perturbation: Perturbation | None,
        tol: float,
        stall_gap: float = 0.0,
        start: Floats | None = None,
    ) -> Point:
        """As `minimise`, under sets that it sizes. The model keeps its values."""
        problem = self.problem
        ball = divergence and divergence.sized(problem.sample_size)
        if perturbation is None:
            found = self.minimise(ball, problem.probabilities, tol, stall_gap, start)
            return Point(found.status, found.value, found.gap, found.x, found.losses)
        check_time(self.control)
        solved = resolve(problem, ball, perturbation, self.choice, self.control.inner(tol))
        self._check_finished(solved, max(tol, stall_gap))
        x = np.array([solved.decision[v.name] for v in problem.decisions], dtype=float)
        return Point(solved.status, problem.sense * solved.value, solved.gap, x)

    def evaluate(self, x: Floats, multipliers: Floats | None = None) -> ScenarioValues:
        check_time(self.control)
        return self.optimizer.evaluate(x, self.control.inner(DEFAULT_TOL), multipliers)

    def _check_finished(self, found: Optimum | Solution, largest_gap: float) -> None:
        if found.status in ("time_limit", "interrupted"):
            stop(self.control)
        if found.status == "stalled" and not (gap := found.gap) <= largest_gap:
            reached = f"at a relative gap of {gap:.2g}" if math.isfinite(gap) else "with no bound"
            raise StalledError(
                f"A solve stalled {reached}, where {largest_gap:.2g} is needed, so the result "
                "would rest on a decision that may not be the best. Rescale the model, or pass "
                "another solver in solver=. A call that takes tol= also accepts a larger one."
            )


def check_time(control: Control) -> None:
    if not control.seconds_left:
        stop(control)


def stop(control: Control) -> NoReturn:
    """As `Control.stop`, for a result that needs more than a feasible decision."""
    if control.interrupted.is_set():
        control.stop()
    raise TimeLimitError("The time ran out before the result was complete. Raise time_limit.")
