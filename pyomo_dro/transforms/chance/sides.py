"""Chance constraints as inequalities `excess <= 0`, and those as arrays over the samples."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from pyomo.core import quicksum

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.errors import DataError, UnsupportedError
from pyomo_dro.expressions.forms import table_of
from pyomo_dro.expressions.linear import read_rows
from pyomo_dro.expressions.relations import excesses_of
from pyomo_dro.expressions.walker import evaluate, leaves_in
from pyomo_dro.quantiles import ROUNDING
from pyomo_dro.ranges import row_sums
from pyomo_dro.scenarios.first_stage_bounds import columns_of_decisions, decision_by_id
from pyomo_dro.scenarios.problem import Expression, Problem, Row, Template, columns_of

SideKey: TypeAlias = tuple[str, int]  # the entry's name, and which of its inequalities

TOLERANCE = 1e-6  # a row holds if it is off by no more than this, relative to its terms


class SideArrays:
    """The linear terms of a template's expressions. Columns list the decisions, then its recourse.

    `coefs` has a row for each member, or one for all. `constants` has one for each member.
    """

    def __init__(self, column_of: dict[int, int], template: Template, exprs: list[Expression]):
        self.column_of, self.template, self.exprs = column_of, template, exprs
        with np.errstate(all="ignore"):
            read = read_rows([], exprs, columns_of(template))
        self.first_count = 1 + max(column_of.values(), default=-1)
        own = {id(v): self.first_count + k for k, v in enumerate(template.variables)}
        columns = np.array([own.get(id(v), column_of.get(id(v))) for v in read.variables], int)
        self.width = self.first_count + len(own)
        places, place = np.unique(read.row_of_term * self.width + columns, return_inverse=True)
        self.row, self.col = np.divmod(places, max(self.width, 1))
        terms = table_of(read.coefs)
        self.coefs = row_sums(terms, place, len(places))
        self.constants = np.zeros((len(template.members), 1)) + table_of(read.constants)
        self.nonlinear = read.nonlinear

    def terms_of(self, side: int) -> slice:
        return slice(*np.searchsorted(self.row, [side, side + 1]))

    def slopes(self, moving: Bools, name: str) -> tuple[Floats, Floats]:
        """Of `coefs` and `constants` in each column of data: data columns x members x entries."""
        data, count = self.template.data, len(self.row)

        def numbers(moves: Floats) -> Floats:
            moved = replace(self.template, data=data + moves)
            arrays = SideArrays(self.column_of, moved, self.exprs)
            return np.hstack([np.broadcast_to(arrays.coefs, (len(data), count)), arrays.constants])

        steps = np.where(moving, np.maximum(np.abs(data).max(axis=0), 1.0), 0.0)
        base = numbers(0 * steps)
        slopes = np.zeros((len(steps), *base.shape))
        for k in np.flatnonzero(moving):
            slopes[k] = (numbers(steps * (np.arange(len(steps)) == k)) - base) / steps[k]
        trial = steps * np.linspace(0.3, 0.7, len(steps))
        expected = base + np.tensordot(trial, slopes, 1)
        params = {id(c.param) for c, m in zip(self.template.columns, moving, strict=True) if m}
        parts = [part for terms in self.nonlinear.values() for part in terms]
        if (
            not np.allclose(numbers(trial), expected, 1e-8, 1e-8 * np.abs(base).max(initial=0))
            or not params.isdisjoint(map(id, leaves_in(expr for _, expr in parts)))
            or any(np.ndim(coef) for coef, _ in parts)
        ):
            raise UnsupportedError(
                f"Under a perturbation, the chance constraint '{name}' needs rows that are linear "
                "in the data that moves. Leave that data out with params=[...]."
            )
        return slopes[..., :count], slopes[..., count:]


class Separable(NamedTuple):
    """A side `body(x) + constants[sample] <= 0`, whose body is the same in every sample."""

    body: Expression
    constants: Floats  # minus infinity where a sample has no such row


@dataclass
class ChanceSides:
    """One chance constraint. The lists have an item for each template."""

    problem: Problem
    name: str
    rows: list[list[Row]]
    sides: list[dict[SideKey, Expression]]

    @cached_property
    def arrays(self) -> list[SideArrays]:
        column_of, pairs = columns_of_decisions(self.problem), self.by_template()
        found = [SideArrays(column_of, template, [*own.values()]) for template, own in pairs]
        if not all(np.isfinite(a.coefs).all() and (a.constants < np.inf).all() for a in found):
            raise DataError(
                f"'{self.name}' holds a missing or infinite number. Correct the data behind it."
            )
        return found

    def by_template(self) -> Iterator[tuple[Template, dict[SideKey, Expression]]]:
        return zip(self.problem.templates, self.sides, strict=True)

    @cached_property
    def places(self) -> dict[SideKey, list[tuple[SideArrays, int]]]:
        """Where each side is in the templates' arrays."""
        found = defaultdict(list)
        for arrays, own in zip(self.arrays, self.sides, strict=True):
            for side, key in enumerate(own):
                found[key].append((arrays, side))
        return found

    @cached_property
    def has_recourse(self) -> bool:
        return any((arrays.col >= arrays.first_count).any() for arrays in self.arrays)

    def constants(self, key: SideKey) -> Floats:
        found = np.full(self.problem.size, -np.inf)
        for arrays, side in self.places[key]:
            found[arrays.template.members] = arrays.constants[:, side]
        return found

    def spread(self, key: SideKey, among: Ints | slice = slice(None)) -> float:
        """The standard deviation of a side's constant: the unit in which sides are compared."""
        constants = self.constants(key)[among]
        constants = constants[np.isfinite(constants)]
        return float(constants.std()) if len(constants) and np.ptp(constants) else 0.0

    @cached_property
    def separable(self) -> dict[SideKey, Separable]:
        found = {}
        for key, places in self.places.items():
            shapes = {_shape(*place) for place in places}
            if len(shapes) == 1 and None not in shapes:
                arrays, side = places[0]
                terms = arrays.terms_of(side)
                pairs = zip(arrays.coefs[0, terms].tolist(), arrays.col[terms], strict=True)
                body = quicksum(coef * self.problem.decisions[k] for coef, k in pairs if coef)
                body += sum(coef * expr for coef, expr in arrays.nonlinear.get(side, ()))
                found[key] = Separable(body, self.constants(key))
        return found

    @property
    def is_separable(self) -> bool:
        return len(self.separable) == len(self.places)

    def holds_at(self, x: Floats) -> Bools:
        """For each sample, whether the decision meets all the sides. They hold no recourse."""
        found = np.ones(self.problem.size, bool)
        for arrays in self.arrays:
            terms = arrays.coefs * x[arrays.col]
            count = len(arrays.exprs)
            excess = row_sums(terms, arrays.row, count) + arrays.constants
            size = np.zeros(excess.shape) + row_sums(np.abs(terms), arrays.row, count)
            for side in arrays.nonlinear:
                point = decision_by_id(self.problem, x)
                whole = evaluate(arrays.exprs[side], point | columns_of(arrays.template))
                size[:, side] += np.abs(whole - excess[:, side])
                excess[:, side] = whole
            found[arrays.template.members] = (excess <= TOLERANCE * size + ROUNDING).all(axis=1)
        return found


