"""Recourse with separable quadratic costs, by parametric pivoting in all scenarios at once.

    min q z + z diag(h) z / 2   subject to   A z = b,   lower <= z <= upper

An active set says which variables rest on a bound. One linear system then gives each variable a
level: its reduced cost if it rests, and otherwise its value. The set is optimal if every level is
within its range. If not, the levels move from an invented point within the ranges towards their
true values, and the first to leave its range changes its role. Where that alone would make the
system singular, a ratio test finds a second one to change with it, as in the simplex method
(Cottle, Pang and Stone, The Linear Complementarity Problem, section 4.5).

The result meets the optimality conditions, so its value and its cut are both exact. Each scenario
starts from its last active set, and scenarios with the same set share its inverse.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, compact
from pyomo_dro.backends.interface import RECOURSE_TOLERANCE
from pyomo_dro.control import Control
from pyomo_dro.engine.oracles.component import Component, Solved, UnboundedRecourse
from pyomo_dro.errors import SolverError

_MOVING, _AT_LOWER, _AT_UPPER = range(3)  # a variable's role; a free one rests "at lower", on 0
_MOST_ROWS, _MOST_COLUMNS = 64, 1000  # past these, dense inverses are slower than Ipopt
_MOST_NUMBERS = 8_000_000  # in the active sets that are kept
_PIVOTS_PER_VARIABLE = 10  # more mean that rounding has made a cycle
_LEAST_PIVOT = 1e-9
_ROUNDING, _MOST_DRIFT = 1e-15, 1e-11  # of one update of the levels, and before they are redone
_PILOTS = 24  # scenarios that are solved first after a far move, and whose sets start the others
_FAR = 0.9  # a move is far if this share of the scenarios loses its set


def _failure() -> SolverError:
    return SolverError(
        "The quadratic recourse is too ill-conditioned to solve. Rescale the model's largest and "
        "smallest numbers, or pass another solver in solver=."
    )


class _ActiveSets:
    """The sets met so far, by number, each with the inverse of its system.

    A moving variable with h > 0 is (A'u - q) / h, so only the duals u and the moving linear
    variables are unknown. There are no more of those than rows.
    """

    def __init__(self, matrix: Floats, lower: Floats, upper: Floats, curvature: Floats) -> None:
        """`curvature` has a row for each different h among the scenarios."""
        self.matrix, self.curvature = matrix, curvature
        rows, width = matrix.shape
        self.capacity = max(_MOST_NUMBERS // (4 * rows**2 + 5 * width), 16)
        is_free, is_fixed = np.isinf(lower) & np.isinf(upper), lower == upper
        zero, endless = np.zeros(width), np.full(width, np.inf)
        self._by_role = np.array(
            [
                [zero, np.where(is_free, 0.0, lower), upper],
                [lower, *np.where(is_fixed, -np.inf, [zero, -endless])],
                [upper, np.where(is_free, 0.0, endless), np.where(is_fixed, np.inf, zero)],
            ]
        )
        self.rests = self._by_role[0]  # the value in each role, or 0
        self.numbers: dict[bytes, int] = {}
        self.is_whole = True  # whether the scenarios' numbers still hold
        self.kinds = np.empty(self.capacity, int)
        self.roles = np.empty((self.capacity, width), np.int8)
        self.resting, self.least, self.most, self.yielding = np.empty((4, self.capacity, width))
        self.linear = np.empty((self.capacity, rows), int)
        self.inverse = np.empty((self.capacity, 2 * rows, 2 * rows))

    def numbers_of(self, roles: Ints, kinds: Ints) -> Ints:
        """`kinds` are rows of `curvature`. Earlier numbers may lose their meaning."""
        table = np.hstack([roles, kinds.astype(np.int32)[:, None].view(np.int8)])
        keys, known = table.view(f"V{table.shape[1]}").ravel().tolist(), self.numbers
        before = len(known)
        numbers = np.array([known.setdefault(key, len(known)) for key in keys])
        if len(known) > self.capacity:
            self.numbers, self.is_whole = {}, False
            return self.numbers_of(roles, kinds)
        if len(known) > before:
            first = np.empty(len(known), int)
            first[numbers] = np.arange(len(numbers))
            self._add(slice(before, len(known)), roles[first[before:]], kinds[first[before:]])
        return numbers

    def _add(self, new: slice, roles: Ints, kinds: Ints) -> None:
        matrix, curvature, (rows, width) = self.matrix, self.curvature[kinds], self.matrix.shape
        is_curved, is_linear = (roles == _MOVING) & np.array([curvature > 0, curvature == 0])
        self.roles[new], self.kinds[new] = roles, kinds
        self.resting[new], self.least[new], self.most[new] = self._by_role[:, roles, range(width)]
        self.yielding[new] = is_curved / np.where(is_curved, curvature, 1.0)
        self.linear[new] = linear = np.argsort(~is_linear, axis=1, kind="stable")[:, :rows]
        is_used = np.take_along_axis(is_linear, linear, axis=1)
        curved = np.flatnonzero(is_curved.any(axis=0))
        system, spare = np.zeros((len(roles), 2 * rows, 2 * rows)), np.arange(rows, 2 * rows)
        bent = matrix[:, curved]
        system[:, :rows, :rows] = (bent * self.yielding[new][:, None, curved]) @ bent.T
        system[:, rows:, :rows] = matrix.T[linear] * is_used[:, :, None]
        system[:, :rows, rows:] = system[:, rows:, :rows].transpose(0, 2, 1)
        system[:, spare, spare] = ~is_used
        try:
            self.inverse[new] = np.linalg.inv(system)
        except np.linalg.LinAlgError:
            raise _failure() from None
        self.inverse[new][:, spare, spare] *= is_used

    def levels(
        self, sets: Ints, resting: Floats, b: Floats | float, q: Floats, h: Floats
    ) -> Floats:
        return np.where(self.roles[sets] == _MOVING, *self._solve(sets, resting, b, q, h))

    def responses(self, sets: Ints, variables: Ints) -> tuple[Floats, Bools]:
        """Whether a variable meets no curvature as it changes its role and, if so, the rates at
        which the levels follow its new one."""
        width = self.matrix.shape[1]
        pairs, place = np.unique(sets * width + variables, return_inverse=True)
        sets, variables = np.divmod(pairs, width)
        push, h = 1.0 * (variables[:, None] == np.arange(width)), self.curvature[self.kinds[sets]]
        is_moving = self.roles[sets] == _MOVING
        moved = push * ~is_moving
        z, reduced = self._solve(sets, moved, 0.0, moved - push, h)
        is_flat = np.einsum("nj,nj,nj->n", h, z, z) <= _LEAST_PIVOT**2
        # One that starts to move then shifts only values, and one that comes to rest only prices.
        rates = np.where(moved.any(axis=1, keepdims=True), z * is_moving, reduced * ~is_moving)
        rates[np.abs(rates) <= _LEAST_PIVOT] = 0.0
        return rates[place], is_flat[place]

    def _solve(
        self, sets: Ints, resting: Floats, b: Floats | float, q: Floats, h: Floats
    ) -> tuple[Floats, Floats]:
        """The values and the reduced costs, each scenarios x variables."""
        rows, each = len(self.matrix), np.arange(len(sets))[:, None]
        yielding, linear = self.yielding[sets], self.linear[sets]
        z = resting - yielding * q
        sides = np.hstack([b - z @ self.matrix.T, q[each if len(q) > 1 else 0, linear]])
        unknowns = np.einsum("nij,nj->ni", self.inverse[sets], sides)
        prices = unknowns[:, :rows] @ self.matrix
        z += yielding * prices
        z[each, linear] += unknowns[:, rows:]
        return z, q + h * z - prices


class ParametricPivoting:
    """Its variables are the recourse, and then the level of each row."""

    fewest_scenarios: ClassVar[int] = 1
    is_costly: ClassVar[bool] = False

    @staticmethod
    def suits(component: Component) -> bool:
        rows, columns = component.shape
        is_fixed = not component.matrix.source.any() and not component.integer.any()
        is_quadratic = component.curved is not None and component.curved.is_quadratic
        return is_fixed and is_quadratic and rows <= _MOST_ROWS and columns <= _MOST_COLUMNS

    def __init__(self, component: Component) -> None:
        assert component.curved is not None
        self.component, self.curved, (rows, columns) = component, component.curved, component.shape
        size = component.values.shape[1]
        matrix, self.lower, self.upper = component.as_equations()
        zero = np.zeros((columns, 1))
        tables = component.cost + self.curved.at(zero, 1), self.curved.at(zero, 2)
        q, h = (np.pad(table.T, ((0, 0), (0, rows))) for table in tables)
        self.unit = float(np.exp(np.log(h[h > 0]).mean())) if h.any() else 1.0  # of the costs
        self.q, self.h = compact(q) / self.unit, compact(h) / self.unit
        self.kinds = np.arange(size) % len(self.h)
        self.sets = _ActiveSets(matrix, self.lower, self.upper, self.h)
        first = np.where(np.isinf(self.lower) & np.isfinite(self.upper), _AT_UPPER, _AT_LOWER)
        first[columns:] = _MOVING
        # Each scenario's latest set, with its levels at b.
        self.roles, self.numbers = np.tile(first.astype(np.int8), (size, 1)), np.zeros(size, int)
        self.levels: Floats = np.full(self.roles.shape, np.nan)
        self.b: Floats = np.zeros((size, rows))
        self.is_solved, self.drift = np.zeros(size, bool), 0.0
        self.jitter = np.random.default_rng(0).uniform(1e-3, 2e-3, columns + rows)

    def solve(self, activity: Floats, wanted: Bools | None, control: Control) -> Solved | None:
        b, columns, sets = -activity.T, self.component.shape[1], self.sets
        if (is_open := self._shift(b)) is None:
            is_open, is_far = np.ones(len(b), bool), np.isnan(self.levels[:, 0]).all()
        else:
            is_far = is_open.mean() > _FAR
        scenarios = np.flatnonzero(is_open if wanted is None else is_open & wanted)
        if is_far and len(scenarios) > 4 * _PILOTS:
            self._start_from_pilots(scenarios, b, control)
        self.b, self.is_solved = b, ~is_open
        for start in range(0, len(scenarios), sets.capacity):
            some = scenarios[start : start + sets.capacity]
            endless = self._pivot(some, b, control)
            if wanted is None and not self.is_solved[some].all():
                return None
            if len(endless):
                raise UnboundedRecourse(int(endless[0]))
        is_moving, levels = self.roles == _MOVING, np.where(self.is_solved[:, None], self.levels, 0)
        z = np.where(is_moving, levels, np.where(self.roles == _AT_UPPER, *sets.rests[:0:-1]))
        error = np.abs(z @ sets.matrix.T - b)[self.is_solved].max(initial=0.0)
        if not error <= RECOURSE_TOLERANCE * (1 + np.abs(z).max()):
            raise _failure()
        y = z[:, :columns].T
        values = np.einsum("jn,jn->n", self.component.cost, y) + self.curved.at(y).sum(axis=0)
        duals = -self.unit * (levels[:, columns:] * ~is_moving[:, columns:]).T
        return Solved(np.where(self.is_solved, values, np.inf), duals, lambda: y)

    def _shift(self, b: Floats) -> Bools | None:
        """Update the scenarios whose sets stay optimal, and return the others.

        That takes one solve for each set, if b has changed by the same amount in every scenario.
        Otherwise the answer is None.
        """
        sets, change = self.sets, b - self.b
        noise = _ROUNDING * (np.abs(b).max(initial=0.0) + np.abs(self.b).max(initial=0.0))
        is_common = np.abs(change - change[0]).max(initial=0.0) <= noise
        self.drift += noise
        if not (is_common and self.is_solved.all() and sets.is_whole) or self.drift > _MOST_DRIFT:
            self.drift, sets.is_whole = 0.0, True
            return None
        used, place = np.unique(self.numbers, return_inverse=True)
        zero = np.zeros((len(used), len(self.lower)))
        levels = sets.levels(used, zero, change[0], zero, self.h[sets.kinds[used]])[place]
        levels += self.levels
        is_out = levels < (sets.least[used] - RECOURSE_TOLERANCE)[place]
        is_out |= levels > (sets.most[used] + RECOURSE_TOLERANCE)[place]
        is_open = is_out.any(axis=1)
        levels[is_open] = self.levels[is_open]
        self.levels = levels
        return is_open

    def _start_from_pilots(self, scenarios: Ints, b: Floats, control: Control) -> None:
        """Solve a few scenarios, and give each of the others the set of the nearest."""
        if ((self.h > 0) == (self.h[0] > 0)).all():  # or else its system may be singular
            pilots = scenarios[:: len(scenarios) // _PILOTS][: self.sets.capacity]
            self._pivot(pilots, b, control)
            data = np.hstack([b, self.q]) if len(self.q) > 1 else b
            distances = (data[pilots] ** 2).sum(axis=1) - 2 * data @ data[pilots].T
            nearest = pilots[distances.argmin(axis=1)]
            self.roles[scenarios] = self.roles[nearest[scenarios]]
            self.levels[scenarios] = self.levels[nearest[scenarios]]

    def _pivot(self, live: Ints, b: Floats, control: Control) -> Ints:
        """Solve these scenarios. Returns those that are unbounded if they are feasible."""
        sets, current, endless = self.sets, self.levels[live], [live[:0]]
        for count in range(_PIVOTS_PER_VARIABLE * len(self.lower)):
            control.check()
            self.numbers[live] = numbers = sets.numbers_of(self.roles[live], self.kinds[live])
            q, h = (table[live] if len(table) > 1 else table for table in (self.q, self.h))
            self.levels[live] = target = sets.levels(numbers, sets.resting[numbers], b[live], q, h)
            least, most = sets.least[numbers], sets.most[numbers]
            excess = target - np.minimum(np.maximum(target, least), most)
            is_out = np.abs(excess) > RECOURSE_TOLERANCE
            is_open = is_out.any(axis=1)
            self.is_solved[live] = ~is_open
            if not is_open.any():
                return np.concatenate(endless)
            if not count:  # a start strictly within the ranges, by odd amounts, breaks all ties
                size = np.minimum(np.abs(excess).max(axis=1, keepdims=True), most - least)
                least, most = least + self.jitter * size, most - self.jitter * size
                current = np.where(np.isnan(current), target, current)
            way = target - np.minimum(np.maximum(current, least), most)
            live, numbers, target, excess, is_out, way = (
                table[is_open] for table in (live, numbers, target, excess, is_out, way)
            )
            # The share of the way that is left when each level leaves its range.
            left, each = np.divide(excess, way, out=0 * way, where=is_out), np.arange(len(live))
            first = left.argmax(axis=1)
            current = target - left[each, first][:, None] * way
            was_resting = self.roles[live, first] != _MOVING
            is_stuck = self._change(live, numbers, current, first, -np.sign(excess[each, first]))
            if is_stuck.any():
                endless.append(live[is_stuck & was_resting])
                live, current = live[~is_stuck], current[~is_stuck]
            if not len(live):
                return np.concatenate(endless)
        raise _failure()

    def _change(
        self, live: Ints, numbers: Ints, levels: Floats, first: Ints, sign: Floats
    ) -> Bools:
        """Change the role of `first`, whose new level grows with this sign, and of a second
        variable where that is needed. Returns where none will do: there is then no optimum."""
        sets, each, roles = self.sets, np.arange(len(live)), self.roles[live]
        is_resting = roles[each, first] != _MOVING
        rates, is_flat = sets.responses(numbers, first)
        rates *= sign[:, None]
        ends = np.where(rates > 0, sets.most[numbers], sets.least[numbers])
        room = np.full_like(rates, np.inf)
        np.divide(ends - levels, rates, out=room, where=rates != 0)
        room[each, first] = np.where(is_resting, (self.upper - self.lower)[first], np.inf)
        second = room.argmin(axis=1)
        step = np.where(is_flat, np.maximum(room[each, second], 0.0), 0.0)
        is_stuck = np.isinf(step)
        step[is_stuck] = 0.0
        levels += step[:, None] * rates

        def switch(at: Ints, variable: Ints, is_rising: Bools, level: Floats | float) -> None:
            rests = roles[at, variable] == _MOVING
            roles[at, variable] = rests * np.where(is_rising, _AT_UPPER, _AT_LOWER)
            levels[at, variable] = np.where(rests, 0.0, sets.resting[numbers[at], variable]) + level

        switch(each, first, sign < 0, sign * step)
        pairs = np.flatnonzero(is_flat & ~is_stuck)
        second_rates = np.where(second == first, sign, rates[each, second])
        switch(pairs, second[pairs], second_rates[pairs] > 0, 0.0)
        self.roles[live[~is_stuck]] = roles[~is_stuck]
        return is_stuck
