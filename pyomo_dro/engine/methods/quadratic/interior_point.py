"""Mehrotra's predictor-corrector method (1992) on all scenarios of a quadratic program at once.

Eliminating each scenario's variables leaves a small system in the decisions (Birge and Qi, 1988).
Every scenario follows its own central path, and its weight enters only the decisions' equation

    sum_i p_i (c_i - T_i' u_i) = the first stage's multipliers,

so the worst-case weights p can change at each step, and add their curvature to that system. Once
the equations hold, the optimum is at most the weighted sum of s lam below p @ losses, by duality.

It proves no infeasibility or unboundedness: where it does not converge, Benders takes over.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from copy import copy

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import MASTER_TOLERANCE, RECOURSE_TOLERANCE
from pyomo_dro.control import logger
from pyomo_dro.engine.methods.kinks.rounded_risk import (
    add_reweighting,
    rounded_worst_case,
)
from pyomo_dro.engine.methods.quadratic.blocks import (
    Block,
    DecisionBlock,
    Direction,
    RecourseBlock,
    dot,
)
from pyomo_dro.engine.methods.search import Candidate, Search, Task
from pyomo_dro.engine.program import Program
from pyomo_dro.sets.ball import Extreme

_MOST_STEPS = 80  # most models take 15 to 30
_TO_BOUNDARY, _FIRST_PRICE = 0.95, 0.3  # these took the fewest steps on networks and inventories
# The complementarity aimed at stays above these, or a few scenarios fall behind and stall the rest.
_LEAST_FALL, _SLOWEST_FALL, _OVER_INFEASIBILITY = 0.01, 0.7, 3.0
_DUAL_TOLERANCE = 1e-8  # of a typical cost
_LOOSEST, _FINISH = 1e-6, 0.1  # the losses are reported, so no `tol` makes them rough
# A decision within _BLUR typical lengths of a bound gets a few steps more, towards a sharper gap.
_BLUR, _LAST_STEPS, _SHARPEST = 1e-4, 8, 1e-6
_ROUNDING = 0.1  # of the gap: the width over which the kinks of CVaR are rounded off
_FARTHEST = 1e3  # typical lengths; the central path runs off along a ray of optima


class InteriorPoint:
    def __init__(self, program: Program) -> None:
        self.program, self.first = program, DecisionBlock(program)
        self.batches = [RecourseBlock(batch, program.dimension) for batch in program.batches]
        self.blocks: list[Block] = [self.first, *self.batches]
        losses = [(batch.members, batch.smooth) for batch in program.batches]
        losses.append((np.arange(program.size), program.smooth))
        self.smooth = [(members, loss) for members, loss in losses if loss is not None]
        self.length = _typical([block.offset for block in self.blocks])
        costs = [np.abs(each.q) + each.h * self.length for each in self.batches]
        self.price = _typical(costs)
        self.steepest = max(self.price, *map(_steepest, self.batches, costs))
        for block in self.blocks:
            block.start(self.length, _FIRST_PRICE * self.price)
        self.is_finishing, self.last_steps = False, _LAST_STEPS

    def run(self, search: Search) -> None:
        self.weights = search.task.probabilities
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            for number in range(1, _MOST_STEPS + 1):
                search.control.check()
                if not self._iterate(search):
                    return
                logger.debug("interior point, round %d: complementarity %.2e", number, self.gap)
                if search.control.report is not None:
                    search.control.report(search.gap)

    @property
    def guess(self) -> Floats | None:
        """The latest decision, if the first stage allows it and it has not run away."""
        x = self.first.x
        return x if np.abs(x).max() < _FARTHEST * self.length and self.program.allows(x) else None

    def _iterate(self, search: Search) -> bool:
        """Returns whether to go on."""
        x, size = self.first.x, self.program.size
        losses, estimates, jacobian = np.empty(size), np.empty(size), np.empty((len(x), size))
        for each in self.batches:
            each.measure(x)
            losses[each.members], jacobian[:, each.members] = each.losses, each.jacobian
            estimates[each.members] = each.losses - dot(each.u, each.residual)
        smooth = [(members, loss.at(x)) for members, loss in self.smooth]
        for members, value in smooth:
            losses[members] += value.losses
            estimates[members] += value.losses
            jacobian[:, members] += value.jacobian()
        self.products = [dot(block.room, block.lam) for block in self.blocks]
        self.gap = self._weighted(self.products)
        is_finite = np.isfinite(estimates).all() and 0 <= self.gap < math.inf
        if not (is_finite and np.abs(x).max() < _FARTHEST * self.length):
            return False
        hessian = self._reweigh(search.task, estimates, jacobian)
        for members, value in smooth:
            weights = self.weights[members]
            hessian += value.hessian(weights if len(value.losses) > 1 else weights.sum()[None])
        self.first.measure(jacobian @ self.weights)
        mean, trial, found = float(self.weights @ losses), copy(search), None
        trial.unit = min(float(self.weights @ np.abs(losses - search.constant)), 1.0) or 1.0
        trial.keep(Candidate(x, losses, Extreme(mean, self.weights)))  # for the gap's scale
        allowance = trial.allowance * _LOOSEST / max(search.control.tol, _LOOSEST)
        if self.gap <= allowance and (gap := self.gap + self._error()) <= allowance:
            found = Candidate(self._on_bounds(x, allowance), losses, search.task.weigh(losses))
            search.unit = trial.unit
            search.keep(found)
            search.raise_bound(mean - gap)
            self.is_finishing |= search.value - search.bound <= _FINISH * allowance
        if self.is_finishing:
            self.last_steps -= 1
            if self.last_steps < 0 or (found is not None and not self._is_blurred(found.x)):
                return False
        self._step(hessian, (_SHARPEST if self.is_finishing else _FINISH / 4) * allowance)
        return True

    def _reweigh(self, task: Task, losses: Floats, jacobian: Floats) -> Floats:
        """Take the worst weights, and return what their reaction to x adds to its Hessian."""
        terms = rounded_worst_case(task, losses, _ROUNDING * self.gap or 1.0)
        self.weights = np.sum([term.weights for term in terms], axis=0)
        hessian = np.zeros((len(jacobian),) * 2)
        add_reweighting(hessian, task, terms, jacobian, losses - self.weights @ losses)
        return hessian

    def _weighted(self, tables: Sequence[Floats]) -> float:
        """The sum over the blocks, given a number for each of their scenarios."""
        pairs = zip(self.batches, tables[1:], strict=True)
        return float(tables[0][0] + sum(self.weights[b.members] @ table for b, table in pairs))

    def _error(self) -> float:
        """What the unmet equations add to the gap; infinite if they are out of tolerance."""
        errors, tolerance = [], MASTER_TOLERANCE + 1e-13 * self.length
        for block in self.blocks:
            unmet = np.abs(block.reduced - block.gather @ block.lam)
            if not (
                np.abs(block.residual).max(initial=0.0) <= tolerance
                and unmet.max(initial=0.0) <= _DUAL_TOLERANCE * self.price
            ):
                return math.inf
            errors.append(dot(unmet, np.abs(block.z)) + np.abs(dot(block.u, block.residual)))
        return self._weighted(errors)

    def _on_bounds(self, x: Floats, allowance: float) -> Floats:
        """The losses are not found again, so no move may cost much at the steepest penalty."""
        lower, upper = self.program.bounds
        near = min(RECOURSE_TOLERANCE * min(self.length, 1.0), _FINISH * allowance / self.steepest)
        moved = np.where(x < lower + near, lower, np.where(x > upper - near, upper, x))
        for _, loss in self.smooth:  # a root is too steep at zero for this
            if not np.abs(loss.at(moved).losses - loss.at(x).losses).max() <= near * self.price:
                return x
        return moved if self.program.allows(moved) else x

    def _is_blurred(self, x: Floats) -> bool:
        """Whether the barrier holds a decision just off its bound, as 1e-6 in place of 0."""
        room = np.abs(x - np.array(self.program.bounds)).min(axis=0)
        return bool(((room > 0) & (room < _BLUR * self.length)).any())

    def _step(self, hessian: Floats, least_gap: float) -> None:
        """Each scenario goes as far as it can, which takes far fewer steps than one length does."""
        for each in self.batches:
            hessian = hessian + each.factorise(self.weights[each.members])
        self.first.factorise(hessian)
        steps = self._newton(self._corrected(self._newton([None] * len(self.blocks)), least_gap))
        for block, step in zip(self.blocks, steps, strict=True):
            block.advance(step, _TO_BOUNDARY / np.maximum(block.reach(step), _TO_BOUNDARY))

    def _corrected(self, predictors: list[Direction], least_gap: float) -> list[Floats]:
        """For each block, the aim c over the room s. The better the predictor, the lower c."""
        seconds, left = [], []
        for block, step, now in zip(self.blocks, predictors, self.products, strict=True):
            length = 1 / np.maximum(block.reach(step), 1.0)
            seconds.append(step.room * step.lam * length)
            left.append(np.maximum((1 - length) * now + length * seconds[-1].sum(axis=0), 0.0))
        unmet = self._weighted([dot(np.abs(b.u), np.abs(b.residual)) for b in self.blocks])
        gap = max(
            max((self._weighted(left) / (self.gap or 1.0)) ** 3, _LEAST_FALL) * self.gap,
            min(_OVER_INFEASIBILITY * unmet, _SLOWEST_FALL * self.gap),
            least_gap,
        )
        aim = gap / max(self._weighted([np.full(b.size, len(b.room)) for b in self.blocks]), 1.0)
        pulls = []
        for block, second, after, now in zip(
            self.blocks, seconds, left, self.products, strict=True
        ):
            own = after**3 / now**2 / len(block.room)
            pulls.append((np.fmax(aim, own) - second) / block.room)
        return pulls

    def _newton(self, pulls: Sequence[Floats | None]) -> list[Direction]:
        pairs = list(zip(self.batches, pulls[1:], strict=True))
        forces = [each.force(self.weights[each.members], pull) for each, pull in pairs]
        first = self.first.solve(np.sum(forces, axis=0), pulls[0])
        dx = self.first.in_decisions(first.z)
        return [first, *(each.solve(dx, pull) for each, pull in pairs)]


def _typical(tables: Sequence[Floats]) -> float:
    sizes = np.abs(np.concatenate([table[:, :100].ravel() for table in tables]))
    return float(sizes[sizes > 0].mean()) if sizes.any() else 1.0


def _steepest(batch: RecourseBlock, costs: Floats) -> float:
    """What a unit of a decision costs if the dearest recourse makes up for it."""
    sizes = np.abs(batch.matrix).max(axis=0, initial=0.0)
    prices = costs.max(axis=1)[sizes > 0] / sizes[sizes > 0]
    return float(prices.max(initial=0.0) * np.abs(batch.links).sum(axis=(0, 1)).max())
