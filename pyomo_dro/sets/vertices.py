"""A convex loss is worst at a vertex, so a region of moves is a risk measure over its vertices."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.sets.ball import Extreme, RiskMeasure, worst_weights


@dataclass(frozen=True)
class WorstVertex:
    """The `risk` of samples, or else their mean, where each moves to the worst vertex of a region.

    The scenarios list the vertices region by region, and each region has `counts` of them. A sample
    has a run of as many regions as there are `chances`, and uses each with that probability.
    """

    risk: RiskMeasure | None
    counts: Ints
    chances: tuple[float, ...] = (1.0,)

    def worst(self, losses: Floats, probabilities: Floats) -> Extreme:
        starts, regions = np.cumsum(self.counts) - self.counts, len(self.chances)
        highest = np.maximum.reduceat(losses, starts)
        is_lower = losses < np.repeat(highest, self.counts)
        vertices = np.minimum.reduceat(np.arange(len(losses)) + is_lower * len(losses), starts)
        own = highest.reshape(-1, regions) @ self.chances
        q = np.add.reduceat(probabilities, starts[::regions])
        found = worst_weights(own, q, self.risk)
        weights = np.zeros(len(losses))
        weights[vertices] = np.outer(found.weights, self.chances).ravel()
        return Extreme(found.value, weights)

    def shares(self, weights: Floats, probabilities: Floats) -> Floats:
        """A region's vertices share its weight, so the set has no limit that parts by scenario."""
        return np.full(len(weights), np.inf)
