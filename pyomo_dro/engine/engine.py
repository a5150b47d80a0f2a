"""The engine's `Optimizer`: scales a program, picks the method, and scales the answer back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.branching import Branching
from pyomo_dro.engine.component import OutOfTime, UnboundedRecourse
from pyomo_dro.engine.cutting import LARGEST_INTEGER, CuttingPlanes, Oracles
from pyomo_dro.engine.diagnosis import why_infeasible
from pyomo_dro.engine.extensive import ExtensiveForm, nonzeros_of
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.optimizer import Effort, Evaluation, Optimum
from pyomo_dro.engine.part_steps import PartSteps
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.scaling import scaled
from pyomo_dro.engine.scenario_cuts import ScenarioCuts
from pyomo_dro.engine.search import Infeasible, OutOfScale, Question, Search, Unbounded, sides_of
from pyomo_dro.errors import (
    InfeasibleError,
    LimitError,
    SolverError,
    TimeLimitError,
    UnboundedError,
)
from pyomo_dro.sets.ball import Divergence

CUTTING_PLANES, EXTENSIVE_FORM = "cutting planes", "extensive form"
SCENARIO_CUTS = "cuts by scenario"
_TIE_BREAK = 1e-6
_FEW = 8
_MOST_RESCALINGS = 8  # each follows a thousandfold growth


class Engine:
    """`make_losses` builds the oracles, here or on a cluster. `method` overrides the choice."""

    def __init__(
        self, program: Program, make_losses: Callable[..., Losses] = Losses, method: str = ""
    ) -> None:
        self._unscaled = None if program.is_linear else program
        self._scale(program)
        self.make_losses, self.method = make_losses, method
        self.is_tied = len(self.program.ties.limits.lower) > 0
        self._is_coupled = False  # an expectation has turned out to change the recourse
        self._point: Floats | None = None

    def _scale(self, program: Program, seen: Floats | None = None) -> None:
        self.program, self.units = scaled(program, seen)
        self.sides = sides_of(self.program.expectations)
        for oracle in ("_losses", "_oracles"):
            vars(self).pop(oracle, None)

    @property
    def can_solve(self) -> bool:
        """A smooth loss has no extensive form to fall back on."""
        return self.program.is_linear or (self._can_cut and not self._terms_hold_recourse)

    @property
    def _can_cut(self) -> bool:
        program = self.program
        is_binary = program.integer & (program.bounds.lower >= 0) & (program.bounds.upper <= 1)
        return not (self.is_tied or self._is_coupled) and (
            not program.has_integer_recourse or (not self.sides and bool(is_binary.all()))
        )

    @cached_property
    def _terms_hold_recourse(self) -> bool:
        return any(
            (
                (batch.entries.row > batch.row_count) & (batch.entries.col > self.program.dimension)
            ).any()
            for batch in self.program.batches
        )

    def _choose(self, divergence: Divergence | None) -> str:
        program = self.program
        if not (self._can_cut and program.is_linear):
            return CUTTING_PLANES if self._can_cut else EXTENSIVE_FORM
        if self.method:
            return self.method
        dimension, nonzeros = program.dimension, nonzeros_of(program)
        if program.has_integer_recourse:
            is_small = dimension > 16 or program.size < 4
        elif not any(len(batch.integer) for batch in program.batches):
            is_small = divergence is None and nonzeros < 3000
        elif program.integer.any():
            is_small = nonzeros < 1000 * dimension
        else:
            is_small = nonzeros < 3000 + 250 * dimension or program.size < 10
        is_wide = dimension > 500 and nonzeros < 3e6
        if is_small or (is_wide and not self._has_many_parts):
            return EXTENSIVE_FORM
        return CUTTING_PLANES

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

    @cached_property
    def _scenario_cuts(self) -> ScenarioCuts:
        return ScenarioCuts(self.program, self._losses)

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
        try:
            return self._optimum(
                self._search(Question(divergence, probabilities, among, effort, start))
            )
        except Infeasible as error:
            raise InfeasibleError(why_infeasible(self.program, among, error.suspects)) from None
        except UnboundedRecourse as error:
            raise self._unbounded_recourse(error) from None
        except Unbounded:
            raise UnboundedError(
                "The model is unbounded: the objective improves without limit. Add the missing "
                "bounds or constraints, or check the objective's sense."
            ) from None

    def _search(self, question: Question) -> Search:
        seen = np.zeros(self.program.dimension)
        for _ in range(_MOST_RESCALINGS):
            start = None if question.start is None else question.start / self.units.decisions
            search = Search(replace(question, start=start))
            search.method = self._choose(question.divergence)
            try:
                self._run_until_stopped(search)
            except OutOfScale as far:
                x = far.x * self.units.decisions
                question, seen = replace(question, start=x), np.maximum(seen, np.abs(x))
                self._rescale(seen)
                continue
            if seen.any() and search.stopped == "stalled" and search.bound == -np.inf:
                break
            return search
        raise SolverError(
            f"The decision has run past {seen.max():.0e} and no bound has been found: the model is "
            "probably unbounded. Add the missing bounds or constraints."
        )

    def _rescale(self, seen: Floats) -> None:
        assert self._unscaled is not None
        before = self.units.decisions
        self._scale(self._unscaled, seen)
        is_unchanged = np.array_equal(before, self.units.decisions)
        if is_unchanged or (seen[self.program.integer] > LARGEST_INTEGER).any():
            raise LimitError(
                "An integer variable in the nonlinear loss is too large for a proven answer: the "
                f"limit is {LARGEST_INTEGER:,.0f}. Make it continuous, and round the result."
            )

    def _run_until_stopped(self, search: Search) -> None:
        try:
            self._run_or_refute(search)
        except OutOfTime:
            search.stopped = "time_limit"
        except KeyboardInterrupt:
            if search.best is None or search.is_closed:  # "optimal" would hide the Ctrl-C
                raise
            search.stopped = "interrupted"

    def _run_or_refute(self, search: Search) -> None:
        """A model is only unbounded if it is feasible, which an endless ray does not show."""
        try:
            self._run(search)
        except (Unbounded, UnboundedRecourse):
            anything = Engine(self.program.without_loss(), self.make_losses)
            feasibility = Search(replace(search.question, start=None))
            feasibility.method = anything._choose(search.question.divergence)
            anything._run(feasibility)
            raise

    def _run(self, search: Search) -> None:
        if search.method != EXTENSIVE_FORM:
            if not self._terms_hold_recourse:
                self._cut(search)
                return
            try:
                self._cut(search)
            except (Unbounded, UnboundedRecourse):
                self._is_coupled = True
            finally:
                if search.best is not None and not self._shares_recourse(search):
                    self._is_coupled, search.best = True, None
            if not self._is_coupled:
                return
            search.method, search.best = EXTENSIVE_FORM, None
        is_separable = not (self.sides or self.is_tied)
        self._extensive.run(search, (lambda x: self._losses.at(x)) if is_separable else None)

    def _cut(self, search: Search) -> None:
        program, question = self.program, search.question
        if self._suits_scenario_cuts and (start := self._start(question)) is not None:
            search.method = SCENARIO_CUTS
            # Fewer scenarios than decisions give few cuts a pass, and a small extensive form.
            is_few = program.size < program.dimension and nonzeros_of(program) < 1e6
            self._scenario_cuts.run(search, start, passes=50 if is_few else 300)
            if search.is_closed:
                return
            if is_few:
                self.method = search.method = EXTENSIVE_FORM
                self._run(search)
                return
            search.method = CUTTING_PLANES
        method = CuttingPlanes
        if program.integer.any() or program.has_integer_recourse:
            method = Branching
        elif self._has_many_parts:
            method, search.question = PartSteps, replace(question, start=self._start(question))
        method(program, self._oracles, search, lambda: self._has_ray(question)).run()

    @property
    def _has_many_parts(self) -> bool:
        """Whether there are many decisions, and the loss is a sum of about as many cheap parts."""
        program = self.program
        if self.sides or program.dimension < 50 or len(program.batches) > 20:
            return False
        return program.is_linear and 2 * self._losses.part_count >= program.dimension * len(
            program.batches
        )

    @property
    def _suits_scenario_cuts(self) -> bool:
        program = self.program
        if self.sides or program.integer.any() or program.has_integer_recourse:
            return False
        if self.method or not (program.is_linear and program.dimension):
            return self.method == SCENARIO_CUTS and program.dimension > 0
        # Its master grows with the scenarios, so it must save many costly passes.
        return program.size <= 200 * program.dimension and self._losses.traits()[1]

    def _start(self, question: Question) -> Floats | None:
        """The caller's start if it meets the first stage, or else the best for a few scenarios."""
        if question.start is not None and self.program.allows(question.start):
            return question.start
        possible = np.flatnonzero(question.probabilities)
        few = np.zeros(self.program.size, bool)
        few[possible[:: len(possible) // _FEW + 1]] = True
        program = self.program.subset(few)
        uniform = np.full(program.size, 1 / program.size)
        search = Search(Question(None, uniform, uniform > 0, replace(question.effort, report=None)))
        try:
            ExtensiveForm(program).run(search, None)
        except (Infeasible, Unbounded):
            return None
        return None if search.best is None else search.best.x

    def _shares_recourse(self, search: Search) -> bool:
        """Cutting planes give the loss and each term a best recourse of its own, which is only a
        relaxation. The answer stands if one recourse is best for all, and their sum finds it."""
        best, among = search.best, search.question.among
        assert best is not None and best.terms is not None
        apart = np.vstack([best.losses, best.terms])[:, among]
        together = self._activities(best.x, self._recourse(best.x, 0.0, 1.0))
        if not np.allclose(together[:, among], apart, rtol=1e-10, atol=1e-8):
            return False
        # The two sides of one expectation each had a recourse of their own.
        terms, weigh = np.where(among, together[1:], 0.0), search.question.weigh
        return all(
            side.is_met_by(weigh(side.sign * terms[side.expectation]).value - 1e-8)
            for side in self.sides
        )

    def _has_ray(self, question: Question) -> bool:
        if not self.program.is_linear:
            return False
        directions = Engine(self.program.recession(), self.make_losses, CUTTING_PLANES)
        search = Search(replace(question, start=None))
        directions._cut(search)
        return search.value < -1e-9

    def _unbounded_recourse(self, error: UnboundedRecourse) -> UnboundedError:
        return UnboundedError(
            f"The recourse of scenario {self.program.label(error.args[0])} is unbounded. Add the "
            "missing bounds or constraints, or check the objective's sense."
        )

    def _optimum(self, search: Search) -> Optimum:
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
        terms = np.empty((0, len(losses))) if terms is None else terms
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
            method=search.method,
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
        losses = self._losses.at(x)
        if len(self.units.outputs) == 1:
            return losses[None]
        try:
            recourse = self._recourse(x, multipliers, _TIE_BREAK)
        except UnboundedRecourse:  # a term can improve for ever at no cost
            recourse = self._recourse(x, multipliers, 0.0)
        outputs = self._activities(x, recourse)
        if not self._terms_hold_recourse:
            outputs[0] = losses
        outputs[:, np.isinf(losses)] = 0.0
        outputs[0, np.isinf(losses)] = np.inf
        return outputs

    def _activities(self, x: Floats, recourse: list[Floats]) -> Floats:
        count = len(self.units.outputs)
        outputs = np.zeros((count, self.program.size))
        for batch, y in zip(self.program.batches, recourse, strict=True):
            rows = batch.entries.rows(batch.row_count + np.arange(count))
            outputs[:, batch.members] = batch.activity(rows, count, x, y)
        return outputs

    def _recourse(self, x: Floats, multipliers: Any, favour: float) -> list[Floats]:
        """The best recourse, with `favour` more on each expectation's term."""
        if not self._terms_hold_recourse:
            return self._losses.recourse(x)
        mix = self._mix(multipliers)
        for side in self.sides:
            mix[1 + side.expectation] += side.sign * favour
        return Losses(self.program, mix).recourse(x)

    def recourse(self, optimum: Optimum) -> list[Floats]:
        """For each batch: scenarios x variables."""
        if self._point is None:
            found = self._recourse(optimum.x / self.units.decisions, 0.0, 1.0)
        else:
            found = self._extensive.recourse(self._point)
        return [y.T * unit for y, unit in zip(found, self.units.recourse, strict=True)]
