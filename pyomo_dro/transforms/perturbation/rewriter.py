"""Rewrites a problem into one whose scenarios are the worst cases of its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats, Ints, connected
from pyomo_dro.control import Control
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.expressions.forms import Form, Relation, Symbol, moves_of, symbols_of, total
from pyomo_dro.scenarios.movable import with_movable_data
from pyomo_dro.scenarios.problem import Expectation, Problem, Template
from pyomo_dro.sets.ball import RiskMeasure, highest_probability
from pyomo_dro.sets.divergences import CVaR, Divergence
from pyomo_dro.sets.perturbation_base import (
    Ambiguity,
    ColumnLimits,
    Perturbation,
    RegionMixture,
    Transport,
)
from pyomo_dro.sets.perturbation_regions import NormRegion, Region
from pyomo_dro.sets.perturbations import checked_perturbation
from pyomo_dro.sets.polygons import polygon_ball
from pyomo_dro.sets.risk import measure_of
from pyomo_dro.transforms.perturbation.counterpart import Counterpart, OnDemand
from pyomo_dro.transforms.perturbation.least_squares import Squares, column_budget, squares_of
from pyomo_dro.transforms.perturbation.messages import explained, refusal, too_many_vertices
from pyomo_dro.transforms.perturbation.norms import FINE, DualWriter
from pyomo_dro.transforms.perturbation.parts import (
    ANY_MOVE,
    Part,
    Piece,
    Plan,
    copies_of,
    plan_for,
)
from pyomo_dro.transforms.perturbation.reading import (
    ScenarioForms,
    decision_symbols,
    read_batches,
    sites_of,
)
from pyomo_dro.transforms.perturbation.recourse import MOST_PIECES, Approximation, PlanWriter
from pyomo_dro.transforms.perturbation.reweighting import Reweighting, Threshold, net_of_price
from pyomo_dro.transforms.perturbation.transport import ball_of, mark_mixed_curvature, total_budget
from pyomo_dro.transforms.perturbation.wasserstein import WassersteinDual
from pyomo_dro.transforms.perturbation.worst import Maximiser, TooManyVertices
from pyomo_dro.transforms.perturbation.writing import (
    FirstStage,
    NoBound,
    TemplateRows,
    TemplateWriter,
)
from pyomo_dro.transforms.write_out import SIZE_LIMIT

MOST_VERTICES = 4096  # or pieces, listed for one part of a scenario
MOST_LISTED = 20_000_000  # pieces or rows of one part, over all the samples
_MOST_COMPILED = 20 * MOST_LISTED  # terms of one part, over all the samples
_MOST_WRITTEN = SIZE_LIMIT // 3  # the same in Pyomo: each is a number, an operator and a variable
COPIES_BEFORE_SEARCH = 4  # past this, `dro.solve` is faster when it generates vertices on demand


class State(NamedTuple):
    """A batch of samples within one region."""

    plan: Plan
    terms: list[Form]


@dataclass
class Layout:
    members: Ints
    still: ScenarioForms  # what no move reaches, even through the recourse
    states: dict[int, State]  # by the region's position in the set
    shares: dict[int, float]  # of each state in a scenario's loss
    first_scenario: int = 0  # the counterpart's scenario for sample 0

    @property
    def plan(self) -> Plan:
        """For a set with one region."""
        return self.states[0].plan


class Rewriter:
    """Reads the problem once for one set, and writes counterparts of it.

    `ambiguity` stands in for the perturbation's own. With `by_chords`, a divergence that has no
    exact form gives way to a ball within it, and not around it. `control` stops the reading and
    the writing.
    """

    prefers_smooth = False  # for least squares; not every Pyomo solver takes that form

    def __init__(
        self,
        problem: Problem,
        perturbation: Perturbation,
        divergence: Divergence | None = None,
        ambiguity: Ambiguity | None = None,
        *,
        by_chords: bool = False,
        control: Control | None = None,
    ) -> None:
        self.control = control or Control()
        perturbation = checked_perturbation(perturbation)
        self.problem = with_movable_data(problem, self.control)
        self.sites = sites_of(self.problem)
        self.perturbation = perturbation.resolved(self.sites)
        self.divergence = divergence
        self.measure = measure_of(risk := problem.risk, divergence)  # of the samples' own losses
        self.decisions = decision_symbols(self.problem)
        self.ambiguity = ambiguity = ambiguity or self.perturbation.ambiguity(self.sites)
        # A shared budget is priced against the risk-adjusted loss, so that takes the risk's place.
        self.threshold = Threshold(risk) if risk and isinstance(ambiguity, Transport) else None
        self.shifts_weights = (divergence is not None and not divergence.is_point) or (
            risk is not None and self.threshold is None
        )
        self.shares = ambiguity.shares if isinstance(ambiguity, RegionMixture) else [1.0]
        regions = _regions(ambiguity)
        can_move = [region.can_move for region in regions]
        self.moving = set(np.flatnonzero(np.any(can_move, axis=0)).tolist())
        self.layouts: list[Layout] = []
        self.reweighting: Reweighting | None = None
        self.scenario_shares = [1.0]  # of each scenario that a sample becomes
        if not self.moving:
            return
        if self.problem.nominal:
            raise UnsupportedError(
                f"Constraint '{self.problem.nominal[0].name}' ties scenarios together as written, "
                "so it has no worst case for each sample. Declare it with dro.declare_expectation."
            )
        self._confirm_templates(regions)
        self.sides = _sides_of(self.problem.expectations)
        if self.shifts_weights:
            # A divergence can favour the part of a sample that moves farthest.
            self.scenario_shares = self.shares
            self.reweighting = self._reweighting(by_chords)
        for batch in read_batches(
            self.problem, self.sites, self.decisions, self.moving, self.control
        ):
            batch.terms = [batch.terms[k] for k, _ in self.sides]
            still, reached = _separated(batch)
            states = [self._state(reached, r.of_samples(batch.members)) for r in regions]
            if len(self.scenario_shares) > 1:
                self.layouts += [
                    Layout(batch.members, still, {j: state}, {j: 1.0}, j * self.problem.size)
                    for j, state in enumerate(states)
                ]
            else:
                shares = dict(enumerate(self.shares))
                self.layouts.append(Layout(batch.members, still, dict(enumerate(states)), shares))
        if isinstance(ambiguity, Transport) and not ambiguity.splits:
            mark_mixed_curvature(list(self.parts))

    def _reweighting(self, by_chords: bool) -> Reweighting | None:
        """None if the divergence can be applied to the counterpart afterwards."""
        ball, divergence = self.ambiguity, self.divergence
        if not (isinstance(ball, Transport) and ball.splits and divergence):
            return None
        if isinstance(divergence, CVaR) and divergence.tail > 0:
            return None
        if self.problem.expectations:
            raise UnsupportedError(
                f"Wasserstein with {divergence.name} has no form for the expectation "
                f"'{self.problem.expectations[0].source.name}'. Use dro.CVaR with a tail above 0, "
                "or a set for each sample, such as dro.Box."
            )
        return Reweighting(polygon_ball(divergence, inner=by_chords), self.threshold)

    def _confirm_templates(self, regions: list[Region]) -> None:
        if isinstance(self.ambiguity, ColumnLimits):
            room, limits = self.ambiguity.room, self.ambiguity.limits
            regions = [NormRegion.of(room, limits[None], math.inf)]
        for template in self.problem.templates:
            if template.confirm is not None:
                labels = self.problem.labels[template.members]
                for region in regions:
                    template.confirm(labels, region.of_samples(template.members), self.control)

    def _state(self, batch: ScenarioForms, region: Region) -> State:
        """Each state gets its own recourse, and a variable for each term of an expectation."""
        rows, epigraphs, terms = list(batch.rows), [], []
        for term, (_, item) in zip(batch.terms, self.sides, strict=True):
            if term.terms:
                self._check_expectation(item)
                epigraphs.append(epigraph := Symbol("term"))
                excess = (term - epigraph).scaled(1.0 if item.upper < math.inf else -1.0)
                rows.append(Relation(item.source.name, excess, equal=item.lower == item.upper))
            terms.append(Form.of(epigraph) if term.terms else term)
        piece, ambiguity = Piece(batch.loss, rows), self.ambiguity
        if isinstance(ambiguity, RegionMixture) and len(ambiguity.regions) > 1:
            piece = piece.at(copies_of(v for v in piece.recourse if v not in epigraphs))
        alone = isinstance(ambiguity, RegionMixture)
        separable = region.is_box
        if isinstance(ambiguity, Transport) and ambiguity.splits:
            separable = ambiguity.norm == 1
        plan = plan_for(
            piece,
            region,
            most_rows=_within(MOST_PIECES, len(batch.members)) + 64,
            epigraphs=epigraphs,
            separable=separable,
            pin=alone,
            convex=not alone,
            control=self.control,
        )
        return State(plan, terms)

    def _check_expectation(self, item: Expectation) -> None:
        if not isinstance(self.ambiguity, RegionMixture):
            raise UnsupportedError(
                f"The expectation '{item.source.name}' depends on data that moves, and "
                f"{type(self.perturbation).__name__} has no safe form for that. Use a set for each "
                "sample, such as dro.Box, or leave that data out with params=[...]."
            )

    @property
    def parts(self) -> Iterator[Part]:
        states = (state for layout in self.layouts for state in layout.states.values())
        return (part for state in states for part in state.plan.parts)

    @property
    def has_relaxation(self) -> bool:
        ambiguity = self.ambiguity
        if isinstance(ambiguity, Transport):
            return not (ambiguity.splits or self.shifts_weights)
        return isinstance(ambiguity, RegionMixture)

    @cached_property
    def squares(self) -> Squares | None:
        """Under a budget for each column, the loss as a squared residual."""
        if not (self.layouts and isinstance(self.ambiguity, ColumnLimits)):
            return None
        if len(self.layouts) > 1:
            raise NoBound("ColumnBudget needs every sample's loss to have one form", frozenset())
        return squares_of(self.layouts[0].plan, self.ambiguity)

    def relaxation_of(self, safe: Counterpart) -> Counterpart:
        """A counterpart that bounds from the other side whatever `safe` only approximates."""
        return self.write(polyhedral=True, on_demand=True, relaxing=safe)

    def write(
        self, *, polyhedral: bool, on_demand: bool = False, relaxing: Counterpart | None = None
    ) -> Counterpart:
        """`on_demand` leaves the vertices of a part to the solver, where they are many."""
        if not self.layouts:
            return self._counterpart(self.problem)
        problem, approximated = self.problem, set(relaxing.approximated if relaxing else ())
        approximations: list[str] = []
        deferred: list[OnDemand] = []
        templates: list[Template] = []
        first_stage = FirstStage(self.decisions, problem.decisions)
        most_terms = _MOST_COMPILED if polyhedral else _MOST_WRITTEN
        price, cost = Form.of(Symbol("price", lower=0.0, shared=True)), Form()
        for layout in self.layouts:
            most = _within(MOST_PIECES if polyhedral else MOST_VERTICES, len(layout.members))
            output = TemplateRows(first_stage, most_terms // len(layout.members), self.control)
            searches = on_demand and not problem.expectations
            searched = MOST_LISTED // 16 // len(layout.members) if searches else 0
            copies = COPIES_BEFORE_SEARCH if searches else most
            worst = Maximiser(output, FINE if polyhedral else None, most, copies, searched)
            writer = PlanWriter(worst, len(layout.members), searches, approximated, bool(relaxing))
            try:
                cost, loss, terms = self._write_layout(layout, writer, price)
                scenarios = layout.first_scenario + layout.members
                template, written = output.template(scenarios, loss, problem.sense, terms)
            except NoBound as failure:
                raise refusal(failure, self.perturbation, self.sites, layout.members) from None
            except TooManyVertices as failure:
                can_search = not (problem.expectations or self.perturbation.couples_samples)
                moves = failure.args[0].whole.moves
                raise too_many_vertices(moves, self.sites, most, can_search) from None
            places = written.move_columns
            for each in writer.on_demand:
                used = {move: places[name] for move, name in each.columns.items() if name in places}
                deferred.append(each._replace(columns=used, template=len(templates)))
            templates.append(template)
            approximations += [explained(each, self.sites) for each in writer.approximations]
        if polyhedral and first_stage.has_polygons and first_stage.has_curved_recourse:
            # The problem goes to Ipopt in any case, which does better with a true cone.
            return self.write(polyhedral=False, on_demand=on_demand, relaxing=relaxing)
        return replace(
            self._counterpart(self._assembled(first_stage, cost, templates)),
            approximations=list(dict.fromkeys(approximations)),
            approximated=approximated,
            on_demand=deferred,
        )

    def _counterpart(self, rewritten: Problem) -> Counterpart:
        divergence = None if self.reweighting else self.divergence
        still = self.sites.names_outside(self.squares.slopes if self.squares else self.moving)
        return Counterpart(
            self.problem, rewritten, self.decisions, self.perturbation, divergence, still
        )

    def _write_layout(
        self, layout: Layout, writer: PlanWriter, price: Form
    ) -> tuple[Form, Form, list[Form]]:
        """The first-stage cost, the loss, and the expectations' terms."""
        ambiguity, still = self.ambiguity, layout.still
        pairs = [(state, layout.shares[j]) for j, state in layout.states.items()]
        plan = pairs[0][0].plan
        for row in still.rows:
            writer.worst.hold(row, plan.region)
        if isinstance(ambiguity, RegionMixture):
            loss = total(writer.write(state.plan, share) for state, share in pairs)
            terms = [
                total([term, *(state.terms[k].scaled(share) for state, share in pairs)])
                for k, term in enumerate(still.terms)
            ]
            return Form(), still.loss + loss, terms
        q = self.problem.probabilities
        if isinstance(ambiguity, Transport) and ambiguity.splits:
            priced = WassersteinDual(ambiguity, price, 1.0 * (q[layout.members] > 0))
            if self.reweighting:
                return *self.reweighting.write(writer, plan, priced, still.loss), still.terms
            # CVaR weighs moved mass by 1 / tail, so the radius goes that much farther.
            tail = self.divergence.tail if isinstance(self.divergence, CVaR) else 1.0
            if self.threshold is None:
                loss = still.loss + priced.write(writer, plan)
            else:
                writer.write_limits(plan)
                loss = net_of_price(writer, plan, priced, still.loss, self.threshold)
            return price.scaled(ambiguity.budget / tail), loss, still.terms
        outer = self.divergence if self.threshold else self.measure
        heaviest = _heaviest(q, outer if self.shifts_weights else None)
        if self.shifts_weights:
            reason = "the worst weights and the shared budget are bounded one at a time"
            writer.approximations.append(Approximation(reason, "the objective", frozenset()))
        if isinstance(ambiguity, Transport):
            # In these units the price is the moved sample's gain, if all samples weigh the same.
            top = float(heaviest.max())
            shares, threshold = heaviest[layout.members] / top, self.threshold
            if threshold is not None:
                loss = total_budget(
                    writer,
                    plan,
                    ambiguity,
                    price,
                    shares,
                    lambda parts: threshold.adjusted(lambda _: still.loss + parts),
                )
                steepest = max(threshold.risk.slopes)
                writer.on_demand = [each._replace(share=steepest) for each in writer.on_demand]
                return price.scaled(top), loss, still.terms
            cost, loss = price.scaled(top), total_budget(writer, plan, ambiguity, price, shares)
        else:
            cost, loss = self._write_squares(layout, writer, ambiguity, heaviest)
        return cost, still.loss + loss, still.terms

    def _write_squares(
        self, layout: Layout, writer: PlanWriter, limits: ColumnLimits, heaviest: Floats
    ) -> tuple[Form, Form]:
        squares = self.squares
        assert squares is not None
        writer.write_limits(layout.plan)
        room, moves = limits.room, list(squares.slopes)
        if (np.minimum(-room.lower, room.upper) < limits.limits)[:, moves].any():
            reason = "the support, which the bound ignores, can stop a move"
            writer.approximations.append(Approximation(reason, "the objective", frozenset(moves)))
        even = not self.shifts_weights and heaviest.min() == heaviest.max()
        duals = DualWriter(writer.worst.output, writer.worst.halvings, shared=True)
        heaviest, smooth = heaviest[layout.members], self.prefers_smooth
        return column_budget(squares, limits.limits, heaviest, even, duals, smooth)

    def _assembled(self, first_stage: FirstStage, cost: Form, templates: list[Template]) -> Problem:
        problem, shares = self.problem, self.scenario_shares
        added_cost = TemplateWriter(first_stage).expression(cost.scaled(float(problem.sense)))
        rows = [*problem.rows, *first_stage.written_rows()]
        return replace(
            problem,
            decisions=list(first_stage.variables.values()),
            cost=problem.cost + added_cost,
            rows=rows,
            templates=templates,
            labels=pd.Index(problem.labels)[np.tile(np.arange(problem.size), len(shares))],
            probabilities=np.kron(shares, problem.probabilities),
            expectations=[item for _, item in self.sides],
            written_out=False,
            risk=None if self.threshold else problem.risk,
        )


