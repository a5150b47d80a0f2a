"""Cutting planes with integers: a second master picks them, and the first settles the rest."""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.component import OutOfTime
from pyomo_dro.engine.cutting import CuttingPlanes
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.master import FEASIBILITY
from pyomo_dro.engine.picks import Picks
from pyomo_dro.engine.program import Box
from pyomo_dro.engine.search import Candidate, Infeasible, Search


class Branching(CuttingPlanes):
    def _run(self) -> None:
        self._settled: set[bytes] = set()
        relaxed = self._relax()
        # HiGHS's integer bounds may fall short by 1e-7, so the objective must be well above 1.
        unit = min(self.master.unit, max(0.1 * relaxed.scale, 1e-3 * self.master.unit))
        picks = Picks(
            self._part_master(relaxed.best, unit), self.program, self.search, self._try_out
        )
        centre = np.zeros(self.program.dimension) if relaxed.best is None else relaxed.best.x
        picks.run(centre, leeway=0.01 * relaxed.scale)

    def _relax(self) -> Search:
        """Solve without the integers."""
        search, effort = self.search, self.effort
        relaxed = Search(self.question, looseness=max(1e-4 / effort.tol, 1.0))
        self.effort = effort.halved()
        try:
            self._descend(relaxed, self.program.bounds, self.question.start)
        except OutOfTime:
            if relaxed.best is None:
                raise
        finally:
            self.effort, search.bound, search.unit = effort, relaxed.bound, relaxed.unit
        return relaxed

    def _try_out(self, x: Floats, rating: float) -> bool:
        pick = x[self.program.integer].tobytes()
        if pick not in self._settled:
            self._settled.add(pick)
            self._settle(x, rating)
            if not self.oracles.exact or self.search.best is not None:
                return True
        if self.oracles.exact:
            self._exclude(x, self.oracles.exact)
        return self.oracles.exact is not None

    def _settle(self, x: Floats, rating: float) -> None:
        integer = self.program.integer
        local = Search(self.question, unit=self.search.unit, looseness=0.3)
        fixed = Box(*(np.where(integer, x, side) for side in self.program.bounds))
        try:
            self._descend(local, fixed, x, cutoff=self.search.value)
        except Infeasible:
            pass
        finally:
            if local.best is not None and not self.oracles.exact:
                local.best.x[integer] = x[integer]
                self.search.offer(local.best)
        if local.best is not None and self.parts is not None:
            self.parts.follow_weights(local.best, rating)

    def _exclude(self, x: Floats, exact: Losses) -> None:
        """Evaluate a binary decision with its integer recourse, and never pick it again."""
        assert self.parts is not None
        losses = exact.at(x, self.effort.seconds_left)
        if np.isfinite(losses[self.question.among]).all():
            self.search.offer(Candidate(x, losses, self.question.weigh(self._finite(losses))))
        self.parts.add(2 * x - 1, x.sum() - 1, FEASIBILITY)
