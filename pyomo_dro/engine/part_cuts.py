"""A master that also has a cut for each part of the loss, such as each item of a newsvendor.

One cut on a sum of k parts says far less than k cuts, which hold in every combination. They hold
for one weighting only, so each weighting in use has its own column for every part.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyomo_dro.arrays import Floats, Ints, sums_by_group
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.master import Master
from pyomo_dro.engine.program import Box, Entries, Rows
from pyomo_dro.engine.search import Candidate

_MOST_WEIGHTINGS = 6  # that still get new cuts
_MANY_PARTS = 6
_SHARES = (0.5, 0.1, 0.02)


@dataclass
class _Weighting:
    weights: Floats
    columns: Ints
    cuts: Entries  # over the decisions and the constant
    part: Ints  # of each cut


class PartMaster(Master):
    """It starts with the cuts of `master`, and never drops one."""

    def __init__(
        self, master: Master, rows: Rows, bounds: Box, losses: Losses, unit: float
    ) -> None:
        super().__init__(rows, bounds)
        self.losses, self.bounds, self.unit = losses, bounds, unit
        self.weightings: list[_Weighting] = []
        for slopes, limit, kind in zip(master.slopes, master.limits, master.kinds, strict=True):
            self.add(slopes, limit, int(kind))

    def follow_weights(self, tried: Candidate, rating: float) -> None:
        """Add a decision's worst-case weights if their lack is why its `rating` was too low."""
        if self.weightings:
            losses = np.where(np.isfinite(tried.losses), tried.losses, 0.0)
            seen = max(float(each.weights @ losses) for each in self.weightings)
            if tried.value - seen > 0.5 * (tried.value - rating) > 0:
                self.add_weighting(tried)

    def add_weighting(self, tried: Candidate) -> None:
        x, weights = tried.x, tried.worst.weights
        count = self.losses.part_count
        columns = self.lp.add_columns(Box(np.full(count, -np.inf), np.full(count, np.inf)))
        self.lp.add_row(
            np.append(self.dimension, columns), np.append(-self.unit, np.ones(count)), 0.0
        )
        self.weightings.append(_Weighting(weights, columns, Rows.none().entries, np.empty(0, int)))
        del self.weightings[:-_MOST_WEIGHTINGS]
        self._add_cuts(x, self.weightings[-1])
        if count >= _MANY_PARTS:
            self._surround(x)

    def _surround(self, x: Floats) -> None:
        """Moving every decision at once shows each part its own slopes on both sides."""
        reach = np.abs(x) + 0.1 * np.abs(x).mean()
        for share in _SHARES:
            for side in (-share, share):
                near = np.clip(x + side * reach, *self.bounds)
                if np.isfinite(self.losses.at(near)).all():
                    self._add_cuts(near, self.weightings[-1])

    def add_part_cuts(self, x: Floats) -> None:
        for weighting in self.weightings:
            self._add_cuts(x, weighting)

    def _add_cuts(self, x: Floats, weighting: _Weighting) -> None:
        """Only for the parts that the earlier cuts underrate at x."""
        tangents, count = self.losses.tangents(x, weighting.weights).entries, len(weighting.columns)
        known = np.full(count, -np.inf)
        np.maximum.at(known, weighting.part, _heights(weighting.cuts, len(weighting.part), x))
        heights = _heights(tangents, count, x)
        parts = np.flatnonzero(heights > known + 1e-12 * (1 + np.abs(heights)))
        cuts, rows = tangents.rows(parts), np.arange(len(parts))
        slopes, limits = Rows.at_most_zero(cuts, len(parts)).without_constant(self.dimension)
        named = Entries.fixed(rows, weighting.columns[parts], -1.0)
        self.lp.add_rows(Entries.join(slopes, named).merged(), limits.upper)
        cuts = cuts._replace(row=cuts.row + len(weighting.part))
        weighting.cuts = Entries.join(weighting.cuts, cuts)
        weighting.part = np.append(weighting.part, parts)


def _heights(cuts: Entries, count: int, x: Floats) -> Floats:
    return sums_by_group(cuts.row, cuts.weight * np.append(x, 1.0)[cuts.col], count)
