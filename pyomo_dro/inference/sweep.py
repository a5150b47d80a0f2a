"""Robust decisions over a range of sizes of one set."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DROError, InfeasibleError, OptionError, UnboundedError
from pyomo_dro.inference.arguments import one_or_more
from pyomo_dro.inference.fitting import is_costly
from pyomo_dro.inference.means.bounds import sampling_error
from pyomo_dro.inference.solving import DEFAULT_TOL, Point, ProblemSolver
from pyomo_dro.options import number_within
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.divergences import ChiSquare, CVaR, checked_divergence
from pyomo_dro.sets.perturbations import Perturbation, checked_perturbation
from pyomo_dro.solvers.solve import applied_sets

# From MANY samples on, or in a costly problem, the last digits take most of the time and lie far
# inside the noise. The default tolerance is then NOISE_SHARE of a standard error, COARSE at most.
MANY = 2000
NOISE_SHARE = 0.05
COARSE = 1e-4


class SizeGrid(NamedTuple):
    """The default sizes. A divergence without a size ranges up to `widest_rho`, or rho = n."""

    points: int
    widest_rho: float


@dataclass(frozen=True)
class Sweep:
    """The sets of a robust solve, one of which takes each of `sizes` in turn."""

    divergence: Divergence | None
    perturbation: Perturbation | None
    varied: str  # "divergence" or "perturbation"
    sizes: list[float]

    @property
    def name(self) -> str:
        """The varied set and its size, as in "KL radius"."""
        if self.varied == "perturbation":
            return f"{type(self.perturbation).__name__} size"
        size = "tail" if isinstance(self.divergence, CVaR) else "radius"
        return f"{type(self.divergence).__name__} {size}"

    def sets_at(self, size: float) -> tuple[Any, Any]:
        sets: dict[str, Any] = {"divergence": self.divergence, "perturbation": self.perturbation}
        sets[self.varied] = sets[self.varied].resized(size)
        return sets["divergence"], sets["perturbation"]

    def solve(
        self, solver: ProblemSolver, tol: float | None, stall_gap: float = 0.0
    ) -> Iterator[Point]:
        """A point for each size. Without a perturbation, each solve starts from the last."""
        problem, gap, start = solver.problem, solver.control.tol, None
        for size in self.sizes:
            try:
                point = solver.decide(*self.sets_at(size), gap, stall_gap, start)
                if tol is None and start is None and point.losses is not None:
                    gap = _tolerance_for(problem, point.value, point.losses)
                start = point.x
                yield point
            except (InfeasibleError, UnboundedError) as error:
                yield Point("infeasible" if isinstance(error, InfeasibleError) else "unbounded")


def unsolvable(status: str) -> DROError:
    error = InfeasibleError if status == "infeasible" else UnboundedError
    return error(f"No size has a decision: the model is {status}. dro.solve names the cause.")


def _tolerance_for(problem: Problem, value: float, losses: Floats) -> float:
    is_cheap = problem.size < MANY and not is_costly(problem)
    if is_cheap or problem.sample_size is None or value == 0:
        return DEFAULT_TOL
    noise = sampling_error(problem, losses) / abs(value)
    return min(max(NOISE_SHARE * noise, DEFAULT_TOL), COARSE)


def plan_sweep(
    model: Model,
    problem: Problem,
    divergence: Divergence | None,
    perturbation: Perturbation | None,
    sizes: Sequence[float] | Floats | None,
    vary: str | None,
    grid: SizeGrid,
) -> Sweep:
    """Check the arguments that `frontier` and `tune` share, and fill in their defaults."""
    divergence, perturbation = applied_sets(model, divergence, perturbation)
    if divergence is None and perturbation is None:
        divergence = ChiSquare()
    sets = {
        "divergence": None if divergence is None else checked_divergence(divergence),
        "perturbation": None if perturbation is None else checked_perturbation(perturbation),
    }
    vary = vary or ("divergence" if perturbation is None else "perturbation")
    if sets.get(vary) is None:
        raise OptionError(
            f"vary is {vary!r}. It must be 'divergence' or 'perturbation', with that set given."
        )
    if sizes is None:
        sizes = _default_sizes(sets[vary], problem, grid)
    checked = {number_within(s, "Each of sizes", 0, math.inf) for s in one_or_more(sizes, "sizes")}
    # From the least robust to the most.
    ordered = sorted(checked, reverse=isinstance(sets[vary], CVaR))
    sweep = Sweep(divergence, perturbation, vary, ordered)
    sweep.sets_at(max(ordered))  # refuses a size that the set cannot have
    return sweep


def _default_sizes(varied: Any, problem: Problem, grid: SizeGrid) -> Floats:
    """From no robustness to about twice the given size, or over all that is usually useful."""
    points = grid.points
    if isinstance(varied, CVaR):
        return np.geomspace(1, max(varied.tail / 2, 0.5 / problem.size), points)
    if isinstance(varied, Perturbation):
        if not varied.size:
            raise OptionError(
                f"{varied!r} has no size to range around. Give it one, or pass sizes=[...]."
            )
        return np.linspace(0, 2 * varied.size, points)
    if not varied.smooth:
        return np.linspace(0, min(2 * varied.radius or 0.5, 1), points)
    if varied.has_size and 0 < (radius := varied.sized(problem.sample_size).radius) < math.inf:
        return radius * np.linspace(0, 2, points) ** 2  # the value rises like the square root
    n = max(problem.sample_size or 0, 25)
    rhos = np.geomspace(0.25, min(grid.widest_rho, n), points - 1)
    return varied.with_rho(1).sized(n).radius * np.concatenate([[0.0], rhos])
