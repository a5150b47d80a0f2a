"""Benders decomposition, the L-shaped method of Van Slyke and Wets (1969), under a risk measure.

The worst case F(x) = max over p in the ball of sum_i p_i loss_i(x) is convex. With the worst
weights p at x0 and each scenario's subgradient g_i,

    F(x) >= F(x0) + (sum_i p_i g_i) (x - x0),

so the master stays linear under every divergence. A limit on an expectation is cut in the same way.
An `Aggregation` adds finer cuts, and a stabiliser chooses where to evaluate next.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import Termination
from pyomo_dro.engine.methods.aggregation import Aggregation
from pyomo_dro.engine.methods.master import FEASIBILITY, OPTIMALITY, Master
from pyomo_dro.engine.methods.search import Candidate, Search, Task, close_gap
from pyomo_dro.engine.oracles.oracle import Evaluation
from pyomo_dro.engine.oracles.outputs import Oracles
from pyomo_dro.engine.oracles.terms import CostOverflow
from pyomo_dro.errors import SolverError
from pyomo_dro.matrices import Rows
from pyomo_dro.sets.ball import Extreme

# A cut that falls by this many values on the way to the incumbent is lost in the master's rounding.
# A square root's does near zero, so the trial moves back towards the incumbent.
_TOO_STEEP, _STEP_BACK = 1e4, 0.8
_REFUTED = 1e-4  # of the value: a bound this far above a decision is more than tolerance
_NO_SLOPE = 1e-10  # Newton's last steps leave such slopes, on which HiGHS can break down
_UNIT_RANGE = 100.0  # t keeps its unit while the losses are within this factor of it
_MOST_TIGHTENINGS = 300  # of one master solve; rounding could make them go on for ever


class Visit(NamedTuple):
    """What the latest trial gave."""

    x: Floats
    gradient: Floats | None  # of the worst case; None if a scenario is infeasible
    found: Candidate | None


Stabiliser = Callable[["Benders", Search, Floats], Iterator[Floats]]  # trials, from a start


class Benders:
    def __init__(self, oracles: Oracles, task: Task, master: Master | None = None) -> None:
        self.oracles, self.program = oracles, oracles.program
        program = self.program
        induced, suspects = oracles.convex.static_rows(task.among)
        self.suspects: list[int] = suspects.tolist()  # the scenarios behind feasibility cuts
        self.rows = Rows.stack([program.rows.without_constant(program.dimension), *induced])
        if master is None:
            master = Master.in_highs(program.dimension, self.rows, program.bounds, program.integer)
        else:
            master.reset()
            master.add_rows(Rows.stack([Rows.none(), *induced]))
        self.master, self.aggregation = master, Aggregation()
        self.latest = Visit(np.empty(0), None, None)
        self.watch: Callable[[Search], None] = lambda search: None  # called after each round

    def with_oracles(self, oracles: Oracles) -> Benders:
        """On the same master, for oracles that never overrate the loss."""
        other = copy.copy(self)
        other.oracles, other.aggregation = oracles, Aggregation()
        return other

    def descend(
        self,
        search: Search,
        stabiliser: Stabiliser,
        start: Floats,
        *,
        patience: float | None = None,
        rounds: float = math.inf,
        name: str = "",
    ) -> None:
        """Minimise within the master's present bounds, with every decision continuous."""
        # A bundle needs about a cut for each dimension before its bound can move.
        patience = patience or 30 + self.program.dimension
        trials = stabiliser(self, search, start)
        close_gap(search, trials, self.visit, patience=patience, rounds=rounds, name=name)

    def solve_master(
        self, search: Search, cut_off: Callable[[Search], bool] = lambda search: False
    ) -> Termination:
        """Without raising the bound, which is for `relax` to do.

        `cut_off` may add cuts of its own against the master's optimum, and says whether it did.
        """
        ending = self.master.solve(search.control)
        for _ in range(_MOST_TIGHTENINGS):
            if ending is not Termination.OPTIMAL:
                break
            if not (self.aggregation.tighten(search) or cut_off(search)):
                break
            ending = self.master.solve(search.control)
        return ending

    def relax(self, search: Search) -> Floats | None:
        """Raise the bound, and return the master's optimum unless it is unbounded."""
        ending = self.solve_master(search)
        if ending is Termination.INFEASIBLE:
            search.raise_bound(math.inf)
        elif ending is Termination.OPTIMAL:
            excess = self.master.value - search.value
            if not self.program.is_linear and excess > _REFUTED * max(search.scale, search.unit):
                raise SolverError("Rounding has spoilt a cut. Rescale the model, or pass solver=.")
            search.raise_bound(self.master.value)
        self.watch(search)
        return self.master.decision if ending is Termination.OPTIMAL else None

    def visit(self, search: Search, x: Floats) -> None:
        """Evaluate x, add its cuts, and offer it to the search."""
        task, master = search.task, self.master
        try:
            evaluation = self.oracles.convex.evaluate(x, search.control)
        except CostOverflow:
            if search.best is None or np.allclose(x, search.best.x):
                raise
            return self.visit(search, _step_back(x, search.best))
        if not task.is_feasible(evaluation.losses):
            for cut in evaluation.feasibility_cuts(task.among, search.control):
                master.add_cut(cut.slopes, cut.limit, FEASIBILITY)
                self.suspects.append(cut.scenario)
            self.latest = Visit(x, None, None)
            self.aggregation.add_cuts(search, evaluation, None)
            return
        worst, gradient = task.weigh(evaluation.losses), None
        if self.aggregation.keeps_single_cut:
            gradient = evaluation.gradient(worst.weights)
            if not self.program.is_linear:
                if (nearer := self._less_steep(search, x, gradient)) is not None:
                    return self.visit(search, nearer)
                self._fit_unit(search, evaluation.losses, worst, gradient)
                gradient = np.where(np.abs(gradient) < _NO_SLOPE * master.unit, 0.0, gradient)
            if self.program.is_linear or not (master.has_objective and master.is_steep(gradient)):
                master.add_cut(gradient, float(gradient @ x) - worst.value, OPTIMALITY)
        terms = self._cut_expectations(search, evaluation)
        found = None
        if terms is not None:
            found = Candidate(x, evaluation.losses, worst, terms, evaluation=evaluation)
            search.offer(found)
        self.latest = Visit(x, gradient, found)
        self.aggregation.add_cuts(search, evaluation, found)

    def _cut_expectations(self, search: Search, evaluation: Evaluation) -> Floats | None:
        """Returns the expectations' terms if all their limits are met."""
        x, is_met = evaluation.x, True
        terms = np.zeros((len(self.program.expectations.lower), self.program.size))
        for number, (side, oracle) in enumerate(self.oracles.sides):
            term = oracle.evaluate(x, search.control)
            worst = search.task.weigh(term.losses)
            gradient = term.gradient(worst.weights)
            self.master.add_cut(gradient, float(gradient @ x) - worst.value + side.limit, number)
            is_met &= side.is_met_by(worst.value)
            terms[side.expectation] = side.sign * term.losses
        return terms if is_met else None

    def _less_steep(self, search: Search, x: Floats, gradient: Floats) -> Floats | None:
        if search.best is None:
            return None
        with np.errstate(over="ignore"):
            fall = np.abs(gradient) @ np.abs(x - search.best.x)
        is_steep = fall > _TOO_STEEP * max(search.scale, self.master.unit)
        return _step_back(x, search.best) if is_steep else None

    def _fit_unit(self, search: Search, losses: Floats, worst: Extreme, gradient: Floats) -> None:
        """Scaling cannot see into a smooth loss, so t takes its unit from the best value so far."""
        master = self.master
        size = float(
            worst.weights @ np.abs(np.where(worst.weights > 0, losses - search.constant, 0))
        )
        if not master.has_objective:
            size = size or min(np.abs(gradient).max(initial=0.0), 1.0) or 1.0
            search.unit, master.unit = min(size, 1.0), size
        elif worst.value < search.value:
            size = max(size, search.unit / _UNIT_RANGE)
            if not 1 / _UNIT_RANGE < size / master.unit < _UNIT_RANGE:
                master.change_unit(size)
                search.bound = -math.inf  # it was only as precise as the old unit


def _step_back(x: Floats, incumbent: Candidate) -> Floats:
    return incumbent.x + _STEP_BACK * (x - incumbent.x)
