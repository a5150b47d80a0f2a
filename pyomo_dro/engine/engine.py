"""The engine's `Optimizer`: scales a program, and runs methods until one closes the gap."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimum, ScenarioValues
from pyomo_dro.engine.methods.assembly import MethodRunner
from pyomo_dro.engine.methods.choice import Choice, Method, applies, choose_method, seconds_to_beat
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from pyomo_dro.engine.methods.infeasibility import across_scenarios, check_feasible
from pyomo_dro.engine.methods.search import Infeasible, Search, Task, Unbounded
from pyomo_dro.engine.methods.unboundedness import LARGEST_INTEGER, OutOfScale
from pyomo_dro.engine.oracles.component import UnboundedRecourse, UnsuitedRecourse
from pyomo_dro.engine.oracles.outputs import Oracles
from pyomo_dro.engine.oracles.shards import Shards
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.program.program import EXPECTATION_TOLERANCE
from pyomo_dro.engine.program.scaling import scaled
from pyomo_dro.errors import InfeasibleError, LimitError, RunawayError, SolverError, UnboundedError
from pyomo_dro.sets.ball import RiskMeasure

_MOST_RESCALINGS = 8  # each follows a thousandfold growth
_SECONDS_TO_DIAGNOSE = 5.0  # for each test of some scenarios; one that runs out counts as feasible
_RAY_REACH = 1e3  # of the recourse along a ray of length 1, in an LP that needs bounds on it
_FALLING = -1e-9  # a slope along a ray that is more than rounding


class Engine:
    """`shards` places the scenarios, here or on a cluster. `method` overrides the first choice."""

    def __init__(
        self, program: Program, shards: Callable[..., Shards] = Shards, method: Method | None = None
    ) -> None:
        self._unscaled = None if program.is_linear else program
        self.shards, self.method = shards, method
        self.failed: list[Method] = []  # an interval's many solves need not each find that out
        self._scale(program)

    def _scale(self, program: Program, seen: Floats | None = None) -> None:
        self.program, self.units = scaled(program, seen)
        self.oracles = Oracles(self.program, self.shards)
        self.methods = MethodRunner(self.oracles, self._has_ray)

    @property
    def can_solve(self) -> bool:
        if not any(applies(method, self.oracles) for method in Method):
            return False
        try:
            if any(batch.curves for batch in self.program.batches):
                self.oracles.exact.traits()
        except UnsuitedRecourse as reason:
            logger.info("the engine has no oracle for the recourse: %s", reason)
            return False
        return True

    def minimise(
        self,
        risk: RiskMeasure | None,
        probabilities: Floats,
        control: Control,
        *,
        start: Floats | None = None,
        among: Bools | None = None,
    ) -> Optimum:
        task = Task(
            risk, probabilities, np.ones(self.program.size, bool) if among is None else among
        )
        try:
            return self._optimum(*self._search_at_scale(task, control, start))
        except (Unbounded, UnboundedRecourse) as error:
            # A model is only unbounded if it is feasible, which an endless ray does not show.
            logger.info("the objective has no limit, if any decision is feasible")
            anything = Engine(self.program.without_loss(), self.shards)
            anything.minimise(risk, probabilities, control.inner(), among=among)
            raise self._unbounded(error) from None

    def _search_at_scale(
        self, task: Task, control: Control, start: Floats | None
    ) -> tuple[Search, Method]:
        """A smooth loss hides the size of its optimum, so the units may have to follow it."""
        seen = np.zeros(self.program.dimension)
        for _ in range(_MOST_RESCALINGS):
            search = Search(task, control, constant=self.program.constant)
            try:
                method = self._search(
                    search, None if start is None else start / self.units.decisions
                )
            except OutOfScale as far:
                start = far.x * self.units.decisions
                seen = np.maximum(seen, np.abs(start))
                logger.info("a decision has reached %.1e, so the model is scaled again", seen.max())
                self._rescale(seen)
                continue
            if not (seen.any() and search.status == "stalled" and search.bound == -math.inf):
                return search, method
            break
        raise RunawayError(
            f"The decision has run past {seen.max():.0e} and no bound has been found: the model is "
            "probably unbounded. Add the missing bounds or constraints."
        )

    def _rescale(self, seen: Floats) -> None:
        if (seen[self.program.integer] > LARGEST_INTEGER).any():
            raise LimitError(
                "An integer variable in the nonlinear loss is too large for a proven answer: the "
                f"limit is {LARGEST_INTEGER:,.0f}. Make it continuous, and round the result."
            )
        assert self._unscaled is not None
        self._scale(self._unscaled, seen)

    def _search(self, search: Search, start: Floats | None) -> Method:
        """Returns the last method that ran."""
        is_robust, tried = search.task.risk is not None, list(self.failed)
        if tried:
            logger.info("leaving out %s, after an earlier solve of this model", " and ".join(tried))
        choice = choose_method(self.oracles, is_robust, tried)
        if self.method is not None and applies(self.method, self.oracles):
            choice = Choice(self.method, "it was asked for")
        while True:
            assert choice is not None
            logger.info("%s, because %s", *choice)
            search.seconds_to_beat = seconds_to_beat(choice.method, self.oracles, tried)
            failure = self._attempt(choice.method, search, start)
            if failure is None and (search.is_done or search.status == "optimal"):
                return choice.method
            tried.append(method := choice.method)
            logger.info(
                "%s ended at a gap of %.1e: %s", method, search.gap, failure or "it stalled"
            )
            if (choice := choose_method(self.oracles, is_robust, tried)) is None:
                if failure is not None and search.best is None:
                    raise failure
                return method
            self.failed = list(tried)
            start = start if search.best is None else search.best.x

    def _attempt(self, method: Method, search: Search, start: Floats | None) -> SolverError | None:
        """Returns what went wrong, if another method may do better."""
        is_relaxation = self.program.terms_hold_recourse and method is not Method.EXTENSIVE_FORM
        try:
            with search.stoppable():
                self.methods.run(method, search, start)
        except SolverError as error:
            return error
        except Infeasible as error:
            return self._confirm_infeasible(search, error.suspects)
        except (Unbounded, UnboundedRecourse):
            if not is_relaxation:
                raise
            search.best = None
            return SolverError("an expectation's term is unbounded on its own")
        if is_relaxation and search.best is not None and not self._shares_recourse(search):
            search.best = None
            if not search.stopped:
                return SolverError("an expectation changes the best recourse")
        return None

    def _confirm_infeasible(self, search: Search, suspects: Ints | None) -> SolverError:
        program = self.program

        def are_feasible(scenarios: Ints) -> bool:
            form = ExtensiveForm(program.subset(np.isin(np.arange(program.size), scenarios)))
            with (control := search.control.for_at_most(_SECONDS_TO_DIAGNOSE)).stoppable() as stop:
                is_feasible = form.is_feasible(control)
            unfinished.append(stop.reason is not None)
            return bool(stop.reason) or is_feasible

        unfinished: list[bool] = []
        suspects = np.flatnonzero(search.task.among) if suspects is None else suspects.astype(int)
        check_feasible(suspects, are_feasible, program.label)
        cause = across_scenarios(program.expectation_names, program.is_tied)
        if cause is None and not program.is_linear:
            cause = (
                "No decision is feasible and keeps every function in its domain. Relax the model."
            )
        if cause is None and any(unfinished):
            cause = (
                "No decision is feasible in every scenario. Give the recourse a penalised slack."
            )
        if cause is not None:
            raise InfeasibleError(cause)
        search.bound = -math.inf
        return SolverError(
            "The model is at the edge of feasibility: one method finds no decision, and another "
            "finds one. Loosen its tightest constraints a little."
        )

    def _shares_recourse(self, search: Search) -> bool:
        """Benders gives the loss and each term a best recourse of its own, which is only a
        relaxation. The answer stands if one recourse is best for all, and their sum finds it."""
        best, task = search.best, search.task
        assert best is not None and best.terms is not None
        recourse = self.oracles.recourse(best.x, search.control.with_grace())
        together = self.program.outputs(best.x, recourse)
        apart = np.vstack([best.losses, best.terms])[:, task.among]
        if not np.allclose(together[:, task.among], apart, rtol=1e-10, atol=EXPECTATION_TOLERANCE):
            return False
        # The two sides of one expectation each had a recourse of their own.
        worst = (task.weigh(s.sign * together[1 + s.expectation]).value for s in self.program.sides)
        pairs = zip(self.program.sides, worst, strict=True)
        return all(side.is_met_by(value - EXPECTATION_TOLERANCE) for side, value in pairs)

    def _has_ray(self, method: Method, search: Search) -> bool:
        """Whether the worst case of a linear program falls for ever along some direction."""
        reach = _RAY_REACH if method is Method.EXTENSIVE_FORM else math.inf
        directions = Engine(self.program.recession(reach), self.shards)
        along = Search(search.task, search.control.inner(1e-6))
        directions.methods.run(method, along, None)
        if along.stopped:
            search.control.stop()
        return along.value < _FALLING

    def _unbounded(self, error: Exception) -> UnboundedError:
        fix = "Add the missing bounds or constraints, or check the objective's sense."
        if isinstance(error, UnboundedRecourse):
            name = self.program.label(error.args[0])
            return UnboundedError(f"The recourse of scenario {name} is unbounded. {fix}")
        return UnboundedError(
            f"The model is unbounded: the objective improves without limit. {fix}"
        )

    def _optimum(self, search: Search, method: Method) -> Optimum:
        best, units, among = search.best, self.units, search.task.among
        if best is None and search.stopped:
            search.control.stop()
        if best is None:
            raise SolverError(
                "No feasible decision was found, yet the model is not provably infeasible. Loosen "
                "its tightest constraints a little, or pass another solver in solver=."
            )
        multipliers = np.zeros(len(units.outputs) - 1)
        for side, multiplier in zip(self.program.sides, search.multipliers, strict=False):
            multipliers[side.expectation] += side.sign * multiplier
        losses = best.losses
        terms = np.empty((0, len(losses))) if best.terms is None else best.terms
        if best.point is not None and not among.all():
            alone = self.oracles.outputs(best.x, multipliers, search.control.with_grace())
            losses, terms = np.where(among, losses, alone[0]), np.where(among, terms, alone[1:])
        if not (len(search.multipliers) or self.program.integer.any() or search.task.risk):
            multipliers[[side.expectation for side in self.program.sides]] = np.nan
        unit = float(units.outputs[0])
        logger.info("%s: %s, at a gap of %.1e", method, search.status, search.gap)
        return Optimum(
            x=best.x * units.decisions,
            value=best.value * unit,
            bound=min(search.bound, best.value) * unit,
            gap=search.gap,
            status=search.status,
            losses=losses * unit,
            weights=best.worst.weights,
            terms=terms * units.outputs[1:, None],
            multipliers=multipliers * unit / units.outputs[1:],
            method=str(method),
            point=best.point,
            constant=search.constant * unit,
        )

    def evaluate(
        self, x: Floats, control: Control, multipliers: Floats | None = None
    ) -> ScenarioValues:
        units = self.units.outputs
        prices = 0.0 if multipliers is None else multipliers * units[1:] / units[0]
        try:
            outputs = self.oracles.outputs(x / self.units.decisions, prices, control)
        except UnboundedRecourse as error:
            raise self._unbounded(error) from None
        return ScenarioValues(outputs[0] * units[0], outputs[1:] * units[1:, None])

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        """For each batch: scenarios x variables."""
        if optimum.point is None:
            found = self.oracles.recourse(optimum.x / self.units.decisions, control)
        else:
            assert self.methods.extensive is not None
            found = self.methods.extensive.recourse(optimum.point)
        tables = zip(found, self.units.recourse, self.program.batches, strict=True)
        return [(y.T * unit)[:, : len(y) - batch.auxiliary_count] for y, unit, batch in tables]
