"""Which tree searches the master's integers.

At an integer optimum of a node, the caller fixes the integers and minimises over the rest. That
gives an incumbent, and cuts that make the master exact at those integers (Fortz and Poss, 2009).
A node is an LP or, where that tree would be slow, a whole MILP for the backend to search.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.methods.branch_and_cut.lp_tree import LpTree, SolveLp
from pyomo_dro.engine.methods.branch_and_cut.milp_tree import MilpTree
from pyomo_dro.engine.methods.branch_and_cut.points import IntegerPoint, Settle, SettledPoints
from pyomo_dro.engine.methods.branch_and_cut.tree import Tree
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Search, close_gap

_MOST_INTEGERS = 200  # with more, the backend's presolve and cuts outweigh its restarts
# At this gap after this long, a weak relaxation is misleading the tree. A guess from a few
# scenarios then halved the cost of a lot-sizing plan.
_POOR_GAP, _SECONDS_BEFORE_GUESS = 0.25, 1.0
_GUESS_TOL, _GUESS_SHARE = 0.01, 0.3

Guess = Callable[[Control], Floats | None]
Screen = Callable[[Search, IntegerPoint], bool]


class BranchAndCut:
    """`settle` evaluates an integer point, and returns a bound on the value of those integers.

    It is given the same integers up to `depth` times, to evaluate them ever more exactly.
    With `solve_lp`, which solves the master's relaxation, nodes may be LPs. `guess` gives a
    decision by other means, and is asked once if the tree's own are poor.
    """

    def __init__(
        self,
        master: Master,
        settle: Settle,
        depth: int = 1,
        solve_lp: SolveLp | None = None,
        guess: Guess | None = None,
    ) -> None:
        self.master, self.solve_lp, self.guess = master, solve_lp, guess
        self.began = time.monotonic()
        self.settled = SettledPoints(master.integer, settle, depth)

    def try_start(self, search: Search, point: Floats) -> None:
        """Settle the integers of a decision that meets the first stage."""
        if not self.settled.is_exhausted(point[self.master.integer]):
            self.settled.settle_fully(search, IntegerPoint(point, -math.inf, 0))

    def run(
        self,
        search: Search,
        centre: Floats,
        leeway: float = 0.0,
        *,
        name: str = "",
        patience: float = math.inf,
        rounds: float = math.inf,
        parts_suffice: bool = False,
        screen: Screen | None = None,
    ) -> None:
        """`MilpTree` explains `centre`, `leeway` and `parts_suffice`.

        `screen` may cut a point off before it is settled, and says whether it did.
        """
        master = self.master
        close = partial(close_gap, search, patience=patience, rounds=rounds, name=name)
        is_small = len(master.integer) <= _MOST_INTEGERS
        if self.solve_lp and is_small and master.has_objective and not search.is_done:
            by_lp = LpTree(search, master, self.settled, self.solve_lp)
            close(by_lp.points(), partial(self._evaluate, by_lp, screen))
            if not by_lp.has_given_up:
                return
            logger.info("the tree is slow, so each round now solves the master as a MILP")
        if not search.is_done:
            by_milp = MilpTree(search, master, self.settled, centre, leeway, parts_suffice)
            close(by_milp.points(), partial(self._evaluate, by_milp, screen))

    def _evaluate(
        self, tree: Tree, screen: Screen | None, search: Search, rounded: IntegerPoint
    ) -> None:
        if screen is not None and screen(search, rounded):
            return
        tree.evaluate(search, rounded)
        spent = time.monotonic() - self.began
        is_poor = search.best is not None and search.gap > max(_POOR_GAP, search.control.tol)
        if self.guess and is_poor and spent >= _SECONDS_BEFORE_GUESS:
            logger.info("the gap is still %.1e, so a few scenarios give a guess", search.gap)
            guess, self.guess = self.guess, None
            x = guess(search.control.inner(_GUESS_TOL, _GUESS_SHARE).for_at_most(spent))
            if x is not None:
                self.try_start(search, x)
