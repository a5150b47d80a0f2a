"""Expressions as sums of atoms with NumPy coefficients, and the identities that expose convexity.

A coefficient is a number, or an array with an entry for each sample.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats

Coefficient: TypeAlias = Any
Kind: TypeAlias = Literal[
    "exp", "log", "abs", "power", "product",  # as models write them
    "logsumexp", "entropy", "norm", "ratio",  # as `simplified` finds them
]  # fmt: skip

LARGEST_MATRIX = 5e7  # entries of a quadratic form, over all samples
LARGEST_ORDER = 3000
ROUNDING = 1e-13


class Atom(NamedTuple):
    """A norm's argument is its sum of squares; a ratio's, that sum and the denominator."""

    kind: Kind
    args: tuple[Form, ...]
    exponent: float = 1.0

    @property
    def quadratic(self) -> bool:
        square = self.kind == "power" and self.exponent == 2
        return (square or self.kind == "product") and not any(arg.atoms for arg in self.args)


Term: TypeAlias = tuple[Coefficient, Atom]


@dataclass
class Form:
    """constant + linear + atoms. `linear` has an integer key for each variable."""

    constant: Coefficient = 0.0
    linear: dict[int, Coefficient] = field(default_factory=dict)
    atoms: list[Term] = field(default_factory=list)

    def add(self, other: Form, factor: Coefficient = 1.0) -> Form:
        """Add factor x other in place."""
        self.constant = self.constant + factor * other.constant
        unchanged = not isinstance(factor, np.ndarray) and factor == 1  # spares a copy of the data
        for key, coefficient in other.linear.items():
            scaled = coefficient if unchanged else factor * coefficient
            self.linear[key] = self.linear[key] + scaled if key in self.linear else scaled
        self.atoms += [(factor * coefficient, atom) for coefficient, atom in other.atoms]
        return self

    def times(self, factor: Coefficient) -> Form:
        return Form().add(self, factor)

    def pattern(self) -> Hashable:
        """Equal for forms that differ only in their affine parts and coefficients."""
        return tuple(
            (atom.kind, atom.exponent, *(arg.pattern() for arg in atom.args))
            for _, atom in self.atoms
        )


def single(kind: Kind, *args: Form, exponent: float = 1.0, factor: Coefficient = 1.0) -> Form:
    return Form(atoms=[(factor, Atom(kind, args, exponent))])


def stacked(forms: Sequence[Form]) -> Form:
    """Forms of one pattern, each for one sample, as one form over all those samples."""
    keys = dict.fromkeys(key for form in forms for key in form.linear)
    linear = {key: _column([form.linear.get(key, 0.0) for form in forms]) for key in keys}
    atoms = []
    for terms in zip(*(form.atoms for form in forms), strict=True):
        args = tuple(map(stacked, zip(*(atom.args for _, atom in terms), strict=True)))
        factors = _column([factor for factor, _ in terms])
        atoms.append((factors, terms[0][1]._replace(args=args)))
    return Form(_column([form.constant for form in forms]), linear, atoms)


def _column(values: list[Coefficient]) -> Coefficient:
    column = np.array(values, dtype=float).reshape(len(values))
    return float(column[0]) if (column == column[0]).all() else column


def quadratic_matrix(terms: list[Term], affine: Form) -> tuple[list[int], Floats] | None:
    """The variables x, and symmetric M with (x, 1)' M (x, 1) = quadratic terms + affine.

    Samples run along M's last axis. None if M would be too large.
    """
    products = [(factor, atom.args[0], atom.args[-1]) for factor, atom in terms]
    products.append((1.0, affine, Form(1.0)))
    sides = [side for _, *pair in products for side in pair]
    keys = sorted({key for side in sides for key in side.linear})
    numbers = [factor for factor, _, _ in products]
    numbers += [number for side in sides for number in (side.constant, *side.linear.values())]
    samples = max((len(number) for number in numbers if isinstance(number, np.ndarray)), default=1)
    order = len(keys) + 1
    if order > LARGEST_ORDER or order**2 * samples > LARGEST_MATRIX:
        return None
    place = {key: position for position, key in enumerate(keys)}
    matrix = np.zeros((order, order, samples))
    for factor, left, right in products:
        rows, columns = _entries(left, place), _entries(right, place)
        if len(rows) * len(columns) == 1:
            matrix[rows[0][0], columns[0][0]] += factor * rows[0][1] * columns[0][1]
        elif rows and columns:
            block = factor * _dense(rows)[:, None] * _dense(columns)[None]
            matrix[np.ix_([i for i, _ in rows], [j for j, _ in columns])] += block
    return keys, (matrix + matrix.transpose(1, 0, 2)) / 2


def _entries(form: Form, place: dict[int, int]) -> list[tuple[int, Coefficient]]:
    entries = [(place[key], coefficient) for key, coefficient in form.linear.items()]
    if not is_zero(form.constant):
        entries.append((len(place), form.constant))
    return entries


def _dense(entries: list[tuple[int, Coefficient]]) -> Floats:
    return rows_of([coefficient for _, coefficient in entries])


def rows_of(coefficients: list[Coefficient]) -> Floats:
    """Coefficients x samples; one column if none of them varies by sample."""
    samples = max((len(c) for c in coefficients if isinstance(c, np.ndarray)), default=1)
    rows = np.empty((len(coefficients), samples))
    for position, coefficient in enumerate(coefficients):
        rows[position] = coefficient
    return rows


def semidefinite(matrix: Floats) -> bool:
    """Whether the matrix is positive semidefinite in every sample, up to rounding."""
    if not np.isfinite(matrix).all():
        return False
    stack = matrix.transpose(2, 0, 1)
    diagonal = np.einsum("nii->ni", stack)
    # A unit diagonal makes the test independent of each variable's units.
    scale = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    smallest = np.linalg.eigvalsh(stack / scale[:, :, None] / scale[:, None, :])[:, 0]
    unscaled_are_empty = ((diagonal > 0) | ~stack.any(axis=2)).all()
    return bool(unscaled_are_empty and smallest.min() >= -ROUNDING * len(matrix))


def is_zero(coefficient: Coefficient) -> bool:
    return not coefficient.any() if isinstance(coefficient, np.ndarray) else coefficient == 0


def is_sum_of_squares(form: Form) -> bool:
    """Whether the form is a sum of squares of affine functions, in every sample."""
    if not all(atom.quadratic for _, atom in form.atoms):
        return False
    plain = all(atom.kind == "power" and np.all(factor >= 0) for factor, atom in form.atoms)
    if plain and not form.linear and np.all(form.constant >= 0):
        return True
    found = quadratic_matrix(form.atoms, Form(form.constant, form.linear))
    return found is not None and semidefinite(found[1])


def simplified(form: Form) -> Form:
    """The same function, with the atoms that composition rules alone would miss."""
    result = Form(form.constant, dict(form.linear))
    for factor, atom in form.atoms:
        args = tuple(simplified(arg) if arg.atoms else arg for arg in atom.args)
        better = None
        if atom.kind == "log":
            better = _logarithm(args[0])
        elif atom.kind == "product":
            better = _product(*args) or _product(*reversed(args))
        elif atom.kind == "power" and atom.exponent == 0.5 and is_sum_of_squares(args[0]):
            better = single("norm", args[0])
        if better is None:
            result.atoms.append((factor, atom._replace(args=args)))
        else:
            result.add(better, factor)
    return result


def _logarithm(form: Form) -> Form | None:
    """Logarithms of sums of exponentials, and of the logistic function and its complement."""
    if exponents := _exponents(form):
        return exponents[0] if len(exponents) == 1 else single("logsumexp", *exponents)
    if form.linear or len(form.atoms) != 1:
        return None
    factor, atom = form.atoms[0]
    if atom.kind == "power" and atom.exponent == -1:  # a + b / v = (a v + b) / v
        below = atom.args[0]
        above = Form(factor).add(below, form.constant)
    elif atom.kind == "product" and (reciprocal := _reciprocal(atom.args[1])):
        below = reciprocal[1]
        above = atom.args[0].times(factor * reciprocal[0]).add(below, form.constant)
    else:
        return None
    if not (_exponents(above) and _exponents(below)):
        return None
    return simplified(single("log", above).add(single("log", below), -1.0))


def _exponents(form: Form) -> list[Form]:
    """The u with form = sum of exp(u); empty unless it is such a sum, with positive factors."""
    if form.linear or any(atom.kind != "exp" for _, atom in form.atoms):
        return []
    terms = [(form.constant, Form())] + [(factor, atom.args[0]) for factor, atom in form.atoms]
    terms = [(factor, exponent) for factor, exponent in terms if not is_zero(factor)]
    if not all(np.all(factor > 0) for factor, _ in terms):
        return []
    return [Form(np.log(factor)).add(exponent) for factor, exponent in terms]


def _reciprocal(form: Form) -> tuple[Coefficient, Form] | None:
    if form.linear or len(form.atoms) != 1 or not is_zero(form.constant):
        return None
    factor, atom = form.atoms[0]
    return (factor, atom.args[0]) if atom.kind == "power" and atom.exponent == -1 else None


def _product(left: Form, right: Form) -> Form | None:
    if left.atoms:
        if (reciprocal := _reciprocal(right)) is not None:
            for sign in (1.0, -1.0):
                if is_sum_of_squares(above := left.times(sign)):
                    return single("ratio", above, reciprocal[1], factor=sign * reciprocal[0])
        return None
    if not right.atoms:
        multiple = _multiple(right, left)
        return None if multiple is None else single("power", left, exponent=2, factor=multiple)
    result = left.times(right.constant)
    if right.linear:
        result.add(simplified(single("product", left, Form(linear=right.linear))))
    for factor, atom in right.atoms:  # u log(k u) = entropy(k u) / k
        multiple = _multiple(atom.args[0], left) if atom.kind == "log" else None
        if multiple is None or not np.all(multiple != 0):
            return None
        result.add(single("entropy", atom.args[0]), factor / multiple)
    return result


def _multiple(form: Form, base: Form) -> Coefficient | None:
    """The k with form = k x base, both affine, if there is one in every sample."""
    if form.atoms or form.linear.keys() != base.linear.keys():
        return None
    matching = [base.linear[key] for key in form.linear]
    both = rows_of([*form.linear.values(), form.constant, *matching, base.constant])
    given, unit = np.split(both, 2)
    length = (unit * unit).sum(axis=0)
    multiple = (given * unit).sum(axis=0) / np.where(length > 0, length, 1.0)
    if not np.allclose(given, multiple * unit, rtol=ROUNDING, atol=0.0):
        return None
    return multiple if len(multiple) > 1 else float(multiple[0])
