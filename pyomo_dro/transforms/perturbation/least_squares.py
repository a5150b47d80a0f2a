"""A budget for each feature, which turns least squares into the square-root Lasso.

    max over moves with |column j| <= c_j of  |y - (X + moves) w|  =  |y - X w| + sum_j c_j |w_j|

(Xu, Caramanis and Mannor, 2010, "Robust regression and Lasso", Theorem 1).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.expressions.forms import (
    ONE,
    Atom,
    Form,
    Symbol,
    apply,
    is_array,
    moves_of,
    squared_over,
    squeezed,
    table_of,
    total,
)
from pyomo_dro.expressions.quadratic import is_square
from pyomo_dro.sets.perturbation_base import ColumnLimits
from pyomo_dro.transforms.perturbation.norms import DualWriter
from pyomo_dro.transforms.perturbation.parts import Plan
from pyomo_dro.transforms.perturbation.worst import slopes_of
from pyomo_dro.transforms.perturbation.writing import NoBound

_EDGE = 1e-9  # keeps the share below off the ends of its range, where it divides
# The smooth form stalled on exact fits, and on budgets of 1e5 times a feature's size.
_CLOSE_FIT, _WIDE_BUDGET = 0.03, 100.0


@dataclass
class Squares:
    """weight (residual + sum of slope times move)^2, beside terms that do not move."""

    weight: float
    residual: Form
    slopes: dict[int, Form]
    rest: Form


def squares_of(plan: Plan, limits: ColumnLimits) -> Squares:
    moving, rest = total([plan.settled.cost, *(part.cost for part in plan.parts)]).split(moves_of)
    rows = [*plan.limits, *(row for part in plan.parts for row in (*part.limits, *part.rows))]
    refusal = NoBound(
        "ColumnBudget needs a loss that is one squared residual, linear in the data and in the "
        "first-stage variables, with no moves in any constraint",
        moving.moves.union(*(row.form.moves for row in rows)),
    )
    if rows or len(moving.terms) != 1:
        refusal.row = rows[0].name if rows else "the objective"
        raise refusal
    ((atom, moves), weight), *_ = moving.terms.items()
    weight = squeezed(weight)
    if not isinstance(atom, Atom) or not is_square((atom, moves)):
        raise refusal
    (inner,) = atom.args
    plain = all(f is None or (isinstance(f, Symbol) and f.shared) for f, _ in inner.terms)
    if is_array(weight) or weight < 0 or not (plain and inner.is_affine_in_moves):
        raise refusal
    residual, slopes = slopes_of(inner)
    if limits.features_only:
        slopes = {move: slope for move, slope in slopes.items() if not slope.is_constant}
    slopes = {move: slope.mapped(squeezed) for move, slope in slopes.items()}
    if any(slope.signature() is None for slope in slopes.values()):
        raise refusal
    return Squares(weight, residual, slopes, rest)


def column_budget(
    squares: Squares, limits: Floats, heaviest: Floats, even: bool, duals: DualWriter, smooth: bool
) -> tuple[Form, Form]:
    """A first-stage cost and each sample's loss. `heaviest` bounds each sample's probability.

    Together the moves can add to the residuals any vector as long as the sum of limit |slope|.
    `smooth` asks for a smooth loss where that is well conditioned: the engine solves it up to ten
    times as fast as the polygon of a length.
    """
    reach = duals.above(
        total(duals.magnitude(slope).scaled(limits[k]) for k, slope in squares.slopes.items())
    )
    if even:
        # The residuals' length needs only the triangular factor of the data.
        keys = [ONE, *(key for key in squares.residual.terms if key != ONE)]
        table = table_of([heaviest, *(squares.residual.terms.get(key, 0.0) for key in keys)])
        factor = np.asarray(np.linalg.qr(table[:, 1:] * np.sqrt(table[:, :1]), mode="r"))
        widest = np.sqrt(heaviest[0]) * limits[list(squares.slopes)].max(initial=0.0)
        if not (smooth and _has_inner_share(factor, widest)):
            rows = (dict(zip(keys, row, strict=True)) for row in factor.tolist())
            length = duals.length([Form(row).mapped(squeezed) for row in rows])
            root = duals.above(length + reach.scaled(float(np.sqrt(heaviest[0]))))
            return apply("power", [root], 2.0).scaled(squares.weight), squares.rest
    # By the S-lemma, p (r + u)^2 <= p r^2 / (1 - p s) + u^2 / s, with equality at the best s.
    top = float(heaviest.max())
    share = Form.of(Symbol("share", _EDGE, 1 - _EDGE, shared=True))
    left = Form.of(1.0) - share.scaled(squeezed(heaviest / top))
    return (
        squared_over(reach, share).scaled(squares.weight * top),
        squares.rest + squared_over(squares.residual, left).scaled(squares.weight),
    )


def _has_inner_share(factor: Floats, widest: float) -> bool:
    """Not if the features can nearly cancel the response, or are tiny beside their budgets."""
    response, features = factor[:, 0], factor[:, 1:]
    basis = np.linalg.qr(features)[0]
    residual = response - basis @ (basis.T @ response)
    is_inexact = np.linalg.norm(residual) > _CLOSE_FIT * np.linalg.norm(response)
    return bool(is_inexact and (widest <= _WIDE_BUDGET * np.linalg.norm(features, axis=0)).all())
