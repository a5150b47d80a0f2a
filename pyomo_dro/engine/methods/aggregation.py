"""How much of an evaluation goes into the master, besides the one cut on the whole worst case.

A cut on a sum of k terms says far less than k cuts, which hold in every combination (Birge and
Louveaux, 1988). The price is a larger master.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pyomo_dro.arrays import Floats, Ints, sums_by_group
from pyomo_dro.backends.interface import MASTER_TOLERANCE
from pyomo_dro.engine.methods.cut_pool import CutPool
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Candidate, Search, Task
from pyomo_dro.engine.methods.worst_case_rows import WorstCaseRows
from pyomo_dro.engine.oracles.oracle import Evaluation, Oracle
from pyomo_dro.matrices import Bounds, Entries, Rows

_MODEL_ERROR = 0.02  # of the gap; a master that may be out by 0.1 takes a tenth more passes
_MINOR = 0.1  # a cut must remove this share of the allowance, or of the gap, to earn its row
_MOST_WEIGHTINGS = 6  # that still get new cuts by part; each has a column for every part
MANY_PARTS = 6  # with fewer, the passes around a decision cost more than their cuts save
_SURROUNDING_STEPS = (0.5, 0.1, 0.02)  # as shares of each decision's size


class Aggregation:
    """By itself, the single cut of the L-shaped method: the master gets nothing more."""

    keeps_single_cut = True

    def add_cuts(self, search: Search, evaluation: Evaluation, found: Candidate | None) -> None:
        """`found` is the candidate behind the evaluation, if that is feasible."""

    def reweigh(self, search: Search, found: Candidate, estimate: float) -> None:
        """The master's `estimate` of this candidate's value was too low."""

    def tighten(self, search: Search) -> bool:
        """Add rows that the master's optimum breaks and that need no evaluation, if any."""
        return False

    def prune(self) -> None:
        """Set aside the rows that the master's optimum does not need."""

    def restore(self) -> bool:
        """Put back the rows that were set aside, if there are any."""
        return False


class ByScenario(Aggregation):
    """Multi-cut Benders: theta_i >= scenario i's cuts, and t >= p @ theta for p in the ball."""

    keeps_single_cut = False

    def __init__(self, pool: CutPool, task: Task) -> None:
        self.pool, self.master = pool, pool.master
        self.worst_case = WorstCaseRows(pool.master, task, pool.thetas, by_scenario=False)

    def add_cuts(self, search: Search, evaluation: Evaluation, found: Candidate | None) -> None:
        self.pool.add(evaluation.x, evaluation.losses, evaluation.jacobian())
        if found is not None and not self.master.has_objective:
            self.pool.hold(self.pool.highest(found.x)[1])
            self.worst_case.add(found.worst.weights)
        elif found is not None and found is search.best and search.task.risk is not None:
            self.worst_case.add(found.worst.weights)

    def tighten(self, search: Search) -> bool:
        master = self.master
        if not master.has_objective:
            return False
        thetas, (heights, cuts) = master.point[self.pool.thetas], self.pool.highest(master.decision)
        losses, level = np.maximum(heights, thetas), master.value
        worst = search.task.weigh(losses)
        minor = _MODEL_ERROR * max(search.value - level, search.allowance)
        if worst.value - level <= minor:
            return False
        seen = max(float(weights @ losses) for weights in self.worst_case.weightings)
        if lacks_weights := worst.value - seen > minor / 2:
            self.worst_case.add(worst.weights)
        return self.pool.hold(cuts[heights > thetas + MASTER_TOLERANCE]) or lacks_weights

    def prune(self) -> None:
        self.pool.release_slack()

    def restore(self) -> bool:
        return self.pool.hold(np.arange(len(self.pool.scenarios)))


@dataclass
class _WeightedParts:
    weights: Floats
    columns: Ints
    cuts: Entries  # over the decisions and the constant
    part: Ints  # of each cut


