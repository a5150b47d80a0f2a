"""Cutting planes for many decisions and a loss of many parts: each pass cuts every part."""

from __future__ import annotations

import numpy as np

from pyomo_dro.engine.cutting import CuttingPlanes
from pyomo_dro.engine.highs import Outcome
from pyomo_dro.engine.part_cuts import PartMaster
from pyomo_dro.engine.search import Search

_FIRST_PASSES = 12  # of the usual steps, to come near the optimum and its weights
_PATIENCE = 5


class PartSteps(CuttingPlanes):
    def _run(self) -> None:
        search, bounds = self.search, self.program.bounds
        self._descend(search, bounds, self.question.start, passes=_FIRST_PASSES)
        if search.best is not None and not search.is_closed:
            self._follow(self._part_master(search.best))
            self.parts = None
        if not search.is_closed:
            self._descend(search, bounds, None if search.best is None else search.best.x)

    def _follow(self, parts: PartMaster) -> None:
        """Try the master's optimum for as long as that narrows the gap."""
        search, idle = self.search, 0
        while idle < _PATIENCE and parts.lp.solve_in(self.effort) is Outcome.OPTIMAL:
            gap, rating = search.value - search.bound, parts.lp.value
            search.bound = max(search.bound, rating)
            x = np.clip(parts.lp.point()[: self.program.dimension], *self.program.bounds)
            tried = Search(self.question)
            self._visit(tried, x, 0.0)
            if tried.best is not None:
                search.offer(tried.best)
            search.report()
            if search.is_closed:
                return
            if tried.best is not None:
                parts.follow_weights(tried.best, rating)
            idle = 0 if search.value - search.bound < gap - search.rounding else idle + 1
