"""What is checked for one linear model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import identify_variables

import pyomo_dro as dro
from tests.differential.balls import Array, pick, worst_weights
from tests.differential.linear.cases import Case, random_case
from tests.differential.linear.forcing import METHODS, forced
from tests.differential.linear.oracle import Oracle
from tests.differential.linear.writing import (
    Disguise,
    Written,
    divergence_of,
    perturbation_of,
    random_disguise,
)
from tests.differential.verdicts import SECONDS, Report, require, require_finished

CLOSE = 3e-6  # the default gap, and as much again for each side's rounding


class Truth:
    """The oracle's answer: a range, since it has no exact form for every perturbation."""

    def __init__(self, case: Case) -> None:
        self.case, self.oracle = case, Oracle(case)
        is_whole = case.integer[case.first :].any()
        self.is_known = not case.moves or not (is_whole or case.data_in == "anything")
        is_disc = case.moves and case.moves.name == "Ball2"
        self.outer = Oracle(case, outer=True) if is_disc else None
        self.low, self.high = self.range(None)
        if self.high == -math.inf and case.ball:
            self.high = self.oracle.level_approached()  # the ball may shun a falling scenario

    def range(self, x: Array | None) -> tuple[float, float]:
        if not self.is_known:  # the vertices, each with its own recourse, are only some moves
            return Oracle(replace(self.case, data_in="anything")).value(x), math.inf
        low = self.oracle.value(x)
        return low, self.outer.value(x) if self.outer else low

    @cached_property
    def has_unbounded_recourse(self) -> bool:
        """That is refused even in a scenario that has no weight."""
        case = self.case
        alone = replace(case, expectations=case.expectations[:, :0], ties=case.ties[:0])
        matrix = case.matrix[:, : case.row_count + 1]
        alone = replace(alone, matrix=matrix, tie_limits=case.tie_limits[:, :0])
        found = (Oracle(each).best_losses(None) for each in (alone, replace(alone, moves=None)))
        return any(losses is not None and np.isinf(losses).any() for losses in found)

    def attempt(self, solve: Callable[[], Any]) -> Any:
        """The result, or None after a refusal that is right."""
        try:
            return solve()
        except dro.InfeasibleError:
            require(self.high == math.inf, f"called infeasible, but the optimum is {self.high}")
        except dro.UnboundedError:
            is_right = self.low == -math.inf or (
                self.low < math.inf and self.has_unbounded_recourse
            )
            require(is_right, f"called unbounded, but the optimum is {self.low}")
        except dro.UnsupportedError:
            if self.is_known and not self.outer:
                raise
        return None

    def compare(self, value: float, bound: float, status: str, shift: float = 0.0) -> None:
        allowed = ("optimal",) if self.is_known and not self.outer else ("optimal", "safe_bound")
        room = CLOSE * (1 + abs(value)) + 1e-12 * abs(shift)
        require(value >= self.low - room, f"value {value} is below the optimum {self.low}")
        require(bound <= self.high + room, f"bound {bound} is above the optimum {self.high}")
        is_close = status != "optimal" or value <= self.high + room + 1e-6 * abs(shift)
        require(is_close, f"value {value} is called optimal, but the optimum is {self.high}")
        require_finished(status, allowed, f"at {value}, bound {bound}, for {self.low}")


def is_near(found: Any, expected: Any, size: float = 0.0) -> bool:
    return bool(np.allclose(found, expected, rtol=CLOSE, atol=CLOSE * (1 + size)))


