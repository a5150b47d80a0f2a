"""The oracle of a whole program: every scenario's loss at a decision, with its slopes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, key_of
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.batch import BatchEvaluation, BatchOracle, domain_cuts
from pyomo_dro.engine.oracles.shards import Shards
from pyomo_dro.engine.oracles.terms import FeasibilityCut, reweighting_curvature
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.program.maxima import Maxima
from pyomo_dro.expressions.derivatives import SmoothValue
from pyomo_dro.matrices import Rows
from pyomo_dro.sets.ball import Extreme

_REMEMBERED = 8  # whole-number decisions, to which an interval's solves keep returning


class Traits(NamedTuple):
    is_differentiable: bool
    is_costly: bool  # a solver is called for every scenario
    part_count: int  # how many `tangents` an evaluation has
    most_pieces: int  # in one term, if the loss is a sum of maxima of affine functions; otherwise 0
    has_quadratic_programs: bool  # which have no closed form


class Oracle:
    """mix @ outputs with the best recourse. The options are `BatchOracle`'s."""

    def __init__(
        self, program: Program, mix: Floats, shards: Callable[..., Shards] = Shards, **options: Any
    ) -> None:
        self.smooth = program.smooth if mix[0] else None
        self.shards = shards(program, mix, **options)
        self._remembered = _REMEMBERED if program.dimension and program.integer.all() else 0
        self._recent: dict[bytes, Evaluation] = {}

    def traits(self) -> Traits:
        differentiable, costly, parts, pieces, quadratic = zip(
            *self.shards.each(BatchOracle.traits), strict=True
        )
        most_pieces = all(pieces) * max(pieces)
        return Traits(all(differentiable), any(costly), sum(parts), most_pieces, any(quadratic))

    def maxima(self) -> Maxima:
        """The whole loss, if it is a sum of them."""
        return Maxima.join([part for each in self.shards.each(BatchOracle.maxima) for part in each])

    def static_rows(self, among: Bools) -> tuple[list[Rows], Ints]:
        """Rows that the scenarios impose on the decision, and the scenarios behind them."""
        rows, scenarios = zip(*self.shards.each(BatchOracle.static_rows, among=among), strict=True)
        return list(rows), np.concatenate(scenarios)

    def evaluate(self, x: Floats, control: Control) -> Evaluation:
        control.check()
        if not self._remembered or (x != np.round(x)).any():
            return self._evaluate(x, control)
        key = key_of(x)
        known = self._recent.pop(key, None)
        self._recent[key] = known or self._evaluate(x, control)
        if len(self._recent) > self._remembered:
            del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def _evaluate(self, x: Floats, control: Control) -> Evaluation:
        shards = self.shards.evaluated(x, control)
        losses = shards.joined(shards.each(attrgetter("losses")))
        if self.smooth is None:
            return Evaluation(x, losses, shards, None)
        smooth = self.smooth.at(x)
        return Evaluation(x, losses + smooth.losses, shards, smooth)


@dataclass(frozen=True)
class Evaluation:
    """One decision in every scenario. Later evaluations leave it unchanged."""

    x: Floats
    losses: Floats  # infinite where there is no feasible recourse
    shards: Shards
    smooth: SmoothValue | None  # the first-stage cost's nonlinear part

    def gradient(self, weights: Floats) -> Floats:
        parts = self.shards.each(BatchEvaluation.gradient, weights=weights)
        total = sum(parts, np.zeros(len(self.x)))
        return total if self.smooth is None else total + self.smooth.gradient(np.ones(1))

    def tangents(self, weights: Floats) -> Rows:
        """An affine minorant of each part of a linear program's weighted loss."""
        return Rows.stack(self.shards.each(BatchEvaluation.tangents, weights=weights))

    def jacobian(self) -> Floats:
        """decisions x scenarios."""
        jacobian = self.shards.joined(self.shards.each(BatchEvaluation.jacobian))
        return jacobian if self.smooth is None else jacobian + self.smooth.jacobian()

    def hessian(self, worst: Extreme) -> Floats:
        """Of the worst case."""
        centred = np.where(np.isfinite(self.losses), self.losses - worst.value, 0.0)
        parts = self.shards.each(
            BatchEvaluation.curvature,
            weights=worst.weights,
            sensitivity=worst.sensitivity,
            losses=centred,
        )
        hessian, moments = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
        if self.smooth is not None:
            hessian = hessian + self.smooth.hessian(np.ones(1))
        return hessian + reweighting_curvature(moments)

    def feasibility_cuts(self, among: Bools, control: Control) -> list[FeasibilityCut]:
        parts = self.shards.each(BatchEvaluation.feasibility_cuts, control, among=among)
        cuts = [cut for part in parts for cut in part]
        return cuts if self.smooth is None else cuts + domain_cuts(self.x, self.smooth)

    def data_prices(self) -> list[Floats]:
        """For each batch, how much each scenario's loss depends on each row of its data."""
        return self.shards.by_batch(self.shards.each(BatchEvaluation.data_prices))

    def recourse(self) -> list[Floats]:
        """For each batch, variables x scenarios."""
        return self.shards.by_batch(self.shards.each(BatchEvaluation.recourse))