class ByPart(Aggregation):
    """Disaggregated cuts for a separable loss, such as the items of a newsvendor.

    For weights w in the ball, t >= sum_k theta_wk, and theta_wk >= each cut on part k's mean under
    w. Those cuts hold for one weighting only, so each weighting in use has its own columns.
    """

    def __init__(
        self,
        master: Master,
        oracle: Oracle,
        points: Sequence[Floats] = (),
        *,
        surrounds: bool = True,
    ) -> None:
        """Each weighting is also cut at `points`, and around its own decision if it `surrounds`."""
        self.points, self.surrounds = list(points), surrounds
        self.master, self.oracle, self.count = master, oracle, oracle.traits().part_count
        self.weightings: list[_WeightedParts] = []

    def add_cuts(self, search: Search, evaluation: Evaluation, found: Candidate | None) -> None:
        if not self.surrounds:
            self.points.append(evaluation.x)
        for weighting in self.weightings if search.task.is_feasible(evaluation.losses) else ():
            self._add_cuts(evaluation, weighting)

    def reweigh(self, search: Search, found: Candidate, estimate: float) -> None:
        """Add the candidate's worst-case weights if their lack explains most of the error."""
        losses = np.where(np.isfinite(found.losses), found.losses, 0.0)
        seen = max((float(each.weights @ losses) for each in self.weightings), default=-np.inf)
        error = max(0.5 * (found.value - estimate), _MINOR * search.allowance)
        if not self.weightings or (found.value > estimate and found.value - seen > error):
            self._add_weighting(search, found)

    def _add_weighting(self, search: Search, found: Candidate) -> None:
        master = self.master
        columns = master.add_columns(Bounds.free(self.count))
        master.add_row(
            np.append(master.t, columns), np.append(-master.unit, np.ones(self.count)), 0
        )
        weighting = _WeightedParts(
            found.worst.weights, columns, Rows.none().entries, np.empty(0, int)
        )
        self.weightings = [*self.weightings, weighting][-_MOST_WEIGHTINGS:]
        self._add_cuts(found.evaluation, weighting)
        # Moving every decision at once shows each part its own slopes on both sides.
        size = np.abs(found.x) + 0.1 * np.abs(found.x).sum() / max(len(found.x), 1)
        steps = _SURROUNDING_STEPS if self.surrounds and self.count >= MANY_PARTS else ()
        around = [found.x + side * step * size for step in steps for side in (-1, 1)]
        for x in [*around, *reversed(self.points)]:
            evaluation = self.oracle.evaluate(np.clip(x, *master.decision_bounds), search.control)
            if np.isfinite(evaluation.losses).all():
                self._add_cuts(evaluation, weighting)

    def _add_cuts(self, evaluation: Evaluation, weighting: _WeightedParts) -> None:
        """Only for the parts that the earlier cuts underrate."""
        tangents, x = evaluation.tangents(weighting.weights).entries, evaluation.x
        known = np.full(self.count, -np.inf)
        np.maximum.at(known, weighting.part, _heights(weighting.cuts, len(weighting.part), x))
        heights = _heights(tangents, self.count, x)
        parts = np.flatnonzero(heights > known + 1e-12 * (1 + np.abs(heights)))
        cuts, rows = tangents.rows(parts), np.arange(len(parts))
        slopes, limits = Rows.at_most_zero(cuts, len(parts)).without_constant(len(x))
        thetas = Entries.fixed(rows, weighting.columns[parts], -1.0)
        self.master.add_rows(Rows(Entries.join(slopes, thetas), limits))
        cuts = cuts._replace(row=cuts.row + len(weighting.part))
        weighting.cuts = Entries.join(weighting.cuts, cuts)
        weighting.part = np.append(weighting.part, parts)


def _heights(cuts: Entries, count: int, x: Floats) -> Floats:
    return sums_by_group(cuts.row, cuts.weight * np.append(x, 1.0)[cuts.col], count)
