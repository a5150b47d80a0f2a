"""Benders with integer decisions: a strong master, one tree, and few passes over the scenarios.

The master is first given the best lower bound that the structure allows. Each integer point of the
tree then goes through ever more costly evaluations, from uncoupled parts to integer recourse, and
stops at the first whose bound rules it out (Angulo, Ahmed and Dey, 2016).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import Termination
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.methods.aggregation import ByPart
from pyomo_dro.engine.methods.benders import Benders
from pyomo_dro.engine.methods.branch_and_cut import BranchAndCut, IntegerPoint
from pyomo_dro.engine.methods.choice import (
    LowerBound,
    Method,
    is_enumerable,
    lower_bounds,
    most_tree_rounds,
)
from pyomo_dro.engine.methods.integer.far_points import FarPoints
from pyomo_dro.engine.methods.integer.group_means import GroupMeans, Prices
from pyomo_dro.engine.methods.integer.recourse_cuts import IntegerRecourseCuts
from pyomo_dro.engine.methods.search import Candidate, Infeasible, Search
from pyomo_dro.engine.methods.stabilisation.stabilisers import in_out
from pyomo_dro.engine.methods.starts import first_trial, spread_by_loss, subsample_optimum
from pyomo_dro.engine.oracles.component import UnboundedRecourse
from pyomo_dro.engine.oracles.outputs import Oracles
from pyomo_dro.errors import LimitError
from pyomo_dro.matrices import Bounds

_RELAXATION_TOL = 1e-4  # a relaxation's further digits do not help the tree
_COSTLY_RELAXATION_TOL = 1e-3  # where each round is a pass with an LP for each scenario
_FIRST_GAP = 0.1  # a MILP's rounding heuristics come this close at once
# Evaluations of integer recourse that leave the gap open, before the extensive form is tried.
_PATIENCE = 50
_MOST_INTEGER_SCENARIOS = 100_000  # the smallest MILPs then take over a minute for each decision
_LOOSEST = 0.02  # uncoupled parts that miss more of the value leave too much to single cuts
_LOOSEST_IF_NARROW = 0.002  # staff shifts that missed this stalled at 1% without the true parts
_WIDEST_PART = 50  # decisions for each true part: its cuts paid at 21, and cost fourfold at 216
_COARSEST = 400.0  # values in the master's unit, since its bound can be 2.5e-9 units too high
# On a commitment master, these two halved HiGHS's time: it spends most of it in sub-MIPs.
_MASTER_OPTIONS = {"mip_allow_restart": False, "mip_heuristic_run_root_reduced_cost": False}

Descent = Callable[[Benders, Search, Floats | None], None]  # within the master's present bounds


class IntegerBenders:
    def __init__(self, benders: Benders, descend: Descent, prices: Prices) -> None:
        self.benders, self.master, self.program = benders, benders.master, benders.program
        self.oracles, self.descend, self.prices = benders.oracles, descend, prices
        self.levels = [benders]  # ever tighter, and the last has the true convex recourse
        self.relaxed_optima: dict[bytes, Floats] = {}  # by their integers
        self.too_loose: tuple[Candidate, list[Floats]] | None = None  # the parts' best and trials
        self.coarsest_unit = 0.0  # of the master, in the tree's present run
        self.integer_cuts = IntegerRecourseCuts(self.master, self.oracles)

    def run(self, search: Search, start: Floats | None) -> None:
        self._check_size()
        self.master.backend.set_options(**_MASTER_OPTIONS)
        guess = (
            partial(subsample_optimum, self.program, search.task)
            if self.program.is_linear
            else None
        )
        tree = BranchAndCut(
            self.master, self._settle, self._depth, self.benders.solve_master, guess
        )
        if start is not None and self.program.allows(start, whole=True):
            tree.try_start(search, start)
        prepare = {
            LowerBound.UNCOUPLED_PARTS: self._cut_uncoupled_parts,
            LowerBound.GROUP_MEANS: self._copy_group_means,
            LowerBound.PARTS: self._cut_parts,
        }
        for kind, reason in lower_bounds(self.oracles):
            logger.info("the master gets %s, because %s", kind, reason)
            if (relaxed := prepare[kind](search, start)) is not None:
                break
        assert relaxed is not None
        tree.settled.start_again(self._depth)
        centre = np.zeros(self.program.dimension) if relaxed.best is None else relaxed.best.x
        program, leeway = self.program, _FIRST_GAP * relaxed.scale
        may_stall = program.has_integer_recourse and not is_enumerable(program)
        patience = _PATIENCE if may_stall else math.inf
        run_tree = partial(
            tree.run,
            search,
            centre,
            leeway,
            name=Method.BRANCH_AND_CUT,
            patience=patience,
            rounds=most_tree_rounds(self.oracles),
            parts_suffice=kind is LowerBound.UNCOUPLED_PARTS and not program.has_integer_recourse,
        )
        if program.is_linear:
            run_tree()
            return
        far = FarPoints(self.benders, relaxed)
        tree.solve_lp = far.solve_master
        while True:
            self.coarsest_unit = self.master.unit
            run_tree(screen=far.screen)
            if not _is_too_coarse(self.coarsest_unit, search):
                return
            logger.info("the value is far below the master's unit, so the tree starts again")
            search.bound = min(relaxed.bound, search.value)
            if search.is_done:
                return
            self._refit_unit(search)
            tree.settled.start_again(self._depth)

    def _check_size(self) -> None:
        is_large = self.program.has_integer_recourse and self.program.size > _MOST_INTEGER_SCENARIOS
        if is_large and self.oracles.exact.traits().is_costly:
            raise LimitError(
                f"The recourse is integer, so each decision takes a MILP in every one of "
                f"{self.program.size:,} scenarios; the limit is {_MOST_INTEGER_SCENARIOS:,}. Solve "
                "on fewer samples and judge the decision on all with dro.evaluate, or make the "
                "recourse continuous."
            )

    @property
    def _depth(self) -> int:
        return len(self.levels) + self.program.has_integer_recourse

    def _take_over(self, search: Search, relaxed: Search) -> None:
        search.unit, unit = relaxed.unit, self.master.unit
        search.raise_bound(relaxed.bound)
        # HiGHS's integer bounds may fall short by its tolerance, so t must be well above 1.
        self.master.change_unit(min(unit, max(0.1 * relaxed.scale, 1e-3 * unit)))

    def _cut_parts(self, search: Search, start: Floats | None) -> Search:
        if self.too_loose is not None:
            return self._cut_above_uncoupled(search, *self.too_loose)
        relaxed = search.inner(max(search.control.tol, _RELAXATION_TOL), share=0.5)
        with relaxed.stoppable():
            self.descend(self.benders, relaxed, start)
        self._take_over(search, relaxed)
        if relaxed.best is not None and self.program.is_linear:
            self.benders.aggregation = ByPart(self.master, self.oracles.convex)
            self.benders.aggregation.reweigh(search, relaxed.best, -math.inf)
        return relaxed

    def _cut_uncoupled_parts(self, search: Search, start: Floats | None) -> Search | None:
        """None if the rows that are left out turn out to matter."""
        loose = self.benders.with_oracles(self.oracles.uncoupled)
        loose.aggregation = parts = ByPart(self.master, loose.oracles.convex, surrounds=False)
        loose.watch = lambda search: None  # a ray of these parts need not be one of the model
        relaxed = search.inner(max(search.control.tol / 3, _RELAXATION_TOL), share=0.3)
        with relaxed.stoppable(), suppress(UnboundedRecourse):
            first = first_trial(loose, start, relaxed.control)
            loose.descend(relaxed, in_out, first, patience=5, name="relaxation")
        self._take_over(search, relaxed)
        best = relaxed.best if relaxed.bound > -math.inf else None
        is_narrow = self.program.dimension <= _WIDEST_PART * self.oracles.convex.traits().part_count
        loosest = _LOOSEST_IF_NARROW if is_narrow else _LOOSEST
        if best is None or self._missed(best, relaxed.control) > loosest * relaxed.scale:
            logger.info("the parts say too little without the rows that couple them")
            self.too_loose = (best, parts.points) if best is not None and is_narrow else None
            return None
        loose.aggregation = self._uncoupled_cuts(search, best, parts.points)
        self.levels.insert(0, loose)
        return relaxed

    def _uncoupled_cuts(self, search: Search, best: Candidate, points: list[Floats]) -> ByPart:
        parts = ByPart(self.master, self.oracles.uncoupled.convex, points, surrounds=False)
        parts.reweigh(search, best, -math.inf)
        return parts

    def _cut_above_uncoupled(self, search: Search, best: Candidate, points: list[Floats]) -> Search:
        """The uncoupled parts keep the master near the optimum, so few passes find the rest."""
        benders = self.benders
        self._uncoupled_cuts(search, best, points)
        benders.aggregation = ByPart(self.master, self.oracles.convex, surrounds=False)
        relaxed = search.inner(max(search.control.tol, _COSTLY_RELAXATION_TOL), share=0.5)
        with relaxed.stoppable():
            benders.descend(relaxed, in_out, best.x, patience=5, name="relaxation")
        search.raise_bound(relaxed.bound)
        return relaxed

    def _missed(self, best: Candidate, control: Control) -> float:
        """The mean loss that the uncoupled parts leave out.

        The coupling rows bind most where the loss is high, so the sample spans the losses.
        """
        few = spread_by_loss(best)
        oracle = Oracles(self.program.subset(few)).convex
        losses = oracle.evaluate(best.x, control.with_grace()).losses
        return float(np.mean(losses - best.losses[few]))

    def _copy_group_means(self, search: Search, start: Floats | None) -> Search:
        self.benders.aggregation = GroupMeans(self.master, self.program, search, self.prices)
        if self.too_loose is not None:  # the groups stay as they are, and hold the coupling rows
            return self._cut_above_uncoupled(search, *self.too_loose)
        if self.master.bound(search) is Termination.OPTIMAL and search.best is None:
            search.scale = abs(self.master.value)
        return search

    def _settle(self, search: Search, rounded: IntegerPoint) -> float:
        """The best continuous decisions for these integers. Returns a bound on their value."""
        master = self.master
        x = master.decision_in(rounded.point)
        key = x[master.integer].tobytes()
        if rounded.level == len(self.levels):
            return self.integer_cuts.settle(search, self.relaxed_optima.get(key, x))
        benders = self.levels[rounded.level]
        local = search.inner(0.3 * search.control.tol, cutoff=search.value)
        try:
            with master.within(master.integer, Bounds(x[master.integer], x[master.integer])):
                self.descend(benders, local, x)
        except Infeasible:
            return math.inf
        finally:
            if local.best is not None and rounded.level == self._depth - 1:
                search.offer(local.best)
            self._refit_unit(search)
        if local.best is not None and self.program.has_integer_recourse:
            self.relaxed_optima[key] = local.best.x
        if local.best is not None and not search.is_done:
            benders.aggregation.reweigh(search, local.best, rounded.estimate)
        return local.bound

    def _refit_unit(self, search: Search) -> None:
        """Poor integers fit the master's unit to their own smooth loss, which may be huge."""
        if not self.program.is_linear and _is_too_coarse(self.master.unit, search):
            self.master.change_unit(max(search.scale, search.unit))
        self.coarsest_unit = max(self.coarsest_unit, self.master.unit)


def _is_too_coarse(unit: float, search: Search) -> bool:
    return search.best is not None and unit > _COARSEST * max(search.scale, search.unit)