def _within(most: int, samples: int) -> int:
    return max(min(most, MOST_LISTED // samples), 8)


def _regions(ambiguity: Ambiguity) -> list[Region]:
    """Where one sample can go."""
    if isinstance(ambiguity, RegionMixture):
        return ambiguity.regions
    room = ambiguity.room
    if isinstance(ambiguity, ColumnLimits):
        return [Region(room.columns, -ambiguity.limits[None], ambiguity.limits[None])]
    return [room if ambiguity.splits else ball_of(ambiguity, room, ambiguity.budget)]


def _sides_of(expectations: list[Expectation]) -> list[tuple[int, Expectation]]:
    """A range becomes two expectations, since each side has its own worst case."""
    sides = []
    for k, item in enumerate(expectations):
        if -math.inf < item.lower < item.upper < math.inf:
            sides += [(k, replace(item, lower=-math.inf)), (k, replace(item, upper=math.inf))]
        else:
            sides.append((k, item))
    return sides


def _separated(batch: ScenarioForms) -> tuple[ScenarioForms, ScenarioForms]:
    """What no move reaches, and the rest."""

    def links(symbols: Iterable[Symbol], moves: frozenset[int]) -> list:
        return [*(s for s in symbols if not s.shared), *([ANY_MOVE] if moves else [])]

    keys = [key for form in (batch.loss, *batch.terms) for key in form.terms]
    items = [[ANY_MOVE], *(links(symbols_of(key), moves_of(key)) for key in keys)]
    items += [links(row.form.symbols, row.form.moves) for row in batch.rows]
    reached = {element for k in connected(items)[0] for element in items[k]}

    def is_still(symbols: Iterable[Symbol], moves: frozenset[int]) -> bool:
        return reached.isdisjoint(links(symbols, moves))

    loss, *terms = (
        form.split(lambda key: is_still(symbols_of(key), moves_of(key)))
        for form in (batch.loss, *batch.terms)
    )
    rows: tuple[list[Relation], list[Relation]] = ([], [])
    for row in batch.rows:
        rows[not is_still(row.form.symbols, row.form.moves)].append(row)
    still, rest = (
        ScenarioForms(batch.members, loss[k], rows[k], [t[k] for t in terms]) for k in (0, 1)
    )
    return still, rest


def _heaviest(probabilities: Floats, divergence: RiskMeasure | None) -> Floats:
    """At least the highest probability that the ball gives each sample."""
    if divergence is None:
        return probabilities
    levels = np.unique(np.quantile(probabilities, np.linspace(0, 1, 64), method="higher"))
    tops = [highest_probability(divergence, q) for q in levels]
    return np.minimum(np.array(tops) * (1 + 1e-9), 1)[np.searchsorted(levels, probabilities)]
