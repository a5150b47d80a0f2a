"""Rows that hold a worst-case expectation of some columns z below a limit, or below a column t.

Each weighting p in the ball gives a row p @ z <= t. Those converge slowly when the scenarios'
outcomes can move freely, so after a few the rows follow the dual, which parts by scenario:

    t >= eta + lam + sum_i s_i,    s_i >= p_i (z_i - eta) - lam share_i(p),    lam >= 0,

where share_i(p) is the part of the radius that scenario i uses up.
"""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.engine.highs import LinearProgram
from pyomo_dro.engine.program import Box, Entries
from pyomo_dro.engine.search import Question

_WHOLE_CUTS = 6


class WeightCuts:
    """worst case of (sign * the `columns`) <= limit, plus column `t` if there is one."""

    def __init__(
        self,
        lp: LinearProgram,
        question: Question,
        columns: Ints,
        sign: int = 1,
        limit: float = 0.0,
        t: int | None = None,
    ) -> None:
        self.lp, self.question, self.sign, self.limit = lp, question, sign, limit
        self.possible = np.flatnonzero(question.probabilities)
        self.columns, self.t = columns[self.possible], np.array([] if t is None else [t], int)
        self.weightings: list[Floats] = []
        self.parted = np.empty((0, len(self.possible)))
        self.dual = np.empty(0, int)  # the columns eta, lam and s

    def add(self, weights: Floats) -> None:
        self._add_row(self.columns, self.sign * weights[self.possible])
        self.weightings.append(weights)
        if len(self.weightings) > _WHOLE_CUTS:
            if not len(self.dual):
                self._add_dual()
            for each in self.weightings[len(self.parted) :]:
                self._add_parts(each[self.possible])

    def _add_row(self, columns: Ints, coefs: Floats) -> None:
        used = coefs != 0
        self.lp.add_row(
            np.append(columns[used], self.t),
            np.append(coefs[used], -np.ones(len(self.t))),
            self.limit,
        )

    def _add_dual(self) -> None:
        count = len(self.possible)
        lower = np.full(count + 2, -np.inf)
        lower[1] = 0.0
        self.dual = self.lp.add_columns(Box(lower, np.full(count + 2, np.inf)))
        # The columns hold count * s_i, so that the rows' tolerances do not add up.
        self._add_row(self.dual, np.append([1.0, 1.0], np.full(count, 1 / count)))

    def _add_parts(self, p: Floats) -> None:
        assert self.question.divergence is not None
        shares = self.question.divergence.shares(p, self.question.probabilities[self.possible])
        is_known = (np.abs(self.parted - p) <= 1e-7 * p).any(axis=0)
        self.parted = np.vstack([self.parted, p])
        new, count = np.flatnonzero(~is_known & np.isfinite(shares)), len(p)
        row = np.arange(len(new))
        matrix = Entries.join(
            Entries.fixed(row, self.columns[new], self.sign * count * p[new]),
            Entries.fixed(row, self.dual[0], -count * p[new]),
            Entries.fixed(row, self.dual[1], -count * shares[new]),
            Entries.fixed(row, self.dual[2 + new], -1.0),
        )
        self.lp.add_rows(matrix.merged(), np.zeros(len(new)))
