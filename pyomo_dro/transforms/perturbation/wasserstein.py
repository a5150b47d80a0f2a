"""The dual of a type-1 Wasserstein ball (Mohajerin Esfahani and Kuhn, 2018, Theorem 4.2).

    min over price >= 0 of  price radius + E max over moves v of [loss(sample + v) - price |v|]

Each sample takes the move that gains the most, net of a price on its length.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.expressions.curvature import Prover
from pyomo_dro.expressions.forms import (
    Atom,
    Coefficient,
    Form,
    Relation,
    Symbol,
    disjoint_parts,
    maximum,
    piece_count,
    squeezed,
    table_of,
    total,
)
from pyomo_dro.sets.perturbation_base import Transport
from pyomo_dro.sets.perturbation_regions import Region
from pyomo_dro.transforms.perturbation.parts import Part, Plan, copies_of, is_convex
from pyomo_dro.transforms.perturbation.recourse import PlanWriter, by_rules, is_linear
from pyomo_dro.transforms.perturbation.transport import ball_of, everywhere, is_listable
from pyomo_dro.transforms.perturbation.worst import (
    Maximiser,
    TooManyVertices,
    affine_pieces,
    is_piecewise_affine,
    slopes_of,
)
from pyomo_dro.transforms.perturbation.writing import UNBOUNDED_LOSS, NoBound

_SIDES = (-1.0, 1.0)
_MOST_RULES = 50_000  # slopes of affine rules, over all samples; more take minutes to solve
SLOPES_FOR_RULES = "the large recourse has its slopes bounded as if there were no support"
_SUPPORT_IGNORED = "the bound ignores the support, which can stop a move"
_MOST_SUPPORT_PRICES = 1000  # samples x pieces x columns, each with its own polygon for a cone


@dataclass
class WassersteinDual:
    transport: Transport
    price: Form
    counted: Floats  # 0 for a sample with no mass to move, and otherwise 1

    def write(self, writer: PlanWriter, plan: Plan) -> Form:
        writer.write_limits(plan)
        return plan.settled.cost + self.write_parts(writer, plan.parts)

    def write_parts(self, writer: PlanWriter, parts: list[Part]) -> Form:
        return total(
            writer.recording(
                part, part.why_inexact, lambda worst, part=part: self._part(part, worst)
            )
            for part in parts
        )

    def _part(self, part: Part, worst: Maximiser) -> Form:
        worst.lenient = True
        for row in part.limits:
            worst.hold(row, part.region)
        region = _one_sided(part)
        by_axis = self.transport.norm == 1 or len(region.columns) == 1
        linear = is_linear(part.rest)
        if linear and by_axis and not part.adaptive:
            region = self._without_idle_sides(part.cost, region)
        if is_listable(part, worst):
            pieces = affine_pieces(part.cost)
            if by_axis:
                return maximum(self._affine(piece, region, worst) for piece in pieces)
            return self._of_pieces(pieces, region, worst)

        convex = is_convex(part.rest, part.adaptive, Prover(part.region))
        stops = _breakpoints(region)
        most = min(worst.most_pieces, worst.output.room(part.rest.forms))
        by_points = convex and by_axis and (linear or np.isfinite(_ends(region)).all())
        if by_points and math.prod(map(len, stops)) <= most:
            # In the 1-norm, each column of a convex loss stays, or goes as far as it can.
            self._limit_slopes(part, _unbounded_part(region), worst)
            return maximum(
                self._copy(part, point, worst) - self.price.scaled(sum(map(abs, point)))
                for point in itertools.product(*stops)
            )
        if convex and linear and (not part.adaptive or max(map(len, stops)) == 1):
            if part.adaptive or not _steepest_is_unbounded(part.cost, region):
                worst.approximations.append(
                    "the loss's steepest slope is bounded one column at a time"
                )
            self._limit_slopes(part, region, worst)
            return self._copy(part, [0.0] * len(stops), worst)
        if convex and not part.adaptive and (far := _asymptotes(part.cost, worst)):
            # A convex loss rises no faster than it does far out, where a little mass can go.
            if any(len(own) > 1 for own in stops):
                worst.approximations.append(_SUPPORT_IGNORED)
            for piece in far:
                self._affine(piece, _without_support(region), worst)
            return self._copy(part, [0.0] * len(stops), worst)
        rules = len(self.counted) * len(part.adaptive) * len(stops)
        if convex and linear and worst.most_searched and rules > _MOST_RULES:
            worst.approximations.append(SLOPES_FOR_RULES)
            self._limit_slopes(part, _without_support(region), worst)
            return self._copy(part, [0.0] * len(stops), worst)
        if part.adaptive and part.cost.is_affine_in_moves:
            return by_rules(part, worst, lambda form, _: self._affine(form, part.region, worst))
        if by_points:
            raise TooManyVertices(part)
        raise NoBound(
            "a Wasserstein ball needs a convex loss that is piecewise linear or logistic, or any "
            "convex one with the 1-norm and a bounded support",
            part.whole.moves,
        )

    def _without_idle_sides(self, cost: Form, region: Region) -> Region:
        """Drop the directions that end at the support and are no steeper than an unbounded one.

        The price is at least the loss's slope in every unbounded direction, so such a move costs
        as much as it gains.
        """
        slopes = [
            [_recession_slope(cost, move, side) for move in region.columns] for side in _SIDES
        ]
        steepest = np.array(
            [
                [np.max(s.constant * self.counted) if s.is_constant else np.nan for s in each]
                for each in slopes
            ]
        )
        unbounded = np.array([np.isinf(ends).all(axis=0) for ends in (region.lower, region.upper)])
        idle = ~unbounded & (steepest <= np.nanmax(steepest[unbounded], initial=0))
        sides = zip(idle, (region.lower, region.upper), strict=True)
        return Region(region.columns, *(np.where(own, 0.0, ends) for own, ends in sides))

    def _of_pieces(self, pieces: list[Form], region: Region, worst: Maximiser) -> Form:
        """A piece that is no steeper than the price has to be gains nothing from a move."""
        split = [slopes_of(piece) for piece in pieces]
        steepest, least, norm = np.full(len(pieces), np.inf), 0.0, self.transport.dual_norm
        for k, (_, slopes) in enumerate(split):
            if all(slope.is_constant for slope in slopes.values()):
                table = table_of([slopes.get(move, Form()).constant for move in region.columns])
                table = table * np.reshape(squeezed(self.counted), (-1, 1))
                ends = np.where(table > 0, region.upper, region.lower)
                steepest[k] = np.linalg.norm(table * (ends != 0), norm, axis=1).max()
                least = max(least, np.linalg.norm(table * np.isinf(ends), norm, axis=1).max())
        self._pay_for(Form.of(float(least)), worst)
        bounded = np.count_nonzero(steepest > least) * sum(
            len(own) > 1 for own in _breakpoints(region)
        )
        if worst.halvings and norm == 2 and bounded * len(self.counted) > _MOST_SUPPORT_PRICES:
            worst.approximations.append(_SUPPORT_IGNORED)
            region = _without_support(region)
        return maximum(
            self._affine(piece, region, worst) if slope > least else base
            for piece, (base, _), slope in zip(pieces, split, steepest, strict=True)
        )

    def _affine(self, form: Form, region: Region, worst: Maximiser) -> Form:
        base, slopes = slopes_of(form)
        if not slopes:
            return base
        region, parts = region.restricted(slopes), [base]
        by_axis = self.transport.norm == 1 or len(slopes) == 1
        unit = _unbounded_part(region) if by_axis else everywhere(region)
        for k, move in enumerate(region.columns):
            slope, sign, gains = slopes[move], Prover().sign(slopes[move]), [Form()]
            for side, ends, free in zip(
                _SIDES, (region.lower, region.upper), (unit.lower, unit.upper), strict=True
            ):
                end = squeezed(ends[:, k])
                if sign not in (None, side) or np.any(np.isinf(end)):
                    continue
                if by_axis:
                    # Only one side can gain, so a gain that all samples share is simply added.
                    excess = slope.scaled(side) - self.price
                    shared = worst.duals.shared_excess(excess) if slope.symbols else None
                    if shared is None:
                        gains.append(excess.scaled(side * end))
                    else:
                        parts.append(shared.scaled(side * end))
                elif not np.any(end):
                    free[:, k] = 0.0
                else:
                    support_price = worst.duals.variable("price")
                    parts.append(support_price.scaled(side * end))
                    slopes[move] = slopes[move] - support_price.scaled(side)
            parts.append(maximum(gains))
        # Where a move has no end, the price must match the slope.
        for moves in [[move] for move in slopes] if by_axis else [list(slopes)]:
            ball = ball_of(self.transport, unit.restricted(moves), 1.0)
            self._pay_for(worst.duals.largest(slopes, ball), worst)
        return total(parts)

    def _pay_for(self, slope: Form, worst: Maximiser) -> None:
        slope = slope.scaled(squeezed(self.counted))
        excess = (
            Form.of(float(np.max(slope.constant))) if slope.is_constant else slope
        ) - self.price
        if np.any(Prover().interval(excess)[0] > 0):
            raise NoBound(UNBOUNDED_LOSS, frozenset())
        if excess.is_constant:
            return
        plain = all(isinstance(f, Symbol) and f.shared for f, _ in excess.terms if f is not None)
        owner = worst.output.first_stage if plain and excess.signature() else worst.output
        owner.add(Relation("the price of transport", excess))

    @staticmethod
    def _copy(part: Part, point: list[Coefficient] | tuple, worst: Maximiser) -> Form:
        moves = dict(zip(part.region.columns, point, strict=True))
        piece = part.rest.at(copies_of(part.adaptive) | moves)
        for row in piece.rows:
            worst.hold(row, part.region)
        return piece.cost

    def _limit_slopes(self, part: Part, region: Region, worst: Maximiser) -> None:
        """Keep the price above the loss's slope far out, along each way that the region has."""
        steepest, open_sides = [], np.abs(_ends(region)).max(axis=1).T > 0
        for move, moves in zip(region.columns, open_sides, strict=True):
            slopes = [Form()]
            for side in itertools.compress(_SIDES, moves):
                # The recourse follows the move in a direction that its bounds leave open.
                fresh = {v: _direction_of(v) for v in part.adaptive}
                for row in part.rows:
                    worst.hold(
                        row._replace(form=_recession_slope(row.form, move, side, fresh)),
                        part.region,
                    )
                slopes.append(_recession_slope(part.cost, move, side, fresh))
            steepest.append(maximum(slopes))
        if self.transport.norm == 1 or len(steepest) == 1:
            for slope in steepest:
                self._pay_for(slope, worst)
            return
        sizes = [s if s.is_constant else worst.duals.above(s) for s in steepest]
        self._pay_for(
            worst.duals.length(sizes) if self.transport.norm == 2 else total(sizes), worst
        )


