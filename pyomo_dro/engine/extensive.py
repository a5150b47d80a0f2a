"""All scenarios in one LP or MILP, with a cut at each worst-case weighting found so far."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.component import OutOfTime
from pyomo_dro.engine.highs import LinearProgram, Outcome
from pyomo_dro.engine.program import Box, Entries, Program, Rows
from pyomo_dro.engine.search import (
    Candidate,
    Infeasible,
    Question,
    Search,
    Side,
    Unbounded,
    sides_of,
)
from pyomo_dro.engine.weight_cuts import WeightCuts
from pyomo_dro.errors import LimitError

MOST_NONZEROS = 30_000_000
_INTERIOR_POINT_ROWS = 20_000


def nonzeros_of(program: Program) -> int:
    return sum(batch.size * (len(batch.entries.row) + 1) for batch in program.batches)


class ExtensiveForm:
    """The columns are the decisions, t, the recourse, and each output in each scenario."""

    def __init__(self, program: Program) -> None:
        if nonzeros_of(program) > MOST_NONZEROS:
            raise LimitError(
                f"This model must be solved with all scenarios written out, which takes "
                f"{nonzeros_of(program):,} nonzeros; the limit is {MOST_NONZEROS:,}. Use fewer "
                "samples, or make the recourse continuous and free of ties between scenarios."
            )
        self.program, self.sides = program, sides_of(program.expectations)
        self.t = one = program.dimension
        outputs = 1 + len(program.expectations.lower)
        widths = [batch.size * len(batch.integer) for batch in program.batches]
        self.starts = np.cumsum([one + 1, *widths])
        self.outputs = self.starts[-1] + np.arange(outputs * program.size).reshape(
            outputs, program.size
        )
        parts, owners = [program.rows, program.ties], []
        for batch, start in zip(program.batches, self.starts, strict=False):
            row, col, source, weight = batch.entries
            height, copy = batch.row_count + outputs, np.arange(batch.size)[:, None]
            shift = np.where(col > one, start - one - 1 + copy * len(batch.integer), 0)
            copies = Entries.fixed(
                (row + copy * height).ravel(),
                (col + shift).ravel(),
                (weight * batch.values[source].T).ravel(),
            )
            output_rows = batch.row_count + np.arange(outputs) + copy * height
            named = Entries.fixed(output_rows.ravel(), self.outputs.T[batch.members].ravel(), -1.0)
            limits = np.tile(np.hstack([batch.limits, np.zeros((2, outputs))]), batch.size)
            parts.append(Rows(Entries.join(copies, named), Box(*limits)))
            owners.append(np.repeat(batch.members, height))
        entries, self.limits = Rows.stack(parts).without_constant(one)
        self.owner = np.concatenate([np.empty(0, int), *owners])
        self.scenario_rows = len(self.limits.lower) - len(self.owner) + np.arange(len(self.owner))
        free = np.array([[-np.inf], [np.inf]])
        boxes = [np.tile(batch.bounds, batch.size) for batch in program.batches]
        self.bounds = Box(
            *np.hstack([program.bounds, free, *boxes, np.tile(free, self.outputs.size)])
        )
        flags = [np.tile(batch.integer, batch.size) for batch in program.batches]
        self.integer = np.concatenate(
            [program.integer, [False], *flags, np.zeros(self.outputs.size, bool)]
        )
        self.lp = LinearProgram(
            np.zeros(len(self.integer)), self.bounds, entries.merged(), self.limits
        )
        self.among = np.ones(program.size, bool)
        self.cuts: list[WeightCuts] = []  # for each side, and then for the objective
        self._directions: ExtensiveForm | None = None
        self._is_cold = True

    def is_feasible(self, seconds: float) -> bool:
        """Whether the scenarios are, before any `run` has added the expectations."""
        self.lp.set_integer(self.integer)
        return self.lp.solve(seconds) is not Outcome.INFEASIBLE

    def run(self, search: Search, best_losses: Callable[[Floats], Floats] | None) -> None:
        """`best_losses` gives the losses with each scenario's best recourse, if that is its own."""
        question = search.question
        self._reset(question.among)
        is_average = question.divergence is None
        self.lp.set_cost(
            np.append(self.outputs[0], self.t),
            np.append(question.probabilities * is_average, not is_average),
        )
        self.cuts = [
            WeightCuts(self.lp, question, self.outputs[1 + k], sign, limit)
            for k, sign, limit in self.sides
        ]
        if not is_average:
            self.cuts.append(WeightCuts(self.lp, question, self.outputs[0], t=self.t))
        for cuts in self.cuts:
            cuts.add(question.probabilities)
        if not self.integer.any():
            self._rounds(search)
        else:
            self._branch(search)
        self.improve_recourse(search, best_losses)

    def _reset(self, among: Bools) -> None:
        self.lp.truncate(len(self.limits.lower), len(self.integer))
        if not np.array_equal(among, self.among):
            lower, upper = self.limits.where(self.scenario_rows)
            kept = among[self.owner]
            self.lp.set_limits(
                self.scenario_rows, np.where(kept, lower, -np.inf), np.where(kept, upper, np.inf)
            )
            self.among = among.copy()
        if self.integer.any():
            self._fix(None)

    def _solve(self, question: Question) -> Outcome:
        lp = self.lp
        if self._is_cold and not lp.is_integer and lp.row_count > 1000:
            is_large = lp.row_count > _INTERIOR_POINT_ROWS
            lp.set_options(presolve="on", solver="ipm" if is_large else "choose")
        outcome = lp.solve(question.effort.seconds_left)
        if self._is_cold and not lp.is_integer:
            lp.set_options(presolve="off", solver="choose")
            self._is_cold = False
        return outcome

    def _rounds(self, search: Search, most: float = math.inf, cutoff: float = math.inf) -> None:
        """Add cuts to the LP until they close the gap."""
        question, rays, idle = search.question, 0, 0
        while most > 0 and idle < 50:
            outcome = self._solve(question)
            if outcome is Outcome.INFEASIBLE:
                raise Infeasible
            if outcome is Outcome.UNBOUNDED:
                rays += 1
                if question.divergence is None or rays > 2 or self.has_ray(question):
                    raise Unbounded
                assert self._directions is not None
                for mine, theirs in zip(self.cuts, self._directions.cuts, strict=True):
                    for weights in theirs.weightings:
                        mine.add(weights)
                continue
            if outcome is not Outcome.OPTIMAL:
                raise OutOfTime
            before = search.value - search.bound
            search.bound = max(search.bound, self.lp.value)
            point = self.lp.point()
            if question.divergence is None and self.sides:
                search.multipliers = -self.lp.duals()[len(self.limits.lower) :]
            cuts = self._offer(search, point)
            search.report()
            if search.is_closed or search.bound >= cutoff or not cuts:
                return
            for number, weights in cuts:
                self.cuts[number].add(weights)
            is_idle = search.best is not None and search.value - search.bound >= before
            most, idle = most - 1, idle + 1 if is_idle else 0

    def has_ray(self, question: Question) -> bool:
        """Whether the worst case falls for ever along some direction."""
        if self._directions is None:
            program = self.program.recession()
            for batch in program.batches:
                batch.bounds = Box(*np.clip(batch.bounds, -1e3, 1e3))
            self._directions = ExtensiveForm(program)
        search = Search(question)
        self._directions.run(search, None)
        return search.value < -1e-9

    def _offer(self, search: Search, point: Floats) -> list[tuple[int, Floats]]:
        """Offer the point if it is feasible. Returns the cuts that it violates."""
        question, outputs = search.question, point[self.outputs]
        worst, cuts = question.weigh(outputs[0]), []
        for number, side in enumerate(self.sides if question.divergence else ()):
            term = question.weigh(side.sign * outputs[1 + side.expectation])
            if not side.is_met_by(term.value):
                cuts.append((number, term.weights))
        if not cuts:
            search.offer(self._candidate(question, point))
        if question.divergence is not None and worst.value > point[self.t] + 1e-10:
            cuts.append((-1, worst.weights))
        return cuts

    def _candidate(self, question: Question, point: Floats) -> Candidate:
        point = point[: len(self.integer)]
        point = np.clip(np.where(self.integer, np.round(point) + 0.0, point), *self.bounds)
        outputs = point[self.outputs]
        return Candidate(
            point[: self.t], outputs[0], question.weigh(outputs[0]), outputs[1:], point
        )

    def recourse(self, point: Floats) -> list[Floats]:
        """For each batch, variables x scenarios."""
        spans = zip(self.program.batches, self.starts, self.starts[1:], strict=False)
        return [point[start:stop].reshape(batch.size, -1).T for batch, start, stop in spans]

    def _fix(self, point: Floats | None) -> None:
        """Hold the integers at their values in `point`; with none, make them continuous."""
        columns = np.flatnonzero(self.integer)
        self.lp.set_integer(np.zeros_like(self.integer))
        box = self.bounds.where(columns) if point is None else (np.round(point[columns]),) * 2
        self.lp.set_bounds(columns, *box)

    def _branch(self, search: Search) -> None:
        question, lp = search.question, self.lp
        relaxed = Search(replace(question, effort=question.effort.halved()))
        if question.divergence is not None:
            with suppress(OutOfTime):
                self._rounds(relaxed, most=20)
            search.bound = relaxed.bound
        tried = set()
        while not search.is_closed:
            self._fix(None)
            lp.set_integer(self.integer, gap=question.effort.tol / 3)
            if search.best is not None:
                lp.set_options(mip_rel_gap=0.0, mip_abs_gap=search.allowance / 3)
            outcome = self._solve(question)
            if outcome is Outcome.INFEASIBLE:
                raise Infeasible
            if outcome is Outcome.UNBOUNDED:
                raise Unbounded
            search.bound = max(search.bound, lp.bound)
            if outcome is not Outcome.OPTIMAL:
                if lp.has_point:
                    self._offer(search, lp.point())
                raise KeyboardInterrupt if outcome is Outcome.INTERRUPTED else OutOfTime
            point = lp.point()
            pick = np.round(point[np.flatnonzero(self.integer)]).astype(int).tobytes()
            if pick in tried:
                return
            tried.add(pick)
            self._settle(search, point)
            search.report()

    def _settle(self, search: Search, point: Floats) -> None:
        """The continuous variables, for the integers in `point`."""
        local = Search(search.question, looseness=0.3)
        self._fix(point)
        try:
            self._rounds(local, cutoff=search.value)
        except Infeasible:
            pass
        except OutOfTime:
            self._offer(search, point)
            raise
        finally:
            if local.best is not None and search.offer(local.best):
                search.multipliers = local.multipliers

    def improve_recourse(
        self, search: Search, best_losses: Callable[[Floats], Floats] | None
    ) -> None:
        """A scenario with little or no weight has had no reason to choose its best recourse."""
        question, best, lp = search.question, search.best, self.lp
        is_exact = question.divergence is None and not self.program.has_integer_recourse
        if best is None or (is_exact and question.probabilities[question.among].min() > 1e-5):
            return
        if best_losses is not None:
            losses = best_losses(best.x)
            if np.isfinite(losses[question.among]).all():
                worst = question.weigh(np.where(question.among, losses, 0.0))
                search.offer(Candidate(best.x, losses, worst), math.inf)
            return
        assert best.point is not None
        lower, upper = (side.copy() for side in self.bounds)
        held = np.append(np.arange(self.t), np.flatnonzero(self.integer))
        lower[held] = upper[held] = best.point[held]
        for side in [Side(-1, 1, 0.0), *self.sides]:
            columns = self.outputs[1 + side.expectation]
            (upper if side.sign > 0 else lower)[columns] = best.point[columns]
        everything = np.arange(len(lower))
        lp.set_integer(np.zeros_like(self.integer))
        lp.set_bounds(everything, lower, upper)
        lp.set_cost(np.append(self.outputs[0], self.t), np.append(question.among, 0.0))
        outcome = lp.solve()
        if outcome is Outcome.OPTIMAL:
            search.offer(self._candidate(question, lp.point()), math.inf)
        lp.set_bounds(everything, *self.bounds)
        if outcome is Outcome.UNBOUNDED:
            raise Unbounded
