"""Solves on a copy, in which no claim of the solver's is passed on unchecked.

| Its claim  | The check                                                                        |
| optimal    | the objective was scaled as it is at the answer; the rows hold, integers rounded |
| infeasible | it still is with no objective                                                    |
| unbounded  | it is feasible, and the optimum in a box improves however large the box is       |
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyomo.environ as pyo

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.backends.highs_driver import driver_for
from pyomo_dro.backends.pyomo_solver import Answer, Driver
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.expressions.walker import degree_of, free_variables, is_constant, number_of
from pyomo_dro.scenarios.problem import Expression
from pyomo_dro.solvers.external.copy import Copy
from pyomo_dro.solvers.external.scaling import MODERATE
from pyomo_dro.solvers.external.values import FEASIBLE, broken_among, holds

Writer = Callable[[Any], Expression]  # adds rows to a workspace, and returns the objective

BOXES = (1e3, 1e6, 1e9, 1e12)  # tried in turn while a problem seems unbounded
RUNAWAY = 1e18  # CBC calls a variable of 3e20 optimal
MISSCALED = 30  # an objective this much smaller at the answer than was assumed is solved again
RESCALINGS = 40  # each gains about nine of a float's 308 powers of ten
SPARE_NODES = 100  # of branching on a big M, once there is a feasible point


class PyomoProblem(NamedTuple):
    rows: list[Any]  # those of the copy that hold
    write: Writer
    weights: Floats  # the objective is about as large as these weights make the losses


class CheckedSolver:
    """Each solve starts at the copy's point, and moves it only to a feasible one."""

    def __init__(self, copy: Copy, driver: Driver, is_convex: bool) -> None:
        """`is_convex` is of the model with its integers relaxed."""
        self.copy, self.driver, self.is_convex = copy, driver, is_convex
        self._exact_integers = copy.has_big_m  # or once rounding has broken a row

    def minimise(self, problem: PyomoProblem, control: Control, *, persist: bool = True) -> Answer:
        """The value and the bound are in the losses' units. "unbounded" is only a suspicion.

        Without `persist`, no other ending than "solved" is looked into.
        """
        answer = self._rescaled(problem, control)
        if answer.ending in ("solved", "time_limit") or not persist:
            return answer
        if answer.loaded and not self.driver.is_interior:  # at a limit that its user set
            return answer
        found = self.feasible_point(problem, control)
        if found.ending in ("infeasible", "time_limit"):
            return Answer(found.ending)
        if self.driver.is_interior and answer.ending != "unbounded":
            # A norm or a logarithm has no derivative at the usual start, zero.
            logger.info("%s failed (%s), so it starts elsewhere", self.driver.name, answer.message)
            start = self.copy.point()
            self.copy.nudge(~self.copy.held(), 1.0)
            if (again := self._rescaled(problem, control)).ending in ("solved", "time_limit"):
                return again
            self.copy.move_to(start)
        return answer._replace(ending="failed") if answer.ending == "infeasible" else answer

    def feasible_point(self, problem: PyomoProblem, control: Control) -> Answer:
        copy = self.copy
        with copy.workspace(problem.rows) as work:
            problem.write(work)
            solver = self
            if self.driver.is_interior and degree_of([row.body for row in self._rows()]) <= 1:
                solver = CheckedSolver(copy, driver_for("highs"), is_convex=True)
            answer = solver.in_workspace(0.0, control)
        return Answer("infeasible") if answer.ending == "unbounded" else answer

    def within_boxes(
        self,
        problem: PyomoProblem,
        control: Control,
        is_enough: Callable[[Answer], bool] = lambda _: False,
    ) -> Answer:
        """For a problem that `minimise` left open. An answer that `is_enough` has no bound."""
        copy = self.copy
        reach = max(1.0, float(np.abs(copy.point()).max(initial=0)) / BOXES[-2])
        # Elsewhere, what is best within a box says nothing of what lies farther out.
        is_local = not copy.integer.any() and (
            self.is_convex or not self.driver.conventions.is_global
        )
        best, point, is_improving = Answer("failed"), copy.point(), False
        for size in BOXES:
            logger.info("no optimum was found, so the variables are held within %g", reach * size)
            with copy.boxed(reach * size):
                answer = self.minimise(problem, control)
            if answer.ending == "time_limit":
                return answer._replace(bound=-math.inf)
            if answer.ending != "solved":
                best = best._replace(message=answer.message)
                continue
            is_inside = not copy.beyond(0.9 * reach * size).any()
            if is_inside and is_local:
                return answer
            if is_enough(answer):
                return answer._replace(bound=-math.inf)
            is_better = answer.value < best.value - control.tol * copy.scale.size
            is_improving = is_better and best.loaded and not is_inside
            if is_better:
                best, point = answer, copy.point()
        copy.move_to(point)
        if is_improving:
            return Answer("unbounded")
        return best if is_local else best._replace(bound=-math.inf)

    def _rescaled(self, problem: PyomoProblem, control: Control) -> Answer:
        copy = self.copy
        if self.driver.is_interior:
            copy.leave_overflow(problem.weights)
        copy.measure(problem.weights)
        for _ in range(RESCALINGS):
            unit, size = copy.unit, copy.scale.size
            with copy.workspace(problem.rows) as work:
                objective = problem.write(work)
                answer = self.in_workspace(objective, control)
                if answer.ending == "solved" and self.driver.is_interior:
                    answer = self._followed_outwards(answer, objective, control)
            if not answer.loaded:
                return answer
            if copy.magnify_small_rows():
                logger.info("a row with tiny terms was broken, so it is scaled up")
                continue
            copy.measure(problem.weights)
            if unit < MISSCALED * copy.unit and size < MISSCALED * copy.scale.size:
                return answer
            if answer.ending == "time_limit":
                return answer._replace(bound=-math.inf)
            logger.info("the objective is far smaller than at the start, so it is scaled again")
        return Answer("failed", message="the objective's scale did not settle")

    def _followed_outwards(self, answer: Answer, objective: Expression, control: Control) -> Answer:
        """Ipopt stops where the slope is small, although over a long way a small slope adds up."""
        copy = self.copy
        for _ in range(RESCALINGS):
            point = copy.point()
            far = ~copy.held() & (np.abs(point) > MODERATE[1])
            if not far.any():
                break
            logger.info("some variables are very large, so they are solved for in larger units")
            further = self._rounded(objective, control, far)[0]
            if further.ending in ("unbounded", "time_limit"):
                return Answer(further.ending)
            gain = answer.value - further.value
            if further.ending != "solved" or gain <= control.tol / 10 * abs(answer.value):
                copy.move_to(point)
                break
            answer = further
        return answer

    def in_workspace(self, objective: Expression, control: Control) -> Answer:
        """One solve, with branching where an integer's tolerance times a big M broke a row.

        The engine's tree branches on a fraction. GLPK returns its integers already rounded, so
        this one branches on an integer of the broken row.
        """
        copy = self.copy
        best, point = Answer("infeasible"), copy.point()
        bounds: list[float] = []
        pending: list[tuple[float, dict[int, tuple[float, float]]]] = [(-math.inf, {})]
        spare = SPARE_NODES
        while pending and spare:
            floor, limits = pending.pop()
            if floor >= best.value - control.tol / 4 * copy.scale.size:
                bounds.append(floor)
                continue
            spare -= best.loaded
            with copy.limited(limits):
                answer, culprit = self._rounded(objective, control)
            if culprit is not None and not self._exact_integers:
                logger.info("rounding broke a row, so integers are now held more tightly")
                self._exact_integers = True
                pending.append((floor, limits))
            elif culprit is not None:
                at = float(copy.variables[culprit].value)
                low, high = limits.get(culprit, (copy.lower[culprit], copy.upper[culprit]))
                parts = [(a, b) for a, b in ((at, at), (low, at - 1), (at + 1, high)) if a <= b]
                pending += [(max(floor, answer.bound), limits | {culprit: ab}) for ab in parts]
            elif not limits:
                return answer
            elif answer.ending != "infeasible":
                bounds.append(max(floor, answer.bound))
                if answer.value < best.value or (answer.ending != "solved" and not best.loaded):
                    best, point = answer, copy.point()
                if answer.ending == "time_limit":
                    best, spare = best._replace(ending="time_limit"), 0
        copy.move_to(point)
        return best._replace(bound=min([*bounds, *(floor for floor, _ in pending), best.value]))

    def _rounded(
        self, objective: Expression, control: Control, far: Bools | None = None
    ) -> tuple[Answer, int | None]:
        """The answer, and the position of an integer in a row that rounding has broken."""
        copy, before = self.copy, self.copy.point()
        with self._prepared(objective, far) as prepared:
            answer = self._run(prepared, control)
        found = np.where(np.isnan(copy.point()) | copy.held(), before, copy.point())
        if answer.loaded:
            copy.move_to(np.where(copy.held(), found, copy.tidied(found)))
            if answer.ending == "solved":
                self._require_whole(found)
            if answer.ending == "solved" and copy.beyond(RUNAWAY).any():
                answer = Answer("unbounded")
            broken = broken_among(self._rows())
            for variable in free_variables(row.body for row in broken):
                if not variable.is_continuous() and answer.ending == "solved":
                    return answer, copy.position_of(variable)
            value = number_of(objective)
            if (
                answer.loaded
                and math.isfinite(value)
                and all(holds(row, 10 * FEASIBLE) for row in broken)
            ):
                return answer._replace(value=value), None
            if answer.ending == "solved":
                answer = Answer("failed", message="its point breaks a constraint, or has no value")
        copy.move_to(before)
        return answer._replace(loaded=False, value=math.inf), None

    def _run(self, objective: Expression, control: Control) -> Answer:
        copy, work = self.copy, self.copy.model.work
        unit, offset = copy.unit, copy.scale.offset
        work.del_component("objective")
        if is_constant(objective) or objective.is_fixed():
            if work.component("spare") is None:  # some solvers refuse a model with no objective
                work.spare = pyo.Var(bounds=(0, 1), initialize=0.0)
            unit, offset = 1.0, number_of(objective)
            work.objective = pyo.Objective(expr=work.spare)
        else:
            work.objective = pyo.Objective(expr=(objective - offset) / unit)
        # Each inequality adds its complementarity to an interior-point solver's error.
        slack = 0.01 * control.tol * max(copy.scale.size / unit, 1.0) / copy.inequalities
        integers = bool((copy.integer & ~copy.held()).any())
        answer = self.driver.run(
            copy.model,
            control,
            slack,
            integers=integers,
            convex=self.is_convex,
            exact_integers=self._exact_integers,
            exact_bounds=copy.has_roots,
        )
        return answer._replace(bound=answer.bound * unit + offset)

    @contextmanager
    def _prepared(self, objective: Expression, far: Bools | None) -> Iterator[Expression]:
        """A root has no slope at zero, so an interior-point solver must neither start there nor
        have to go there."""
        with ExitStack() as stack:
            if self.driver.is_interior and self.copy.has_roots:
                stack.enter_context(self.copy.pinned(self._rows()))
                self.copy.step_inside()
            if far is not None:
                objective = stack.enter_context(
                    self.copy.in_own_units(far, self._rows(), objective)
                )
            yield objective

    def _rows(self) -> list[Any]:
        return list(self.copy.model.component_data_objects(pyo.Constraint, active=True))

    def _require_whole(self, point: Floats) -> None:
        if np.any(self.copy.integer & (np.abs(point - np.round(point)) > 1e-4)):
            raise UnsupportedError(
                f"Solver '{self.driver.name}' returned fractions for integer variables. Pass a "
                "mixed-integer solver as solver=."
            )
