"""The integer points that have been evaluated, and how exactly."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pyomo_dro.arrays import Floats, Ints, key_of
from pyomo_dro.engine.methods.search import Search


class IntegerPoint(NamedTuple):
    point: Floats  # the master's columns, with the integers rounded
    estimate: float  # the master's value there
    level: int  # how often these integers have been settled before


Settle = Callable[[Search, IntegerPoint], float]


class SettledPoints:
    """The same integers are settled up to `depth` times, each time more exactly."""

    def __init__(self, columns: Ints, settle: Settle, depth: int) -> None:
        self.columns, self.settle, self.depth = columns, settle, depth
        self.incumbent: Floats | None = None  # the best decision's integers
        self._bounds: dict[bytes, list[float]] = {}

    def __len__(self) -> int:
        return len(self._bounds)

    def bounds(self, whole: Floats) -> list[float]:
        """On the value of these integers, one from each level so far."""
        return self._bounds.get(key_of(whole), [])

    def is_exhausted(self, whole: Floats) -> bool:
        return len(self.bounds(whole)) == self.depth

    def settle_further(self, search: Search, rounded: IntegerPoint) -> bool:
        """Go one level deeper. Returns whether the next level could still tell something."""
        whole, before = rounded.point[self.columns], search.best
        bounds = self._bounds.setdefault(key_of(whole), [])
        bounds.append(self.settle(search, rounded._replace(level=len(bounds))))
        if search.best is not before:
            self.incumbent = whole
        return len(bounds) < self.depth and bounds[-1] < search.value - search.allowance

    def settle_fully(self, search: Search, rounded: IntegerPoint) -> None:
        while self.settle_further(search, rounded):
            pass

    def start_again(self, depth: int) -> None:
        """For a master that has lost its cuts. The incumbent stays."""
        self.depth, self._bounds = depth, {}
