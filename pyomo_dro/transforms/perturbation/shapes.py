"""Proofs that a form has a sign, a trend or a curvature over a region. None means not proven."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from functools import reduce
from typing import TypeAlias

import numpy as np

from pyomo_dro.sets.perturbation_regions import Region
from pyomo_dro.transforms.perturbation.forms import (
    Atom,
    Coefficient,
    Factor,
    Form,
    Key,
    Symbol,
    compute,
    is_array,
    moves_of,
    sign_of,
    squeezed,
    symbols_of,
)

Interval: TypeAlias = tuple[Coefficient, Coefficient]
Sign: TypeAlias = int | None  # 1, -1, or 0 if both hold

_RISING = {"max", "exp", "softplus", "log", "log10", "arctan", "tanh", "sinh", "ceil", "floor"}
_CURVATURE = {"max": 1, "exp": 1, "softplus": 1, "cosh": 1, "log": -1, "log10": -1}
_NOWHERE = Region((), np.empty((1, 0)), np.empty((1, 0)))


def agreed(signs: Iterable[Sign]) -> Sign:
    """The sign of a sum of terms with these signs."""
    found = set(signs) - {0}
    return found.pop() if len(found) == 1 else None if found else 0


def _times(left: Sign, right: Sign) -> Sign:
    return 0 if 0 in (left, right) else None if left is None or right is None else left * right


def is_even(atom: Atom) -> bool:
    """Whether the atom is symmetric about 0, and rises from there."""
    return atom.kind == "cosh" or (atom.kind == "power" and atom.detail > 0 == atom.detail % 2)


def _product(left: Interval, right: Interval) -> Interval:
    if not any(map(is_array, (*left, *right))):
        ends = [a * b if a and b else 0.0 for a in left for b in right]
        return min(ends), max(ends)
    with np.errstate(invalid="ignore"):
        ends = [
            np.nan_to_num(a * b, nan=0, posinf=np.inf, neginf=-np.inf) for a in left for b in right
        ]
    return reduce(np.minimum, ends), reduce(np.maximum, ends)


class Shapes:
    """Reasons within the variables' bounds, and the box around a region."""

    def __init__(self, region: Region = _NOWHERE) -> None:
        self.region = region

    def interval(self, form: Form) -> Interval:
        # Each factor's multiplier is bounded first: (price + move) * sold then keeps its sign.
        multipliers: dict[Factor, Interval] = {}
        for (factor, moves), value in form.terms.items():
            ends = reduce(_product, map(self._move_interval, moves), (value, value))
            low, high = multipliers.get(factor, (0.0, 0.0))
            multipliers[factor] = (low + ends[0], high + ends[1])
        low = high = 0.0
        for factor, ends in multipliers.items():
            if factor is not None:
                ends = _product(ends, self._factor_interval(factor))
            low, high = low + ends[0], high + ends[1]
        return low, high

    def _move_interval(self, move: int) -> Interval:
        if move not in self.region.position:
            return -math.inf, math.inf
        k = self.region.position[move]
        return squeezed(self.region.lower[:, k]), squeezed(self.region.upper[:, k])

    def _factor_interval(self, factor: Symbol | Atom) -> Interval:
        if isinstance(factor, Symbol):
            return factor.lower, factor.upper
        ends = [self.interval(arg) for arg in factor.args]
        if factor.kind == "product":
            return _product(*ends)
        if is_even(factor):
            low, high = ends[0]
            ends = [(np.maximum(0, np.maximum(low, -high)), np.maximum(-low, high))]
        elif not (direction := self.direction(factor, 0)):
            return -math.inf, math.inf
        elif direction < 0:
            ends = [ends[0][::-1]]
        low, high = (compute(factor.kind, side, factor.detail) for side in zip(*ends, strict=True))
        least = 0.0 if factor.kind == "power" and factor.detail % 1 else -math.inf
        return np.fmax(low, least), np.fmin(high, math.inf)

    def sign(self, form: Form) -> Sign:
        low, high = self.interval(form)
        return int(np.any(high > 0)) if np.all(low >= 0) else -1 if np.all(high <= 0) else None

    def direction(self, atom: Atom, position: int) -> Sign:
        """Whether the atom rises or falls with one of its arguments."""
        if atom.kind in _RISING:
            return 1
        if atom.kind == "product":
            return self.sign(atom.args[1 - position])
        if is_even(atom):
            return self.sign(atom.args[0])
        if atom.kind != "power":
            return None
        if atom.detail > 0:
            return 1
        low, high = self.interval(atom.args[0])
        if np.all(low > 0):
            return -1
        return (-1 if atom.detail % 2 else 1) if np.all(high < 0) else None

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

    def curvature(self, form: Form, variables: Container[Symbol], *, jointly: bool = True) -> Sign:
        """1 if convex in the moves and these variables together, -1 if concave, 0 if affine.

        Unless `jointly`, it need only be so in the variables and any one move.
        """

        def varies(key: Key) -> bool:
            return bool(moves_of(key)) or any(symbol in variables for symbol in symbols_of(key))

        def of_form(part: Form) -> Sign:
            return agreed(of_term(key, value) for key, value in part.terms.items())

        def of_term(key: Key, value: Coefficient) -> Sign:
            factor, moves = key
            if not varies((factor, ())):
                return None if jointly and len(moves) > 1 else 0
            if moves:
                return None
            return _times(sign_of(value), of_atom(factor)) if isinstance(factor, Atom) else 0

        def of_atom(atom: Atom) -> Sign:
            if atom.kind == "product" and all(any(map(varies, arg.terms)) for arg in atom.args):
                return None
            inner = (
                _times(self.direction(atom, k), bend)
                for k, arg in enumerate(atom.args)
                if (bend := of_form(arg)) != 0
            )
            return agreed([self.bend(atom), *inner])

        return of_form(form)

    def bend(self, atom: Atom) -> Sign:
        """The curvature of the atom's own function, in any one argument of a product."""
        if atom.kind != "power":
            return 0 if atom.kind == "product" else _CURVATURE.get(atom.kind)
        if is_even(atom):
            return 1
        if atom.detail > 0 and atom.detail % 1:
            return 1 if atom.detail > 1 else -1
        if atom.detail < 0 and self.direction(atom, 0) is None:
            return None
        return 1 if atom.detail % 2 == 0 else self.sign(atom.args[0])
