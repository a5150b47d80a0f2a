"""Cutting planes on the decision alone. Each pass evaluates all scenarios, and adds one cut.

The master's optimum gives the bound, but is a poor point to try next. That is a Newton step while
those work, and otherwise the point nearest to the best one where the cuts promise a lower level.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.component import OutOfTime
from pyomo_dro.engine.highs import Outcome
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.master import FEASIBILITY, OBJECTIVE, Master
from pyomo_dro.engine.memory import Memory
from pyomo_dro.engine.polyhedron import MOST_ENTRIES, Polyhedron
from pyomo_dro.engine.program import Box, Program, Rows
from pyomo_dro.engine.search import Candidate, Infeasible, Search, Side, Unbounded

_FAR = 1e6  # in a scaled program, a decision this far out may be running away
P = eval(os.environ.get("P", "{}"))


@dataclass
class Oracles:
    """What the method evaluates. It lasts from one question to the next."""

    objective: Losses  # with integer recourse relaxed
    sides: list[tuple[Side, Losses]]
    exact: Losses | None = None  # with integer recourse
    memory: Memory | None = None


class CuttingPlanes:
    def __init__(
        self, program: Program, oracles: Oracles, search: Search, has_ray: Callable[[], bool]
    ) -> None:
        self.program, self.oracles, self.search, self.has_ray = program, oracles, search, has_ray
        self.question, self.effort = search.question, search.question.effort
        induced, suspects = oracles.objective.static_rows(self.question.among)
        self.suspects = suspects.tolist()
        self.rows = Rows.stack([program.rows.without_constant(program.dimension), *induced])
        self.master = Master(self.rows, program.bounds)
        self.differentiable, self.costly = oracles.objective.traits()
        self.gradient = np.zeros(program.dimension)  # at the latest exact pass

    def run(self) -> None:
        search, program = self.search, self.program
        if not (program.integer.any() or self.oracles.exact):
            self._descend(search, program.bounds, self.question.start)
            if self.oracles.sides and self._solve_master() is Outcome.OPTIMAL:
                search.multipliers = self.master.multipliers(len(self.oracles.sides))
            return
        relaxed = Search(self.question, looseness=100)
        try:
            self._descend(relaxed, program.bounds, self.question.start)
        finally:
            search.bound, search.unit = relaxed.bound, relaxed.unit
        self._branch()

    def _branch(self) -> None:
        """Let the integer master pick the integers, and settle the rest for each pick."""
        search, master, program = self.search, self.master, self.program
        integer, tried = program.integer, set()
        while True:
            master.lp.set_integer(np.append(integer, False), gap=0.0)
            master.set_bounds(program.bounds)
            if self._solve_master() is Outcome.INFEASIBLE:
                if search.best is None:
                    raise Infeasible
                search.bound = search.value
                return
            search.bound = max(search.bound, min(master.lp.bound * master.unit, search.value))
            search.report()
            if search.is_closed:
                return
            x = np.clip(master.lp.point()[:-1], *program.bounds)
            x[integer] = np.round(x[integer]) + 0.0
            pick = x[integer].tobytes()
            if pick not in tried:
                tried.add(pick)
                self._settle(x)
            elif self.oracles.exact:
                self._exclude(x, self.oracles.exact)
            else:
                return

    def _settle(self, x: Floats) -> None:
        integer, local = (
            self.program.integer,
            Search(self.question, unit=self.search.unit, looseness=0.3),
        )
        self.master.lp.set_integer(np.zeros(len(x) + 1, bool))
        fixed = Box(*(np.where(integer, x, side) for side in self.program.bounds))
        try:
            self._descend(local, fixed, x, cutoff=self.search.value)
        except Infeasible:
            pass
        finally:
            if local.best is not None and not self.oracles.exact:
                local.best.x[integer] = x[integer]
                self.search.offer(local.best)

    def _exclude(self, x: Floats, exact: Losses) -> None:
        """Evaluate a binary decision with its integer recourse, and never pick it again."""
        losses = exact.at(x, self.effort.seconds_left)
        if np.isfinite(losses[self.question.among]).all():
            self.search.offer(Candidate(x, losses, self.question.weigh(self._finite(losses))))
        self.master.add(2 * x - 1, x.sum() - 1, FEASIBILITY)

    def _descend(
        self,
        search: Search,
        bounds: Box,
        start: Floats | None,
        cutoff: float = math.inf,
    ) -> None:
        """Minimise within `bounds`, with every decision continuous."""
        master, dimension = self.master, self.program.dimension
        master.set_bounds(bounds)
        is_small = (len(self.rows.limits.lower) + 5 * dimension) * dimension <= MOST_ENTRIES
        region = Polyhedron(self.rows, bounds) if is_small else None
        if start is not None and region is not None and region.contains(start):
            x = np.clip(start, *bounds)
        else:
            x = self._feasible_point(bounds)
        steps = _Steps(self, search, region, bounds)
        idle, far = 0, _FAR
        while idle < 30 + dimension:
            before = search.value, search.bound
            is_exact = self._visit(search, x, steps.promise, steps.slack)
            vertex = self._update_bound(search, bounds)
            if search is self.search:
                search.report()
            if search.is_closed:
                # At a kink the master's optimum is exact, where the best point is only close.
                if vertex is not None and not np.allclose(vertex, x, rtol=1e-12, atol=1e-12):
                    self._visit(search, vertex, search.value + search.rounding, search.rounding)
                return
            if search.bound >= cutoff:
                return
            gain = max(before[0] - search.value, search.bound - before[1])
            idle = 0 if gain > search.rounding else idle + (1 if vertex is not None else 0.1)
            if search.best is not None and np.abs(search.best.x).max(initial=0.0) > far:
                if vertex is None and self.has_ray():
                    raise Unbounded
                far = math.inf if vertex is None else far
            x = steps.next(x, vertex, is_exact)
            if vertex is not None and search.best is not None:
                master.drop_idle([vertex, x, search.best.x])

    def _solve_master(self) -> Outcome:
        outcome = self.master.lp.solve(self.effort.seconds_left)
        if outcome is Outcome.INTERRUPTED:
            raise KeyboardInterrupt
        if outcome is Outcome.OUT_OF_TIME:
            raise OutOfTime
        return outcome

    def _update_bound(self, search: Search, bounds: Box) -> Floats | None:
        """Returns the master's optimum, if it has one."""
        outcome = self._solve_master()
        if outcome is Outcome.INFEASIBLE:
            if search.best is None:
                raise Infeasible(np.unique(self.suspects) if not self.oracles.sides else None)
            return search.best.x
        if outcome is Outcome.UNBOUNDED:
            return None
        if self.master.has_objective:
            search.bound = max(search.bound, self.master.lp.value * self.master.unit)
        return np.clip(self.master.lp.point()[:-1], *bounds)

    def _feasible_point(
        self, bounds: Box, near: Floats | None = None, reach: float = 1.0
    ) -> Floats:
        """The master's optimum, within a box around `near` if it has none."""
        master = self.master
        near = np.clip(0.0, *bounds) if near is None else near
        if master.has_objective and reach < 1e12:
            master.set_bounds(Box(*np.clip([near - reach, near + reach], *bounds)))
        outcome = self._solve_master()
        x = master.lp.point()[:-1]
        master.set_bounds(bounds)
        if outcome is Outcome.OPTIMAL:
            return np.clip(x, *bounds)
        if master.has_objective and reach < 1e12:
            return self._feasible_point(bounds, near, 30 * reach)
        raise Infeasible(np.unique(self.suspects) if not self.oracles.sides else None)

    def _finite(self, losses: Floats) -> Floats:
        return losses if self.question.among.all() else np.where(self.question.among, losses, 0.0)

    def _visit(self, search: Search, x: Floats, promise: float, slack: float = 0.0) -> bool:
        """Add cuts at x. Returns False if the stored cuts already show that it breaks `promise`."""
        oracles, question, master = self.oracles, self.question, self.master
        if self.effort.seconds_left == 0 and search.best is not None:
            raise OutOfTime
        if oracles.memory is not None and search.best is not None:
            estimate = self._finite(oracles.memory.at(x))
            if np.isfinite(estimate).all():
                worst = question.weigh(estimate)
                if worst.value > max(promise, master.height(x) + 1e3 * search.rounding):
                    gradient = oracles.memory.gradient(worst.weights)
                    master.add(gradient, gradient @ x - worst.value, OBJECTIVE)
                    return False

        losses = oracles.objective.at(x, self.effort.seconds_left)
        self.costly = self.costly or (not self.differentiable and oracles.objective.traits()[1])
        if self.costly:
            oracles.memory = oracles.memory or Memory(len(losses), len(x))
            oracles.memory.add(x, losses, oracles.objective.jacobian(x))
        finite = self._finite(losses)
        if finite.max() == np.inf:
            for cut in oracles.objective.cuts(x, question.among, self.effort.seconds_left):
                master.add(cut.slopes, cut.limit, FEASIBILITY)
                self.suspects.append(cut.scenario)
            return True
        worst = question.weigh(finite)
        self.gradient = oracles.objective.gradient(x, worst.weights)
        if not (master.has_objective or self.program.is_linear):
            size = float(worst.weights @ np.abs(finite)) or np.abs(self.gradient).max(initial=0.0)
            search.unit = master.unit = min(size, 1.0) or 1.0
        master.add(self.gradient, self.gradient @ x - worst.value, OBJECTIVE)
        is_feasible = True
        for number, (side, oracle) in enumerate(oracles.sides):
            term = question.weigh(self._finite(oracle.at(x, self.effort.seconds_left)))
            gradient = oracle.gradient(x, term.weights)
            master.add(gradient, gradient @ x - term.value + side.limit, number)
            is_feasible &= side.is_met_by(term.value)
        if is_feasible:
            search.offer(Candidate(x, losses, worst), slack)
        return True


