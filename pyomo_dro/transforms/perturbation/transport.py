"""A budget that all the samples share (Xu, Caramanis and Mannor, 2012, Corollary 5.1).

A convex loss is worst when one sample takes the whole budget. With gain_i for what that adds to
its loss, and probabilities q, a first-stage price separates the samples again:

    max_i q_i gain_i = min over price >= 0 of  price + sum_i q_i max(0, gain_i - price / q_i)
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.expressions.curvature import Prover
from pyomo_dro.expressions.forms import Form, maximum, piece_count, squeezed, table_of, total
from pyomo_dro.sets.perturbation_base import Transport
from pyomo_dro.sets.perturbation_regions import NormRegion, Region
from pyomo_dro.transforms.perturbation.norms import DualWriter
from pyomo_dro.transforms.perturbation.parts import Part, Plan, copies_of, is_convex
from pyomo_dro.transforms.perturbation.recourse import Approximation, PlanWriter
from pyomo_dro.transforms.perturbation.worst import (
    Maximiser,
    affine_pieces,
    is_piecewise_affine,
    slopes_of,
)
from pyomo_dro.transforms.perturbation.writing import NoBound

_STEEPEST = 1e4  # of a coefficient on the budget's price
# Probabilities, as shares of the highest. Below the first, HiGHS stopped at too low a price in 1 of
# 120 random models; below the second, the price leaves its range. Both err on the safe side.
_RARE, _RAREST = 1e-6, 1e-12


def ball_of(transport: Transport, room: Region, radius: float | Floats) -> Region:
    """The moves within `room` of at most this length."""
    moves = (transport.room.upper - transport.room.lower).max(axis=0, keepdims=True) > 0
    scale = radius * moves[:, list(room.columns)]
    return NormRegion.of(room, scale, transport.norm)


def everywhere(region: Region) -> Region:
    unbounded = np.full((1, len(region.columns)), math.inf)
    return Region(region.columns, -unbounded, unbounded)


def _unmoved(part: Part, writer: PlanWriter) -> Form:
    """The part's cost with no move, at the same values of the variables that are chosen before."""
    piece = part.rest.at(copies_of(part.adaptive) | dict.fromkeys(part.region.columns, 0.0))
    for row in piece.rows:
        writer.worst.output.add(row)
    return piece.cost


def mark_mixed_curvature(parts: list[Part]) -> None:
    """One budget ties all the parts, so recourse may be chosen first only if each is concave."""
    if any(part.why_inexact or not part.is_concave for part in parts):
        for part in parts:
            if part.has_moving_costs and not part.why_inexact:
                part.why_inexact = "the loss is concave in some moves and not in others"


def total_budget(
    writer: PlanWriter,
    plan: Plan,
    transport: Transport,
    price: Form,
    weights: Floats,
    adjusted: Callable[[Form], Form] | None = None,
) -> Form:
    """A convex loss gives one sample the whole budget: the one whose weighted gain is `price`.

    `weights` are the samples' probabilities, as shares of the highest. `adjusted` is a rising,
    convex function of the loss, which then takes its place.
    """
    writer.write_limits(plan)
    rare = (weights > 0) & (weights < _RARE)
    if rare.any():
        reason = "a very rare sample may be charged less than its share for the budget"
        writer.approximations.append(Approximation(reason, "the objective", frozenset()))
    charge = _divided(price, np.where(weights > 0, np.maximum(weights, _RAREST), 1), writer.worst)
    unmoved, moved = [], []
    for part in plan.parts:
        free = ball_of(transport, everywhere(part.region), transport.budget)
        clipped = _is_clipped(part, free) and not writer.optimistic
        if not is_convex(part.rest, part.adaptive, Prover(free if clipped else part.region)):
            raise NoBound(
                "a shared budget needs a loss that is convex in the data", part.whole.moves
            )
        if writer.optimistic and id(part.whole) in writer.approximated:
            cost, rows = part.whole
            part = replace(part, cost=cost, rows=rows, limits=[], adaptive=part.whole.recourse)
        unmoved.append(_unmoved(part, writer))
        if not clipped:
            moved.append(writer.write_part(part))
            continue
        reason = "the support can stop one sample from using the whole budget"
        writer.approximations.append(Approximation(reason, "the objective", part.whole.moves))
        if not adjusted and len(plan.parts) == 1 and is_listable(part, writer.worst):
            writer.write_part(replace(part, cost=Form()))
            pieces = affine_pieces(part.cost)
            options = [_net_of_charge(p, part, transport, charge, writer.worst) for p in pieces]
            return plan.settled.cost + maximum([*unmoved, *options])
        # Without the support the loss is convex again, and no lower.
        writer.write_part(replace(part, cost=Form(), rows=[], adaptive=[]))
        moved.append(writer.write_part(replace(part, region=free, trends={}, limits=[])))
    settled, before, after = plan.settled.cost, total(unmoved), total(moved)
    if adjusted:
        settled, before, after = Form(), adjusted(settled + before), adjusted(settled + after)
    after = after - charge
    if writer.optimistic and rare.any():
        after = after.scaled(squeezed(1.0 * ~rare)) + before.scaled(squeezed(1.0 * rare))
    return settled + maximum([before, after])


def _divided(price: Form, weights: Floats, worst: Maximiser) -> Form:
    """At most price / weight, through a chain of prices so that no coefficient is steep."""
    links = np.ceil(np.log(1 / weights) / math.log(_STEEPEST) - 1).clip(min=0)
    charges, duals = [], DualWriter(worst.output, None, shared=True)
    for link in range(int(links.max()) + 1):
        if link:
            before, price = price, duals.variable("price")
            duals.require(price - before.scaled(_STEEPEST))
        charges.append(price.scaled(squeezed((links == link) / (weights * _STEEPEST**link))))
    return total(charges)


def _is_clipped(part: Part, free: Region) -> bool:
    """Whether the support stops a move that can raise the loss."""
    trends = np.array([part.trends.get(move, 0) for move in free.columns])
    low = (part.region.lower > free.lower) & (trends <= 0)
    return bool(low.any() or ((part.region.upper < free.upper) & (trends >= 0)).any())


def is_listable(part: Part, worst: Maximiser) -> bool:
    small = piece_count(part.cost) <= worst.most_pieces
    return not part.adaptive and small and is_piecewise_affine(part.cost)


def _net_of_charge(
    piece: Form, part: Part, transport: Transport, charge: Form, worst: Maximiser
) -> Form:
    """A clipped gain is at most its slope times the length moved, so it costs that much budget."""
    base, slopes = slopes_of(piece)
    region = part.region
    if not all(slope.is_constant for slope in slopes.values()):
        free = ball_of(transport, everywhere(region), transport.budget)
        return worst.largest(piece, free) - charge
    table = table_of([slopes.get(move, Form()).constant for move in region.columns])
    gain = (table * region.argmax(table)).sum(axis=1)
    usable = table * np.where(table > 0, region.upper > 0, region.lower < 0)
    most = transport.budget * np.linalg.norm(usable, transport.dual_norm, axis=1)
    return base + squeezed(gain) - charge.scaled(squeezed(gain / np.where(most > 0, most, 1)))
