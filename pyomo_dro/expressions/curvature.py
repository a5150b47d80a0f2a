"""Proofs that a form has bounds, a trend or a curvature, in every sample at once.

Bounds come from interval arithmetic. Curvature comes from the composition rule: a convex f of
arguments g is convex if each g is affine, or convex where f rises with it, or concave where f
falls with it (Boyd and Vandenberghe, Convex Optimization, section 3.2.4). Where that rule fails,
`identities` and the matrix of a quadratic form are tried. None means "not proven".
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pyomo_dro.expressions.forms import (
    ONE,
    Atom,
    Coefficient,
    Factor,
    Form,
    Key,
    Symbol,
    compute,
    moves_of,
    sign_of,
    squeezed,
    symbols_of,
)
from pyomo_dro.expressions.functions import CONCAVE, CONVEX, FALLING, RISING, Sign
from pyomo_dro.expressions.identities import as_quotient, equivalent
from pyomo_dro.expressions.quadratic import (
    coordinates_of,
    is_quadratic,
    is_semidefinite,
    is_sum_of_squares,
    is_written_as_squares,
    quadratic_matrix,
)
from pyomo_dro.ranges import Range, product_range
from pyomo_dro.sets.perturbation_regions import Region

AFFINE = 0
_MAXIMA = ("max", "logsumexp")  # convex, and rising in each argument
_BOUNDED = {"sin": 1.0, "cos": 1.0, "asin": math.pi / 2, "acos": math.pi}  # in magnitude


def agreed(signs: Iterable[Sign]) -> Sign:
    """The sign of a sum of terms with these signs."""
    found = set(signs) - {0}
    return found.pop() if len(found) == 1 else None if found else 0


def _times(left: Sign, right: Sign) -> Sign:
    return 0 if 0 in (left, right) else None if left is None or right is None else left * right


class Prover:
    """Reasons within the variables' bounds, and the box around a region of moves."""

    def __init__(self, region: Region | None = None) -> None:
        self.region = region

    def interval(self, form: Form) -> Range:
        """Bounds on the form's value, wherever it is defined."""
        # Each factor's multiplier is bounded first: (price + move) * sold then keeps its sign.
        multipliers: dict[Factor, Range] = {}
        for (factor, moves), value in form.terms.items():
            ends = reduce(product_range, map(self._move_interval, moves), (value, value))
            low, high = multipliers.get(factor, (0.0, 0.0))
            multipliers[factor] = (low + ends[0], high + ends[1])
        low = high = 0.0
        for factor, ends in multipliers.items():
            if factor is not None:
                ends = product_range(ends, self._factor_interval(factor))
            low, high = low + ends[0], high + ends[1]
        return low, high

    def _move_interval(self, move: int) -> Range:
        if self.region is None or move not in self.region.position:
            return -math.inf, math.inf
        k = self.region.position[move]
        return squeezed(self.region.lower[:, k]), squeezed(self.region.upper[:, k])

    def _factor_interval(self, factor: Symbol | Atom) -> Range:
        if isinstance(factor, Symbol):
            return factor.lower, factor.upper
        ends = [self.interval(arg) for arg in factor.args]
        if factor.kind == "product":
            return product_range(*ends)
        if factor.is_even:
            low, high = ends[0]
            ends = [(np.maximum(0, np.maximum(low, -high)), np.maximum(-low, high))]
        elif not (direction := self.direction(factor, 0)):
            most = _BOUNDED.get(factor.kind, math.inf)
            return -most, most
        elif direction == FALLING:
            ends = [ends[0][::-1]]
        if fractional := (factor.kind == "power" and factor.detail % 1):
            ends = [(np.maximum(ends[0][0], 0.0), np.maximum(ends[0][1], 0.0))]
        low, high = (compute(factor.kind, side, factor.detail) for side in zip(*ends, strict=True))
        return np.fmax(low, 0.0 if fractional else -math.inf), np.fmin(high, math.inf)

    def sign(self, form: Form) -> Sign:
        low, high = self.interval(form)
        return int(np.any(high > 0)) if np.all(low >= 0) else -1 if np.all(high <= 0) else None

    def direction(self, atom: Atom, position: int) -> Sign:
        """Whether the atom rises or falls with one of its arguments."""
        if atom.kind == "product":
            return self.sign(atom.args[1 - position])
        if (function := atom.function) is None:
            return RISING if atom.kind in _MAXIMA else None
        if function.even:
            return self.sign(atom.args[0])
        if function.direction is not None or atom.kind != "power":
            return function.direction
        low, high = self.interval(atom.args[0])  # a negative whole power has a pole at 0
        if np.all(low >= 0):
            return FALLING
        return (FALLING if atom.detail % 2 else RISING) if np.all(high < 0) else None

    def trend(self, form: Form, target: int | Symbol) -> Sign:
        """Whether the form rises or falls with a move or a variable."""
        slope: dict[Key, Coefficient] = {}
        signs = []
        for (factor, moves), value in form.terms.items():
            if target in moves:
                slope[factor, tuple(move for move in moves if move != target)] = value
            elif factor is target:
                slope[None, moves] = value
            elif isinstance(factor, Atom) and (target in factor.moves or target in factor.symbols):
                inner = agreed(
                    _times(self.direction(factor, k), self.trend(arg, target))
                    for k, arg in enumerate(factor.args)
                )
                signs.append(None if moves else _times(sign_of(value), inner))
        return agreed([self.sign(Form(slope)), *signs])

    def curvature(
        self, form: Form, variables: Container[Symbol] | None = None, *, jointly: bool = True
    ) -> Sign:
        """CONVEX, CONCAVE or AFFINE in the moves and these variables together; by default, in all.

        Unless `jointly`, it need only be so in the variables and any one move.
        """
        return _CompositionRules(self, variables, jointly).of_form(form)

    def is_convex(
        self, form: Form, variables: Container[Symbol] | None = None, *, jointly: bool = True
    ) -> bool:
        return self.curvature(form, variables, jointly=jointly) in (AFFINE, CONVEX)


