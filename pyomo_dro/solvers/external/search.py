"""One robust solve on a Pyomo solver: relaxations from below, true worst cases from above."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.optimizer import Evaluation, Status, relative_gap
from pyomo_dro.errors import SolverError, TimeLimitError, UnboundedError, UnsupportedError
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.solvers.external.copy import numbers_of
from pyomo_dro.solvers.external.driver import Answer, NoAnswerError
from pyomo_dro.solvers.external.master import Master, Side, Writer
from pyomo_dro.solvers.external.mixture import Mixture
from pyomo_dro.solvers.external.recourse import Recourse
from pyomo_dro.transforms.divergence import Scale

# What makes a bound a proof: the solver's own word, a convex model's optimum, or nothing.
Proof = Literal["reported", "convex", "none"]

BOXES = (1e3, 1e6, 1e9)  # tried in turn while a relaxation is unbounded
PATIENCE = 25  # rounds in which neither bound moves, before giving up


class Incumbent(NamedTuple):
    point: Floats
    evaluation: Evaluation
    value: float
    weights: Floats


class Search:
    def __init__(
        self, master: Master, divergence: Divergence | None, proof: Proof, *, mix: bool
    ) -> None:
        """With `mix`, the solver is given weighted sums only."""
        self.master, self.divergence, self.proof = master, divergence, proof
        self.copy, self.q, self.effort = master.copy, master.q, master.effort
        self.recourse = Recourse(master.copy, master.driver)
        self.mixture = Mixture(self._worst) if mix and divergence is not None else None
        self.cuts = [self.q]
        self.best: Incumbent | None = None
        self.level = -math.inf  # the highest relaxation; only a bound where `proof` says so
        self.proven = proof != "none"
        self.box = 0  # the position in BOXES
        self.method = "average" if divergence is None else "mixtures" if mix else "cuts"

    @property
    def gap(self) -> float:
        if self.best is None:
            return math.inf
        # An optimum of exactly zero is reached only up to rounding.
        level = self.level + 1e-15 * self.copy.slope
        return relative_gap(self.best.value, level, self.best.evaluation.losses, self.best.weights)

    def run(self) -> Status:
        try:
            return self._run()
        except TimeLimitError:
            if self.best is None:
                raise
            return "time_limit"
        except NoAnswerError:
            if self.best is None:
                raise
            return "stalled"
        except KeyboardInterrupt:
            if self.best is None:
                raise TimeLimitError(
                    "Interrupted before any feasible decision was found."
                ) from None
            return "interrupted"

    def _run(self) -> Status:
        self._first_round()
        if self.divergence is not None and self.mixture is None and not self._done:
            self._dual_round(self.divergence)
        idle, before = 0, (math.inf, -math.inf)
        while not self._done:
            now = (self.best.value if self.best else math.inf, self.level)
            idle, before = idle + 1 if now == before else 0, now
            if idle > (PATIENCE + len(self.copy.written.decisions) if self.divergence else 1):
                if self.best is None:
                    raise SolverError(
                        f"Solver '{self.master.driver.name}' found no decision that holds "
                        "throughout the ball. Rescale the model, or choose another with solver=."
                    )
                return "stalled"
            self._round()
        if self.master.driver.family == "ipopt":
            self._refuse_runaway()
        return "optimal" if self.proven else "locally_optimal"

    def _refuse_runaway(self) -> None:
        """Ipopt stops where the slope is small, which a logarithm's is on its way to infinity."""
        assert self.best is not None
        copy, point = self.copy, self.best.point
        is_open = np.isinf(np.where(point > 0, copy.upper, copy.lower))
        far = copy.free & is_open & (np.abs(point) > BOXES[-1])
        if not far.any():
            return
        copy.move_to(np.where(far, 10 * point, point))
        with copy.fixed(far):
            answer, _ = self.master.solve(self.master.with_cuts([self.best.weights], None))
        gain = self.best.value - self._value_of(copy.evaluation())
        copy.move_to(point)
        if answer.ending == "solved" and gain > 10 * self.effort.tol * abs(self.best.value):
            raise self._unbounded()

    def _unbounded(self) -> UnboundedError:
        return UnboundedError(
            f"Objective '{self.copy.problem.objective.name}' improves without limit. Add the "
            "missing bound or constraint."
        )

    def _value_of(self, found: Evaluation) -> float:
        """The worst case, or infinity if it breaks an expectation."""
        if not np.isfinite(self._finite(found)).all() or self._violated(found):
            return math.inf
        return float(self._worst(found.losses) @ self._finite(found))

    @property
    def _done(self) -> bool:
        return self.gap <= self.effort.tol

    def _first_round(self) -> None:
        """Solve the average, again if its value shows that the objective was badly scaled."""
        copy = self.copy
        for _ in range(3):
            unit, size = copy.unit, copy.size
            self._round()
            losses = copy.evaluation().losses[self.q > 0]
            found = max(abs(float(self.q[self.q > 0] @ losses)), 1e-3 * np.abs(losses).mean())
            copy.size = found if 0 < found < math.inf else size
            if copy.unit > unit / 30 and copy.size > size / 30:
                return
            self.level, self.cuts = -math.inf, [self.q]

    def _round(self) -> None:
        master = self.master
        ball = self.divergence
        write = master.with_cuts(self.cuts, ball) if ball else master.counterpart(None, [])
        answer, level = master.solve(write)
        boxed = answer.ending not in ("solved", "time_limit", "infeasible")
        if boxed:
            answer, level = self._within_box(write, answer)
        if answer.ending == "infeasible":
            raise self._infeasible()
        self._take(answer, level)

    def _within_box(self, write: Writer, first: Answer) -> tuple[Answer, float]:
        """A few weightings may be unbounded where the whole ball is not: a box yields more."""
        while True:
            size = BOXES[self.box]
            answer, level = self.master.solve(write, size)
            if answer.ending == "time_limit":
                return answer._replace(bound=None), level
            if answer.ending == "solved":
                inside = np.abs(self.copy.point()[self.copy.free]).max() < size / 2
                if inside and first.ending == "failed" and not self.copy.integer.any():
                    return answer, level
                found = self.copy.evaluation()
                value = min(self._value_of(found), self.best.value if self.best else math.inf)
                if value > level + 1e-6 * abs(level):
                    return answer._replace(bound=-math.inf), -math.inf
            is_endless = first.ending == "unbounded" or (
                first.ending == "infeasible or unbounded" and self.best is not None
            )
            if self.box + 1 < len(BOXES):
                self.box += 1
            elif "infeasible" in answer.ending and not is_endless:
                return Answer("infeasible"), level
            elif is_endless or (answer.ending == "solved" and not inside):
                raise self._unbounded()
            else:
                raise self.master.driver.no_answer(first.message)

    def _infeasible(self) -> Exception:
        if self.best is not None:
            return self.master.driver.no_answer("it lost feasibility")
        if self.proof == "none":
            return SolverError(
                f"Solver '{self.master.driver.name}' found no feasible point. The model is not "
                "known to be convex, so there may be one: give the variables better starting "
                "values, or pass a global solver as solver=."
            )
        return self.master.infeasibility()

    def _dual_round(self, divergence: Divergence) -> None:
        """The whole counterpart in one solve, where the solver takes it."""
        if divergence.smooth and self.master.driver.family != "ipopt":
            return
        try:
            answer, level = self.master.solve(self.master.counterpart(divergence, self._scales()))
        except UnsupportedError:  # a user's divergence with no conjugate
            return
        if answer.ending in ("solved", "time_limit"):
            self.method = "dual"
            before = self.level
            self._take(answer, level)
            # Ipopt may stop short on a smooth dual, so there a weighted problem gives the proof.
            overshot = self.best is None or self.level > self.best.value + 1e-6 * abs(self.level)
            if overshot or (divergence.smooth and self.proof != "none"):
                self.level = before

    def _scales(self) -> list[Scale]:
        written, used = self.copy.written, self.q > 0
        scales = []
        for expressions in (written.outcomes, *written.terms):
            values = numbers_of(expressions)[used]
            centre = float(self.q[used] @ values)
            spread = math.sqrt(self.q[used] @ (values - centre) ** 2)
            if not spread > 1e-7 * abs(centre):
                spread = 1e-3 * abs(centre) or 1.0
            scales.append(Scale(centre, spread))
        return scales

    def _take(self, answer: Answer, level: float) -> None:
        """Record a solve's bound and decision, and the cuts that the decision calls for."""
        if self.proof == "reported" and answer.bound is not None:
            self.level = max(self.level, answer.bound)
        elif answer.ending == "solved":
            self.proven = self.proof == "convex"
            self.level = max(self.level, level) if self.proven else level
        if answer.loaded and not self._done:
            found = self._candidate()
            if found is not None and self.mixture is not None:
                losses = self._finite(found)
                base = self.level if self.level > -math.inf else float(self.q @ losses)
                point, weights = self.mixture.add(self.copy.point(), losses, base)
                self.cuts = [weights]
                self.copy.move_to(point)
                self._candidate()
        if self.effort.report is not None:
            self.effort.report(self.gap)
        if answer.ending == "time_limit" and not self._done:
            raise TimeLimitError(
                "The time ran out before any feasible decision was found. Raise time_limit."
            )

    def _candidate(self) -> Evaluation | None:
        """Weigh the copy's point. None if it breaks an expectation somewhere in the ball."""
        copy, among = self.copy, self.master.among
        found = copy.evaluation()
        if not np.isfinite(self._finite(found)).all():
            raise self.master.driver.no_answer("its point has no value")
        if not self._violated(found):
            self._offer(found)  # first as it is, in case the time runs out
        if not self._evenly_weighted:
            found = self.recourse.improved(among, self.effort)
        if self.divergence is not None and self.mixture is None:
            self.cuts.append(self._worst(found.losses))
        violated = self._violated(found)
        for side, weights in violated:
            side.cuts.append(weights)
        if violated:
            return None
        self._offer(found)
        return found

    @property
    def _evenly_weighted(self) -> bool:
        """Whether the latest solve gave every scenario enough weight to get its best recourse."""
        weights = self.cuts[0][self.master.among]
        plain = len(self.cuts) == 1 and self.method in ("average", "cuts")
        return plain and weights.min() >= 0.1 / len(weights)

    def _offer(self, found: Evaluation) -> None:
        weights = self._worst(found.losses)
        value = float(weights @ self._finite(found))
        # A tie goes to the later point, whose recourse is the better one.
        if self.best is None or value <= self.best.value + 1e-12 * abs(value):
            self.best = Incumbent(self.copy.point(), found, value, weights)

    def _finite(self, found: Evaluation) -> Floats:
        return np.where(self.q > 0, found.losses, 0.0)

    def _worst(self, losses: Floats) -> Floats:
        return self.q if self.divergence is None else self.divergence.worst(losses, self.q).weights

    def _violated(self, found: Evaluation) -> list[tuple[Side, Floats]]:
        """The sides that some weights in the ball break, each with the worst such weights."""
        violated = []
        for side in self.master.sides if self.divergence is not None else ():
            terms = side.sign * np.where(self.q > 0, found.terms[side.expectation], 0.0)
            weights = self._worst(terms)
            # What the solver's own tolerance lets through, no further cut would remove.
            allowed = max(side.sign * side.limit, *(cut @ terms for cut in side.cuts))
            size = max(abs(side.limit), float(self.q @ np.abs(terms)), 0.01)
            if weights @ terms > allowed + 0.1 * self.effort.tol * size:
                violated.append((side, weights))
        return violated
