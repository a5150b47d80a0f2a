"""Composition rules with signs and ranges. A "yes" is a proof; a "no" means only "not proven"."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from pyomo_dro.scenarios.atoms import (
    Atom,
    Coefficient,
    Form,
    Term,
    quadratic_matrix,
    semidefinite,
)

Interval: TypeAlias = tuple[Coefficient, Coefficient]
CONVEX, CONCAVE = 1, -1


class Prover:
    """Reasons about simplified forms, in every sample at once, within the variables' bounds."""

    def __init__(self, bounds: Callable[[int], Interval]) -> None:
        self.bounds = bounds

    def bends(self, form: Form, way: int) -> bool:
        """Whether the form is `CONVEX` or `CONCAVE`, on a convex domain."""
        unproven = [term for term in form.atoms if not self._term_bends(term, way)]
        if not unproven:
            return True
        if not all(atom.quadratic for _, atom in unproven):
            return False
        found = quadratic_matrix([term for term in form.atoms if term[1].quadratic], Form())
        if found is None:
            return False
        return not found[0] or semidefinite(way * found[1][:-1, :-1])

    def _term_bends(self, term: Term, way: int) -> bool:
        factor, atom = term
        return atom.kind != "product" and any(
            np.all(sign * factor >= 0) and self._atom_bends(atom, sign * way) for sign in (1, -1)
        )

    def _atom_bends(self, atom: Atom, way: int) -> bool:
        arg, power = atom.args[-1], atom.exponent
        if atom.kind == "log" or (atom.kind == "power" and 0 < power < 1):
            return way == CONCAVE and self.bends(arg, CONCAVE)
        if atom.kind == "power" and power > 1 and power % 2 == 1:
            return self._has_sign(arg, way) and self.bends(arg, way)
        if way == CONCAVE:
            return False
        if atom.kind in ("exp", "logsumexp"):
            return all(self.bends(exponent, CONVEX) for exponent in atom.args)
        if atom.kind in ("entropy", "norm"):
            return True
        if atom.kind == "ratio" or power < 0:
            # A fractional power keeps its argument positive; a whole one has a second branch.
            return (power % 1 != 0 or self._has_sign(arg, 1)) and self.bends(arg, CONCAVE)
        signs = (1,) if power % 1 != 0 else (1, -1)  # abs and even powers are symmetric
        return not arg.atoms or any(self._has_sign(arg, s) and self.bends(arg, s) for s in signs)

    def _has_sign(self, form: Form, sign: int) -> bool:
        lower, upper = self.interval(form)
        return bool(np.all(lower >= 0 if sign > 0 else upper <= 0))

    @np.errstate(all="ignore")
    def interval(self, form: Form) -> Interval:
        """Bounds on the form's value, wherever it is defined."""
        lower = upper = form.constant
        parts = [(factor, self.bounds(key)) for key, factor in form.linear.items()]
        parts += [(factor, self._atom_interval(atom)) for factor, atom in form.atoms]
        for factor, ends in parts:
            low, high = _product((factor, factor), ends)
            lower, upper = lower + low, upper + high
        return lower, upper

    def _atom_interval(self, atom: Atom) -> Interval:
        if atom.kind == "entropy":
            return -np.exp(-1.0), np.inf
        if atom.kind == "norm":
            return 0.0, np.inf
        ends = [self.interval(arg) for arg in atom.args]
        lower, upper = ends[-1]
        if atom.kind == "product":
            return _product(*ends)
        if atom.kind == "ratio":
            return np.where(lower >= 0, 0.0, -np.inf), np.inf
        if atom.kind == "exp":
            return np.exp(lower), np.exp(upper)
        if atom.kind == "logsumexp":
            return np.max(np.broadcast_arrays(*(low for low, _ in ends)), axis=0), np.inf
        if atom.kind == "log":
            return np.log(np.maximum(lower, 0.0)), np.log(np.maximum(upper, 0.0))
        power = atom.exponent
        if atom.kind == "abs" or power % 2 == 0:
            lower, upper = np.maximum(np.maximum(lower, -upper), 0.0), np.maximum(-lower, upper)
        elif power % 1 != 0:
            lower, upper = np.maximum(lower, 0.0), np.maximum(upper, 0.0)
        elif power < 0 and not np.all(lower >= 0):
            return -np.inf, np.inf
        if power < 0:  # adding 0.0 turns -0.0, whose reciprocal is negative, into 0.0
            lower, upper = upper + 0.0, lower + 0.0
        return np.float_power(lower, power), np.float_power(upper, power)


def _product(left: Interval, right: Interval) -> Interval:
    corners = np.array(np.broadcast_arrays(*(np.multiply(a, b) for a in left for b in right)))
    corners[np.isnan(corners)] = 0.0  # zero times an infinite end
    return corners.min(axis=0), corners.max(axis=0)
