"""A cut for each scenario from each costly pass. It holds under any weights."""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Floats

_MOST_NUMBERS = 30_000_000


class Memory:
    """A cheap lower estimate of every scenario's loss."""

    def __init__(self, size: int, dimension: int) -> None:
        self.capacity = int(np.clip(_MOST_NUMBERS // (size * (dimension + 1)), 2, 60))
        self.cuts = np.empty((self.capacity, size, dimension + 1))
        self.count = 0
        self.uses = np.zeros(self.capacity)
        self._scenarios = np.arange(size)

    def add(self, x: Floats, losses: Floats, jacobian: Floats) -> None:
        slot = self.count if self.count < self.capacity else int(self.uses.argmin())
        self.count = max(self.count, slot + 1)
        self.cuts[slot, :, :-1] = jacobian.T
        self.cuts[slot, :, -1] = np.where(np.isfinite(losses), losses - x @ jacobian, -np.inf)
        self.uses /= 2
        self.uses[slot] = self.uses.max() + 1

    def at(self, x: Floats) -> Floats:
        cuts = self.cuts[: self.count]
        heights = (cuts.reshape(-1, len(x) + 1) @ np.append(x, 1.0)).reshape(self.count, -1)
        self._highest = heights.argmax(axis=0)
        self.uses += np.bincount(self._highest, minlength=self.capacity)
        return heights[self._highest, self._scenarios]

    def gradient(self, weights: Floats) -> Floats:
        """At the latest x."""
        return weights @ self.cuts[self._highest, self._scenarios, :-1]
