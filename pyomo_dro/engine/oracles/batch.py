"""The oracle of one batch: it splits the recourse into independent terms, and adds them up."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, compact
from pyomo_dro.control import Control
from pyomo_dro.engine import oracles
from pyomo_dro.engine.oracles.closed_form import Hinges, SimpleRecourse
from pyomo_dro.engine.oracles.component import (
    Component,
    RecourseSolver,
    UnboundedRecourse,
    UnsuitedRecourse,
)
from pyomo_dro.engine.oracles.conditions import InducedConstraints
from pyomo_dro.engine.oracles.convex.quadratic import ParametricPivoting
from pyomo_dro.engine.oracles.convex.simple import ConvexSimpleRecourse
from pyomo_dro.engine.oracles.recourse import Parts, SolvedRecourse
from pyomo_dro.engine.oracles.terms import FeasibilityCut, Term, TermValue, reweighting_moments
from pyomo_dro.engine.program import Batch
from pyomo_dro.engine.program.affine import AffineRows
from pyomo_dro.engine.program.curves import CurvedCost
from pyomo_dro.engine.program.maxima import Maxima
from pyomo_dro.engine.program.presolve import (
    components_of,
    substitute_definitions,
    substitute_slacks,
)
from pyomo_dro.expressions.derivatives import SmoothValue
from pyomo_dro.matrices import Bounds, Entries, Rows, add_up

_INSIDE_DOMAIN = 1e-8  # a logarithm is infinite on its domain's edge, so cuts keep this far off


class BatchOracle:
    """The least value of mix @ outputs over each scenario's recourse.

    With `relaxed`, integer recourse is continuous. Without `checks`, recourse that costs nothing
    is not solved, so an infeasible scenario may go unnoticed.
    """

    def __init__(
        self,
        batch: Batch,
        x_bounds: Bounds,
        mix: Floats,
        *,
        relaxed: bool = False,
        checks: bool = True,
        threads: int | None = None,
    ) -> None:
        if relaxed:
            batch = replace(batch, integer=np.zeros_like(batch.integer))
        self.batch, self.one = batch, len(x_bounds.lower)
        self.smooth = batch.smooth if mix[0] else None
        if not mix[0]:
            self.batch = batch = replace(batch, curves=())
        one, count, entries = self.one, len(batch.integer), batch.entries
        used = np.flatnonzero(mix)
        loss = entries.combine(np.zeros(len(used), int), batch.row_count + used, mix[used]).merged()
        rows, loss, dropped, self.definitions = substitute_definitions(
            batch, entries.where(entries.row < batch.row_count), loss, x_bounds
        )
        batch, rows, loss, slacks = substitute_slacks(batch, rows, loss, one)
        self.definitions += slacks
        costs = loss.where(loss.col > one)
        self.cost = add_up(costs.col - one - 1, count, costs.source, costs.weight, batch.values)
        linear = loss.where(loss.col <= one)

        matrix = rows.where(rows.col > one)
        matrix = matrix._replace(col=matrix.col - one - 1)
        activity = rows.where(rows.col <= one)
        of_variable, of_row = components_of(matrix.row, matrix.col, batch.row_count, count)
        is_lone = (np.bincount(of_variable, minlength=count)[of_variable] == 1) & ~batch.integer
        is_lone[matrix.col[matrix.source > 0]] = False

        bare = np.flatnonzero((of_row < 0) & ~dropped)
        conditions = [Rows(activity.rows(bare), batch.limits.where(bare))]
        self.terms: list[Term] = []
        self.lone = None
        self.unbounded = np.zeros(1, bool)
        if (is_curved := is_lone & batch.is_curved).any():
            simple = SimpleRecourse(batch, rows, is_curved, one)
            self.terms.append(convex := ConvexSimpleRecourse(batch, simple, self.cost))
            self.unbounded = convex.unbounded
            conditions.append(simple.conditions())
        if (is_linear := is_lone & ~is_curved).any():
            self.lone = SimpleRecourse(batch, rows, is_linear, one)
            self.unbounded = self.unbounded | self.lone.unbounded_in(self.cost)
            extra, hinges = self.lone.loss(self.cost)
            linear = Entries.join(linear, extra).merged()
            self.terms += hinges
            conditions.append(self.lone.conditions())
        self.linear = AffineRows(linear, 1, batch.values, one)

        names = np.unique(of_variable[~is_lone])
        if not checks:
            names = np.intersect1d(names, of_variable[self.cost.any(axis=1)])
        self._add_recourse(names, of_variable, of_row, matrix, activity, threads)

        held, limits = Rows.stack(conditions)
        self.conditions = None
        if checks and len(limits.lower):
            self.conditions = InducedConstraints(
                AffineRows(held, len(limits.lower), batch.values, one), limits
            )

    def _add_recourse(
        self,
        names: Ints,
        of_variable: Ints,
        of_row: Ints,
        matrix: Entries,
        activity: Entries,
        threads: int | None,
    ) -> None:
        batch = self.batch

        def build(group: list[int]) -> tuple[Component, Entries, Parts]:
            variables = np.flatnonzero(np.isin(of_variable, group))
            rows = np.flatnonzero(np.isin(of_row, group))
            inner, outer, cost = matrix.rows(rows), activity.rows(rows), self.cost[variables]
            component = Component(
                matrix=inner._replace(col=np.searchsorted(variables, inner.col)).merged(),
                values=batch.values,
                cost=compact(cost.T).T,
                limits=batch.limits.where(rows),
                bounds=batch.bounds.where(variables),
                integer=batch.integer[variables],
                varying_rows=np.bincount(outer.row[outer.source > 0], minlength=len(rows)) > 0,
            )
            parts = (
                np.searchsorted(group, each) for each in (of_variable[variables], of_row[rows])
            )
            return component, outer, Parts(variables, *parts)

        def add(
            built: tuple[Component, Entries, Parts], solver: type[RecourseSolver] | None
        ) -> None:
            component, outer, parts = built
            rows = AffineRows(outer, component.shape[0], batch.values, self.one)
            self.terms.append(SolvedRecourse(component, rows, parts, solver, threads))

        solvers = [solver for solver in oracles.SOLVERS if batch.size >= solver.fewest_scenarios]
        continuous: list[int] = []
        integer: list[int] = []
        curved = np.intersect1d(names, of_variable[batch.is_curved])
        for name in curved.tolist():
            component, outer, parts = build([name])
            component.curved = CurvedCost(batch.curves, parts.variables, batch.values)
            if not ParametricPivoting.suits(component):
                raise UnsuitedRecourse("variables share rows, in no small quadratic program")
            add((component, outer, parts), ParametricPivoting)
        for name in np.setdiff1d(names, curved).tolist():
            alone = build([name]) if solvers else None
            if alone and (suited := [solver for solver in solvers if solver.suits(alone[0])]):
                add(alone, suited[0])
            else:
                (integer if batch.integer[of_variable == name].any() else continuous).append(name)
        for group in filter(None, (continuous, integer)):
            add(build(group), None)

    def traits(self) -> tuple[bool, bool, int, int, bool]:
        """The fields of `Traits`."""
        parts = 1 + sum(term.part_count for term in self.terms)
        pieces = [1, *(1 + len(t.pieces) if isinstance(t, Hinges) else 0 for t in self.terms)]
        is_costly = any(term.is_costly for term in self.terms)
        is_quadratic = any(isinstance(t, SolvedRecourse) and t.component.curved for t in self.terms)
        return not self.terms, is_costly, parts, all(pieces) * max(pieces), is_quadratic

    def maxima(self) -> list[Maxima]:
        terms = [Hinges([self.linear], np.ones((1, 1)), hinged=False), *self.terms]
        hinges = (term for term in terms if isinstance(term, Hinges))
        return [Maxima.of(h.pieces, h.factor, h.floor, self.batch.members) for h in hinges]

    def static_rows(self, among: Bools) -> tuple[Rows, Ints]:
        if self.conditions is None or not among.any():
            return Rows.none(), np.empty(0, int)
        rows, setters = self.conditions.static_rows(among)
        return rows, self.batch.members[setters]

    def evaluate(self, x: Floats, control: Control) -> BatchEvaluation:
        losses, smooth = self.linear.at(x)[0], None if self.smooth is None else self.smooth.at(x)
        try:
            terms = [term.evaluate(x, control) for term in self.terms]
            for term in terms:
                losses += term.values
            if smooth is not None:
                losses += smooth.losses
            if self.conditions and (violated := self.conditions.violated(x)) is not None:
                losses[violated] = np.inf
            if self.unbounded.any() and (hit := self.unbounded & np.isfinite(losses)).any():
                raise UnboundedRecourse(int(hit.argmax()))
        except UnboundedRecourse as error:
            raise UnboundedRecourse(int(self.batch.members[error.args[0]])) from None
        return BatchEvaluation(self, x, losses, terms, smooth)


@dataclass(frozen=True)
class BatchEvaluation:
    oracle: BatchOracle
    x: Floats
    losses: Floats
    terms: list[TermValue]
    smooth: SmoothValue | None

    def _duals(self) -> list[tuple[AffineRows, Floats]]:
        duals = [pair for term in self.terms for pair in term.duals()]
        return [(self.oracle.linear, np.ones((1, len(self.losses)))), *duals]

    def gradient(self, weights: Floats) -> Floats:
        total = self.smooth.gradient(weights) if self.smooth else np.zeros(len(self.x))
        for rows, duals in self._duals():
            total = total + rows.gradient(duals, weights)
        return total

    def tangents(self, weights: Floats) -> Rows:
        linear = self.oracle.linear.weighted(np.ones((1, len(self.losses))), weights)
        terms = (term.tangents(weights) for term in self.terms)
        return Rows.stack([Rows.at_most_zero(linear, 1), *terms])

    def jacobian(self) -> Floats:
        total = self.smooth.jacobian() if self.smooth else None
        for rows, duals in self._duals():
            if total is None or (rows.entries.col < len(self.x)).any():
                total = rows.jacobian(duals) if total is None else total + rows.jacobian(duals)
        assert total is not None
        return total

    def data_prices(self) -> Floats:
        """The loss's slope in each row of the data, times that row's spread: data x scenarios."""
        values = self.oracle.batch.values
        prices = np.zeros_like(values)
        for rows, duals in self._duals():
            row, col, source, weight = rows.entries.where(rows.entries.source > 0)
            np.add.at(prices, source, (weight * np.append(self.x, 1.0)[col])[:, None] * duals[row])
        return prices * values.std(axis=1, keepdims=True)

    def curvature(
        self, weights: Floats, sensitivity: Floats | None, losses: Floats
    ) -> tuple[Floats, Floats]:
        """The weighted Hessian, and the `reweighting_moments`."""
        dimension = len(self.x)
        hessian = self.smooth.hessian(weights) if self.smooth else np.zeros((dimension,) * 2)
        if sensitivity is None:
            return hessian, np.zeros((dimension + 2,) * 2)
        return hessian, reweighting_moments(self.jacobian(), sensitivity, losses)

    def feasibility_cuts(self, control: Control, among: Bools) -> list[FeasibilityCut]:
        cuts = [cut for term in self.terms for cut in term.feasibility_cuts(among, control)]
        if self.oracle.conditions:
            cuts += self.oracle.conditions.cuts(self.x, among)
        if self.smooth is not None:
            cuts += domain_cuts(self.x, self.smooth)
        members = self.oracle.batch.members
        return [cut._replace(scenario=int(members[cut.scenario])) for cut in cuts]

    def recourse(self) -> Floats:
        """variables x scenarios."""
        oracle, batch = self.oracle, self.oracle.batch
        y = np.zeros((len(batch.integer), batch.size))
        if oracle.lone is not None:
            y[oracle.lone.variables] = oracle.lone.recourse(self.x, oracle.cost)
        for term in self.terms:
            term.fill(y)
        for variables, entries in reversed(oracle.definitions):
            y[variables] = batch.activity(entries, len(variables), self.x, y)
        return y


def domain_cuts(x: Floats, smooth: SmoothValue) -> list[FeasibilityCut]:
    slopes, limits = smooth.domain()
    inside = limits + _INSIDE_DOMAIN * (np.abs(limits) + np.abs(slopes).max(axis=1, initial=0.0))
    return [FeasibilityCut(-slopes[k], -inside[k], 0) for k in np.flatnonzero(slopes @ x < inside)]
