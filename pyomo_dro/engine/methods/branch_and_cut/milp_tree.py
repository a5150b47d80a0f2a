"""A tree whose nodes are whole MILPs. It stays at its root unless a big M leaks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import Termination
from pyomo_dro.engine.methods.branch_and_cut.branching import Subproblem
from pyomo_dro.engine.methods.branch_and_cut.points import IntegerPoint, SettledPoints
from pyomo_dro.engine.methods.branch_and_cut.tree import Tree
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Search
from pyomo_dro.matrices import Bounds

_MOST_LEAKS = 200  # nodes that are split at a nearly whole value, before giving up
_SEARCH_SHARE = 0.9  # of the time left, so that a MILP's last point can still be evaluated
_CROSSOVERS, _CROSSOVER_SHARE = 10, 0.1  # rounds between two points, and the time for each
_FARTHEST = 1e9  # of a box around the centre, while the cuts leave the master unbounded


class MilpTree(Tree):
    """The optimum is thought near `centre`. The first MILP may miss its own by `leeway`.

    With `parts_suffice`, the MILPs leave out the cuts on the whole loss until a point comes twice.
    Those cuts are dense and hide the objective from presolve, which doubles a MILP's time.
    """

    def __init__(
        self,
        search: Search,
        master: Master,
        settled: SettledPoints,
        centre: Floats,
        leeway: float,
        parts_suffice: bool,
    ) -> None:
        super().__init__(search, master, settled, _MOST_LEAKS)
        self.centre, self.leeway, self.parts_suffice = centre, leeway, parts_suffice

    def evaluate(self, search: Search, rounded: IntegerPoint) -> None:
        self.settled.settle_fully(search, rounded)

    def _solve(self) -> tuple[Termination, float]:
        search, master = self.search, self.master
        self.leeway = min(self.leeway, 0.2 * (search.value - search.bound))
        if search.best is None and not self.leeway:
            as_milp = master.as_milp(relative_gap=0.8 * search.control.tol)
        else:
            as_milp = master.as_milp(absolute_gap=max(self.leeway, 0.8 * search.allowance))
        with as_milp, master.without_optimality_cuts() if self.parts_suffice else nullcontext():
            master.point = np.empty(0)
            if self.settled.incumbent is not None:
                master.backend.suggest(self.columns, self.settled.incumbent)
            ending = master.solve(search.control.inner(share=_SEARCH_SHARE))
            if ending in (Termination.INFEASIBLE, Termination.UNBOUNDED):
                return ending, math.inf if ending is Termination.INFEASIBLE else -math.inf
            self.estimate = master.value
            return ending, master.backend.bound * master.unit if master.has_objective else -math.inf

    def _explore(self, node: Subproblem, ending: Termination) -> Iterator[IntegerPoint]:
        if ending is Termination.STOPPED and not len(self.master.point):
            self.search.control.stop()
        values, incumbent = self._values(node), self.settled.incumbent
        if self.parts_suffice and self.settled.bounds(np.round(values)):
            self.nodes.next, self.parts_suffice = node, False
        elif point := self._untried_near(values):
            self.nodes.next = node
            if np.array_equal(values, np.round(values)):
                self.idle = 0
            yield point
            if self.settled.depth > 1 and incumbent is not None:
                yield from self._crossovers(np.round(values), incumbent)
        elif ending is Termination.STOPPED:
            self.search.control.stop()
        elif self.leeway:
            self.nodes.next, self.leeway = node, 0.0
        else:
            self._branch(node, values)

    def _crossovers(self, new: Floats, old: Floats) -> Iterator[IntegerPoint]:
        """Search between two points (Rothberg, 2007). That MILP is small, and so quick."""
        search, master = self.search, self.master
        between = Bounds(np.minimum(new, old), np.maximum(new, old))
        for _ in range(_CROSSOVERS):
            with (
                master.within(self.columns, between),
                master.as_milp(absolute_gap=0.1 * search.allowance),
            ):
                ending = master.solve(search.control.inner(share=_CROSSOVER_SHARE))
                self.estimate = master.value
            if ending is not Termination.OPTIMAL or self.estimate >= search.value:
                return
            if (point := self._untried(np.round(master.point[self.columns]))) is None:
                return
            yield point

    def _points_while_unbounded(self) -> Iterator[IntegerPoint]:
        """No cut has seen the far side of the optimum yet, so look in ever wider boxes."""
        master, control, reach = self.master, self.search.control, 1.0
        self.parts_suffice = False
        while reach < _FARTHEST and master.solve(control) is Termination.UNBOUNDED:
            reach = 1.5 * master.solve_near(self.centre, reach, control)
            self.estimate = -math.inf
            if point := self._untried(np.round(master.point[self.columns])):
                yield point
