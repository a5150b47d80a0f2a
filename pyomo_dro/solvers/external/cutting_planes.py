"""min_x max_p p @ loss(x) on a Pyomo solver, by cutting planes in p (Kelley, 1960).

The solver minimises the worst of the weightings found so far, which bounds the optimum from below.
The true worst case at its answer bounds it from above, and is the next weighting. Where the solver
takes the ball's dual (Ben-Tal et al., 2013), the second round solves that instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.pyomo_solver import Answer, NoAnswerError
from pyomo_dro.control import logger
from pyomo_dro.engine.interfaces import ScenarioValues
from pyomo_dro.engine.methods.search import Candidate, Search, close_gap
from pyomo_dro.errors import SolverError, UnboundedError, UnsupportedError
from pyomo_dro.sets.ball import Divergence, Extreme
from pyomo_dro.sets.divergences import CVaR, TotalVariation
from pyomo_dro.solvers.external.mixture import SimplicialDecomposition
from pyomo_dro.solvers.external.recourse import PyomoRecourse
from pyomo_dro.solvers.external.relaxation import ExpectationSide, PyomoCuts, Relaxation
from pyomo_dro.solvers.external.values import FEASIBLE

PATIENCE = 25  # idle rounds before giving up, and one more for each decision
FINEST_TOL = 1e-13  # a float has little more to give


class CuttingPlanes:
    """A candidate's `x` is a whole point of the copy, recourse included."""

    def __init__(self, relaxation: Relaxation, search: Search, *, proven: bool, mix: bool) -> None:
        """With `mix`, the solver is given weighted sums only. With `proven`, its bounds hold."""
        self.relaxation, self.search, self.proven = relaxation, search, proven
        self.solver, self.driver = relaxation.solver, relaxation.solver.driver
        self.copy, self.control, self.task = relaxation.copy, search.control, search.task
        self.q, self.risk = self.task.probabilities, self.task.risk
        self.cuts = PyomoCuts(self.task, self.q)
        self.mixture = SimplicialDecomposition(self.task) if mix and self.risk else None
        self.levels: list[float] = []  # the relaxations' optima; bounds only if `proven`
        self._rescalings = 0  # of expectations; each tightens the relaxation, as a cut does
        self._at_box = False  # whether a box held the latest round's answer back
        self.method = "simplicial decomposition" if self.mixture else "cutting planes"
        if self.risk is None:
            self.method = "extensive form"

    def run(self, check_bounded: Callable[[], None]) -> None:
        """Afterwards the search has a decision, unless it was stopped.

        `check_bounded` is called when a relaxation first seems unbounded, and may raise.
        """
        self._check_bounded = cache(check_bounded)
        search, patience = self.search, PATIENCE + len(self.copy.written.decisions)
        with search.stoppable():
            try:
                close_gap(search, self._trials(), self._take, patience=patience, name=self.method)
            except NoAnswerError as error:
                if search.best is None:
                    raise
                logger.info("keeping the best decision so far: %s", error)
            if search.best is None:
                raise SolverError(
                    f"Solver '{self.driver.name}' found no decision that holds throughout the "
                    "ball. Rescale the model, or choose another with solver=."
                )

    def _trials(self) -> Iterator[Answer]:
        search = self.search
        yield from self._recorded(self._solve_relaxation())
        if self.risk is None and search.status == "optimal":
            return
        # On the dual of a magnified expectation, SCIP can branch without end.
        needs_cuts = self.mixture or self._at_box or self._rescalings
        if isinstance(self.risk, Divergence) and not needs_cuts:
            yield from self._solve_dual(self.risk)
        while True:
            bounds, cuts = (search.value, search.bound), self._cut_count()
            yield from self._recorded(self._solve_relaxation())
            has_new_cut = self.mixture is not None or self._cut_count() > cuts
            if (search.value, search.bound) == bounds and (
                search.status == "optimal" or not has_new_cut
            ):
                return

    def _cut_count(self) -> int:
        of_sides = sum(len(side.cuts.rows) for side in self.relaxation.sides)
        return len(self.cuts.rows) + of_sides + self._rescalings

    def _recorded(self, answer: Answer) -> Iterator[Answer]:
        """Take the answer's bound, have its point evaluated, and stop if the solver was stopped."""
        if self.proven:
            self.levels.append(answer.bound)
        elif answer.ending == "solved" and not self._at_box:
            self.levels.append(answer.value)
        self._set_bound()
        yield answer
        if answer.ending == "time_limit":
            self.control.stop()

    @property
    def level(self) -> float:
        """The highest relaxation, of those that the best decision does not refute."""
        if not self.proven:
            return self.levels[-1] if self.levels else -math.inf
        value = self.search.value
        size = max(abs(value), self.copy.scale.size, self.copy.unit)
        ceiling = value + 10 * max(self.control.tol, FEASIBLE) * size
        return max((level for level in self.levels if level <= ceiling), default=-math.inf)

    def _set_bound(self) -> None:
        """Unlike the engine's, this bound may fall: a solver's word is not a proof."""
        search, level = self.search, self.level
        # An optimum of exactly zero is reached only up to rounding.
        is_zero = max(abs(search.value), abs(level)) < self.copy.scale.noise
        search.bound = search.value if is_zero else min(level, search.value)

    @property
    def _tol(self) -> float:
        """The relative gap at which the search is closed."""
        search = self.search
        return max(search.allowance / (abs(search.value) or 1.0), FINEST_TOL)

    def _solve_relaxation(self) -> Answer:
        relaxation, control, search = self.relaxation, self.control, self.search
        problem = relaxation.with_cuts(self.cuts) if self.risk else relaxation.counterpart()
        if search.value - search.bound <= control.tol * abs(search.value) < math.inf:
            control = control.inner(min(control.tol, self._tol))
        # Ipopt takes long to diverge, so it is not asked to again.
        is_hopeless = self._at_box and self.driver.is_interior and not relaxation.sides
        answer = Answer("unbounded") if is_hopeless else self.solver.minimise(problem, control)
        if answer.ending == "failed" and answer.loaded and not self.driver.is_interior:
            logger.info("%s stopped early (%s)", self.driver.name, answer.message)
            return answer
        if boxed := answer.ending in ("unbounded", "failed"):
            self._check_bounded()
            # A few weightings may be unbounded where the whole ball is not: a box yields more.
            answer = self.solver.within_boxes(problem, control, self._calls_for_a_cut)
        elif answer.ending == "solved" and answer.bound == -math.inf:
            self.proven = False  # the solver reports no bound
        if answer.ending == "infeasible":
            raise self._infeasible()
        if answer.ending == "unbounded":
            raise UnboundedError(
                f"Objective '{self.copy.problem.objective.name}' improves without limit. Add the "
                "missing bound or constraint."
            )
        if answer.ending == "failed":
            raise self.driver.no_answer(answer.message)
        self._at_box = boxed and answer.bound == -math.inf
        return answer

    def _solve_dual(self, divergence: Divergence) -> Iterator[Answer]:
        """The whole counterpart in one solve, where the solver takes it."""
        is_linear = isinstance(divergence, CVaR | TotalVariation)
        if not is_linear and not self.driver.is_interior:
            return
        try:
            dual = self.relaxation.counterpart(divergence)
            answer = self.solver.minimise(dual, self.control, persist=False)
        except UnsupportedError as error:  # a user's divergence with no conjugate
            answer = Answer("failed", message=str(error))
        if answer.ending not in ("solved", "time_limit"):
            logger.info("going on by cutting planes, as the dual failed: %s", answer.message)
            return
        self.method = "dual"
        # Ipopt may stop short on a smooth dual, so there a weighted problem gives the proof.
        is_proof = is_linear or not self.proven
        yield from self._recorded(answer if is_proof else answer._replace(bound=-math.inf))

    def _take(self, search: Search, answer: Answer) -> None:
        """Offer the answer's decision, and add the cuts that it calls for."""
        found = self._weigh(answer) if answer.loaded else None
        if found is not None and self.mixture is not None:
            losses = self._finite(found)
            base = self.level if self.level > -math.inf else float(self.q @ losses)
            point, weights = self.mixture.add(self.copy.point(), losses, base)
            self.cuts = PyomoCuts(self.task, weights)
            self.copy.move_to(point)
            self._weigh(answer)

    def _weigh(self, answer: Answer) -> ScenarioValues | None:
        """The copy's point. None if it breaks an expectation somewhere in the ball."""
        copy, found = self.copy, self.copy.evaluation()
        if not np.isfinite(self._finite(found)).all():
            raise self.driver.no_answer("its point has no value")
        if copy.magnify_small_expectations(self._highest):
            logger.info("an expectation with tiny terms was broken, so it is scaled up")
            self._rescalings += 1
            return None
        if not self._violated(found):
            self._offer(found)  # first as it is, in case the time runs out
        is_open = answer.value - answer.bound > self.control.tol * copy.scale.size
        if is_open or not self._evenly_weighted:
            found = PyomoRecourse(self.solver).improved(self.task.among, self.control)
        if self.risk is not None and self.mixture is None:
            self.cuts.add(self._worst(found).weights)
        violated = self._violated(found)
        for side, weights in violated:
            side.cuts.add(weights)
        if violated:
            return None
        self._offer(found)
        return found

    @property
    def _evenly_weighted(self) -> bool:
        """Whether the latest solve gave every scenario enough weight to get its best recourse.

        Under cuts, a scenario's weight is a mixture of its weights in them.
        """
        weights = np.array(self.cuts.weightings)[:, self.task.among]
        is_cut = self.method != "dual" and not self.mixture
        return is_cut and weights.min() >= 0.1 / weights.shape[1]

    def _offer(self, found: ScenarioValues) -> None:
        self.search.constant = self.copy.scale.offset
        self.search.offer(Candidate(self.copy.point(), self._finite(found), self._worst(found)))
        self._set_bound()

    def _finite(self, found: ScenarioValues) -> Floats:
        return np.where(self.q > 0, found.losses, 0.0)

    def _worst(self, found: ScenarioValues) -> Extreme:
        return self.task.weigh(self._finite(found))

    def _highest(self, terms: Floats) -> float:
        return self.task.weigh(np.where(self.q > 0, terms, 0.0)).value

    def _violated(self, found: ScenarioValues) -> list[tuple[ExpectationSide, Floats]]:
        """The sides that some weights in the ball break, each with the worst such weights."""
        violated = []
        for side in self.relaxation.sides if self.risk is not None else ():
            terms = side.sign * np.where(self.q > 0, found.terms[side.expectation], 0.0)
            weights = self.task.weigh(terms).weights
            # What the solver's own tolerance lets through, no further cut would remove.
            allowed = max(side.sign * side.limit, *(cut @ terms for cut in side.cuts.weightings))
            size = max(abs(side.limit), float(self.q @ np.abs(terms)), 0.01)
            if weights @ terms > allowed + 0.1 * self.control.tol * size:
                violated.append((side, weights))
        return violated

    def _calls_for_a_cut(self, answer: Answer) -> bool:
        """Whether the ball makes the copy's point worse than the solver took it to be."""
        found, value = self.copy.evaluation(), self.search.value
        if np.isfinite(self._finite(found)).all() and not self._violated(found):
            value = min(value, self._worst(found).value)
        return value > answer.value + FEASIBLE * abs(answer.value)

    def _infeasible(self) -> Exception:
        if self.search.best is not None:
            return self.driver.no_answer("it lost feasibility")
        if not self.proven:
            return SolverError(
                f"Solver '{self.driver.name}' found no feasible point. The model is not "
                "known to be convex, so there may be one: give the variables better starting "
                "values, or pass a global solver as solver=."
            )
        return self.relaxation.infeasibility(self.control)
