"""The master of one node, which is also the oracle of the nodes before it.

    min loss(x, y) + t   subject to   limits on W y + activity(x, s),   t above every cut

The state x and the outcome s move only the activity. So the duals u of any solve bound the value at
every other state and outcome, by a constant plus u @ activity, and further cuts keep that true. A
pool of such duals stands in for most solves, as in stochastic decomposition (Higle and Sen, 1991).
It is the form of bunching that survives a new cut, which spoils a basis but no dual.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats, Ints, sums_by_group
from pyomo_dro.backends.interface import MASTER_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.master import FEASIBILITY, OPTIMALITY, Master
from pyomo_dro.engine.multistage.graph import Graph, GraphNode
from pyomo_dro.engine.oracles.batch import BatchOracle
from pyomo_dro.engine.oracles.terms import FeasibilityCut
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.program.affine import AffineRows
from pyomo_dro.engine.program.scaling import Units, scaled
from pyomo_dro.matrices import Bounds, Entries, Rows

MILP_COST = 20  # in LP solves
_POOL = 400  # duals; bounding all outcomes from them then costs about as much as a few solves
_SELECT_EVERY = 10  # cuts
_NODES_FOR_UNIT = 20
_STATE_TOLERANCE = 1e-6  # the stage before met its feasibility cuts only roughly, in other units


class Cut(NamedTuple):
    """slopes @ state <= limit, plus the future loss if it is an optimality cut."""

    slopes: Floats
    limit: float
    kind: int
    state: Floats  # where it was made


class NodeChoice(NamedTuple):
    """A node's best variables."""

    point: Floats
    state: Floats
    loss: float  # the node's own
    future: float  # as the cuts rate it


def _scaled(node: GraphNode) -> tuple[Program, Units]:
    count = node.incoming
    flags, labels = np.zeros(count, bool), range(node.batch.size)
    return scaled(
        Program(Bounds.free(count), flags, Rows.none(), [node.batch], labels, Bounds.free(0))
    )


