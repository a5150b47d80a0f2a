"""A decision in fewer digits, for people, where a solve shows that it is as good.

The rounded decision is held fixed, and the problem is solved again with the same sets. That checks
every kind of constraint at once, and gives the objective in each scenario for a paired comparison.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control
from pyomo_dro.errors import DROError
from pyomo_dro.expressions.relations import excesses
from pyomo_dro.scenarios.first_stage_bounds import (
    decision_bounds,
    decision_by_id,
)
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.mean_bounds import spread
from pyomo_dro.solvers.answers.resolve import resolve
from pyomo_dro.solvers.solution import Solution

if TYPE_CHECKING:
    from pyomo_dro.solvers.answers.solved import SolvedModel

DIGITS = (3, 4, 5)  # significant ones, in the order tried; a summary has six without any check
SECONDS = 2.0  # that printing may spend on all the checks
LARGEST = 100_000  # variables over all scenarios; compiling more would itself take a second or so
TOL = 1e-6  # the default relative gap of a solve
MOST_LOST = 1e-3  # of the value, however noisy: a few scenarios may be exact and not samples
_ZERO = 1e-7  # what a solver leaves in a value that should be 0, relative to the largest
_SLACK = 1e-12  # in a first-stage row or a sum of probabilities, for floating point alone


def rounded_decision(solved: SolvedModel, solution: Solution) -> Floats:
    """The first of the roundings that is as good as `solved.x`, or else `solved.x` itself."""
    problem, x = solved.problem, solved.x
    size = len(x) + sum(len(t.members) * max(len(t.variables), 1) for t in problem.templates)
    # A solver object keeps state of its own, which printing must not change.
    if size > LARGEST or not isinstance(solved.solver, str | None) or not np.isfinite(x).all():
        return x
    control = Control.within(SECONDS, TOL)
    lower, upper, integer = decision_bounds(problem)
    cleaned = np.where(np.abs(x) < _ZERO * np.abs(x).max(initial=0), 0.0, x)
    tried = [np.where(integer, x, [float(f"{v:.{n}g}") for v in cleaned]) for n in DIGITS]
    for candidate in map(np.array, dict.fromkeys(map(tuple, np.clip(tried, lower, upper)))):
        if np.allclose(candidate, x, rtol=1e-9, atol=0):
            break
        point = decision_by_id(problem, candidate)
        if any(excess > 0 for row in problem.rows for excess in excesses(row.expr, _SLACK, point)):
            continue
        try:
            sets = solved.divergence, solved.perturbation
            found = resolve(problem.held_at(candidate), *sets, solved.solver, control)
            if _is_as_good(found, solution, problem):
                return candidate
        except DROError:  # infeasible, or out of time
            if not control.seconds_left:
                break
    return x


def _is_as_good(found: Solution, best: Solution, problem: Problem) -> bool:
    """It loses no more than the tolerance, or one standard error of the paired differences."""
    if found.status in ("time_limit", "interrupted") or not math.isfinite(found.value):
        return False
    if (
        found.met is not None
        and (problem.probabilities @ (1.0 * found.met - best.met) < -_SLACK).any()
    ):
        return False
    noise, q = 0.0, problem.probabilities
    differences = found.outcomes.to_numpy()[q > 0] - best.outcomes.to_numpy()[q > 0]
    if problem.sample_size and np.isfinite(differences).all():
        noise = spread(differences, q[q > 0]) / math.sqrt(problem.sample_size)
    scale = abs(best.value)
    lost = problem.sense * (found.value - best.value)
    return lost <= max(TOL * scale, min(noise, MOST_LOST * scale))
