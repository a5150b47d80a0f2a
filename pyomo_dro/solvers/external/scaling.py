"""Units for a copy's variables, rows and objective. Solvers' tolerances are absolute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from pyomo.core.expr import numeric_expr as nodes
from pyomo.repn import generate_standard_repn

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.interfaces import gap_scale
from pyomo_dro.expressions.linear import read_rows
from pyomo_dro.expressions.walker import evaluate, is_constant
from pyomo_dro.scenarios.problem import Expression, Variable

TARGET = 100.0  # the size that objectives and their coefficients are scaled to
MODERATE = (1e-2, 1e5)  # sizes that suit a feasibility tolerance of 1e-6 as they are
UNSEEN_STEP = 3e-8  # Ipopt relaxes each bound by up to 1e-8
BIG_M = 1e5  # GLPK takes 1e-5 for a whole number


class ObjectiveScale(NamedTuple):
    """The objective near one point."""

    offset: float  # its constant, unless the rest cancels that
    size: float  # of what is left
    slope: float  # how much it changes when every variable moves by about 1
    noise: float = 0.0  # a value below this is zero, as far as a solver can tell

    @classmethod
    def at(
        cls, losses: Floats, weights: Floats, constant: float, change: Callable[[float], float]
    ) -> ObjectiveScale:
        """`change` tells how much the losses change, on average, after a step of some length."""
        value, slope = float(weights @ losses), change(0.5)
        if not slope < 1e3 * np.abs(losses).mean():  # perhaps it grows faster than a square
            slope = min(slope, 1e6 * change(5e-4))
        slope = slope if slope < math.inf else 1.0
        if not math.isfinite(value):
            return cls(constant, slope, slope)
        offset = constant if abs(value - constant) < abs(value) else 0.0
        size = gap_scale(value - offset, losses - offset, weights)
        if size > 1e-6 * slope:
            return cls(offset, size, slope)
        noise = max(np.nan_to_num(change(UNSEEN_STEP), posinf=0.0), 1e-14 * slope)
        noise = min(noise, UNSEEN_STEP * slope)  # a root is far steeper at zero than near by
        return cls(offset, size if size > noise else slope, slope, noise)

    def unit(self, largest: float) -> float:
        """What to divide it by, so that neither it nor its slopes are small."""
        unit = max(min(self.size, self.slope), 1e-9 * self.slope) / TARGET
        return max(unit, self.size / largest)


class RowTerms(NamedTuple):
    """lower <= coefficients @ variables + any nonlinear terms <= upper."""

    variables: Sequence[Variable]
    coefficients: Sequence[float]
    lower: float
    upper: float
    is_linear: bool

    @classmethod
    def of(cls, row: Any) -> RowTerms:
        return cls.between(*row.to_bounded_expression(evaluate_bounds=True))

    @classmethod
    def of_each(cls, rows: list[Any]) -> list[RowTerms]:
        """The linear ones are read together, which is several times as fast."""
        read = read_rows(rows)
        edges = np.searchsorted(read.row_of_term, np.arange(len(rows) + 1)).tolist()
        found = []
        for k, (start, end) in enumerate(pairwise(edges)):
            variables, coefs = read.variables[start:end], read.coefs[start:end]
            constant = read.constants[k]
            is_plain = all(coefs) and len(set(map(id, variables))) == len(variables)
            if k in read.nonlinear or not (is_plain and math.isfinite(sum(coefs, constant))):
                found.append(cls.of(rows[k]))
            else:
                lower, upper = read.lowers[k] - constant, read.uppers[k] - constant
                found.append(cls(variables, coefs, lower, upper, True))
        return found

    @classmethod
    def between(cls, lower: float | None, body: Expression, upper: float | None) -> RowTerms:
        try:
            form = generate_standard_repn(body, quadratic=False)
        except (ArithmeticError, ValueError):  # undefined where a variable is fixed
            return cls((), (), -math.inf, math.inf, False)
        lower = -math.inf if lower is None else lower - form.constant
        upper = math.inf if upper is None else upper - form.constant
        return cls(form.linear_vars, form.linear_coefs, lower, upper, form.is_linear())

    @property
    def size(self) -> float:
        """Of its largest limit or linear coefficient."""
        numbers = (self.lower, self.upper, *self.coefficients)
        return max((abs(number) for number in numbers if math.isfinite(number)), default=0.0)

    def has_big_m(self, length: float) -> bool:
        """Whether an integer's usual tolerance lets a continuous variable move by much."""
        sizes: tuple[list[float], list[float]] = ([], [])
        for variable, coefficient in zip(self.variables, self.coefficients, strict=True):
            sizes[variable.is_continuous()].append(abs(coefficient))
        return max(sizes[False], default=0.0) > BIG_M * length * min(sizes[True], default=1.0)


def typical_length(rows: list[RowTerms]) -> float:
    """The size of the continuous variables, if nearly all rows agree that it is far from 1.

    A row with an integer may have a big M in its limit, so such rows alone decide nothing.
    """
    lengths, has_plain_row = [], False
    for row in (row for row in rows if row.is_linear):
        pairs = zip(row.variables, row.coefficients, strict=True)
        sizes = [abs(a) for variable, a in pairs if a and variable.is_continuous()]
        for side in {abs(row.lower), abs(row.upper)} - {0.0, math.inf} if sizes else ():
            # A limit such as 1e-6 or 1e9 stands for "positive" or "none", and measures nothing.
            if row.lower == row.upper or side == 1 or math.log10(side) % 1:
                lengths.append(_nearest_to_one([side / size for size in sizes]))
                has_plain_row |= len(sizes) == len(row.variables)
    return rounded_unit(np.quantile(lengths, [0.1, 0.9]).tolist() if has_plain_row else [])


def finest_lengths(rows: list[RowTerms]) -> dict[int, float]:
    """For each variable in a row, by id, the least change in it that spans a moderate limit.

    In a far larger unit, a solver's tolerance would hide a breach of that row.
    """
    finest: dict[int, float] = {}
    for row in rows:
        sides = [abs(side) for side in (row.lower, row.upper) if row.is_linear]
        limit = min((s for s in sides if MODERATE[0] <= s <= MODERATE[1]), default=math.inf)
        for variable, a in zip(row.variables, row.coefficients, strict=True):
            length = limit / abs(a) if a else math.inf
            finest[id(variable)] = min(length, finest.get(id(variable), math.inf))
    return finest


def rounded_unit(sizes: list[float]) -> float:
    """1, unless all the sizes are far to one side of it. A power of two loses no digit."""
    size = _nearest_to_one(sizes)
    return 1.0 if MODERATE[0] <= size <= MODERATE[1] else 2.0 ** math.floor(math.log2(size))


def _nearest_to_one(sizes: list[float]) -> float:
    return min(max(1.0, min(sizes)), max(sizes)) if sizes else 1.0


def constant_in(expr: Expression) -> float:
    """The terms of a sum that hold no free variable."""
    if is_constant(expr) or expr.is_fixed():
        return float(np.nan_to_num(np.real(evaluate(expr, {}))))
    if expr.is_named_expression_type() or isinstance(expr, nodes.SumExpression):
        return sum(map(constant_in, expr.args))
    if isinstance(expr, nodes.NegationExpression):
        return -constant_in(expr.args[0])
    if isinstance(expr, nodes.ProductExpression):
        return constant_in(expr.args[0]) * constant_in(expr.args[1])
    return 0.0