@dataclass
class _CompositionRules:
    prover: Prover
    variables: Container[Symbol] | None
    jointly: bool

    def varies(self, key: Key) -> bool:
        if self.variables is None:
            return key != ONE
        return bool(moves_of(key)) or any(symbol in self.variables for symbol in symbols_of(key))

    def of_form(self, form: Form) -> Sign:
        bends = {
            key: bend and _times(sign_of(value), bend)
            for key, value in form.terms.items()
            if (bend := self.of_key(key)) != AFFINE
        }
        if (found := agreed(bends.values())) is not None:
            return found
        quadratic = form.split(is_quadratic)[0]
        others = agreed(bend for key, bend in bends.items() if key not in quadratic.terms)
        return None if others is None else self.of_quadratic(quadratic, others)

    def of_quadratic(self, form: Form, wanted: int) -> Sign:
        """By its matrix. Unless `wanted` is AFFINE, only that curvature is of use."""
        coordinates = list(filter(self.varies, coordinates_of(form)))
        matrix = quadratic_matrix(form, coordinates) if self.are_affine(coordinates) else None
        for way in [wanted] if wanted else [CONVEX, CONCAVE]:
            if matrix is not None and is_semidefinite(way * matrix[:-1, :-1]):
                return way
        return None

    def are_affine(self, keys: Iterable[Key]) -> bool:
        return all(self.of_key(key) == AFFINE for key in keys)

    def of_key(self, key: Key) -> Sign:
        factor, moves = key
        if factor is None or not self.varies((factor, ())):
            return None if self.jointly and len(moves) > 1 else AFFINE
        if moves:
            return None
        if isinstance(factor, Symbol):
            return AFFINE
        if self.variables is None and factor.kind == "product" and factor.is_quadratic:
            return None  # at once: a covariance has thousands, and only their matrix can tell
        bend = self.of_atom(factor)
        if bend is None and (form := equivalent(factor)) is not None:
            return self.of_form(form)
        return bend

    def of_atom(self, atom: Atom) -> Sign:
        if atom.kind == "norm":
            return CONVEX if self.has_convex_root(atom.args[0]) else None
        if atom.kind == "product" and all(any(map(self.varies, arg.terms)) for arg in atom.args):
            return self.of_quotient(atom)
        bends = [self.of_function(atom)]
        for k, arg in enumerate(atom.args):
            if None in bends or (bend := self.of_form(arg)) is None:
                return None
            if bend != AFFINE:
                bends.append(_times(self.prover.direction(atom, k), bend))
                # The domain of (x**2 - 1)**1.5 is in two pieces.
                fractional = atom.kind == "power" and atom.detail % 1
                if fractional and bend == CONVEX and self.prover.sign(arg) not in (0, 1):
                    return None
        return agreed(bends)

    def of_function(self, atom: Atom) -> Sign:
        """The curvature of the atom's own function; for a product, in either argument alone."""
        if (function := atom.function) is None:
            return CONVEX if atom.kind in _MAXIMA else AFFINE if atom.kind == "product" else None
        if function.curvature is not None or atom.kind != "power":
            return function.curvature
        if self.prover.direction(atom, 0) is None:
            return None
        return CONVEX if atom.detail % 2 == 0 else self.prover.sign(atom.args[0])

    def of_quotient(self, atom: Atom) -> Sign:
        """A sum of squares over a concave, nonnegative form is convex."""
        if (quotient := as_quotient(atom)) is None:
            return None
        above, below = quotient
        if self.of_form(below) in (AFFINE, CONCAVE) and self.prover.sign(below) == 1:
            for way, squares in ((CONVEX, above), (CONCAVE, -above)):
                if is_sum_of_squares(squares) and self.has_convex_root(squares):
                    return way
        return None

    def has_convex_root(self, squares: Form) -> bool:
        if is_written_as_squares(squares):
            # The rule proves a square convex only if the magnitude of its argument is.
            return all(self.of_key(key) is not None for key in squares.terms)
        return self.are_affine(coordinates_of(squares))
