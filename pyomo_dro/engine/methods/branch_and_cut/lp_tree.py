"""A tree whose nodes are warm LPs, so that new cuts never restart the search."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.highs import INTEGER_TOLERANCE
from pyomo_dro.backends.interface import Termination
from pyomo_dro.engine.methods.branch_and_cut.branching import Subproblem
from pyomo_dro.engine.methods.branch_and_cut.points import IntegerPoint, SettledPoints
from pyomo_dro.engine.methods.branch_and_cut.tree import Tree
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Search
from pyomo_dro.matrices import Bounds

_PATIENCE = 1500  # nodes without an integer point, after which the backend's own search is quicker
_RESERVE = 0.7  # of the time: with less left and no decision, the next point is settled at once
# Nodes after which any integer point is evaluated, since its cuts and its value prune the rest. On
# facility location 20 cost too many passes, and waiting for ever took up to three times as long.
_LONGEST_WAIT = 50

SolveLp = Callable[[Search], Termination]


class LpTree(Tree):
    def __init__(
        self, search: Search, master: Master, settled: SettledPoints, solve_lp: SolveLp
    ) -> None:
        super().__init__(search, master, settled, _PATIENCE)
        self.solve_lp = solve_lp
        self.slopes: Floats = np.zeros(len(self.columns))  # the latest reduced costs
        self.reserve = _RESERVE * search.control.seconds_left

    def evaluate(self, search: Search, rounded: IntegerPoint) -> None:
        """An LP is cheap, so it may look for a better point before each further level."""
        while self.settled.settle_further(search, rounded) and not self._can_wait:
            pass

    @property
    def _can_wait(self) -> bool:
        """Whether there is a decision to show, or still time to choose the first one well."""
        has_time = len(self.settled) > 0 and self.search.control.seconds_left >= self.reserve
        return self.search.best is not None or has_time

    def _solve(self) -> tuple[Termination, float]:
        with self.master.cut_off_at(self.search.value):
            ending = self.solve_lp(self.search)
        if ending is Termination.OPTIMAL:
            self.estimate, self.slopes = self.master.value, self.master.reduced_costs(self.columns)
            return ending, self.estimate
        bounds = {Termination.CUT_OFF: self.search.value, Termination.INFEASIBLE: math.inf}
        return ending, bounds.get(ending, -math.inf)

    def _narrowed(self, box: Bounds, values: Floats) -> Bounds:
        """Reduced-cost fixing: leave out the values that would cost more than the incumbent."""
        (lower, upper), slopes = box, self.slopes
        with np.errstate(divide="ignore"):
            steps = np.floor((self.search.value - self.estimate) / np.abs(slopes))
        return Bounds(
            np.where((slopes < 0) & (values == upper), np.maximum(lower, values - steps), lower),
            np.where((slopes > 0) & (values == lower), np.minimum(upper, values + steps), upper),
        )

    def _explore(self, node: Subproblem, ending: Termination) -> Iterator[IntegerPoint]:
        values = self._values(node)
        if np.abs(values - np.round(values)).max(initial=0.0) >= INTEGER_TOLERANCE:
            self._branch(node._replace(box=self._narrowed(node.box, values)), values)
        elif self._can_wait and node.bound > self.nodes.waiting_bound and self.idle < _LONGEST_WAIT:
            # An evaluation costs many nodes, so a better node gets its chance first.
            self.nodes.postpone(node)
        elif point := self._untried_near(values):
            self.nodes.next, self.idle = node, 0
            yield point
        else:
            self._branch(node, values)