class Trial:
    def __init__(self, seed: int) -> None:
        self.seed, rng = seed, np.random.default_rng(seed)
        self.case = random_case(rng)
        self.disguise = random_disguise(rng, self.case)
        self.truth = Truth(self.case)
        self.rng = rng

    @cached_property
    def written(self) -> Written:
        return Written(self.case, self.disguise)

    def plan(self) -> list[str]:
        case, rng = self.case, np.random.default_rng([self.seed, 1])
        invariants = ["other_units", "reordered"] + ["split"] * (not case.moves)
        if case.ball or case.moves:
            invariants += ["larger_set", "no_set"]
        others = [pick(rng, *invariants)]
        if case.size < 64:
            others += pick(rng, [], ["transformation"], ["transformation"], ["other_solver"])
        return ["solve", *others] + ["methods"] * (not case.moves)

    def _solved(self, case: Case, disguise: Disguise, truth: Truth, **options: Any) -> Any:
        is_own = case is self.case and disguise is self.disguise
        written = self.written if is_own else Written(case, disguise)
        sets = divergence_of(case.ball), perturbation_of(case, disguise)
        found = truth.attempt(
            partial(dro.solve, written.model, *sets, time_limit=SECONDS, **options)
        )
        if found is not None:
            value, bound = disguise.loss(found.value), disguise.loss(found.bound)
            truth.compare(value, bound, found.status, disguise.shift)
        return found

    def solve(self) -> None:
        case, written, disguise = self.case, self.written, self.disguise
        found = self._solved(case, disguise, self.truth)
        if found is None:
            return
        x, value = written.values(written.x, written.first), disguise.loss(found.value)
        low = self.truth.range(x)[0]
        room = 10 * CLOSE * (1 + abs(value))
        require(low <= value + room, f"the decision's worst case is {low}, not {value}")
        if case.moves:
            return
        outcomes = disguise.loss(found.outcomes.to_numpy())
        worst = worst_weights(case.ball, outcomes, case.probabilities) @ outcomes
        require(is_near([worst, found.weights @ outcomes], value), "outcomes and value disagree")
        if not case.is_coupled:
            self._are_best(outcomes, x)
            scored = dro.evaluate(written.model).outcomes.to_numpy()
            require(is_near(disguise.loss(scored), outcomes), "evaluate gives other outcomes")
        if written.y:
            y = np.array([written.values(each, written.second) for each in written.y])
            self._is_feasible(x, y, outcomes)

    def _are_best(self, losses: Array, x: Array) -> None:
        best = self.truth.oracle.best_losses(x)
        require(best is not None, "the decision is infeasible")
        require(
            is_near(losses, best, 30 + abs(x[np.isfinite(x)]).sum()), "a recourse is not the best"
        )

    def _is_feasible(self, x: Array, y: Array, outcomes: Array) -> None:
        case, q = self.case, self.case.probabilities
        point = np.hstack([np.tile(x, (case.size, 1)), y])
        bounds = case.bounds_at(case.samples)
        whole = point[case.integer & ~np.isnan(point)]
        point = np.where(np.isnan(point), np.clip(0, *bounds), point)  # these are in no row
        rows = case.rows_at(case.samples)
        levels = np.einsum("nrv,nv->nr", rows[..., :-1], point) + rows[..., -1]
        terms = levels[:, case.row_count + 1 :].T
        means = [[worst_weights(case.ball, s * t, q) @ t for t in terms] for s in (-1, 1)]
        for name, found, limits in (
            ("bound", point, bounds),
            ("row", levels[:, : case.row_count], case.limits),
            ("tie", (case.ties * point[:, case.first :]).sum(axis=(1, 2)), case.tie_limits),
            ("expectation", np.array(means), case.expectations),
        ):
            require(is_near(found, np.clip(found, *limits)), f"the loaded recourse breaks a {name}")
        require((whole == whole.round()).all(), "a loaded integer is not whole")
        require(
            is_near(levels[:, case.row_count], outcomes), "the loaded recourse has other losses"
        )

    def methods(self) -> None:
        """Each method of the engine, and then again on the same engine with other arguments."""
        case, rng, disguise = self.case, self.rng, self.disguise
        among = rng.random(case.size) < 0.6
        among[case.probabilities.argmax()] = True
        among |= len(case.ties) > 0
        q = case.probabilities * among / (case.probabilities @ among)
        fewer = Truth(case.with_scenarios(np.flatnonzero(among), q[among]))
        ball = divergence_of(case.ball) and divergence_of(case.ball).sized(None)
        for method in METHODS:
            minimise, start = forced(method, case, self.written.model), None
            if minimise is None:
                continue
            for truth, weights, kept in ((self.truth, case.probabilities, None), (fewer, q, among)):
                run = partial(minimise, ball, weights, start, kept)
                try:
                    if kept is not None and self.truth.has_unbounded_recourse:
                        continue
                    if (found := truth.attempt(run)) is None:
                        continue
                    value, bound = np.array([found.value, found.bound]) * np.sign(disguise.unit)
                    truth.compare(
                        *disguise.loss(np.array([value, bound])), found.status, disguise.shift
                    )
                except Exception as error:
                    error.add_note(method + ("" if kept is None else ", among some scenarios"))
                    raise
                start = found.x * pick(rng, 1.0, 1.0, 0.5, -3.0)

    def other_units(self) -> None:
        """Another scale, shift, sense and style."""
        self._solved(self.case, random_disguise(self.rng, self.case), self.truth)

    def reordered(self) -> None:
        order = self.rng.permutation(self.case.size)
        case = self.case.with_scenarios(order, self.case.probabilities[order])
        self._solved(case, self.disguise, self.truth)

    def split(self) -> None:
        case, chosen = self.case, self.rng.integers(self.case.size)
        q = np.append(case.probabilities, 0.7 * case.probabilities[chosen])
        q[chosen] *= 0.3
        split = case.with_scenarios(np.append(np.arange(case.size), chosen), q)
        # Where scenarios are coupled, the two halves may gain from different recourse.
        self._solved(split, self.disguise, Truth(split) if case.is_coupled else self.truth)

    def larger_set(self) -> None:
        case, ball, moves = self.case, self.case.ball, self.case.moves
        if moves:
            case = replace(case, moves=moves._replace(size=2 * moves.size))
        elif ball:
            factor = 0.5 if ball.name == "CVaR" else 2
            case = replace(case, ball=ball._replace(size=factor * ball.size))
        if found := self._solved(case, self.disguise, Truth(case)):
            value = self.disguise.loss(found.value)
            require(value >= self.truth.low - CLOSE * (1 + abs(value)), "a larger set did better")

    def no_set(self) -> None:
        """A set of size 0 gives the sample average."""
        case, ball, moves = self.case, self.case.ball, self.case.moves
        empty = replace(
            case,
            ball=ball and ball._replace(size=float(ball.name == "CVaR")),
            moves=moves and moves._replace(size=0.0),
        )
        self._solved(empty, self.disguise, Truth(replace(case, ball=None, moves=None)))

    def other_solver(self) -> None:
        disguise = random_disguise(self.rng, self.case, plain=True)
        self._solved(self.case, disguise, self.truth, solver="highs")

    def transformation(self) -> None:
        """In plain units, since the counterpart goes to a solver as it is."""
        case, truth = self.case, self.truth
        is_linear = not ((case.ball and case.ball.k is not None) or truth.outer)
        if not (math.isfinite(truth.low) and truth.is_known) or truth.has_unbounded_recourse:
            return
        if truth.high == math.inf or (not is_linear and case.integer.any()):
            return
        disguise = random_disguise(self.rng, case, plain=True)
        m = Written(case, disguise).model
        sets = {
            "divergence": divergence_of(case.ball),
            "perturbation": perturbation_of(case, disguise),
        }
        if not any(sets.values()):
            sets["divergence"] = dro.KL(0.0)
        for kind in self.rng.permutation([kind for kind in sets if sets[kind]]).tolist():
            pyo.TransformationFactory(f"dro.{kind}").apply_to(m, **{kind: sets[kind]})
        if list(identify_variables(m.dro.objective.expr, include_fixed=False)):
            solver = pyo.SolverFactory("highs" if is_linear else "dro.ipopt")
            results = solver.solve(m, options={"mip_rel_gap": 0} if is_linear else {})
            require(pyo.check_optimal_termination(results), "the counterpart was not solved")
        value = disguise.loss(pyo.value(m.dro.objective))
        room = 1e-4 * (1 + abs(value))
        is_close = truth.low - room <= value and (value <= truth.high + room or not m.dro.exact)
        require(is_close, f"the counterpart gives {value}, but the optimum is {truth.low}")


def check(report: Report) -> None:
    trial = Trial(report.seed)
    report.is_solvable = math.isfinite(trial.truth.low)
    for number, name in enumerate(trial.plan()):
        trial.rng = np.random.default_rng([report.seed, 2, number])
        with report.checking(name):
            getattr(trial, name)()
