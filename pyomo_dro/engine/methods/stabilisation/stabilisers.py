"""Where Benders evaluates next. The master's optimum gives the bound, but it jumps about.

Each stabiliser is a generator of trial decisions, which `Benders` evaluates between its steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import Termination
from pyomo_dro.engine.methods.benders import Benders
from pyomo_dro.engine.methods.master import OPTIMALITY
from pyomo_dro.engine.methods.search import Search
from pyomo_dro.engine.methods.stabilisation.newton import NewtonSteps
from pyomo_dro.engine.methods.stabilisation.projection import Polyhedron
from pyomo_dro.matrices import Bounds

_FIRST_RADIUS = 0.005  # of the decision's size: a small box keeps each scenario near its last basis
_ROUNDS_PER_REPORT = 4  # the bound is outside the box, and takes as long as a round's master
_WIDEST_RADIUS = 1e6  # of that size; a wider box means that the decision is running away
_LONGEST_STEP = 1e7  # values by which a step may change the loss's terms: 9 digits are then left


def coincide(a: Floats | None, b: Floats | None) -> bool:
    return a is not None and b is not None and bool((abs(a - b) <= 1e-12 * (1 + abs(b))).all())


def unstabilised(benders: Benders, search: Search, start: Floats) -> Iterator[Floats]:
    """The master's optimum itself (Kelley, 1960), for cuts so fine that it is a good guess."""
    while (vertex := benders.relax(search)) is not None:
        estimate = benders.master.value
        yield vertex
        if benders.latest.found is not None:
            benders.aggregation.reweigh(search, benders.latest.found, estimate)


def in_out(benders: Benders, search: Search, start: Floats) -> Iterator[Floats]:
    """Halfway from the last trial to the master's optimum (Ben-Ameur and Neto, 2007)."""
    master, x, estimate, reach = benders.master, start, -math.inf, 1.0
    while reach < _WIDEST_RADIUS:
        yield x
        if benders.latest.found is not None:
            benders.aggregation.reweigh(search, benders.latest.found, estimate)
        if (vertex := benders.relax(search)) is None:  # no cut has seen the far side yet
            reach = 2 * master.solve_near(x, reach, search.control)
            vertex = master.decision
        x, estimate = (x + vertex) / 2 if benders.latest.found else vertex, master.value


def trust_region(benders: Benders, search: Search, start: Floats) -> Iterator[Floats]:
    """The master's optimum in a box around the incumbent (Linderoth and Wright, 2003).

    The box grows after a step that gains half of what the cuts promised, and shrinks after one
    that loses as much. Until it first shrinks, it grows faster.
    """
    master, x, decisions = benders.master, start, np.arange(len(start))
    size = float(np.abs(x).max(initial=0.0)) or 1.0
    radius, promised, has_shrunk = _FIRST_RADIUS * size, math.inf, False
    for number in itertools.count(1):
        before = search.best
        yield x
        if before is not None and (found := benders.latest.found) is not None:
            achieved, length = (before.value - found.value) / promised, np.abs(x - before.x).max()
            if achieved > 0.5 and length > 0.99 * radius:
                radius *= 4 if achieved > 0.75 and not has_shrunk else 2
            elif achieved < -0.5:
                radius, has_shrunk = length / 2, True
        centre, ending = x if search.best is None else search.best.x, None
        while ending is not Termination.OPTIMAL:
            if radius > _WIDEST_RADIUS * size:
                return
            with master.within(decisions, Bounds(centre - radius, centre + radius)):
                ending = benders.solve_master(search)
                if ending is Termination.OPTIMAL:
                    x, level = master.decision, master.value
                    benders.aggregation.prune()
                else:
                    radius *= 4
        is_flat = search.value - level <= search.allowance
        if is_flat or (search.control.report and number % _ROUNDS_PER_REPORT == 0):
            vertex = benders.relax(search)
            if is_flat and vertex is None and benders.aggregation.restore():
                vertex = benders.relax(search)
            if is_flat and vertex is not None and not search.is_done:
                # The box hides what is left to gain, so step towards the master's optimum.
                share = np.clip(3 * search.allowance / (search.value - master.value), 0.1, 1.0)
                x = centre + share * (vertex - centre)
                level = search.value - share * (search.value - master.value)
            radius *= 2 if is_flat else 1
        promised = max(search.value - level, search.rounding)


