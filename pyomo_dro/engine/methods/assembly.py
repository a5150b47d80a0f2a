"""Each method, put together from the master, an aggregation, a stabiliser and the tree."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import MASTER_TOLERANCE, Termination
from pyomo_dro.engine.methods.aggregation import MANY_PARTS, Aggregation, ByPart, ByScenario
from pyomo_dro.engine.methods.benders import Benders, Stabiliser
from pyomo_dro.engine.methods.choice import Method, has_part_for_each_decision, suits_multi_cut
from pyomo_dro.engine.methods.cut_pool import CutPool
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from pyomo_dro.engine.methods.integer.benders import IntegerBenders
from pyomo_dro.engine.methods.integer.group_means import Prices
from pyomo_dro.engine.methods.kinks.working_set import along_smoothed_optima
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.quadratic.interior_point import InteriorPoint
from pyomo_dro.engine.methods.quadratic.start import quadratic_subsample_optimum
from pyomo_dro.engine.methods.search import Candidate, Infeasible, Search
from pyomo_dro.engine.methods.stabilisation.stabilisers import (
    LevelMethod,
    coincide,
    trust_region,
    unstabilised,
)
from pyomo_dro.engine.methods.starts import (
    first_trial,
    subsample_optimum,
)
from pyomo_dro.engine.methods.unboundedness import RunawayWatch
from pyomo_dro.engine.oracles.outputs import Oracles
from pyomo_dro.matrices import Bounds

_FIRST_ROUNDS = 12  # of the level method, to come near the optimum and its weights
_UNSTABILISED_PATIENCE = 5
_KINK_PATIENCE = 12  # rounds, of which a smoothing stage has two
_WARM_STEPS = (0.02, 0.3)  # as shares of each decision's size
_WARM_ROUNDS = 10  # a backtest's next window takes two on average, and half of the samples more
_MULTI_CUT_ROUNDS, _MULTI_CUT_ROUNDS_IF_FEW = 300, 50  # few scenarios give few cuts a round
_MANY_SCENARIOS = 100  # from which pivoting on the way to the optimum costs more than a good start
_FAR = 0.01  # a gap at which another method's decision is a worse start than a subsample's
_ROUGH = 1e-4  # a tolerance at which nobody needs the exact vertex, nor a relaxation more digits
_NEGLIGIBLE_WEIGHT = 1e-5  # the LP's tolerance lets such a scenario keep a poor recourse


class MethodRunner:
    """It keeps the masters that can serve the next task too."""

    def __init__(self, oracles: Oracles, has_ray: Callable[[Method, Search], bool]) -> None:
        self.oracles, self.program, self.has_ray = oracles, oracles.program, has_ray
        self.prices: Prices = {}
        self.extensive: ExtensiveForm | None = None
        self.starts_are_near = True  # until one is not, as in a sweep over sizes

    def run(self, method: Method, search: Search, start: Floats | None) -> None:
        if method is Method.EXTENSIVE_FORM:
            self._extensive_form(search, start)
            return
        if method is Method.INTERIOR_POINT:
            self._interior_point(search)
            return
        lasting = self._cut_pool.master if method is Method.MULTI_CUT else None
        benders = Benders(self.oracles, search.task, lasting)
        benders.watch = RunawayWatch(benders, partial(self.has_ray, Method.BENDERS))
        run = {
            Method.BENDERS: self._single_cut,
            Method.MULTI_CUT: self._multi_cut,
            Method.BY_PART: self._by_part,
            Method.BY_KINK: self._by_kink,
            Method.BRANCH_AND_CUT: self._branch_and_cut,
        }[method]
        try:
            run(benders, search, start)
        except Infeasible:
            is_known = method is not Method.BRANCH_AND_CUT and not self.program.sides
            raise Infeasible(np.unique(benders.suspects) if is_known else None) from None

    def _extensive_form(self, search: Search, start: Floats | None) -> None:
        program, task = self.program, search.task
        with search.stoppable():
            self.extensive = self.extensive or ExtensiveForm(program, search.control)
            self.extensive.run(search, partial(self.has_ray, Method.EXTENSIVE_FORM), start)
        best = search.best
        is_evenly_weighted = task.probabilities[task.among].min() > _NEGLIGIBLE_WEIGHT
        if best is None or best.point is None or self.extensive is None:
            return
        if task.risk is None and is_evenly_weighted and not program.has_integer_recourse:
            return
        # A scenario with little or no weight has had no reason to choose its best recourse.
        with search.finishing():
            if program.sides or program.is_tied:
                self.extensive.improve_recourse(search, task.among)
            elif found := self._evaluated(search, best.x):
                search.keep(found)

    def _interior_point(self, search: Search) -> None:
        method = InteriorPoint(self.program)
        with search.stoppable():
            method.run(search)
        if search.best is None and (x := method.guess) is not None:
            with search.finishing() if search.stopped else search.stoppable():
                if found := self._evaluated(search, x):
                    search.keep(found)

    def _evaluated(self, search: Search, x: Floats) -> Candidate | None:
        return search.task.candidate(x, self.oracles.exact.evaluate(x, search.control).losses)

    def _level(
        self,
        benders: Benders,
        search: Search,
        start: Floats | None,
        rounds: float = math.inf,
        name: str = "",
        may_turn_costly: bool = False,
    ) -> None:
        first, (lower, upper) = None, benders.master.decision_bounds
        if start is None and self.program.is_quadratic and self.program.size > _MANY_SCENARIOS:
            first = start = quadratic_subsample_optimum(self.program, search)
        if first is None or (benders.rows.excess(first) > MASTER_TOLERANCE).any():
            first = first_trial(benders, start, search.control)
        if np.array_equal(lower, upper):
            benders.visit(search, first)
            search.raise_bound(search.value)
            return
        level: Stabiliser = LevelMethod(start is not None)
        if may_turn_costly and suits_multi_cut(self.oracles) and not self._is_costly():
            level = partial(self._while_cheap, level)
        benders.descend(search, level, first, rounds=rounds, name=name)
        if not search.is_closed:
            return
        # At a kink the master's optimum is exact, where the best point is only close.
        is_rough = start is not None and search.control.tol > _ROUGH / 10
        if not is_rough and not coincide(benders.master.decision, benders.latest.x):
            benders.visit(search, benders.master.decision)
        if not self.program.is_linear and isinstance(benders.watch, RunawayWatch):
            benders.watch.check_flat(search)

    def _is_costly(self) -> bool:
        return self.oracles.convex.traits().is_costly

    def _while_cheap(
        self, stabiliser: Stabiliser, benders: Benders, search: Search, start: Floats
    ) -> Iterator[Floats]:
        """Bunching may give way to an LP for each scenario, and multi-cut Benders then wins."""
        return takewhile(lambda _: not self._is_costly(), stabiliser(benders, search, start))

    def _single_cut(self, benders: Benders, search: Search, start: Floats | None) -> None:
        if start is not None and self.starts_are_near and self._has_many_parts:
            start = self._by_part_near(benders, search, start)
            # Under fixed weights the cuts by part stay exact, so they pay even from a far start.
            self.starts_are_near = search.is_done or search.task.risk is None
        if not search.is_done:
            self._level(benders, search, start, name=Method.BENDERS, may_turn_costly=True)
        sides = len(self.program.sides)
        if sides and benders.solve_master(search) is Termination.OPTIMAL:
            search.multipliers = benders.master.multipliers(sides)

    @cached_property
    def _has_many_parts(self) -> bool:
        oracles = self.oracles
        return (
            has_part_for_each_decision(oracles) and oracles.convex.traits().part_count >= MANY_PARTS
        )

    def _by_part_near(self, benders: Benders, search: Search, start: Floats) -> Floats:
        """Cuts on each part, from both sides of a warm start, often close the gap at once."""
        x = first_trial(benders, start, search.control)
        benders.visit(search, x)
        if search.best is None:
            return x
        oracle, size = self.oracles.convex, np.abs(x) + 0.1 * np.abs(x).mean()
        parts = benders.aggregation = ByPart(benders.master, oracle, surrounds=False)
        parts.reweigh(search, search.best, -math.inf)
        for step in _WARM_STEPS:
            around = np.clip([x - step * size, x + step * size], *benders.master.decision_bounds)
            for point in around:
                parts.add_cuts(search, oracle.evaluate(point, search.control), None)
            benders.descend(search, unstabilised, x, rounds=_WARM_ROUNDS, name=Method.BY_PART)
            if search.is_done:
                break
        benders.aggregation = Aggregation()
        return search.best.x

    @cached_property
    def _cut_pool(self) -> CutPool:
        program = self.program
        master = Master.in_highs(
            program.dimension,
            program.rows.without_constant(program.dimension),
            Bounds.join(program.bounds, Bounds.free(program.size)),
            np.zeros(program.dimension + program.size, bool),
        )
        return CutPool(master, program.size)

    def _good_start(self, benders: Benders, search: Search, start: Floats | None) -> Floats:
        if start is None or not self.program.allows(start):
            start = subsample_optimum(self.program, search.task, search.control)
        return first_trial(benders, None, search.control) if start is None else start

    def _multi_cut(self, benders: Benders, search: Search, start: Floats | None) -> None:
        benders.aggregation = ByScenario(self._cut_pool, search.task)
        is_few = self.program.size < self.program.dimension
        rounds = _MULTI_CUT_ROUNDS_IF_FEW if is_few else _MULTI_CUT_ROUNDS
        start = self._good_start(
            benders, search, None if search.gap > _FAR and search.best else start
        )
        with search.stoppable():
            benders.descend(
                search, trust_region, start, patience=rounds, rounds=rounds, name=Method.MULTI_CUT
            )
        if search.best is not None and not search.is_closed:
            with search.finishing():  # the box has hidden the bound so far
                if benders.relax(search) is None and benders.aggregation.restore():
                    benders.relax(search)

    def _by_part(self, benders: Benders, search: Search, start: Floats | None) -> None:
        name = Method.BY_PART
        self._level(benders, search, self._good_start(benders, search, start), _FIRST_ROUNDS, name)
        if search.best is not None and not search.is_done:
            benders.aggregation = ByPart(benders.master, self.oracles.convex)
            benders.aggregation.reweigh(search, search.best, -math.inf)
            patience = _UNSTABILISED_PATIENCE
            benders.descend(search, unstabilised, search.best.x, patience=patience, name=name)

    def _by_kink(self, benders: Benders, search: Search, start: Floats | None) -> None:
        first = first_trial(benders, start, search.control)
        benders.descend(
            search, along_smoothed_optima, first, patience=_KINK_PATIENCE, name=Method.BY_KINK
        )

    def _branch_and_cut(self, benders: Benders, search: Search, start: Floats | None) -> None:
        IntegerBenders(benders, self._level, self.prices).run(search, start)
