"""Budgets that all the samples share. A first-stage price on the budget separates them again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.sets.perturbation_regions import NormRegion, Region
from pyomo_dro.sets.perturbations import Transport
from pyomo_dro.transforms.perturbation.forms import (
    Atom,
    Coefficient,
    Form,
    Limit,
    Symbol,
    disjoint_parts,
    maximum,
    piece_count,
    squeezed,
    table_of,
    total,
)
from pyomo_dro.transforms.perturbation.parts import Part, Plan, is_convex
from pyomo_dro.transforms.perturbation.recourse import Doubt, PlanWriter, by_rules, is_linear
from pyomo_dro.transforms.perturbation.shapes import Shapes
from pyomo_dro.transforms.perturbation.worst import (
    TooManyVertices,
    Worst,
    affine_pieces,
    is_piecewise_affine,
    slopes_of,
)
from pyomo_dro.transforms.perturbation.writing import NoBound

_DUAL_NORM = {1.0: math.inf, 2.0: 2.0, math.inf: 1.0}


def ball_of(transport: Transport, room: Region, radius: float) -> Region:
    """The moves within `room` of at most this length."""
    moves = (transport.room.upper > transport.room.lower).any(axis=0)
    scale = radius * moves[None, list(room.columns)]
    return NormRegion.of(room, scale, transport.norm)


def _everywhere(region: Region) -> Region:
    endless = np.full((1, len(region.columns)), math.inf)
    return Region(region.columns, -endless, endless)


def _unmoved(part: Part, writer: PlanWriter) -> Form:
    """The part's cost with no move, at the same values of the variables that are chosen before."""
    piece = part.rest.at(part.rest.copies(part.adaptive) | dict.fromkeys(part.region.columns, 0.0))
    for row in piece.rows:
        writer.worst.sheet.add(row)
    return piece.cost


def total_budget(writer: PlanWriter, plan: Plan, transport: Transport, charge: Form) -> Form:
    """A convex loss gives one sample the whole budget: it gains the most, net of `charge`."""
    writer.write_limits(plan)
    unmoved, moved = [], []
    for part in plan.parts:
        free = ball_of(transport, _everywhere(part.region), transport.budget)
        clipped = _is_clipped(part, free) and not writer.optimistic
        if not is_convex(part.rest, part.adaptive, Shapes(free if clipped else part.region)):
            raise NoBound(
                "a shared budget needs a loss that is convex in the data", part.whole.moves
            )
        if writer.optimistic and id(part.whole) in writer.unsure:
            cost, rows = part.whole
            part = replace(part, cost=cost, rows=rows, limits=[], adaptive=part.whole.recourse)
        unmoved.append(_unmoved(part, writer))
        if not clipped:
            moved.append(writer.write_part(part))
            continue
        reason = "the support can stop one sample from using the whole budget"
        writer.doubts.append(Doubt(reason, "the objective", part.whole.moves))
        if len(plan.parts) == 1 and _is_listable(part, writer.worst):
            writer.write_part(replace(part, cost=Form()))
            pieces = affine_pieces(part.cost)
            options = [_net_of_charge(p, part, transport, charge, writer.worst) for p in pieces]
            return plan.settled.cost + maximum([*unmoved, *options])
        # Without the support the loss is convex again, and no lower.
        writer.write_part(replace(part, cost=Form(), rows=[], adaptive=[]))
        moved.append(writer.write_part(replace(part, region=free, trends={}, limits=[])))
    return plan.settled.cost + maximum([total(unmoved), total(moved) - charge])


def _is_clipped(part: Part, free: Region) -> bool:
    """Whether the support stops a move that can raise the loss."""
    trends = np.array([part.trends.get(move, 0) for move in free.columns])
    low = (part.region.lower > free.lower) & (trends <= 0)
    return bool(low.any() or ((part.region.upper < free.upper) & (trends >= 0)).any())


def _is_listable(part: Part, worst: Worst) -> bool:
    small = piece_count(part.cost) <= worst.most_pieces
    return not part.adaptive and small and is_piecewise_affine(part.cost)


def _net_of_charge(
    piece: Form, part: Part, transport: Transport, charge: Form, worst: Worst
) -> Form:
    """A clipped gain is at most its slope times the length moved, so it costs that much budget."""
    base, slopes = slopes_of(piece)
    region = part.region
    if not all(slope.is_constant for slope in slopes.values()):
        free = ball_of(transport, _everywhere(region), transport.budget)
        return worst.largest(piece, free) - charge
    table = table_of([slopes.get(move, Form()).constant for move in region.columns])
    gain = (table * region.argmax(table)).sum(axis=1)
    usable = table * np.where(table > 0, region.upper > 0, region.lower < 0)
    most = transport.budget * np.linalg.norm(usable, _DUAL_NORM[transport.norm], axis=1)
    return base + squeezed(gain) - charge.scaled(squeezed(gain / np.where(most > 0, most, 1)))


