"""The largest value of a linear function of the moves, written by duality.

    max {g v : |v| <= 1} = the dual norm of g,    max {g v : A v <= b} = min {b p : p A = g, p >= 0}

See Bertsimas and Sim (2004) for a budget, and Ben-Tal and Nemirovski (2001) for a cone's polygon.
A norm that depends on the decision alone gets one first-stage variable, which all samples share.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from pyomo_dro.arrays import Floats, compact
from pyomo_dro.expressions.curvature import Prover
from pyomo_dro.expressions.forms import (
    Coefficient,
    Form,
    Relation,
    Symbol,
    is_array,
    maximum,
    squared_over,
    squeezed,
    table_of,
    total,
)
from pyomo_dro.sets.ball import FLOOR
from pyomo_dro.sets.perturbation_regions import FacetRegion, NormRegion, Region
from pyomo_dro.transforms.perturbation.writing import TemplateRows

FINE, COARSE = 16, 7  # halvings of a right angle: relative errors of 3e-10 and 8e-5


class DualWriter:
    """Writes a dual's variables and rows: for each sample, or if `shared`, once for all."""

    def __init__(self, output: TemplateRows, halvings: int | None, shared: bool = False) -> None:
        self.output, self.halvings, self.shared = output, halvings, shared

    def variable(self, name: str) -> Form:
        return Form.of(Symbol(name, lower=0.0, shared=self.shared))

    def require(self, form: Form, equal: bool = False) -> None:
        owner = self.output.first_stage if self.shared else self.output
        owner.add(Relation("a dual norm", form, equal))

    def above(self, *forms: Form) -> Form:
        """A new variable, at least 0 and at least each form."""
        top = self.variable("norm")
        for form in forms:
            self.require(form - top)
        return top

    def magnitude(self, form: Form) -> Form:
        sign = Prover().sign(form)
        return self.above(form, -form) if sign is None else form.scaled(float(sign))

    def length(self, forms: Sequence[Form]) -> Form:
        """At least the Euclidean norm: a cone, or with `halvings`, a polyhedron just inside it."""
        fixed = np.sqrt(sum(form.constant**2 for form in forms if form.is_constant))
        forms = [form for form in forms if not form.is_constant]
        forms += [Form.of(squeezed(fixed))] if np.any(fixed) else []
        if self.halvings is None and len(forms) > 1:
            # Ipopt fails on a root of squares at the cone's tip, but not on this form of it.
            length = Form.of(Symbol("norm", lower=FLOOR, shared=self.shared))
            self.require(total(squared_over(self._entry(f), length) for f in forms) - length)
            return length
        sides = [self.magnitude(form) for form in forms]
        while len(sides) > 1:
            sides = [*sides[2:], self._hypotenuse(*sides[:2])]
        return total(sides)

    def norm(self, forms: Sequence[Form], order: float) -> Form:
        """At least the 1-norm, the 2-norm or the largest magnitude."""
        if order == 2:
            return self.length(forms)
        if order == 1:
            return total(map(self.magnitude, forms))
        return self.above(*forms, *(-form for form in forms))

    def _entry(self, form: Form) -> Form:
        """A sum that cancels at the cone's tip has too few digits left there for Ipopt."""
        if len(form.terms) == 1:
            return form
        entry = Form.of(Symbol("entry", shared=self.shared))
        self.require(form - entry, equal=True)
        return entry

    def _hypotenuse(self, along: Form, across: Form) -> Form:
        """Ben-Tal and Nemirovski's polygon: turn towards one axis, reflect, and halve the angle."""
        self.output.first_stage.has_polygons = True
        angle = math.pi / 2
        for _ in range((self.halvings or FINE) - 1):
            angle /= 2
            cos, sin = math.cos(angle), math.sin(angle)
            turned = across.scaled(cos) - along.scaled(sin)
            along = self.above(along.scaled(cos) + across.scaled(sin))
            across = self.above(turned, -turned)
        return along + across.scaled(math.tan(angle / 2))

    def largest(self, slopes: Mapping[int, Form], region: Region) -> Form:
        """At least the maximum over the region of the sum of slope times move; equal at best."""
        if len(region.factors) > 1:
            return total(self.largest(slopes, factor) for factor in region.factors)
        forms = [slopes.get(column, Form()) for column in region.columns]
        if region.is_box:
            ends = zip(forms, region.lower.T, region.upper.T, strict=True)
            return total(self._over_interval(f, squeezed(a), squeezed(b)) for f, a, b in ends)
        if all(form.is_constant for form in forms):
            table = table_of([form.constant for form in forms])
            return Form.of(squeezed((table * region.argmax(table)).sum(axis=1)))
        lead = next(form for form in forms if not form.is_constant)
        ratios = [form.ratio_to(lead) if form.terms else 0.0 for form in forms]
        if not any(ratio is None for ratio in ratios):
            # The moves matter in one direction only, along which they span an interval.
            table = table_of(ratios)
            low, high = ((table * region.argmax(side * table)).sum(axis=1) for side in (-1, 1))
            return self._over_interval(lead, squeezed(low), squeezed(high))
        key: Hashable | None
        if isinstance(region, FacetRegion):
            normals, limits = region.facets
            key = (normals.tobytes(), limits.tobytes()) if len(limits) == 1 else None
            return self._once(forms, key, lambda duals, g: duals._over_facets(g, normals, limits))
        assert isinstance(region, NormRegion)
        forms = [f.scaled(squeezed(s)) for f, s in zip(forms, region.scale.T, strict=True)]
        down, up = (_binding(caps, region.scale) for caps in region.caps)
        key = (region.norm, down.tobytes(), up.tobytes()) if len(down) == len(up) == 1 else None
        method = DualWriter._over_budget if region.norm == 1 else DualWriter._over_ball
        symmetric = np.array_equal(down, up)
        return self._once(forms, key, lambda duals, g: method(duals, g, down, up), symmetric)

    def shared_excess(self, form: Form) -> Form | None:
        """max(0, form) as one first-stage variable, if it is the same in all the samples."""
        if _common_factor([form]) is None:
            return None
        return self._once([form], "excess", lambda duals, g: duals.above(g[0]))

    def _over_interval(self, slope: Form, lower: Coefficient, upper: Coefficient) -> Form:
        if slope.is_constant and np.isfinite(upper - lower).all():
            return Form.of(np.maximum(slope.constant * lower, slope.constant * upper))
        sign = Prover().sign(slope)
        ends = [(side, end) for side, end in ((-1, lower), (1, upper)) if sign in (None, side)]
        options = []
        for side, end in ends:
            unbounded = np.isinf(end)
            if unbounded.any():
                self.require(slope.scaled(squeezed(side * unbounded)))
            options.append(slope.scaled(squeezed(np.where(unbounded, 0.0, end))))
        if len(options) == 2 and np.isfinite(upper - lower).all() and _common_factor([slope]):
            size = self._once([slope], "abs", lambda duals, g: duals.magnitude(g[0]), True)
            middle, half = squeezed((upper + lower) / 2), squeezed((upper - lower) / 2)
            return slope.scaled(middle) + size.scaled(half)
        return maximum(options or [Form()])

    def _once(
        self,
        slopes: list[Form],
        key: Hashable | None,
        write: Callable[[DualWriter, list[Form]], Form],
        symmetric: bool = False,
    ) -> Form:
        """Write in the first stage if `key` names a region that is the same for all samples."""
        common = None if key is None else _common_factor(slopes)
        if common is None:
            return write(self, slopes)
        factor, units = common
        known, parts = self.output.first_stage.norms, []
        sides = {1.0: np.abs(factor)}
        if not symmetric:
            sides = {sign: np.maximum(sign * factor, 0) for sign in (1.0, -1.0)}
        for sign, weight in sides.items():
            if np.any(weight):
                forms = [unit.scaled(sign) for unit in units]
                name = (key, *(form.signature() for form in forms))
                if name not in known:
                    known[name] = write(
                        DualWriter(self.output, self.halvings and FINE, True), forms
                    )
                parts.append(known[name].scaled(squeezed(weight)))
        return total(parts)

    def _over_budget(self, slopes: list[Form], down: Floats, up: Floats) -> Form:
        """The budget's price, plus what each column gains beyond it by going to its cap."""
        price = self.variable("price")
        parts = [price]
        for k, slope in enumerate(slopes):
            gains = []
            for side, caps in _sides(slope, down[:, k], up[:, k]):
                excess = slope.scaled(side) - price
                if np.all(caps == 1):
                    self.require(excess)
                else:
                    gains.append(excess.scaled(caps))
            parts += [self.above(*gains)] if gains else []
        return total(parts)

    def _over_ball(self, slopes: list[Form], down: Floats, up: Floats) -> Form:
        parts, rest = [], []
        for k, slope in enumerate(slopes):
            for side, caps in _sides(slope, down[:, k], up[:, k]):
                if np.any(caps < 1):
                    price = self.variable("price")
                    parts.append(price.scaled(caps))
                    slope = slope - price.scaled(side)
            rest.append(slope)
        return total([*parts, self.length(rest)])

    def _over_facets(self, slopes: list[Form], normals: Floats, limits: Floats) -> Form:
        prices = [self.variable("price") for _ in normals]
        for slope, entries in zip(slopes, normals.T.tolist(), strict=True):
            gap = slope - total(p.scaled(a) for p, a in zip(prices, entries, strict=True))
            self.require(gap, equal=True)
        return total(p.scaled(squeezed(b)) for p, b in zip(prices, limits.T, strict=True))


