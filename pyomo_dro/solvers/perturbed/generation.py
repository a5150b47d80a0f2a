"""Column-and-constraint generation (Zeng and Zhao, 2013), for more vertices than can be listed.

    min over x of  risk_i [ max over vertices v of  Q(x, sample_i + v) ]

The master has a copy of the recourse Q for each vertex found so far, so its optimum is a lower
bound. Each sample's worst vertex against that decision gives an upper bound, and the next copy.
Until that vertex is proven, `worst_case` bounds its loss, so there is a safe decision from the
first round on. Early masters are solved only roughly (Tsang, Shehadeh and Curtis, 2023).
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimizer, Optimum, relative_gap
from pyomo_dro.engine.methods.search import Candidate, Search, Task, close_gap
from pyomo_dro.errors import InfeasibleError, TimeLimitError, UnboundedError
from pyomo_dro.sets.ball import Extreme, worst_weights
from pyomo_dro.sets.vertices import WorstVertex
from pyomo_dro.solvers.perturbed.adversary import Adversary
from pyomo_dro.solvers.perturbed.affine_rules import AffineRules
from pyomo_dro.solvers.perturbed.points import OptimizerFor, at_points
from pyomo_dro.solvers.perturbed.worst_case import WorstCase, worst_corner
from pyomo_dro.transforms.perturbation.counterpart import Counterpart, OnDemand
from pyomo_dro.transforms.perturbation.worst import has_corners

METHOD = "column-and-constraint generation"
_BOUND_ROUNDS = 6  # a bound alone is not worth masters that are any larger
_MASTER_SHARE = 0.9  # of the time left, so that a master's last decision can still be evaluated
_FIRST_SHARE = 0.5  # the first master's, since a first upper bound can take seconds
_FIRST_LOOSENESS = 1e-3  # of the first master, whose vertices are only guesses
_LOOSENESS = 0.01  # of the gap that is left, for each later master
_FIRST_BOUNDING = 0.04  # the gap to the local search from which a close upper bound is of use
_BOUNDING_STEP = 0.01  # that gap falls by this factor between two such bounds
_NEGLIGIBLE = 0.2  # one cause of the gap is not worth work while it is this share of the other
_PROOF_SECONDS = 10.0  # for one sample's MILP
_FIRST_REVIEW_SECONDS = 20.0
_CLOSED_SECONDS = 5.0  # to make a value exact that is within the tolerance already


def search_for(counterpart: Counterpart, control: Control) -> Search:
    """A search over the original samples, or over the counterpart's scenarios if it splits them."""
    q = counterpart.problem.probabilities
    return Search(Task(counterpart.measure, q, np.ones(len(q), bool)), control, unit=0.0)


def candidate_of(optimum: Optimum) -> Candidate:
    return Candidate(optimum.x, optimum.losses, Extreme(optimum.value, optimum.weights))


class NoSafeDecision(Exception):
    """The set has no vertices to prove, and no upper bound is finite."""


@dataclass
class _Trial:
    """A master's decision, and what is known of its worst case."""

    master: Optimum
    moves: list[Floats]  # the worst so far, for each part
    cases: dict[int, WorstCase]  # of the parts that are not quick to prove
    is_evaluated: bool = False
    is_bounded: bool = False
    found: Candidate = field(init=False)  # the decision at `moves`
    counted: dict[int, Floats] = field(init=False)  # each case's share of its losses

    @property
    def is_exact(self) -> bool:
        return not any(case.excess_over(self.counted[k]).any() for k, case in self.cases.items())


class _Review:
    """Without a deadline, the gap must halve whenever the time that has been spent doubles."""

    def __init__(self, seconds: float) -> None:
        self.began, self.seconds, self.gap = time.monotonic(), seconds, math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.began >= self.seconds

    def shows_progress(self, gap: float) -> bool:
        before, self.gap, self.seconds = self.gap, gap, 2 * (time.monotonic() - self.began)
        return gap <= before / 2