def loss_unit(graph: Graph) -> float:
    """One unit for all nodes, since each one's cuts hold the losses of later ones."""
    costly = [n for n in graph if (n.batch.entries.row == n.batch.row_count).any()]
    units = [_scaled(node)[1].outputs[0] for node in costly[:: len(costly) // _NODES_FOR_UNIT + 1]]
    return float(np.sort(units)[len(units) // 2]) if units else 1.0


class DualPool:
    """The duals that were best most recently. Each row ends in its constant."""

    def __init__(self, rows: int) -> None:
        self.table, self.used = np.zeros((_POOL, rows + 1)), np.zeros(_POOL)
        self.count, self.clock = 0, 0.0

    def add(self, duals: Floats, constant: float) -> None:
        place = self.count if self.count < _POOL else self.used.argmin()
        self.table[place, :-1], self.table[place, -1] = duals, constant
        self.count, self.used[place] = min(self.count + 1, _POOL), self.clock + 0.5

    def best(self, activity: Floats) -> tuple[Floats, Floats]:
        """For each outcome, the highest bound and its duals."""
        bounds = np.vstack([activity, np.ones(activity.shape[1])]).T @ self.table[: self.count].T
        best = bounds.argmax(axis=1)
        self.clock += 1
        self.used[best] = self.clock
        return bounds[np.arange(len(best)), best], self.table[best, :-1].T


class StageMaster:
    """States, variables and losses are in the user's units outside it, and scaled inside."""

    def __init__(self, node: GraphNode, unit: float) -> None:
        program, units = _scaled(node)
        self.node, self.unit, self.batch = node, unit, program.batches[0]
        self.x_unit, self.y_unit = units.decisions, units.recourse[0]
        batch, one, kept, height = self.batch, node.incoming, node.outgoing, self.batch.row_count
        row, col, source, weight = batch.entries
        weight = np.where(row == height, weight * units.outputs[0] / unit, weight)
        entries = Entries(row, col, source, weight)

        # The activity's last row is the loss that no variable of this node affects.
        outer = entries.where(col <= one)
        self.rows = np.setdiff1d(outer.row[(outer.col < one) | (outer.source > 0)], [height])
        moving = np.append(self.rows, height)
        self.limits = batch.limits.where(self.rows)
        self.activity = AffineRows(outer.rows(moving), len(moving), batch.values, one)

        own = entries.where(col > one)
        own = own._replace(col=own.col - one - (own.col - one <= kept))  # t follows the state
        self.costs, matrix = own.where(own.row == height), own.where(own.row < height)
        places = matrix.row * (len(batch.integer) + 1) + matrix.col
        self.varying = matrix.where(np.isin(places, places[matrix.source > 0]))
        self.varying_places = np.unique(np.array(self.varying[:2]), axis=1, return_inverse=True)
        self.priced = np.unique(self.costs.col)  # a cost may have several terms
        self.has_varying_costs = bool(self.costs.source.any())
        fixed = outer.where(~np.isin(outer.row, moving))
        limits = Bounds(*(batch.limits - sums_by_group(fixed.row, fixed.weight, height)))
        rows = Rows(matrix.where(matrix.source == 0), limits)
        self.master = Master.in_highs(kept, rows, batch.bounds, batch.integer)
        self.lp = self.master.backend
        self.lp.set_options(simplex_dual_edge_weight_strategy=1)  # a re-solve is short
        self._set_costs(batch.values[:, 0])
        self.master.has_objective = not node.successors

        is_fixed = not self.has_varying_costs and not len(self.varying.row)
        self.pool = DualPool(len(moving)) if is_fixed else None
        self.cuts: list[Cut] = []  # in the order of the master's
        self.states = np.empty((0, kept))  # of all optimality cuts so far
        self.solves = 0

    # As an oracle.

    def activities(self, x: Floats) -> Floats:
        """rows x outcomes."""
        return self.activity.at(x / self.x_unit)

    def activity_at(self, x: Floats, values: Floats) -> Floats:
        """For data that need not be one of the outcomes."""
        row, col, source, weight = self.activity.entries
        terms = weight * values[source] * np.append(x / self.x_unit, 1.0)[col]
        return sums_by_group(row, terms, self.activity.count)

    def solve(
        self, activity: Floats, values: Floats, control: Control, *, integer: bool = False
    ) -> Termination:
        lp, (lower, upper) = self.lp, self.limits
        lp.set_limits(self.rows, Bounds(lower - activity[:-1], upper - activity[:-1]))
        if self.has_varying_costs:
            self._set_costs(values)
        if len(self.varying.row):
            places, place = self.varying_places
            coefs = np.bincount(place.ravel(), self.varying.weight * values[self.varying.source])
            for row, col, coef in zip(*places.tolist(), coefs.tolist(), strict=True):
                lp.highs.changeCoeff(row, col, coef)
        if len(self.master.integer) and integer != bool(len(lp.integer)):
            lp.set_integer(self.master.integer[: None if integer else 0], 0.1 * control.tol)
        self.solves += MILP_COST if len(lp.integer) else 1
        if (ending := lp.solve(control)) is Termination.INFEASIBLE and not len(lp.integer):
            lp.set_options(primal_feasibility_tolerance=_STATE_TOLERANCE)
            try:
                ending = lp.solve(control)
            finally:
                lp.set_options(primal_feasibility_tolerance=MASTER_TOLERANCE)
        if ending is Termination.STOPPED:
            control.stop()
        return ending

    def forget_basis(self) -> None:
        """So that the next choice among equally good ones does not depend on the solves before."""
        self.lp.highs.clearSolver()

    def _set_costs(self, values: Floats) -> None:
        _, col, source, weight = self.costs
        costs = sums_by_group(col, weight * values[source], len(self.lp.cost))
        self.lp.set_cost(self.priced, costs[self.priced])

    def tangent(self, activity: Floats) -> tuple[float, Floats]:
        """The latest LP's value, and its slope in each row of the activity."""
        row_duals = self.lp.highs.getSolution().row_dual
        duals = np.array([*(-row_duals[row] for row in self.rows.tolist()), 1.0])
        value = self.lp.value + activity[-1]
        if self.pool is not None:
            self.pool.add(duals, value - duals @ activity)
        return value * self.unit, duals

    def estimates(self, activities: Floats) -> tuple[Floats, Floats] | None:
        """Lower bounds on all outcomes' values, and their duals, if the pool has any."""
        if self.pool is None or not self.pool.count:
            return None
        bounds, duals = self.pool.best(activities)
        return bounds * self.unit, duals

    def slopes(self, duals: Floats, weights: Floats) -> Floats:
        return self.activity.gradient(duals, weights) * self.unit / self.x_unit

    def choice(self, activity: Floats) -> NodeChoice:
        """Of the latest solve."""
        point, t = self.lp.point(), self.master.t
        point[self.lp.integer] = point[self.lp.integer].round()
        point = np.clip(point, *self.master.bounds)
        future = point[t] * self.lp.cost[t]
        loss = self.lp.cost @ point - future + activity[-1]
        point = np.concatenate([point[:t], point[t + 1 :]]) * self.y_unit
        return NodeChoice(point, point[:t], float(loss * self.unit), float(future * self.unit))

    def feasibility_cuts(self, x: Floats, control: Control) -> list[FeasibilityCut]:
        """Cuts on the incoming state, from the outcomes that have no feasible variables at x."""
        batch, master = self.batch, self.master
        kept = master.kinds == FEASIBILITY
        row, col = np.nonzero(master.slopes[kept])
        slopes = Entries.fixed(row, len(x) + 1 + col, master.slopes[kept][row, col])
        cuts = Rows(slopes, Bounds(np.full(kept.sum(), -np.inf), master.limits[kept]))
        own = Rows(batch.entries.where(batch.entries.row < batch.row_count), batch.limits)
        entries, limits = Rows.stack([own, cuts])
        batch = replace(batch, entries=entries, limits=limits)
        oracle = BatchOracle(batch, Bounds.free(len(x)), np.ones(1), relaxed=True)
        among = np.ones(batch.size, bool)
        found = oracle.evaluate(x / self.x_unit, control).feasibility_cuts(control, among)
        return [cut._replace(slopes=cut.slopes / self.x_unit) for cut in found]

    # As a master.

    def add_cut(self, cut: Cut) -> None:
        slopes = cut.slopes * self.y_unit[: self.master.t]
        unit = self.unit if cut.kind == OPTIMALITY else np.abs(slopes).max(initial=0.0) or 1.0
        self.master.add_cut(slopes / unit, cut.limit / unit, cut.kind)
        self.cuts.append(cut)
        if cut.kind == OPTIMALITY:
            self.states = np.vstack([self.states, cut.state])
            if len(self.states) % max(_SELECT_EVERY, len(self.cuts) // 10) == 0:
                self._select_cuts()

    def _heights(self, states: Floats) -> tuple[Ints, Floats]:
        """The optimality cuts, and the height of each at each state."""
        master, cuts = self.master, np.flatnonzero(self.master.kinds == OPTIMALITY)
        heights = (states / self.y_unit[: master.t]) @ master.slopes[cuts].T - master.limits[cuts]
        return cuts, heights * self.unit

    def future(self, state: Floats) -> float:
        return float(self._heights(state)[1].max(initial=-math.inf))

    def _select_cuts(self) -> None:
        """Keep those that are highest at a visited state (de Matos, Philpott and Finardi, 2015)."""
        cuts, heights = self._heights(self.states)
        idle = np.setdiff1d(cuts[:-_SELECT_EVERY], cuts[heights.argmax(axis=1)])
        self.master.drop_cuts(idle)
        for k in idle[::-1].tolist():
            del self.cuts[k]
