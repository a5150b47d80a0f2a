"""Cuts off a tree's points that lie far from the relaxed optimum of a smooth loss.

The cuts at a smooth optimum are flat, so the master may choose any point, such as one on a wide
bound. Settling it, or branching there, would fit the units to its huge loss. Cuts from the way
towards it rule it out, and have slopes of a usable size (Veinott, 1967).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.interface import Termination
from pyomo_dro.engine.methods.benders import Benders
from pyomo_dro.engine.methods.branch_and_cut import IntegerPoint
from pyomo_dro.engine.methods.search import Search

_STRIDE = 4.0  # from one probe to the next; a point within one of the optimum's size is not far


class FarPoints:
    def __init__(self, benders: Benders, relaxed: Search) -> None:
        self.benders, self.master, self.relaxed = benders, benders.master, relaxed

    def solve_master(self, search: Search) -> Termination:
        """Until its optimum is near, or is not much worse than the cuts say."""
        return self.benders.solve_master(search, lambda s: self._cut_off(s, self.master.decision))

    def screen(self, search: Search, rounded: IntegerPoint) -> bool:
        """Whether the point has been cut off."""
        return self._cut_off(search, self.master.decision_in(rounded.point))

    def _cut_off(self, search: Search, x: Floats) -> bool:
        master, relaxed = self.master, self.relaxed
        if relaxed.best is None or not master.has_objective:
            return False
        centre = relaxed.best.x
        distance = float((np.abs(x - centre) / (1 + np.abs(centre))).max())
        step, before = 1.0, master.estimate_at(x)
        while _STRIDE * step < distance:
            # A copy, since a probe's integers are not whole.
            probing = replace(relaxed, control=search.control)
            self.benders.visit(probing, centre + step / distance * (x - centre))
            if master.estimate_at(x) - before > max(relaxed.scale, relaxed.unit):
                return True
            step *= _STRIDE
        return False
