"""The parts that a batch's loss is the sum of. Each remembers its latest evaluation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.engine.affine import Affine
from pyomo_dro.engine.blocks import Blocks
from pyomo_dro.engine.component import Component, Solved
from pyomo_dro.engine.highs import RECOURSE_TOLERANCE
from pyomo_dro.engine.pool import BasisPool, PoolOverflow
from pyomo_dro.engine.program import Box, Entries, Rows, add_up

_CUTS_AT_ONCE = 8
POOL_ROWS = 40


class FeasibilityCut(NamedTuple):
    """slopes @ x <= limit, or `scenario` has no feasible recourse."""

    slopes: Floats
    limit: float
    scenario: int


class Hinges:
    """sum_k factor_k * max(0, pieces[0]_k, pieces[1]_k, ...), without the 0 unless `hinged`."""

    def __init__(self, pieces: list[Affine], factor: Floats, hinged: bool = True) -> None:
        self.pieces, self.factor, self.floor = pieces, factor, 0.0 if hinged else -np.inf
        self.active: list[Bools] = []

    def at(self, x: Floats, _seconds: float) -> Floats:
        best = self.pieces[0].at(x)
        self.active = [best > self.floor]
        np.maximum(best, self.floor, out=best)
        for piece in self.pieces[1:]:
            values = piece.at(x)
            wins = values > best
            self.active = [*(active & ~wins for active in self.active), wins]
            np.maximum(best, values, out=best)
        if self.factor.shape[1] == 1:
            return self.factor[:, 0] @ best
        return np.einsum("kn,kn->n", self.factor, best)

    def duals(self) -> list[tuple[Affine, Floats]]:
        pairs = zip(self.pieces, self.active, strict=True)
        if self.factor.shape[1] == 1:  # a fixed factor is already in the pieces
            return [(piece, active.astype(float)) for piece, active in pairs]
        return [(piece, active * self.factor) for piece, active in pairs]

    def tangents(self, _x: Floats, weights: Floats) -> Rows:
        """One for each hinge."""
        pieces = (piece.weighted(active, weights) for piece, active in self.duals())
        return Rows.at_most_zero(Entries.join(*pieces), len(self.factor))


class Recourse:
    """A component that needs linear programming."""

    def __init__(
        self, component: Component, activity: Affine, pooled: bool, threads: int | None
    ) -> None:
        self.component, self.activity, self.threads = component, activity, threads
        self.solver: BasisPool | Blocks = (
            BasisPool(component) if pooled else Blocks(component, threads)
        )
        self.elastic: Recourse | None = None
        self.solved: Solved

    @property
    def is_costly(self) -> bool:
        return isinstance(self.solver, Blocks)

    def at(self, x: Floats, seconds: float) -> Floats:
        activity = self.activity.at(x)
        try:
            solved = self.solver.solve(activity, None, seconds)
            if solved is None:
                feasible = self._violations(x, seconds) <= RECOURSE_TOLERANCE * len(activity)
                solved = self.solver.solve(activity, feasible, seconds)
        except PoolOverflow:
            self.solver = Blocks(self.component, self.threads)
            return self.at(x, seconds)
        assert solved is not None
        self.solved = solved
        return solved.values

    def duals(self) -> list[tuple[Affine, Floats]]:
        return [(self.activity, self.solved.duals)]

    def tangents(self, x: Floats, weights: Floats) -> Rows:
        slopes = self.activity.gradient(self.solved.duals, weights)
        value = weights @ np.where(weights > 0, self.solved.values, 0.0)
        coefs = np.append(slopes, value - slopes @ x)
        used = np.flatnonzero(coefs)
        return Rows.at_most_zero(Entries.fixed(0, used, coefs[used]), 1)

    def _violations(self, x: Floats, seconds: float) -> Floats:
        if self.elastic is None:
            self.elastic = Recourse(
                self.component.elastic(), self.activity, not self.is_costly, self.threads
            )
        return self.elastic.at(x, seconds)

    def cuts(self, x: Floats, among: Bools, seconds: float) -> list[FeasibilityCut]:
        if not np.isinf(self.solved.values[among]).any():
            return []
        violations = np.where(among, self._violations(x, seconds), 0.0)
        assert self.elastic is not None
        duals = self.elastic.solved.duals
        worst_first = np.argsort(-violations)[: np.count_nonzero(violations > 0)][:1000]
        # Scenarios with the same duals fail in the same way: the worst of them will do.
        _, distinct = np.unique(duals[:, worst_first].round(9), axis=1, return_index=True)
        cuts = []
        for scenario in worst_first[np.sort(distinct)[:_CUTS_AT_ONCE]].tolist():
            slopes = self.activity.slopes(duals[:, scenario], scenario)
            cuts.append(FeasibilityCut(slopes, slopes @ x - violations[scenario], scenario))
        return cuts


def suits_pool(component: Component) -> bool:
    rows, columns = component.shape
    is_fixed = not component.matrix.source.any() and not component.integer.any()
    return is_fixed and 0 < rows <= POOL_ROWS and columns <= 10 * POOL_ROWS


class Conditions:
    """Rows of a scenario that hold no recourse, and so restrict the decision directly."""

    def __init__(self, activity: Affine, limits: Box) -> None:
        self.activity, self.limits = activity, limits
        entries = activity.entries
        self.is_static = np.bincount(activity.varying.row, minlength=activity.count) == 0
        constant = entries.where(entries.col == activity.dimension)
        self.constant = constant
        self.tightest = self._range(None)

    def _offsets(self) -> Floats:
        row, _, source, weight = self.constant
        return add_up(row, self.activity.count, source, weight, self.activity.all_values)

    def _range(self, among: Bools | None) -> tuple[Box, Ints]:
        """Limits on the rows less their constants, and the scenarios that set them."""
        offsets = self._offsets()
        scenarios = np.arange(self.activity.all_values.shape[1])
        if among is not None:
            scenarios = scenarios[among]
            offsets = offsets[:, among] if offsets.shape[1] > 1 else offsets
        setters = scenarios[np.concatenate([offsets.argmin(axis=1), offsets.argmax(axis=1)])]
        lower, upper = self.limits
        return Box(lower - offsets.min(axis=1), upper - offsets.max(axis=1)), setters

    def static_rows(self, among: Bools) -> tuple[Rows, Ints]:
        """The rows whose slopes are the same in every scenario, at their tightest."""
        limits, setters = self.tightest if among.all() else self._range(among)
        kept = np.flatnonzero(self.is_static)
        return Rows(self.activity.fixed.rows(kept), limits.where(kept)), setters

    def violated(self, x: Floats) -> Bools | None:
        """The scenarios that x is infeasible in, if there can be any."""
        fixed, (lower, upper) = self.activity.fixed, self.tightest[0]
        if self.is_static.all():
            level = np.bincount(fixed.row, fixed.weight * x[fixed.col], self.activity.count)
            if (np.maximum(lower - level, level - upper) <= self._slack(x)).all():
                return None
        return np.count_nonzero(self._excess(x), axis=0) > 0

    def _slack(self, x: Floats) -> Floats:
        fixed = self.activity.fixed
        size = np.bincount(fixed.row, np.abs(fixed.weight * x[fixed.col]), self.activity.count)
        return RECOURSE_TOLERANCE * (1 + size)

    def _excess(self, x: Floats) -> Floats:
        levels = self.activity.at(x)
        excess = levels - np.clip(levels, self.limits.lower[:, None], self.limits.upper[:, None])
        excess[np.abs(excess) <= self._slack(x)[:, None]] = 0.0
        return excess

    def cuts(self, x: Floats, among: Bools) -> list[FeasibilityCut]:
        excess, cuts = self._excess(x) * among, []
        for row in np.flatnonzero(excess.any(axis=1)).tolist():
            scenario = int(np.abs(excess[row]).argmax())
            duals = np.zeros(self.activity.count)
            duals[row] = np.sign(excess[row, scenario])
            slopes = self.activity.slopes(duals, scenario)
            cuts.append(FeasibilityCut(slopes, slopes @ x - abs(excess[row, scenario]), scenario))
        return cuts