class LevelMethod:
    """The point nearest to the incumbent at which the cuts promise a lower level.

    This is the level method of Lemaréchal, Nemirovskii and Nesterov (1995), with a level that
    adapts to the gains. Where the loss is smooth, Newton steps come first for as long as they work.
    """

    def __init__(self, is_warm: bool) -> None:
        self.is_warm = is_warm  # the start is near the optimum

    def __call__(self, benders: Benders, search: Search, start: Floats) -> Iterator[Floats]:
        self.benders, self.master, self.search = benders, benders.master, search
        self.region = Polyhedron.if_small(benders.rows, self.master.decision_bounds)
        self.drop, self.reach = math.inf, 1.0  # the decrease aimed at; a box for want of a bound
        is_smooth = benders.oracles.convex.traits().is_differentiable and not benders.oracles.sides
        newton = NewtonSteps(benders, search, self.region) if is_smooth and self.region else None
        may_rest_on_kink = not benders.program.is_quadratic  # or else a vertex is a costly detour
        x, value, earlier, gradient = start, math.inf, None, 0.0 * start
        while True:
            yield x
            vertex = benders.relax(search)
            if search.is_done:
                return
            gain, value = value - search.value, search.value
            gradient = gradient if benders.latest.gradient is None else benders.latest.gradient
            if search.best is None:
                x = self._towards_feasibility(x, vertex)
            elif newton and (step := newton.next(gain)) is not None:
                x = step
            else:
                self._adapt(gradient, gain)
                is_settled, earlier = may_rest_on_kink and coincide(vertex, earlier), vertex
                x = vertex if is_settled and vertex is not None else self._level_step(vertex, gain)
            x = self._within_digits(x, gradient)
            if vertex is not None and search.best is not None and not len(self.master.integer):
                self.master.drop_slack_cuts([vertex, x, search.best.x])

    def _within_digits(self, x: Floats, gradient: Floats) -> Floats:
        """A Hessian or a slope that is mere rounding points to where no value has digits left."""
        search = self.search
        if search.best is None:
            return x
        step, most = x - search.best.x, _LONGEST_STEP * max(search.scale, search.unit)
        change = float(np.abs(gradient) @ np.abs(step))
        return search.best.x + most / change * step if change > most else x

    def _towards_feasibility(self, x: Floats, vertex: Floats | None) -> Floats:
        master, kept = self.master, self.master.kinds != OPTIMALITY
        if self.region is not None:
            near = self.region.nearest(x, master.slopes[kept], master.limits[kept])
            if near is not None and not coincide(near, x):
                return near
        return self._boxed(x) if vertex is None else vertex

    def _boxed(self, centre: Floats) -> Floats:
        self.master.solve_near(centre, self.reach, self.search.control)
        return self.master.decision

    def _adapt(self, gradient: Floats, gain: float) -> None:
        """Aim lower after a step that gains half of its aim, and higher after one that fails."""
        search, gap = self.search, self.search.value - self.search.bound
        assert search.best is not None
        if gain >= 0.5 * self.drop:
            self.drop *= 3
        elif gain <= 0:
            self.drop *= 0.9
        if self.drop == math.inf and (self.is_warm or gap == math.inf):
            reach = min(float(np.abs(gradient) @ (1 + np.abs(search.best.x))), gap)
            self.drop = (0.01 if self.is_warm else 0.1) * reach
        self.drop = min(max(self.drop, 0.3 * search.allowance), 0.5 * gap)

    def _level_step(self, vertex: Floats | None, gain: float) -> Floats:
        search, master = self.search, self.master
        assert search.best is not None
        centre = search.best.x
        if self.region is not None:
            level = np.where(master.kinds == OPTIMALITY, search.value - self.drop, 0.0)
            step = self.region.nearest(centre, master.slopes, master.limits + level)
            if step is not None and not coincide(step, centre):
                return step
        if vertex is None:
            self.reach *= 4 if gain > 0 else 0.9
            return self._boxed(centre)
        return centre + self.drop / (search.value - search.bound) * (vertex - centre)