def _direction_of(variable: Symbol) -> Symbol:
    lower, upper = (0.0 if math.isfinite(b) else b for b in (variable.lower, variable.upper))
    return replace(variable, lower=lower, upper=upper)


def _recession_slope(form: Form, move: int, side: float, fresh: dict | None = None) -> Form:
    """The slope of a piecewise-linear form, as one move grows without end."""
    parts = []
    for (factor, moves), value in form.terms.items():
        if moves == (move,):
            parts.append(Form({(factor, ()): side * value}))
        elif isinstance(factor, Atom) and factor.kind == "max" and not moves:
            parts.append(
                maximum(_recession_slope(arg, move, side, fresh) for arg in factor.args).scaled(
                    value
                )
            )
        elif fresh and factor in fresh and not moves:
            parts.append(Form.of(fresh[factor]).scaled(value))
    return total(parts)


def _steepest_is_unbounded(cost: Form, region: Region) -> bool:
    """Whether each column has terms of its own, which are steepest where it has no end."""
    for own in disjoint_parts(cost):
        if len(own.moves) > 1:
            return False
        (move,) = own.moves
        ends = _ends(region)[:, :, region.position[move]]
        bounded = np.isfinite(ends) & (ends != 0)
        if bounded.any():
            slopes = [_recession_slope(own, move, side) for side in _SIDES]
            if not all(slope.is_constant for slope in slopes):
                return False
            table = np.maximum(table_of([slope.constant for slope in slopes]).T, 0)
            if ((table * bounded).max(axis=0) > (table * np.isinf(ends)).max(axis=0)).any():
                return False
    return True