def _binding(caps: Floats, scale: Floats) -> Floats:
    """The caps, with those that cannot bind set to 1, and with rounding made uniform."""
    widest = caps.max(axis=0)
    caps = np.where((scale == 0) | (caps > widest * (1 - 1e-14)), widest, caps)
    return compact(np.where((caps > 1 - 1e-14) | (scale == 0).all(axis=0), 1.0, caps))


def _sides(slope: Form, down: Floats, up: Floats) -> list[tuple[float, Coefficient]]:
    """The directions in which a move may gain, each with its caps."""
    sign = Prover().sign(slope)
    sides = ((-1.0, down), (1.0, up))
    return [(side, squeezed(caps)) for side, caps in sides if sign in (None, side)]


def _common_factor(forms: list[Form]) -> tuple[Coefficient, list[Form]] | None:
    """c, and first-stage forms that are the same in all samples, with forms = c times those."""
    factors = [factor for form in forms for factor, _ in form.terms if factor is not None]
    if not all(isinstance(factor, Symbol) and factor.shared for factor in factors):
        return None
    values = [value for form in forms for value in form.terms.values()]
    if not values:
        return None
    # The largest coefficient leads, so that the shared variable is in the decision's own units.
    factor = max(values, key=lambda value: np.abs(value).max())
    if not any(map(is_array, values)):
        return factor, [Form({k: v / factor for k, v in form.terms.items()}) for form in forms]
    table = table_of([factor, *values])
    lead = table[np.abs(table[:, 0]).argmax()]
    if not lead[0] or not np.allclose(table, np.outer(table[:, 0], lead / lead[0]), 1e-13, 0):
        return None
    ratios = iter((lead[1:] / lead[0]).tolist())
    return factor, [Form({key: next(ratios) for key in form.terms}) for form in forms]
