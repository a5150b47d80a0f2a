"""The blocks of the interior-point method: the first stage, and each batch of scenarios.

Each is min q z + z diag(h) z / 2 subject to A z + T x + k = 0 and bounds on z, where an inequality
has a variable for its level. With s the room to the bounds, lam their multipliers and u those of
the rows, a Newton step towards s lam = c solves

    diag(h + lam / s) dz - A' du = c / s - (q + h z - A' u),    A dz + T dx = -(A z + T x + k).

Every table has the scenarios along its last axis, so that one operation serves them all.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse

from pyomo_dro.arrays import Floats, compact, sums_by_group
from pyomo_dro.engine.program import Batch, Program
from pyomo_dro.engine.program.curves import CurvedCost
from pyomo_dro.matrices import Bounds, Entries, add_up

_DAMPING = 1e-8  # of a typical curvature: what a free variable gets, so that its step is finite
_LEAST_PIVOT = 1e-14  # of its row's diagonal; a smaller one is rounding, in a dependent row


class Direction(NamedTuple):
    z: Floats
    u: Floats
    room: Floats
    lam: Floats


class Block:
    """Its variables, and their multipliers, at the present iterate."""

    residual: Floats  # A z + T x + k
    reduced: Floats  # q + h z - A' u
    stiffness: Floats  # lam / s

    def __init__(self, matrix: Floats, bounds: Bounds, limits: Bounds, size: int) -> None:
        self.columns, self.size = matrix.shape[1], size
        lower, upper = np.hstack([bounds, limits])
        matrix = np.hstack([matrix, -np.eye(len(matrix))])
        self.moves = lower < upper
        self.fixed = np.where(self.moves, 0.0, lower)
        self.matrix, self.offset = matrix[:, self.moves], (matrix @ self.fixed)[:, None]
        self.bounds = Bounds(lower[self.moves], upper[self.moves])
        side, variable = np.nonzero(np.isfinite(self.bounds))
        signs, shape = 1.0 - 2 * side, (len(side), self.matrix.shape[1])
        self.sides = sparse.csr_array((signs, (np.arange(len(side)), variable)), shape)
        self.ends = (signs * np.array(self.bounds)[side, variable])[:, None]
        self.gather, self.add_up = self.sides.T.tocsr(), abs(self.sides.T).tocsr()

    def start(self, length: float, price: float) -> None:
        """Well inside the bounds, given the typical sizes of a variable and of a cost."""
        lower, upper = self.bounds
        margin = np.minimum(length, (upper - lower) / 2)
        self.z = np.tile(np.clip(0.0, lower + margin, upper - margin)[:, None], self.size)
        self.room = self.sides @ self.z - self.ends
        self.lam = price * length / self.room
        self.u = np.zeros((len(self.matrix), self.size))
        self.damping = _DAMPING * price / length * (np.isinf(lower) & np.isinf(upper))[:, None]

    def step(self, dz: Floats, du: Floats, pull: Floats | None) -> Direction:
        """`pull` is c / s, or None where c is 0."""
        room = self.sides @ dz
        lam = self.stiffness * room
        lam += self.lam
        return Direction(dz, du, room, np.subtract(0.0 if pull is None else pull, lam, out=lam))

    def reach(self, step: Direction) -> Floats:
        """For each scenario, 1 over the length of step that ends on a bound."""
        shares = (step.room / self.room, step.lam / self.lam)
        return -np.minimum(*(each.min(axis=0, initial=0.0) for each in shares))

    def advance(self, step: Direction, length: Floats | float) -> None:
        for table, change in zip((self.z, self.u, self.room, self.lam), step, strict=True):
            change *= length
            table += change


class DecisionBlock(Block):
    def __init__(self, program: Program) -> None:
        entries, limits = program.rows.without_constant(program.dimension)
        matrix = _dense(entries, len(limits.lower), program.dimension, np.ones((1, 1)))[:, :, 0]
        super().__init__(matrix, program.bounds, limits, 1)
        self.moving = np.flatnonzero(self.moves[: self.columns])  # the decisions among z

    @property
    def x(self) -> Floats:
        return self.fixed[: self.columns] + self.in_decisions(self.z)

    def in_decisions(self, z: Floats) -> Floats:
        return sums_by_group(self.moving, z[: len(self.moving), 0], self.columns)

    def _in_variables(self, slopes: Floats) -> Floats:
        return np.append(slopes[self.moving], np.zeros(len(self.z) - len(self.moving)))[:, None]

    def measure(self, gradient: Floats) -> None:
        self.residual = self.matrix @ self.z + self.offset
        self.reduced = self._in_variables(gradient) - self.matrix.T @ self.u

    def factorise(self, hessian: Floats) -> None:
        self.stiffness, count = self.lam / self.room, len(self.moving)
        top = np.diag((self.add_up @ self.stiffness + self.damping)[:, 0])
        top[:count, :count] += hessian[np.ix_(self.moving, self.moving)]
        typical = np.sort(np.diag(top))[len(top) // 2] if len(top) else 1.0
        give = _LEAST_PIVOT / typical * np.eye(len(self.matrix))
        self.system = np.block([[top, -self.matrix.T], [self.matrix, give]])

    def solve(self, force: Floats, pull: Floats | None) -> Direction:
        """`force` is what the scenarios add to the right-hand side."""
        side = self._in_variables(force) - self.reduced
        side = side if pull is None else side + self.gather @ pull
        dz, du = np.split(
            np.linalg.solve(self.system, np.vstack([side, -self.residual])), [len(self.z)]
        )
        return self.step(dz, du, pull)


class RecourseBlock(Block):
    """One batch. Eliminating dz leaves M = A diag(1 / (h + lam / s)) A' = L L' in each scenario."""

    def __init__(self, batch: Batch, one: int) -> None:
        rows, count, entries, values = (
            batch.row_count,
            len(batch.integer),
            batch.entries,
            batch.values,
        )
        recourse = entries.where(entries.col > one)
        recourse = recourse._replace(col=recourse.col - one - 1)
        matrix = _dense(recourse.where(recourse.row < rows), rows, count, values)[:, :, 0]
        super().__init__(matrix, batch.bounds, batch.limits, batch.size)
        self.members = batch.members
        inner, loss = entries.where(entries.row < rows), entries.rows(np.array([rows]))
        self.links = _dense(inner.where(inner.col < one), rows, one, values)
        constants = inner.where(inner.col == one)
        self.offset = self.offset + _dense(constants, rows, 1, values, one)[:, 0]
        self.x_cost = _dense(loss.where(loss.col <= one), 1, one + 1, values)[0]
        cost = _dense(loss.where(loss.col > one), 1, count, values, one + 1)[0]
        curved = CurvedCost(batch.curves, np.arange(count), values)
        rest = self.fixed[:count, None]
        self.constant = (cost * rest + curved.at(rest)).sum(axis=0)
        self.q, self.h = (
            np.pad(compact(table.T).T, ((0, rows), (0, 0)))[self.moves]
            for table in (cost + curved.at(rest, 1), curved.at(rest, 2))
        )
        self.products = sparse.vstack(
            [sparse.csr_array(self.matrix * row) for row in self.matrix], format="csr"
        )

    def measure(self, x: Floats) -> None:
        """The losses and their slopes in x, and how far the iterate is from meeting the rows."""
        self.residual = self.matrix @ self.z + (self.offset + x @ self.links)
        slopes = self.h * self.z
        self.losses = np.append(x, 1.0) @ self.x_cost + self.constant
        self.losses = self.losses + (dot(self.q, self.z) + dot(slopes, self.z) / 2)
        slopes += self.q
        slopes -= self.matrix.T @ self.u
        self.reduced = slopes
        self.jacobian = self.x_cost[:-1] - np.einsum("r...,rd...->d...", self.u, self.links)

    def factorise(self, weights: Floats) -> Floats:
        """Returns the weighted Hessian in x: the sum of w T' inv(M) T."""
        rows, self.stiffness = len(self.matrix), self.lam / self.room
        self.give = self.add_up @ self.stiffness
        self.give += self.h + self.damping
        np.reciprocal(self.give, out=self.give)
        self.factor = factor = (self.products @ self.give).reshape(rows, rows, self.size)
        for j in range(rows):
            least = _LEAST_PIVOT * np.where(factor[j, j] > 0, factor[j, j], 1.0)
            column = factor[j:, j]
            column -= np.einsum("ikn,kn->in", factor[j:, :j], factor[j, :j])
            column[0] = np.maximum(column[0], least)
            column /= np.sqrt(column[0])
        self.responses = self._forward(
            np.broadcast_to(self.links, (*self.links.shape[:2], self.size))
        )
        weighted = self.responses * np.sqrt(weights)
        return sum((each @ each.T for each in weighted), np.zeros((weighted.shape[1],) * 2))

    def _forward(self, sides: Floats) -> Floats:
        result, factor = np.array(sides, order="C"), self.factor
        for j in range(len(result)):
            result[j] -= np.einsum("kn,k...n->...n", factor[j, :j], result[:j])
            result[j] /= factor[j, j]
        return result

    def force(self, weights: Floats, pull: Floats | None) -> Floats:
        """The first half of a solve: the change in the weighted slope that dx must make up for."""
        self.side = -self.reduced if pull is None else self.gather @ pull - self.reduced
        self.halfway = self._forward(-self.residual - self.matrix @ (self.give * self.side))
        return (self.responses @ (self.halfway * weights)[:, :, None]).sum(axis=0)[:, 0]

    def solve(self, dx: Floats, pull: Floats | None) -> Direction:
        du, factor = self.halfway - dx @ self.responses, self.factor
        for j in reversed(range(len(du))):
            du[j] -= dot(factor[j + 1 :, j], du[j + 1 :])
            du[j] /= factor[j, j]
        dz = self.matrix.T @ du
        dz += self.side
        dz *= self.give
        return self.step(dz, du, pull)


def dot(a: Floats, b: Floats) -> Floats:
    """Scenario by scenario."""
    return np.einsum("j...,j...->...", a, b)


def _dense(entries: Entries, rows: int, columns: int, values: Floats, first: int = 0) -> Floats:
    """rows x columns x scenarios, or x 1 where nothing varies. The columns count from `first`."""
    place = entries.row * columns + entries.col - first
    values = values if entries.source.any() else values[:, :1]
    table = add_up(place, rows * columns, entries.source, entries.weight, values)
    return table.reshape(rows, columns, table.shape[1])
