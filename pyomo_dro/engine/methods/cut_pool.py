"""The scenarios' cuts in multi-cut Benders. They hold under any weights, so they outlive a task.

A pivot costs in proportion to the master's rows, so the master holds only the cuts that it rests
on, and the others wait here until its optimum breaks them.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.matrices import Bounds, Entries, Rows

# Past either, the oldest cuts are forgotten. A solve makes 10 to 30 for each scenario.
_MOST_NONZEROS, _MOST_CUTS_PER_SCENARIO = 5_000_000, 100


class CutPool:
    """Cuts theta[scenario] >= slopes @ x + constant. The master's last columns are theta."""

    def __init__(self, master: Master, size: int) -> None:
        self.master, self.thetas = master, master.t + 1 + np.arange(size)
        self.slopes, self.constants = sparse.csr_array((0, master.t)), np.empty(0)
        self.scenarios: Ints = np.empty(0, int)
        self.held: Ints = np.empty(0, int)  # the cut in each lasting row; negative if forgotten

    def add(self, x: Floats, heights: Floats, slopes: Floats) -> None:
        """Keep each scenario's cut whose finite height at x is above that of its others."""
        new = np.flatnonzero(np.isfinite(heights) & (heights > self.highest(x)[0]))
        slopes = slopes.T[new]
        self._forget_oldest()
        self.slopes = sparse.vstack([self.slopes, sparse.csr_array(slopes)], format="csr")
        self.constants = np.append(self.constants, heights[new] - slopes @ x)
        self.scenarios = np.append(self.scenarios, new)

    def _forget_oldest(self) -> None:
        first = max(
            int(np.searchsorted(self.slopes.indptr, self.slopes.nnz - _MOST_NONZEROS)),
            len(self.scenarios) - _MOST_CUTS_PER_SCENARIO * len(self.thetas),
        )
        if first:
            self.slopes, self.constants = self.slopes[first:], self.constants[first:]
            self.scenarios, self.held = self.scenarios[first:], self.held - first

    def highest(self, x: Floats) -> tuple[Floats, Ints]:
        """For each scenario, the height of its highest cut at x, and that cut or else -1."""
        heights = self.slopes @ x + self.constants
        top, cuts = np.full(len(self.thetas), -np.inf), np.full(len(self.thetas), -1)
        np.maximum.at(top, self.scenarios, heights)
        reaching = np.flatnonzero(heights == top[self.scenarios])
        cuts[self.scenarios[reaching]] = reaching
        return top, cuts

    def hold(self, cuts: Ints) -> bool:
        """Give the master these cuts. Returns whether it lacked any."""
        cuts = np.setdiff1d(cuts[cuts >= 0], self.held)
        if len(cuts):
            slopes, count = self.slopes[cuts].tocoo(), len(cuts)
            entries = Entries.join(
                Entries.fixed(slopes.row.astype(int), slopes.col.astype(int), slopes.data),
                Entries.fixed(np.arange(count), self.thetas[self.scenarios[cuts]], -1.0),
            )
            limits = Bounds(np.full(count, -np.inf), -self.constants[cuts])
            self.master.add_rows(Rows(entries, limits), lasting=True)
            self.held = np.append(self.held, cuts)
        return len(cuts) > 0

    def release_slack(self) -> None:
        rows = self.master.lasting_rows
        is_slack = self.master.backend.basic_rows()[rows]
        self.master.delete_rows(rows[is_slack])
        self.held = self.held[~is_slack]