class _Steps:
    """Chooses the next point to try."""

    def __init__(
        self, method: CuttingPlanes, search: Search, region: Polyhedron | None, bounds: Box
    ) -> None:
        self.method, self.search, self.region, self.bounds = method, search, region, bounds
        self.promise = math.inf  # the value that would make the next point worth a costly pass
        self.slack = 0.0
        self.drop = math.inf  # the decrease that the next level step aims at
        self.last_value = math.inf
        smooth = method.differentiable and not method.oracles.sides and region is not None
        self.newton_credit = 4 if smooth else 0
        self.backtracks = 0
        self.last_vertex: Floats | None = None
        self.reach = 1.0

    def next(self, x: Floats, vertex: Floats | None, was_exact: bool) -> Floats:
        best, master = self.search.best, self.method.master
        gain, self.last_value = self.last_value - self.search.value, self.search.value
        if best is None:
            kept = master.kinds != OBJECTIVE
            near = self.region and self.region.nearest(x, master.slopes[kept], master.limits[kept])
            if near is not None and not np.allclose(near, x, rtol=0, atol=1e-10):
                return near
            return vertex if vertex is not None else self.method._feasible_point(self.bounds, x)
        step = self._newton(best, x, gain) if self.newton_credit > 0 else None
        return self._level(best, x, vertex, gain, was_exact) if step is None else step

    def _newton(self, best: Candidate, x: Floats, gain: float) -> Floats | None:
        method, master = self.method, self.method.master
        assert self.region is not None
        self.slack = 0.0
        if best.x is not x:
            if not self.backtracks:
                return None
            self.backtracks -= 1
            self.newton_credit -= 0.5
            return best.x + 0.3 * (x - best.x)
        gap = self.search.value - self.search.bound
        self.newton_credit += 0.2 if gain > 1e-3 * min(gap, self.search.allowance) else -1
        hessian = method.oracles.objective.hessian(
            x, best.worst.weights, best.worst.sensitivity, method._finite(best.losses)
        )
        kept = master.kinds != OBJECTIVE
        quadratic = method.gradient, hessian
        step = self.region.nearest(x, master.slopes[kept], master.limits[kept], quadratic)
        if step is None:
            self.newton_credit -= 2
            self.backtracks = 0
        else:
            self.backtracks, self.slack = 3, self.search.rounding
        return step

    def _level(
        self, best: Candidate, x: Floats, vertex: Floats | None, gain: float, was_exact: bool
    ) -> Floats:
        search, master = self.search, self.method.master
        gap = search.value - search.bound
        if gain >= P.get("ok", 0.5) * self.drop:
            self.drop *= P.get("up", 3)
        elif gain <= 0:
            self.drop *= P.get("down", 0.9)
        if self.drop == math.inf and vertex is None:
            self.drop = 0.1 * float(np.abs(self.method.gradient) @ (1 + np.abs(best.x)))
        self.drop = min(max(self.drop, 0.3 * search.allowance), P.get("mu", 0.5) * gap)
        self.promise = search.value - P.get("kappa", 0.5) * self.drop
        settled = (
            vertex is not None
            and self.last_vertex is not None
            and np.allclose(vertex, self.last_vertex, rtol=1e-12, atol=1e-12)
        )
        self.last_vertex = vertex
        if vertex is not None and settled and P.get("settle", 1):
            return vertex
        if self.region is not None and not P.get("inout"):
            limits = master.limits_at(search.value - self.drop)
            centre = x if P.get("last") else best.x
            step = self.region.nearest(centre, master.slopes, limits)
            if step is not None:
                return step
        if vertex is None:
            self.reach *= 4 if gain > 0 else 0.9
            return self.method._feasible_point(self.bounds, best.x, self.reach)
        return best.x + self.drop / gap * (vertex - best.x)
