"""Two ways to find the integers that a master's cuts rate best, while the cuts keep coming."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from itertools import count

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.component import OutOfTime
from pyomo_dro.engine.highs import Outcome
from pyomo_dro.engine.master import Master
from pyomo_dro.engine.program import Box, Program
from pyomo_dro.engine.search import Infeasible, Search

_PATIENCE = 1500  # nodes without a pick, after which HiGHS's stronger search is worth its restarts
_MOST_INTEGERS = 200
_WHOLE = 1e-7
_FARTHEST = 1e9


class Picks:
    """`try_out` is given a decision and its rating. It adds cuts, or says that it has no more."""

    def __init__(
        self,
        master: Master,
        program: Program,
        search: Search,
        try_out: Callable[[Floats, float], bool],
    ) -> None:
        self.master, self.lp, self.program = master, master.lp, program
        self.search, self.effort, self.try_out = search, search.question.effort, try_out
        self.columns = np.flatnonzero(program.integer)

    def run(self, centre: Floats, leeway: float) -> None:
        """The optimum is thought near `centre`. The first pick may miss the best by `leeway`."""
        is_small = len(self.columns) <= _MOST_INTEGERS and self.master.has_objective
        if not (is_small and self._in_one_tree()):
            self.master.set_bounds(self.program.bounds)
            self._by_highs(centre, leeway)

    def _decision(self) -> Floats:
        return np.clip(self.lp.point()[: self.program.dimension], *self.program.bounds)

    def _try_rounded(self, x: Floats, rating: float) -> bool:
        x = np.where(self.program.integer, np.round(x) + 0.0, x)
        is_new = self.try_out(x, rating)
        self.search.report()
        return is_new

    def _raise_bound(self, bound: float) -> None:
        search = self.search
        if bound == math.inf and search.best is None:
            raise Infeasible
        search.bound = max(search.bound, min(bound, search.value))

    def _in_one_tree(self) -> bool:
        """Branch and bound that never starts again. Returns whether it has closed the gap."""
        search, columns, numbers = self.search, self.columns, count(1)
        nodes = [(-math.inf, 0, self.program.bounds.where(columns))]
        left, idle = math.inf, 0  # the least bound of the nodes that are done with
        box: Box | None = None
        while idle < _PATIENCE:
            if box is None:
                self._raise_bound(min(nodes[0][0], left) if nodes else left)
                if search.is_closed or not nodes:
                    return search.is_closed
                box = heapq.heappop(nodes)[2]
            self.lp.set_bounds(columns, *box)
            outcome, idle = self.lp.solve_in(self.effort), idle + 1
            if outcome is Outcome.UNBOUNDED:
                return False
            bound = self.lp.value * self.master.unit if outcome is Outcome.OPTIMAL else math.inf
            if bound >= search.value - 0.5 * search.allowance:
                left, box = min(left, bound), None
                continue
            x = self._decision()
            whole = np.clip(x[columns], *box)
            fractions = np.abs(whole - np.round(whole))
            if fractions.max(initial=0.0) < _WHOLE:
                if search.best is not None and nodes and bound > nodes[0][0]:
                    # A pass costs far more than a node, so only the best pick gets one.
                    heapq.heappush(nodes, (bound, next(numbers), box))
                    box = None
                    continue
                if self._try_rounded(x, bound):
                    idle = 0
                    continue
                if not fractions.any():
                    left, box = min(left, bound), None
                    continue
            box, other = _split(box, int(fractions.argmax()), whole)
            heapq.heappush(nodes, (bound, next(numbers), other))
        return False

    def _by_highs(self, centre: Floats, leeway: float) -> None:
        search, lp, unit = self.search, self.lp, self.master.unit
        lp.set_integer(self.program.integer)
        reach = 1.0
        while not search.is_closed:
            leeway = min(leeway, 0.2 * (search.value - search.bound))
            lp.set_options(mip_abs_gap=max(leeway / unit, 1e-10))
            outcome = lp.solve(self.effort.seconds_left)
            if outcome is Outcome.UNBOUNDED:  # no cut has seen the far side of the optimum yet
                if reach > _FARTHEST:
                    return
                x = self.master.nearby_optimum(self.program.bounds, centre, reach, self.effort)
                self._try_rounded(x, -math.inf)
                reach *= 1.5
                continue
            if outcome is Outcome.INFEASIBLE:
                self._raise_bound(math.inf)
            elif self.master.has_objective and (lp.is_integer or outcome is Outcome.OPTIMAL):
                self._raise_bound(lp.bound * unit)
            if outcome in (Outcome.INTERRUPTED, Outcome.OUT_OF_TIME):
                raise KeyboardInterrupt if outcome is Outcome.INTERRUPTED else OutOfTime
            if not (search.is_closed or self._try_rounded(self._decision(), lp.value * unit)):
                if not leeway:
                    return
                leeway = 0.0


def _split(box: Box, k: int, point: Floats) -> tuple[Box, Box]:
    """The two sides of a fraction, the nearer one first."""
    upper, lower = box.upper.copy(), box.lower.copy()
    upper[k], lower[k] = np.floor(point[k]), np.ceil(point[k])
    below, above = Box(box.lower, upper), Box(lower, box.upper)
    return (below, above) if point[k] - upper[k] < 0.5 else (above, below)
