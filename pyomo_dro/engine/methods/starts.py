"""Where Benders starts."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import MASTER_TOLERANCE, RECOURSE_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.benders import Benders
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from pyomo_dro.engine.methods.search import Candidate, Infeasible, Search, Task, Unbounded
from pyomo_dro.engine.methods.unboundedness import LARGE_DECISION
from pyomo_dro.engine.program import Program
from pyomo_dro.matrices import Bounds, Entries, Rows

# A start is dropped if its slope is this many times its loss, as a root's is within 1e-8 of zero,
# or if its loss is this many times that of a start from nothing.
_STEEPEST, _HIGHEST = 1e4, 1e3
_FEW = 8  # scenarios whose optimum is near the whole one's, and whose extensive form is still small


def first_trial(benders: Benders, start: Floats | None, control: Control) -> Floats:
    """`start` if it meets the first stage, within the master's present bounds."""
    master, bounds = benders.master, benders.master.decision_bounds
    if start is not None:
        if not benders.program.is_linear:  # its first loss sets the unit, which noise must not
            start = np.where(np.abs(start) <= RECOURSE_TOLERANCE, 0.0, start)
        start = np.clip(start, *bounds)
        if (benders.rows.excess(start) <= MASTER_TOLERANCE).all() and _gives_usable_cut(
            benders, start, control
        ):
            return start
    if not benders.program.is_linear:
        return _point_inside(benders.rows, bounds, control)
    master.solve_near(np.clip(0.0, *bounds) if start is None else start, 1.0, control)
    return master.decision


def _gives_usable_cut(benders: Benders, x: Floats, control: Control) -> bool:
    """Whether a smooth loss gives a usable cut at x, and a size that may set the tolerance."""
    if benders.program.is_linear:
        return True
    evaluation = benders.oracles.convex.evaluate(x, control)
    losses, finite = evaluation.losses, np.isfinite(evaluation.losses)
    if not finite.all():
        return bool(finite.any())
    slopes = evaluation.gradient(np.full(len(losses), 1 / len(losses)))
    if not np.abs(slopes).max(initial=0.0) < _STEEPEST * (1 + np.abs(losses).max()):
        return False
    if losses.max() < _HIGHEST:
        return True
    cold = _point_inside(benders.rows, benders.master.decision_bounds, control)
    usual = np.abs(benders.oracles.convex.evaluate(cold, control).losses)
    return bool(losses.max() < _HIGHEST * (1 + usual.max(initial=0.0, where=np.isfinite(usual))))


def spread_sample(probabilities: Floats) -> Bools:
    """A few of the possible scenarios, evenly spaced."""
    possible, few = np.flatnonzero(probabilities), np.zeros(len(probabilities), bool)
    few[possible[:: len(possible) // _FEW + 1]] = True
    return few


def spread_by_loss(found: Candidate) -> Bools:
    """A few scenarios, at evenly spaced quantiles of the loss under its worst-case weights."""
    order, few = np.argsort(found.losses), np.zeros(len(found.losses), bool)
    mass = np.cumsum(found.worst.weights[order])
    few[order[np.searchsorted(mass, mass[-1] * (np.arange(_FEW) + 0.5) / _FEW)]] = True
    return few


def subsample_optimum(program: Program, task: Task, control: Control) -> Floats | None:
    """After a stop, the best decision so far."""
    few = spread_sample(task.probabilities)
    uniform = np.full(few.sum(), 1 / few.sum())
    small = Search(Task(None, uniform, uniform > 0), control.inner())
    with small.stoppable(), suppress(Infeasible, Unbounded):
        ExtensiveForm(program.subset(few)).run(small, has_ray=lambda search: True)
    return None if small.best is None else small.best.x


def _point_inside(rows: Rows, bounds: Bounds, control: Control) -> Floats:
    """A decision with up to 1 to spare on every inequality, since slopes on one may be infinite."""
    dimension = len(bounds.lower)
    each = Rows(Entries.fixed(np.arange(dimension), np.arange(dimension), 1.0), bounds)
    entries, (lower, upper) = Rows.stack([rows, each])
    free, room = Bounds.free(len(lower)), np.minimum((upper - lower) / 2, 1.0)
    room *= np.bincount(entries.merged().row, minlength=len(room)) > 0  # an empty row has none

    def spared(sign: int, limits: Bounds) -> Rows:
        spare = Entries.fixed(np.arange(len(lower)), dimension, sign * room)
        return Rows(Entries.join(entries, spare), limits)

    both = Rows.stack([spared(-1, Bounds(lower, free.upper)), spared(1, Bounds(free.lower, upper))])
    box = Bounds.join(bounds, Bounds(np.zeros(1), np.ones(1)))
    cost = np.append(np.zeros(dimension), -1.0)
    lp = LinearProgram(cost, box, Rows(both.entries.merged(), both.limits))
    if lp.solve(control) is not Termination.OPTIMAL:
        raise Infeasible
    point = lp.point()
    if np.abs(point).max() > LARGE_DECISION:
        point = _nearest_to_zero(lp, dimension, control)
    return np.clip(point[:dimension], *bounds)


def _nearest_to_zero(lp: LinearProgram, dimension: int, control: Control) -> Floats:
    """Of the points with as much to spare as this LP's optimum, the one with the least 1-norm.

    A vertex may lie on a bound such as 1e9 that stands for none, and would then set the units.
    """
    vertex, decisions = lp.point(), np.arange(dimension)
    lp.set_bounds(np.array([dimension]), Bounds(vertex[dimension:], np.ones(1)))
    sizes = lp.add_columns(Bounds(np.zeros(dimension), np.full(dimension, np.inf)))
    for sign in (-1.0, 1.0):
        entries = Entries.join(
            Entries.fixed(decisions, decisions, sign), Entries.fixed(decisions, sizes, -1.0)
        )
        lp.add_rows(Rows.at_most_zero(entries.merged(), dimension))
    lp.set_cost(sizes, np.ones(dimension))
    return lp.point() if lp.solve(control) is Termination.OPTIMAL else vertex