class Priced:
    """Wasserstein's dual: the largest of a loss less `price` times the length of the move."""

    def __init__(self, transport: Transport, price: Form, counted: Coefficient) -> None:
        self.transport, self.price = transport, price
        self.counted = counted  # 0 for a sample with no mass to move

    def write(self, writer: PlanWriter, plan: Plan) -> Form:
        writer.write_limits(plan)
        return total([plan.settled.cost, *(self._noted(writer, part) for part in plan.parts)])

    def _noted(self, writer: PlanWriter, part: Part) -> Form:
        def write(worst: Worst) -> Form:
            worst.lenient = True
            for row in part.limits:
                worst.hold(row, part.region)
            return self._part(part, worst)

        return writer.noting(part, part.doubt, write)

    def _part(self, part: Part, worst: Worst) -> Form:
        region = _one_sided(part)
        by_axis = self.transport.norm == 1 or len(region.columns) == 1
        if _is_listable(part, worst):
            pieces = affine_pieces(part.cost)
            if len(pieces) <= 2 or by_axis or not self._steepest_is_endless(part.cost, region):
                return maximum(self._affine(piece, region, worst) for piece in pieces)
        convex = is_convex(part.rest, part.adaptive, Shapes(part.region))
        linear = is_linear(part.rest)
        endless = np.isinf(region.lower).any() or np.isinf(region.upper).any()
        if convex and (linear or not endless) and by_axis:
            return self._by_points(part, region, worst)
        whole_space = np.isinf(region.upper - region.lower).all() and self._is_unclipped(region)
        if convex and linear and (whole_space or not part.adaptive):
            if part.adaptive or not self._steepest_is_endless(part.cost, region):
                worst.doubts.append("the loss's steepest slope is bounded one column at a time")
            self._limit_slopes(part, region, worst, everywhere=True)
            return self._copy(part, dict.fromkeys(region.columns, 0.0), worst)
        if part.adaptive and linear and part.cost.is_affine_in_moves:
            return by_rules(part, worst, lambda form, _: self._affine(form, part.region, worst))
        raise NoBound(
            "a Wasserstein ball needs a piecewise-linear convex loss, or the 1-norm and a bounded "
            "support",
            part.whole.moves,
        )

    @staticmethod
    def _is_unclipped(region: Region) -> bool:
        return all((np.isinf(side) | (side == 0).all(axis=0)).all() for side in _sides(region))

    def _affine(self, form: Form, region: Region, worst: Worst) -> Form:
        base, slopes = slopes_of(form)
        if not slopes:
            return base
        region, parts = region.restricted(slopes), [base]
        by_axis = self.transport.norm == 1 or len(slopes) == 1
        for k, move in enumerate(region.columns):
            slope, sign, gains = slopes[move], Shapes().sign(slopes[move]), [Form()]
            for side, ends in zip((-1.0, 1.0), _sides(region), strict=True):
                end = squeezed(ends[:, k])
                if sign not in (None, side) or np.any(np.isinf(end)):
                    continue
                if by_axis:
                    gains.append((slope.scaled(side) - self.price).scaled(side * end))
                else:
                    wall = worst.duals.variable("price")
                    parts.append(wall.scaled(side * end))
                    slopes[move] = slopes[move] - wall.scaled(side)
            parts.append(maximum(gains))
        # Where a move has no end, the price must match the slope.
        unit = _directions(region) if by_axis else _everywhere(region)
        for moves in [[move] for move in slopes] if by_axis else [list(slopes)]:
            ball = ball_of(self.transport, unit.restricted(moves), 1.0)
            self._pay_for(worst.duals.largest(slopes, ball), worst)
        return total(parts)

    def _pay_for(self, slope: Form, worst: Worst) -> None:
        excess = slope.scaled(self.counted) - self.price
        if slope.is_constant:
            excess = Form.of(float(np.max(excess.constant))) - self.price
        plain = all(isinstance(f, Symbol) and f.shared for f, _ in excess.terms if f is not None)
        owner = worst.sheet.first_stage if plain and excess.signature() else worst.sheet
        owner.add(Limit("the price of transport", excess))

    def _copy(self, part: Part, moves: dict[int, Coefficient], worst: Worst) -> Form:
        piece = part.rest.at(part.rest.copies(part.adaptive) | moves)
        for row in piece.rows:
            worst.hold(row, part.region)
        return piece.cost

    def _by_points(self, part: Part, region: Region, worst: Worst) -> Form:
        """In the 1-norm, each column of a convex loss stays, or goes as far as it can."""
        stops = [
            [0.0, *(squeezed(end) for end in ends if np.isfinite(end).all() and end.any())]
            for ends in zip(region.lower.T, region.upper.T, strict=True)
        ]
        most = min(worst.most_pieces, worst.sheet.room(len(part.rows)))
        if math.prod(map(len, stops)) > most:
            raise TooManyVertices(part)
        self._limit_slopes(part, region, worst, everywhere=False)
        return maximum(
            self._copy(part, dict(zip(region.columns, point, strict=True)), worst)
            - self.price.scaled(sum(map(abs, point)))
            for point in itertools.product(*stops)
        )

    def _limit_slopes(self, part: Part, region: Region, worst: Worst, everywhere: bool) -> None:
        """Keep the price above the loss's slope far along each axis: each endless one, or all."""
        steepest = {}
        for k, move in enumerate(region.columns):
            slopes = [
                self._far_slope(part, move, side, worst)
                for side, ends in zip((-1.0, 1.0), _sides(region), strict=True)
                if (ends[:, k].any() if everywhere else np.isinf(ends[:, k]).any())
            ]
            steepest[move] = maximum([Form(), *slopes])
        if self.transport.norm == 1 or len(steepest) == 1:
            for slope in steepest.values():
                self._pay_for(slope, worst)
            return
        sizes = [s if s.is_constant else worst.duals.above(s) for s in steepest.values()]
        self._pay_for(
            worst.duals.length(sizes) if self.transport.norm == 2 else total(sizes), worst
        )

    @staticmethod
    def _far_slope(part: Part, move: int, side: float, worst: Worst) -> Form:
        """The least cost of the recourse's own direction, as the move grows without end."""
        fresh = {
            v: Symbol(v.name, *(0.0 if math.isfinite(b) else b for b in (v.lower, v.upper)))
            for v in part.adaptive
        }
        far = _recession(fresh, move, side)
        for row in part.rows:
            worst.hold(row._replace(form=far(row.form)), part.region)
        return far(part.cost)

    @staticmethod
    def _steepest_is_endless(cost: Form, region: Region) -> bool:
        """Whether each column has terms of its own, which are steepest where it has no end."""
        for own in disjoint_parts(cost):
            if len(own.moves) > 1:
                return False
            (move,) = own.moves
            ends = [side[:, region.position[move]] for side in _sides(region)]
            if all(np.isinf(end).all() or not end.any() for end in ends):
                continue
            slopes = [_recession({}, move, side)(own) for side in (-1.0, 1.0)]
            if not all(slope.is_constant for slope in slopes):
                return False
            endless, finite = 0.0, 0.0
            for slope, end in zip(slopes, ends, strict=True):
                endless = np.maximum(endless, slope.constant * np.isinf(end))
                finite = np.maximum(finite, slope.constant * (np.isfinite(end) & (end != 0)))
            if np.any(finite > endless):
                return False
        return True


def _recession(fresh: dict[Symbol, Symbol], move: int, side: float) -> Callable[[Form], Form]:
    def far(form: Form) -> Form:
        parts = []
        for (factor, moves), value in form.terms.items():
            if moves == (move,):
                parts.append(Form({(factor, ()): side * value}))
            elif isinstance(factor, Atom) and factor.kind == "max" and not moves:
                parts.append(maximum(map(far, factor.args)).scaled(value))
            elif factor in fresh and not moves:
                parts.append(Form.of(fresh[factor]).scaled(value))  # type: ignore[index]
        return total(parts)

    return far


def _sides(region: Region) -> tuple[Floats, Floats]:
    return region.lower, region.upper


def _directions(region: Region) -> Region:
    """The moves along which the region has no end."""
    lower, upper = (np.where(np.isinf(side), side, 0.0) for side in _sides(region))
    return Region(region.columns, lower, upper)


def _one_sided(part: Part) -> Region:
    """Without the moves that can only lower the loss."""
    region = part.region
    trends = np.array([part.trends.get(move, 0) for move in region.columns])
    lower, upper = np.where(trends > 0, 0, region.lower), np.where(trends < 0, 0, region.upper)
    return Region(region.columns, lower, upper)
