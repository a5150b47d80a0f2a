"""Branch and bound (Land and Doig, 1960) on a master that gains cuts between nodes.

The search dives into the nearer child, and goes on from the least bound when a dive ends. A value
that is only nearly whole is branched on too, so no big M can leak through it.
"""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import Termination
from pyomo_dro.engine.methods.branch_and_cut.branching import PseudoCosts, Subproblem
from pyomo_dro.engine.methods.branch_and_cut.points import IntegerPoint, SettledPoints
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Search


class OpenNodes:
    """The node that a dive goes on with, and those that wait, by their bounds."""

    def __init__(self, root: Subproblem) -> None:
        self.next: Subproblem | None = root
        self._waiting: list[tuple[float, int, Subproblem]] = []
        self._numbers = count()  # they break ties
        self._closed_bound = math.inf

    def __bool__(self) -> bool:
        return self.next is not None or bool(self._waiting)

    def take(self) -> Subproblem:
        node, self.next = self.next or heapq.heappop(self._waiting)[-1], None
        return node

    def postpone(self, node: Subproblem) -> None:
        heapq.heappush(self._waiting, (node.bound, next(self._numbers), node))

    def close(self, bound: float) -> None:
        """The node in hand needs no more search, and has this bound."""
        self._closed_bound = min(self._closed_bound, bound)

    @property
    def waiting_bound(self) -> float:
        return self._waiting[0][0] if self._waiting else math.inf

    @property
    def bound(self) -> float:
        """On all but the node in hand."""
        return min(self._closed_bound, self.waiting_bound)


class Tree(ABC):
    """A subclass says how a node is solved, and what is done with its optimum."""

    def __init__(
        self, search: Search, master: Master, settled: SettledPoints, patience: int
    ) -> None:
        """It gives up after `patience` nodes without a new integer point."""
        self.search, self.master, self.settled = search, master, settled
        self.columns, self.patience, self.idle = master.integer, patience, 0
        self.nodes = OpenNodes(Subproblem(search.bound, master.bounds.where(self.columns)))
        self.pseudo_costs = PseudoCosts(len(self.columns))
        self.estimate = -math.inf  # the master's value at its latest point
        self.has_given_up = False

    def points(self) -> Iterator[IntegerPoint]:
        """The trials of `close_gap`. Each is evaluated before the search goes on."""
        search, nodes = self.search, self.nodes
        while nodes and self.idle < self.patience:
            self.idle += 1
            node, ending = self._solved(nodes.take())
            if ending is Termination.UNBOUNDED:
                yield from self._points_while_unbounded()
                nodes.next = node
                if self.master.solve(search.control) is Termination.UNBOUNDED:
                    break
            elif search.is_done:
                return
            elif node.bound >= search.value - search.allowance:
                nodes.close(node.bound)
            else:
                yield from self._explore(node, ending)
        self.has_given_up = bool(nodes)
        if not nodes:
            search.raise_bound(nodes.bound)

    @abstractmethod
    def evaluate(self, search: Search, rounded: IntegerPoint) -> None: ...

    @abstractmethod
    def _solve(self) -> tuple[Termination, float]:
        """Solve the master within the node's box, set `estimate`, and give the bound."""

    @abstractmethod
    def _explore(self, node: Subproblem, ending: Termination) -> Iterator[IntegerPoint]:
        """Go on from the master's point, in a node that its bound leaves open."""

    def _points_while_unbounded(self) -> Iterator[IntegerPoint]:
        return iter(())

    def _solved(self, node: Subproblem) -> tuple[Subproblem, Termination]:
        with self.master.within(self.columns, node.box):
            ending, bound = self._solve()
        self.pseudo_costs.learn(node, min(bound, self.search.value))
        node = Subproblem(max(node.bound, bound), node.box)
        self.search.raise_bound(min(node.bound, self.nodes.bound))
        return node, ending

    def _values(self, node: Subproblem) -> Floats:
        return np.clip(self.master.point[self.columns], *node.box)

    def _untried(self, whole: Floats) -> IntegerPoint | None:
        if self.settled.is_exhausted(whole):
            return None
        point = self.master.point.copy()
        point[self.columns] = whole + 0.0
        return IntegerPoint(point, self.estimate, 0)

    def _untried_near(self, values: Floats) -> IntegerPoint | None:
        """Round to the nearest, or else away: a binary of 1e-8 that lets a big M through is a 1."""
        nearest = np.round(values)
        away = np.where(values > nearest, np.ceil(values), np.floor(values))
        return self._untried(nearest) or self._untried(away)

    def _branch(self, node: Subproblem, values: Floats) -> None:
        """A node of a single point, which has been settled, is closed instead."""
        if np.array_equal(*node.box):
            self.nodes.close(max([node.bound, *self.settled.bounds(values)]))
            return
        self.nodes.next, far = self.pseudo_costs.split(node, values)
        self.nodes.postpone(far)
