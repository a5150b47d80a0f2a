"""Which tree searches the master's integers.

At an integer optimum of a node, the caller fixes the integers and minimises over the rest. That
gives an incumbent, and cuts that make the master exact at those integers (Fortz and Poss, 2009).
A node is an LP or, where that tree would be slow, a whole MILP for the backend to search.
"""

from __future__ import annotations

import math
from functools import partial

from pyomo_dro.arrays import Floats
from pyomo_dro.control import logger
from pyomo_dro.engine.methods.branch_and_cut.lp_tree import LpTree, SolveLp
from pyomo_dro.engine.methods.branch_and_cut.milp_tree import MilpTree
from pyomo_dro.engine.methods.branch_and_cut.points import IntegerPoint, Settle, SettledPoints
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Search, close_gap

_MOST_INTEGERS = 200  # with more, the backend's presolve and cuts outweigh its restarts


class BranchAndCut:
    """`settle` evaluates an integer point, and returns a bound on the value of those integers.

    It is given the same integers up to `depth` times, to evaluate them ever more exactly.
    With `solve_lp`, which solves the master's relaxation, nodes may be LPs.
    """

    def __init__(
        self, master: Master, settle: Settle, depth: int = 1, solve_lp: SolveLp | None = None
    ) -> None:
        self.master, self.solve_lp = master, solve_lp
        self.settled = SettledPoints(master.integer, settle, depth)

    def try_start(self, search: Search, point: Floats) -> None:
        """Settle the integers of a decision that meets the first stage."""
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
    ) -> None:
        """`MilpTree` explains `centre`, `leeway` and `parts_suffice`."""
        master = self.master
        close = partial(close_gap, search, patience=patience, rounds=rounds, name=name)
        is_small = len(master.integer) <= _MOST_INTEGERS
        if self.solve_lp and is_small and master.has_objective and not search.is_done:
            by_lp = LpTree(search, master, self.settled, self.solve_lp)
            close(by_lp.points(), by_lp.evaluate)
            if not by_lp.has_given_up:
                return
            logger.info("the tree is slow, so each round now solves the master as a MILP")
        if not search.is_done:
            by_milp = MilpTree(search, master, self.settled, centre, leeway, parts_suffice)
            close(by_milp.points(), by_milp.evaluate)