class VertexGeneration:
    """Serves one call of a public method, since the master keeps the vertices that it is given."""

    def __init__(self, counterpart: Counterpart, optimizer_for: OptimizerFor) -> None:
        self.counterpart, self.optimizer_for = counterpart, optimizer_for
        self.parts = counterpart.on_demand
        self.rounds: list[list[Floats]] = []  # in each, samples x columns for each part
        self.rules = [AffineRules(each.part.trends) for each in self.parts]
        self.is_unlisted = any(each.is_convex and each.vertices is None for each in self.parts)
        self.may_prove = all(has_corners(each.part.region) for each in self.parts)
        self.has_converged = False
        self.guesses = 0  # the first rounds, which no decision has chosen
        self.last: _Trial | None = None
        self.paused: Optimum | None = None  # the first master, if it only used up its share
        self.looseness = 0.0  # the gap that a master may leave, where that is above the tolerance
        self.next_bounding = _FIRST_BOUNDING  # the gap to the local search at which to bound
        self.half_time = 0.0  # with fewer seconds left, the first close bound can wait no longer

    def minimise(
        self, control: Control, start: Floats | None = None
    ) -> tuple[Optimum, list[Floats], bool]:
        """The best safe decision, each part's worst moves, and whether those are proven worst."""
        logger.info("%s, since the set has too many vertices to list", METHOD)
        search = search_for(self.counterpart, control)
        self.looseness = _FIRST_LOOSENESS if self.is_unlisted else 0.0
        self.half_time = control.seconds_left / 2
        self.review = _Review(_FIRST_REVIEW_SECONDS if control.deadline == math.inf else math.inf)
        with search.stoppable():
            close_gap(search, self._masters(search, start), self._evaluate, name=METHOD)
        if search.best is not None and search.is_closed and not search.stopped:
            brief = control.for_at_most(_CLOSED_SECONDS if self.is_unlisted else math.inf)
            with brief.stoppable():
                self._bound(search, trial := search.best.evaluation, brief, 0.0)
                self._prove(search, trial, brief)
        if (best := search.best) is None:
            if not (search.stopped or self.may_prove):
                raise NoSafeDecision
            raise TimeLimitError(
                "The run ended before any decision was proven safe against every move. Allow "
                "more time, or move fewer Params with params=[...]."
            )
        trial, status = best.evaluation, search.status
        master, is_exact = trial.master, trial.is_exact
        optimum = replace(
            master,
            value=best.value,
            bound=min(search.bound, best.value),
            gap=search.gap,
            status="safe_bound" if status == "stalled" and self.is_unlisted else status,
            losses=best.losses,
            weights=best.worst.weights,
            terms=np.empty((0, len(best.losses))),
            method=f"{METHOD}, with {master.method}",
        )
        return optimum, trial.moves, is_exact

    def raise_bound(self, search: Search, x: Floats) -> None:
        """Any moves bound the optimum from below. Start with those that hurt the decision `x`."""
        decisions = [x]

        def relax_at(search: Search, x: Floats) -> None:
            self.rounds.append(self._bad_moves(x, search.control))
            master = self._solve_master(search.control)
            search.constant = master.constant
            search.raise_bound(master.bound)
            decisions.append(master.x)

        integer = any(v.integer for each in self.parts for v in each.part.whole.recourse)
        # An expectation weighs one point for each sample, and integer recourse affords no more.
        once = integer or self.counterpart.problem.expectations or not self.parts
        rounds = 1 if once else _BOUND_ROUNDS
        close_gap(search, decisions, relax_at, patience=1, rounds=rounds, name="optimistic bound")

    def check_feasible(self, control: Control) -> None:
        """Raise `InfeasibleError` if a few moves show that no decision is robust."""
        self._add_far_corners()
        with contextlib.suppress(UnboundedError):
            self._solve_master(control)

    def _masters(self, search: Search, start: Floats | None) -> Iterator[Optimum]:
        self._add_far_corners()
        try:
            master = self._first_master(search.control, start)
        except UnboundedError:
            logger.info("two vertices leave the master unbounded, so it gets those of each axis")
            self._add_ends_of_axes()
            master = self._first_master(search.control, start)
        self.guesses = len(self.rounds)
        while True:
            search.constant = master.constant
            search.raise_bound(master.bound)
            yield master
            if self.has_converged:
                return
            master = self._solve_master(search.control, master.x)

    def _first_master(self, control: Control, start: Floats | None) -> Optimum:
        try:
            master = self._solve_master(control, start, _FIRST_SHARE)
        except TimeLimitError:
            return self._solve_master(control, start)
        self.paused = master if master.status == "time_limit" else None
        return master

    def _evaluate(self, search: Search, master: Optimum) -> None:
        is_paused = master is self.paused
        is_stopped = master.status in ("time_limit", "interrupted") and not is_paused
        if is_stopped and search.best is not None:
            search.control.check()  # the grace is only for a search with nothing to show
        control = search.control.with_grace() if is_stopped else search.control
        trial = self._trial(master, control)
        if trial.cases and (search.best is None or is_stopped):
            self._tighten(search, trial, WorstCase.bound_quickly, control)
        self._tighten(search, trial, WorstCase.search, control)
        if trial.cases and search.best is None:
            self._start_from_corners(search, control)

        def gap_to(bound: float) -> float:
            return relative_gap(trial.found.value, bound, master)

        def adds_nothing() -> bool:
            return gap_to(master.value) <= control.tol / 2 and not (self.looseness or is_paused)

        # Upper bounds are costly, so they wait until a local search finds little that matters.
        is_late = control.seconds_left < self.half_time or search.best is None
        is_review = self.is_unlisted and self.review.is_due
        is_last = is_stopped or is_review or adds_nothing()
        if is_last or is_late or gap_to(search.bound) <= self.next_bounding:
            known = trial.found.value - search.bound
            self._bound(search, trial, control, 0.0 if is_last else _NEGLIGIBLE * known)
            self.next_bounding, self.half_time = _BOUNDING_STEP * gap_to(search.bound), 0.0
        if is_stopped or ((is_review or adds_nothing()) and not search.is_closed):
            self._prove(search, trial, control)
        self.rounds.append(trial.moves)
        # Without proofs, more vertices are in vain once the upper bound makes most of the gap.
        is_in_vain = not self.may_prove and gap_to(search.bound) <= _NEGLIGIBLE * search.gap
        self.has_converged = adds_nothing() or (is_in_vain and trial.is_bounded)
        if is_review and not self.review.shows_progress(search.gap):
            logger.info("the gap has stopped closing, at %.1e", search.gap)
            self.has_converged = True
        if is_in_vain:
            self.next_bounding = math.inf
        self.looseness = min(self.looseness, _LOOSENESS * gap_to(search.bound))
        if self.looseness < control.tol or gap_to(master.value) <= control.tol:
            self.looseness = 0.0
        if master.status != "optimal" and (is_stopped or self.has_converged):
            search.stopped = master.status

    def _trial(self, master: Optimum, control: Control) -> _Trial:
        if self.last is not None and np.array_equal(self.last.master.x, master.x):
            return self.last
        cases, moves = {}, []
        for k, (each, last) in enumerate(zip(self.parts, self.rounds[-1], strict=True)):
            adversary = self._adversary(each, master.x, control)
            if not each.is_quick_to_prove:
                cases[k] = WorstCase(each, adversary, self.rules[k], last)
            moves.append(last if k in cases else adversary.searched(each))
        self.last = _Trial(master, moves, cases)
        return self.last

    def _start_from_corners(self, search: Search, control: Control) -> None:
        """A decision that is feasible at the worst corner of a containing box is safe."""
        corners = [worst_corner(each.part) for each in self.parts]
        known = [corner for corner in corners if corner is not None]
        if len(self.rounds) > self.guesses or len(known) < len(corners) or not self.is_unlisted:
            return
        optimizer, q = self._optimizer([known])
        with contextlib.suppress(InfeasibleError):
            inner = control.inner(_FIRST_LOOSENESS, _MASTER_SHARE)
            safe = optimizer.minimise(self.counterpart.divergence, q, inner)
            # Its losses are those of moves outside the set, so they bound nothing from below.
            trial = self._trial(replace(safe, losses=np.full(len(q), -math.inf)), control)
            self._tighten(search, trial, WorstCase.bound_quickly, control)

    def _bound(self, search: Search, trial: _Trial, control: Control, enough: float) -> None:
        # Without a deadline, a list of vertices will be gone through in any case.
        is_wanted = self.is_unlisted or (trial.cases and control.deadline < math.inf)
        if is_wanted and trial.found.value < math.inf:
            closely = partial(WorstCase.bound_closely, enough=enough / len(trial.cases))
            self._tighten(search, trial, WorstCase.bound_quickly, control)
            self._tighten(search, trial, closely, control)
        trial.is_bounded = True

    def _prove(self, search: Search, trial: _Trial, control: Control) -> None:
        """With a safe decision in hand and no deadline, a proof that drags on is given up."""
        if trial.is_exact or not self.may_prove:
            return
        is_optional = search.best is not None and control.deadline == math.inf
        seconds = _PROOF_SECONDS if is_optional else math.inf
        with control.stoppable() as stop:
            self._tighten(search, trial, partial(WorstCase.prove, seconds_each=seconds), control)
        if stop.reason:
            control.check()
            logger.info(
                "a sample's worst vertex takes over %g s to prove, so its bound stands", seconds
            )
            self.may_prove = False

    def _tighten(
        self,
        search: Search,
        trial: _Trial,
        step: Callable[[WorstCase, Control], None],
        control: Control,
    ) -> None:
        """Take the step in each part, and offer the decision at its upper bound, even on a stop."""
        try:
            for case in trial.cases.values():
                step(case, control)
            moves = [
                trial.cases[k].moves if k in trial.cases else m for k, m in enumerate(trial.moves)
            ]
            if not (trial.is_evaluated and all(map(np.array_equal, moves, trial.moves))):
                trial.found = self._candidate(trial.master, moves, control)
            trial.moves, trial.is_evaluated = moves, True
            trial.counted = {k: case.lower for k, case in trial.cases.items()}
        finally:
            if trial.is_evaluated:
                self._offer(search, trial)

    def _offer(self, search: Search, trial: _Trial) -> None:
        safe = self._safe_candidate(trial)
        # Exactness is worth a value that is higher by no more than the tolerance.
        is_final = trial.is_exact and safe.value - search.bound <= search.allowance
        if search.best is not None and (is_final or search.best.evaluation is trial):
            search.best = None
        if safe.value < math.inf:
            search.offer(safe)

    def _safe_candidate(self, trial: _Trial) -> Candidate:
        problem, found = self.counterpart.problem, replace(trial.found, evaluation=trial)
        if trial.is_exact:
            return found
        losses = found.losses.copy()
        for k, case in trial.cases.items():
            part, excess = self.parts[k], case.excess_over(trial.counted[k])
            losses[problem.templates[part.template].members] += excess * (part.share or 1.0)
        worst = worst_weights(losses, problem.probabilities, self.counterpart.measure)
        return replace(found, losses=losses, worst=worst)

    def _adversary(self, part: OnDemand, x: Floats, control: Control) -> Adversary:
        counterpart = self.counterpart
        return Adversary(
            counterpart.original, counterpart.decision(x), part.samples, self.optimizer_for, control
        )

    def _bad_moves(self, x: Floats, control: Control) -> list[Floats]:
        return [self._adversary(each, x, control).searched(each) for each in self.parts]

    def _candidate(self, master: Optimum, moves: list[Floats], control: Control) -> Candidate:
        """The master's decision against these moves, and those found before."""
        optimizer, q = self._optimizer([moves])
        before = master.losses.reshape(len(q), -1).max(axis=1)
        losses = np.maximum(optimizer.evaluate(master.x, control.inner()).losses, before)
        return Candidate(master.x, losses, worst_weights(losses, q, self.counterpart.measure))

    def _add_far_corners(self) -> None:
        """All the moves go up, and then down, but for those that can only hurt the other way."""
        parts = [each.part for each in self.parts]
        is_monotone = all(worst_corner(part) is not None for part in parts)
        for sign in (1.0,) if self.counterpart.problem.expectations or is_monotone else (1.0, -1.0):
            slopes = ([part.trends.get(k, sign) for k in part.region.columns] for part in parts)
            pairs = zip(parts, slopes, strict=True)
            self.rounds.append([part.region.argmax(np.array([g], float)) for part, g in pairs])

    def _add_ends_of_axes(self) -> None:
        """One column goes as far as it can, and the others lean the opposite way."""
        regions = [each.part.region for each in self.parts]
        slopes = [2 * np.eye(len(region.columns)) - 1e-3 for region in regions]
        for k in range(max(map(len, slopes))):
            for sign in (1.0, -1.0):
                pairs = zip(regions, slopes, strict=True)
                self.rounds.append([r.argmax(sign * s[None, k % len(s)]) for r, s in pairs])

    def _optimizer(self, rounds: list[list[Floats]]) -> tuple[Optimizer, Floats]:
        """For a scenario at each sample's move of each round, and their probabilities."""
        problem = self.counterpart.problem
        values: list[dict[int, Floats]] = [{} for _ in problem.templates]
        for each, *moves in zip(self.parts, *rounds, strict=True):
            table, position = np.stack(np.broadcast_arrays(*moves), 1), each.part.region.position
            values[each.template] |= {k: table[:, :, position[m]] for m, k in each.columns.items()}
        problem = at_points(problem, len(rounds), values)
        return self.optimizer_for(problem), problem.probabilities

    def _solve_master(
        self, control: Control, start: Floats | None = None, share: float = _MASTER_SHARE
    ) -> Optimum:
        control.check()
        rounds, ball = self.rounds if self.parts else [[]], self.counterpart.divergence
        optimizer, probabilities = self._optimizer(rounds)
        counts = np.full(len(probabilities) // len(rounds), len(rounds))
        risk = ball if len(rounds) == 1 else WorstVertex(ball, counts)
        inner = control.inner(max(control.tol / 4, self.looseness), share)
        return optimizer.minimise(risk, probabilities, inner, start=start)