def _ends(region: Region) -> Floats:
    """Down or up x samples x columns."""
    return np.array(np.broadcast_arrays(region.lower, region.upper))


def _breakpoints(region: Region) -> list[list[Coefficient]]:
    """For each column: no move, and the move to each bound of the support."""
    return [
        [0.0, *(squeezed(end) for end in ends if np.isfinite(end).all() and end.any())]
        for ends in zip(region.lower.T, region.upper.T, strict=True)
    ]


def _unbounded_part(region: Region) -> Region:
    """The moves along which the region has no end."""
    lower, upper = (np.where(np.isinf(side), side, 0.0) for side in (region.lower, region.upper))
    return Region(region.columns, lower, upper)


def _without_support(region: Region) -> Region:
    """No end in any direction that some sample can take."""
    lower, upper = np.where(_ends(region).any(axis=1, keepdims=True), np.inf, 0.0)
    return Region(region.columns, -lower, upper)


def _asymptotes(cost: Form, worst: Maximiser) -> list[Form]:
    """The affine pieces that the cost nears far out, where log(1 + exp(u)) is max(0, u)."""
    far = total(
        maximum([Form(), *atom.args]).scaled(value)
        if isinstance(atom, Atom) and atom.kind == "softplus" and not moves
        else Form({(atom, moves): value})
        for (atom, moves), value in cost.terms.items()
    )
    listable = is_piecewise_affine(far) and piece_count(far) <= worst.most_pieces
    return affine_pieces(far) if listable else []


def _one_sided(part: Part) -> Region:
    """Without the moves that can only lower the loss."""
    region = part.region
    trends = np.array([part.trends.get(move, 0) for move in region.columns])
    lower, upper = np.where(trends > 0, 0, region.lower), np.where(trends < 0, 0, region.upper)
    return Region(region.columns, lower, upper)
