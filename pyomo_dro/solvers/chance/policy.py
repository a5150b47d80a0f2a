"""A given decision under chance constraints: which of them each sample meets, and at what loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import Optimizer, Optimum
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import RiskMeasure
from pyomo_dro.transforms.chance.sides import TOLERANCE, ChanceRows


class RecoursePolicy:
    """The recourse meets every chance constraint that it can, in the order of their declaration."""

    def __init__(self, problem: Problem, choose: Callable[[Problem], Optimizer]) -> None:
        self.problem, self.choose, self.rows = problem, choose, ChanceRows(problem)
        self.has_recourse = np.array([chance.has_recourse for chance in self.rows.chances])
        self._uniform: dict[bytes, Optimizer] = {}  # those that treat all samples alike

    def holds(
        self, x: Floats, control: Control, kept: Bools | None = None, ceiling: Floats | None = None
    ) -> Bools:
        """Constraints x samples. Beyond those `kept`, one is met only at a loss up to `ceiling`."""
        shape = len(self.rows.chances), self.problem.size
        holds = np.zeros(shape, bool) if kept is None else kept.copy()
        limit = np.inf if ceiling is None else ceiling + TOLERANCE * np.abs(ceiling).max()
        for c, chance in enumerate(self.rows.chances):
            if not chance.has_recourse:
                holds[c] = chance.holds_at(x)
            elif not holds[c].all():
                trial = holds.copy()
                trial[c] = True
                losses = self.optimizer(trial).evaluate(x, control).losses
                holds[c] |= np.isfinite(losses) & (losses <= limit)
        return holds

    def plain(self, holds: Bools) -> Problem:
        """The problem of the recourse: a constraint on the first stage alone is settled already."""
        return self.rows.enforcing(holds & self.has_recourse[:, None])

    def optimizer(self, holds: Bools) -> Optimizer:
        kept = holds & self.has_recourse[:, None]
        if (kept != kept[:, :1]).any():
            return self.choose(self.plain(kept))
        if (key := kept[:, 0].tobytes()) not in self._uniform:
            self._uniform[key] = self.choose(self.plain(kept))
        return self._uniform[key]

    def fixed_at(
        self, x: Floats, holds: Bools, ball: RiskMeasure | None, q: Floats, control: Control
    ) -> tuple[Optimizer, Optimum]:
        """The best recourse for the decision, also where constraints tie the samples together."""
        optimizer = self.choose(self.plain(holds).held_at(x))
        return optimizer, replace(optimizer.minimise(ball, q, control.inner()), x=x)
