"""The engine's `Optimizer`: scales a program, picks the method, and scales the answer back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.component import OutOfTime, UnboundedRecourse
from pyomo_dro.engine.cutting import CuttingPlanes, Oracles
from pyomo_dro.engine.diagnosis import why_infeasible
from pyomo_dro.engine.extensive import ExtensiveForm, nonzeros_of
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.optimizer import Effort, Evaluation, Optimum
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.scaling import scaled
from pyomo_dro.engine.search import Infeasible, Question, Search, Unbounded, sides_of
from pyomo_dro.engine.separable import is_separable
from pyomo_dro.errors import InfeasibleError, SolverError, TimeLimitError, UnboundedError
from pyomo_dro.sets.ball import Divergence

CUTTING_PLANES, EXTENSIVE_FORM = "cutting planes", "extensive form"
_TIE_BREAK = 1e-6


class Engine:
    """`make_losses` builds the oracles, here or on a cluster. `method` overrides the choice."""

    def __init__(
        self, program: Program, make_losses: Callable[..., Losses] = Losses, method: str = ""
    ) -> None:
        self.program, self.units = scaled(program)
        self.make_losses, self.method = make_losses, method
        self.sides = sides_of(self.program.expectations)
        self.is_separable = is_separable(self.program)
        self._point: Floats | None = None

    @property
    def can_cut(self) -> bool:
        """Whether cutting planes on the decision alone are exact for this program."""
        program = self.program
        if not program.has_integer_recourse:
            return self.is_separable
        is_binary = program.integer & (program.bounds.lower >= 0) & (program.bounds.upper <= 1)
        return self.is_separable and not self.sides and bool(is_binary.all())

    def _choose(self, divergence: Divergence | None) -> str:
        program = self.program
        if not (self.can_cut and program.is_linear):
            return CUTTING_PLANES if self.can_cut else EXTENSIVE_FORM
        if self.method:
            return self.method
        dimension, nonzeros = program.dimension, nonzeros_of(program)
        if program.has_integer_recourse:
            is_small = dimension > 16 or program.size < 4
        elif not any(len(batch.integer) for batch in program.batches):
            is_small = (divergence is None and nonzeros < 3000) or dimension > 500
        elif program.integer.any():
            is_small = nonzeros < 1000 * dimension
        else:
            is_small = nonzeros < dimension * (400 if divergence is None else 100) + dimension**2
        return (
            EXTENSIVE_FORM if is_small or (dimension > 500 and nonzeros < 3e6) else CUTTING_PLANES
        )

    def _mix(self, multipliers: Any = 0.0, loss: float = 1.0) -> Floats:
        return np.append(loss, np.broadcast_to(multipliers, len(self.units.outputs) - 1))

    @cached_property
    def _losses(self) -> Losses:
        return self.make_losses(self.program, self._mix())

    @cached_property
    def _oracles(self) -> Oracles:
        program, count = self.program, len(self.units.outputs) - 1
        if program.has_integer_recourse:
            return Oracles(self.make_losses(program, self._mix(), relaxed=True), [], self._losses)
        sides = [
            (side, self._mix(side.sign * np.eye(count)[side.expectation], loss=0.0))
            for side in self.sides
        ]
        oracles = [(side, self.make_losses(program, mix, checks=False)) for side, mix in sides]
        return Oracles(self._losses, oracles)

    @cached_property
    def _extensive(self) -> ExtensiveForm:
        return ExtensiveForm(self.program)

    def minimise(
        self,
        divergence: Divergence | None,
        probabilities: Floats,
        effort: Effort,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        among = np.ones(self.program.size, bool) if among is None else among
        start = None if start is None else start / self.units.decisions
        search = Search(Question(divergence, probabilities, among, effort, start))
        method = self._choose(divergence)
        try:
            self._run(search, method)
        except OutOfTime:
            search.stopped = "time_limit"
        except KeyboardInterrupt:
            if search.best is None:
                raise
            search.stopped = "interrupted"
        except Infeasible as error:
            raise InfeasibleError(why_infeasible(self.program, among, error.suspects)) from None
        except UnboundedRecourse as error:
            raise self._unbounded_recourse(error) from None
        except Unbounded:
            raise UnboundedError(
                "The model is unbounded: the objective improves without limit. Add the missing "
                "bounds or constraints, or check the objective's sense."
            ) from None
        return self._optimum(search, method)

    def _run(self, search: Search, method: str) -> None:
        question = search.question
        if method == CUTTING_PLANES:
            CuttingPlanes(
                self.program, self._oracles, search, lambda: self._has_ray(question)
            ).run()
            return
        best_losses = (lambda x: self._losses.at(x)) if self.is_separable else None
        self._extensive.run(search, best_losses)

    def _has_ray(self, question: Question) -> bool:
        if not self.program.is_linear:
            return False
        directions = Engine(self.program.recession(), self.make_losses, CUTTING_PLANES)
        search = Search(replace(question, start=None))
        directions._run(search, CUTTING_PLANES)
        return search.value < -1e-9

    def _unbounded_recourse(self, error: UnboundedRecourse) -> UnboundedError:
        return UnboundedError(
            f"The recourse of scenario {self.program.label(error.args[0])} is unbounded. Add the "
            "missing bounds or constraints, or check the objective's sense."
        )

    def _optimum(self, search: Search, method: str) -> Optimum:
        best, units = search.best, self.units
        if best is None and search.stopped == "time_limit":
            raise TimeLimitError("No feasible decision was found in time. Raise time_limit.")
        if best is None:
            raise SolverError(
                "No feasible decision was found, yet the model is not provably infeasible. Loosen "
                "its tightest constraints a little, or pass another solver in solver=."
            )
        multipliers = np.zeros(len(units.outputs) - 1)
        for side, multiplier in zip(self.sides, search.multipliers, strict=False):
            multipliers[side.expectation] += side.sign * multiplier
        losses, terms, self._point = best.losses, best.terms, best.point
        if terms is None:
            terms = (
                self._outputs(best.x, 0.0)[1:] if len(multipliers) else np.empty((0, len(losses)))
            )
        if best.point is not None and not search.question.among.all():
            alone = self._outputs(best.x, multipliers)
            losses = np.where(search.question.among, losses, alone[0])
            terms = np.where(search.question.among, terms, alone[1:])
        unit = float(units.outputs[0])
        return Optimum(
            x=best.x * units.decisions,
            value=best.value * unit,
            bound=min(search.bound, best.value) * unit,
            gap=search.gap,
            status="optimal" if search.gap <= search.question.effort.tol else search.stopped,
            losses=losses * unit,
            weights=best.worst.weights,
            terms=terms * units.outputs[1:, None],
            multipliers=multipliers * unit / units.outputs[1:],
            method=method,
        )

    def evaluate(self, x: Floats, multipliers: Floats | None = None) -> Evaluation:
        units = self.units.outputs
        prices = 0.0 if multipliers is None else multipliers * units[1:] / units[0]
        try:
            outputs = self._outputs(x / self.units.decisions, prices) * units[:, None]
        except UnboundedRecourse as error:
            raise self._unbounded_recourse(error) from None
        return Evaluation(outputs[0], outputs[1:])

    def _outputs(self, x: Floats, multipliers: Any) -> Floats:
        program, count = self.program, len(self.units.outputs)
        losses = self._losses.at(x)
        if count == 1:
            return losses[None]
        outputs = np.zeros((count, program.size))
        if self.is_separable and self.can_cut and len(self.sides) == count - 1:
            for side, oracle in self._oracles.sides:
                outputs[1 + side.expectation] = side.sign * oracle.at(x)
            outputs[0] = losses
        else:
            for batch, y in zip(program.batches, self._recourse(x, multipliers), strict=True):
                rows = batch.entries.rows(batch.row_count + np.arange(count))
                outputs[:, batch.members] = batch.activity(rows, count, x, y)
            outputs[0] = np.where(np.isinf(losses) | self.is_separable, losses, outputs[0])
        return np.where(np.isinf(losses) & (np.arange(count) > 0)[:, None], 0.0, outputs)

    def _recourse(self, x: Floats, multipliers: Any = 0.0) -> list[Floats]:
        """Among recourses that tie, the one that favours the expectations."""
        if not self.sides:
            return self._losses.recourse(x)
        mix = self._mix(0.0 if self.is_separable else multipliers)
        for side in self.sides:
            mix[1 + side.expectation] += side.sign * (1.0 if self.is_separable else _TIE_BREAK)
        return Losses(self.program, mix).recourse(x)

    def recourse(self, optimum: Optimum) -> list[Floats]:
        """For each batch: scenarios x variables."""
        if self._point is None:
            found = self._recourse(optimum.x / self.units.decisions)
        else:
            found = self._extensive.recourse(self._point)
        return [y.T * unit for y, unit in zip(found, self.units.recourse, strict=True)]
