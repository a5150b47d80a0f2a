"""Bunching: small recourse problems have few optimal bases, each shared by many scenarios.

For min q y subject to W y = h, a basis B is optimal in every scenario with inv(B) h within the
bounds and, where the costs vary, with reduced costs of the right sign. One matrix product tests a
basis on all scenarios, and HiGHS solves only a scenario that no known basis fits (Wets, 1983).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import RECOURSE_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.component import (
    Component,
    Solved,
    UnboundedRecourse,
    UnsuitedRecourse,
)
from pyomo_dro.matrices import Bounds, Rows

# Past these, testing the dense bases costs more than a warm simplex for each scenario.
_MOST_BASES = 300
_MOST_ROWS, _MOST_COLUMNS = 40, 400


@dataclass
class _Basis:
    """Each map takes (activity, the costs that vary, 1) of a scenario."""

    recourse: Floats
    duals: Floats
    slack_of_varying: Floats  # optimal where slack_of_varying @ u + slack_of_fixed @ f >= 0
    slack_of_fixed: Floats
    hits: int = 0


class Bunching:
    fewest_scenarios: ClassVar[int] = 64
    is_costly: ClassVar[bool] = False

    @staticmethod
    def suits(component: Component) -> bool:
        rows, columns = component.shape
        is_fixed = not component.matrix.source.any() and not component.integer.any()
        return is_fixed and 0 < rows <= _MOST_ROWS and columns <= _MOST_COLUMNS

    def __init__(self, component: Component) -> None:
        self.component = component
        self.rows, self.columns = component.shape
        self.matrix, self.lower, self.upper = component.as_equations()  # [W -I] (y, r) = -activity
        self.cost_varies = component.cost.shape[1] > 1
        varying = np.flatnonzero(np.ptp(component.cost, axis=1))
        self.varying_cost = component.cost[varying]
        self.varies = np.concatenate([component.varying_rows, np.ones(len(varying), bool), [False]])
        self.cost = np.zeros((self.columns + self.rows, len(self.varies)))  # as a map, too
        self.cost[: self.columns, -1] = component.cost[:, 0]
        self.cost[varying] = np.eye(len(self.varies))[self.rows : -1]
        self.bases: list[_Basis] = []
        self.known: dict[bytes, int] = {}
        self.lp = LinearProgram(
            component.cost[:, 0],
            component.bounds,
            Rows(component.matrix, component.limits),
            tolerance=RECOURSE_TOLERANCE,
        )

    def solve(self, activity: Floats, wanted: Bools | None, control: Control) -> Solved | None:
        size, fixed = activity.shape[1], np.append(activity[~self.varies[: self.rows], 0], 1.0)
        varying = activity[self.varies[: self.rows]]
        if self.cost_varies:
            varying = np.vstack([varying, self.varying_cost])
        remaining = np.arange(size)
        if wanted is not None:
            remaining, varying = remaining[wanted], varying[:, wanted]
        assigned = np.full(size, -1)
        untried = sorted(range(len(self.bases)), key=lambda k: self.bases[k].hits)
        solves = 0
        while len(remaining):
            is_new = not untried
            if is_new:
                solves += 1
                if max(solves, len(self.bases)) > _MOST_BASES:
                    raise UnsuitedRecourse(f"its scenarios need over {_MOST_BASES} bases")
                number = self._find_basis(activity, int(remaining[0]), control)
                if number is None and wanted is None:
                    return None
                if number is None:
                    remaining, varying = remaining[1:], varying[:, 1:]
                    continue
            else:
                number = untried.pop()
            basis = self.bases[number]
            needed = -RECOURSE_TOLERANCE - basis.slack_of_fixed @ fixed
            fits = (basis.slack_of_varying @ varying >= needed[:, None]).all(axis=0)
            fits[0] |= is_new
            basis.hits = int(np.count_nonzero(fits))
            if basis.hits:
                # Later bases overwrite this wherever it does not fit.
                assigned[remaining] = number
                misses = np.flatnonzero(~fits)
                remaining, varying = remaining.take(misses), varying.take(misses, axis=1)
                assigned[remaining] = -1
        return self._solved(activity, assigned)

    def _solved(self, activity: Floats, assigned: Ints) -> Solved:
        cost, rows = self.component.cost, self.rows

        def apply(name: str, count: int) -> Floats:
            result = np.zeros((count, len(assigned)))
            costs = self.varying_cost.reshape(-1, len(assigned))
            inputs = np.vstack([activity, costs, np.ones(len(assigned))])
            for number in np.unique(assigned[assigned >= 0]).tolist():
                here = np.flatnonzero(assigned == number)
                result[:, here] = getattr(self.bases[number], name) @ inputs[:, here]
            return result

        if self.cost_varies:
            duals = apply("duals", rows)
            values = np.einsum("jn,jn->n", cost, apply("recourse", self.columns))
            values[assigned < 0] = np.inf
        else:
            table = np.zeros((rows + 1, len(self.bases) + 1))
            table[-1, -1] = np.inf
            for number, basis in enumerate(self.bases):
                table[:-1, number] = basis.duals[:, -1]
                table[-1, number] = cost[:, 0] @ basis.recourse[:, -1]
            taken = table.take(assigned, axis=1, mode="wrap")
            duals = taken[:-1]
            values = taken[-1] + np.einsum("rn,rn->n", duals, activity)
        return Solved(values, duals, lambda: apply("recourse", self.columns))

    def _find_basis(self, activity: Floats, scenario: int, control: Control) -> int | None:
        component, lp = self.component, self.lp
        shift = activity[:, scenario]
        lp.set_limits(np.arange(self.rows), Bounds(*(component.limits - shift)))
        if self.cost_varies:
            lp.set_cost(np.arange(self.columns), component.cost[:, scenario])
        ending = lp.solve(control)
        if ending is Termination.UNBOUNDED:
            raise UnboundedRecourse(scenario)
        if ending is Termination.INFEASIBLE:
            return None
        found = lp.highs.getBasis()
        status = np.array([int(entry) for entry in found.col_status + found.row_status])
        if status.tobytes() not in self.known:
            self.known[status.tobytes()] = len(self.bases)
            self.bases.append(self._basis(basic=status == 1, at_upper=status == 2))
        return self.known[status.tobytes()]

    def _basis(self, basic: Bools, at_upper: Bools) -> _Basis:
        rows, columns, lower, upper = self.rows, self.columns, self.lower, self.upper
        resting = np.where(at_upper, upper, lower)
        is_free = np.isinf(resting)
        resting = np.where(basic | is_free, 0.0, resting)
        inverse = np.linalg.inv(self.matrix[:, basic])

        point = np.zeros_like(self.cost)
        point[:, -1] = resting
        point[basic, :rows] = -inverse
        point[basic, -1] = -inverse @ (self.matrix @ resting)
        prices = inverse.T @ self.cost[basic]
        reduced = self.cost - self.matrix.T @ prices

        above, below = basic & (lower > -np.inf), basic & (upper < np.inf)
        slacks = [point[above], -point[below]]
        slacks[0][:, -1] -= lower[above]
        slacks[1][:, -1] += upper[below]
        if self.cost_varies:
            movable = ~basic & (lower < upper)
            slacks += [reduced[movable & ~at_upper], -reduced[movable & (at_upper | is_free)]]
        slack = np.vstack(slacks)
        return _Basis(point[:columns], -prices, slack[:, self.varies], slack[:, ~self.varies])