def _shape(arrays: SideArrays, side: int) -> tuple[object, ...] | None:
    """What identifies a side's body; None if that holds recourse or data."""
    terms = arrays.terms_of(side)
    columns, coefs = arrays.col[terms], arrays.coefs[:, terms]
    parts = arrays.nonlinear.get(side, [])
    leaves = {id(leaf) for leaf in leaves_in(expr for _, expr in parts)}
    if (
        (columns >= arrays.first_count).any()
        or (coefs != coefs[0]).any()
        or any(np.ndim(coef) for coef, _ in parts)
        or not leaves.isdisjoint(id(column.param) for column in arrays.template.columns)
    ):
        return None
    return tuple(columns), tuple(coefs[0]), tuple((coef, str(expr)) for coef, expr in parts)


class ChanceRows:
    """A problem's rows, split into those that always hold and those of each chance constraint."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        by_id = {key: (c, e) for c, x in enumerate(problem.chances) for key, e in x.entries.items()}
        # A builder's rows are written anew, under their entries' names, when their data moves.
        by_name = {entry: (c, entry) for c, entry in by_id.values()}
        self.chances = [ChanceSides(problem, chance.name, [], []) for chance in problem.chances]
        self.hard: list[list[Row]] = []
        for template in problem.templates:
            self.hard.append([])
            for chance in self.chances:
                chance.rows.append([])
                chance.sides.append({})
            seen: Counter[str] = Counter()
            for row in template.rows:
                found = by_name.get(row.name) if isinstance(row, Row) else by_id.get(id(row))
                if found is None:
                    self.hard[-1].append(row)
                    continue
                chance, entry = self.chances[found[0]], found[1]
                chance.rows[-1].append(row)
                for excess in excesses_of(row):
                    chance.sides[-1][entry, seen[entry]] = excess
                    seen[entry] += 1

    def enforcing(self, kept: Bools) -> Problem:
        """The plain problem in which chance constraint c binds sample s only if `kept[c, s]`."""
        templates = []
        for t, template in enumerate(self.problem.templates):
            patterns, pattern = _patterns(kept[:, template.members])
            for k, own in enumerate(patterns):
                rows = [row for c in np.flatnonzero(own) for row in self.chances[c].rows[t]]
                chosen = pattern == k
                members, data = template.members[chosen], template.data[chosen]
                templates.append(
                    replace(template, members=members, data=data, rows=self.hard[t] + rows)
                )
        return replace(self.problem, templates=templates, chances=())


def _patterns(kept: Bools) -> tuple[Bools, Ints]:
    if (kept == kept[:, :1]).all():
        return kept[:, :1].T, np.zeros(kept.shape[1], int)
    patterns, pattern = np.unique(kept.T, axis=0, return_inverse=True)
    return patterns, pattern.ravel()
