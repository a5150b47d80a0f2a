"""A stand-alone copy of a problem, in units that suit a solver."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import PowExpression
from pyomo.core.expr.visitor import identify_variables, replace_expressions

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.engine.interfaces import ScenarioValues
from pyomo_dro.expressions.linear import read_rows
from pyomo_dro.expressions.private import set_values
from pyomo_dro.expressions.relations import excesses
from pyomo_dro.expressions.walker import (
    bounds_of,
    degree_of,
    is_constant,
    leaves_in,
    name_of_operation,
    number_of,
    operations_in,
)
from pyomo_dro.scenarios.problem import Expression, Problem, Variable
from pyomo_dro.solvers.external.scaling import (
    MODERATE,
    ObjectiveScale,
    RowTerms,
    constant_in,
    finest_lengths,
    rounded_unit,
    typical_length,
)
from pyomo_dro.solvers.external.values import FEASIBLE, ReadOnce, numbers_of
from pyomo_dro.transforms.write_out import stand_alone

SHORT_STEP = 1e-7  # for a slope by differences
ENDLESS = 1e20  # solvers take a bound this large for none


class Copy:
    """Everything here minimises. A point is the values of `variables`, the decisions first.

    Times `lengths`, they are the values of the user's variables.
    """

    def __init__(self, problem: Problem, small: Bools | None = None) -> None:
        """The variables that are `small` keep their units, however large the data are."""
        written = stand_alone(problem)
        self.problem, self.written, self.model = problem, written, written.block
        for variable in self.model.component_data_objects(pyo.Var):
            if variable.fixed:  # or a solver takes the model for an integer one, and gives no duals
                variable.domain = pyo.Reals

        self.variables: list[Variable] = list(written.decisions)
        owners = [-1] * len(self.variables)
        for template, members in zip(problem.templates, written.recourse, strict=True):
            for scenario, variables in zip(template.members.tolist(), members, strict=True):
                self.variables += variables
                owners += [scenario] * len(variables)
        self.owners = np.array(owners, dtype=int)
        self.free = np.array([not variable.fixed for variable in self.variables], dtype=bool)
        lowers, uppers, integers = bounds_of(self.variables, {})
        self.lower = np.where(self.free, np.array(lowers, dtype=float), -np.inf)
        self.upper = np.where(self.free, np.array(uppers, dtype=float), np.inf)
        self.integer = self.free & np.array(integers, dtype=bool)
        self.move_to(self.tidied(np.nan_to_num(self.point())))
        self._positions = {id(variable): k for k, variable in enumerate(self.variables)}
        self.all_rows = list(self.model.component_data_objects(pyo.Constraint))
        terms = RowTerms.of_each(self.all_rows)
        self._small_rows: dict[Any, float] = {}  # nonlinear, with the size of their data
        self.lengths = self._rescale(terms, small)
        self._small_expectations: dict[int, float] = {}  # the same, by position
        self.term_units = np.ones(len(problem.expectations))
        self._rescale_expectations()
        self.cost = problem.sense * written.cost
        self.outcomes = written.outcomes if problem.sense > 0 else [-o for o in written.outcomes]
        self._outcomes = ReadOnce(self.outcomes, self._positions)
        self._cost = ReadOnce([self.cost], self._positions)
        self.has_big_m = self.integer.any() and any(
            row_terms.has_big_m(length=self.lengths.min(initial=1.0)) for row_terms in terms
        )
        # Scenarios often repeat an equality of the first stage, which Ipopt cannot bear.
        self._equalities = {
            id(row): (row_terms.upper, *map(id, row_terms.variables), *row_terms.coefficients)
            for row, row_terms in zip(self.all_rows, terms, strict=True)
            if row.equality and row_terms.is_linear
        }

        self._recourse = {
            id(self.variables[k]) for k in np.flatnonzero(self.free & (self.owners >= 0))
        }
        own = {id(row) for rows in written.scenario_rows for row in rows}
        shared = [row for row in self.all_rows if id(row) not in own]
        self.first_rows, self.nominal = self._split(shared)
        tied = {id(variable) for row in self.nominal for variable in identify_variables(row.expr)}
        self.tied = np.array([id(variable) in tied for variable in self.variables], dtype=bool)
        # Rows that a fixed decision settles, and rows that the recourse must meet.
        self.checks, self.rows = zip(*map(self._split, written.scenario_rows), strict=True)
        self.has_recourse = np.array(
            [
                bool(rows) or any(map(self.holds_recourse, parts))
                for rows, *parts in zip(self.rows, self.outcomes, *written.terms, strict=True)
            ]
        )
        self.inequalities = 1 + len(self.all_rows) + 2 * len(self.variables)
        curved_outcomes = [self.outcomes[k] for k in self._outcomes.nonlinear]
        self._curved_rows = [
            r for r, t in zip(self.all_rows, terms, strict=True) if not t.is_linear
        ]
        parts = [self.cost, *curved_outcomes, *written.firsts, *(r.body for r in self._curved_rows)]
        self.has_roots = any(map(_is_root, operations_in(chain(parts, *written.terms))))
        self.outcome_degree = degree_of(curved_outcomes) if curved_outcomes else 1
        self.constants = np.nan_to_num(self._outcomes.constants)
        self.constants[self._outcomes.nonlinear] = list(map(constant_in, curved_outcomes))
        self._constant = constant_in(self.cost)
        self.scale = ObjectiveScale(0.0, 1.0, 1.0)  # at the point of the latest `measure`
        self._measured: tuple[Floats, Floats] = (np.empty(0), np.empty(0))  # point, weights
        self.largest_objective = math.inf  # that the solver copes with

    def _rescale(self, terms: list[RowTerms], small: Bools | None) -> Floats:
        """Rewrite the copy if its data are very large or small. Returns the variables' units."""
        lengths, length, written = np.ones(len(self.variables)), typical_length(terms), self.written
        swaps = {}
        if length != 1:
            finest = finest_lengths(terms)
            widest = np.maximum(np.abs(self.lower), np.abs(self.upper))
            if small is not None:
                widest[small] = 1.0
            for k, variable in enumerate(self.variables):
                if id(variable) in finest and not self.integer[k]:
                    largest = min(widest[k], finest[id(variable)])
                    lengths[k] = min(length, rounded_unit([np.clip(largest, 1.0, 1e300)]))
                    swaps[id(variable)] = float(lengths[k]) * variable
                    variable.domain = pyo.Reals
                    variable.bounds = self.lower[k] / lengths[k], self.upper[k] / lengths[k]
            self.lower, self.upper = self.lower / lengths, self.upper / lengths
            self.move_to(self.point() / lengths)
            written.cost = replace_expressions(written.cost, swaps)
            for parts in (written.outcomes, written.firsts, *written.terms):
                parts[:] = [replace_expressions(part, swaps) for part in parts]
        length_of = dict(zip(map(id, self.variables), lengths.tolist(), strict=True))
        for row, row_terms in zip(self.all_rows, terms, strict=True):
            pairs = zip(row_terms.variables, row_terms.coefficients, strict=True)
            unit = rounded_unit([abs(a) * length_of[id(v)] for v, a in pairs if a])
            if swaps or (row_terms.is_linear and unit != 1):
                _rewrite(row, swaps, unit)
                row_terms = row_terms if row_terms.is_linear else RowTerms.of(row)
            if not row_terms.is_linear and 0 < row_terms.size < MODERATE[0]:
                self._small_rows[row] = row_terms.size
        return lengths

    def _rescale_expectations(self) -> None:
        """Divide each linear one by a unit, like a row, and note the small nonlinear ones."""
        for k, item in enumerate(self.problem.expectations):
            first, own = self.written.firsts[k], self.written.terms[k]
            terms = RowTerms.between(None, first + own[0], None)
            if terms.is_linear:
                self._divide_expectation(k, rounded_unit([abs(a) for a in terms.coefficients if a]))
                continue
            if RowTerms.between(item.lower, first + own[0], item.upper).size < MODERATE[0]:
                rows = (RowTerms.between(item.lower, first + term, item.upper) for term in own)
                self._small_expectations[k] = max(row.size for row in rows)

    def _divide_expectation(self, k: int, unit: float) -> None:
        """`problem` then has the limits in that unit."""
        if unit == 1:
            return
        written, expectations = self.written, list(self.problem.expectations)
        written.firsts[k] = written.firsts[k] / unit
        written.terms[k] = [term / unit for term in written.terms[k]]
        item = expectations[k]
        expectations[k] = replace(item, lower=item.lower / unit, upper=item.upper / unit)
        self.problem = replace(self.problem, expectations=expectations)
        self.term_units[k] *= unit

    def magnify_small_expectations(self, highest: Callable[[Floats], float]) -> bool:
        """As `magnify_small_rows`. `highest` gives the worst case of a term's mean."""
        if not self._small_expectations:
            return False
        start, here, is_changed = self.point(), self.evaluation().terms, False
        self.nudge(self.free, SHORT_STEP)
        slopes = np.abs(self.evaluation().terms - here) / SHORT_STEP
        self.move_to(start)
        for k, data in self._small_expectations.items():
            item, size = self.problem.expectations[k], max(highest(slopes[k]), data)
            excess = max(highest(here[k]) - item.upper, highest(-here[k]) + item.lower)
            if data and size < MODERATE[0] and excess > FEASIBLE * size:
                self._divide_expectation(k, size)
                self._small_expectations[k], is_changed = data / size, True
        return is_changed

    def magnify_small_rows(self) -> bool:
        """Rescale the rows that are so flat here that a tolerance hides a breach, if any does."""
        rows, start = list(self._small_rows), self.point()
        if not rows:
            return False
        here = numbers_of([row.body for row in rows])
        self.nudge(self.free, SHORT_STEP)
        slopes = np.abs(numbers_of([row.body for row in rows]) - here) / SHORT_STEP
        self.move_to(start)
        sizes = np.maximum(slopes, list(self._small_rows.values())).tolist()
        flat = {row: size for row, size in zip(rows, sizes, strict=True) if size < MODERATE[0]}
        if all(max(excesses(row.expr, 0.0)) <= FEASIBLE * size for row, size in flat.items()):
            return False
        for row, size in flat.items():
            _rewrite(row, {}, size)
            self._small_rows[row] /= size
        return True

    @contextmanager
    def in_own_units(
        self, which: Bools, rows: list[Any], objective: Expression
    ) -> Iterator[Expression]:
        """Measure these variables in units of their present size. Gives the objective in those."""
        units = np.where(which, np.abs(self.point()), 1.0)
        chosen = [(self.variables[k], float(units[k])) for k in np.flatnonzero(which)]
        swaps = {id(variable): unit * variable for variable, unit in chosen}
        relations, bounds = [row.expr for row in rows], [variable.bounds for variable, _ in chosen]
        try:
            self.move_to(self.point() / units)
            for variable, unit in chosen:
                variable.bounds = tuple(x if x is None else x / unit for x in variable.bounds)
            for row in rows:
                _rewrite(row, swaps)
            yield replace_expressions(objective, swaps)
        finally:
            self.move_to(self.point() * units)
            for (variable, _), earlier in zip(chosen, bounds, strict=True):
                variable.bounds = earlier
            for row, relation in zip(rows, relations, strict=True):
                row.set_value(relation)

    def far_below_their_units(self, point: Floats) -> Bools:
        """The variables that were taken to be large, and are not at this point."""
        return self.free & (self.lengths > 1) & (np.abs(point) < MODERATE[0])

    def position_of(self, variable: Variable) -> int:
        return self._positions[id(variable)]

    def holds_recourse(self, expr: Expression) -> bool:
        return not self._recourse.isdisjoint(map(id, leaves_in([expr])))

    def _split(self, rows: list[Any]) -> tuple[list[Any], list[Any]]:
        parts: tuple[list[Any], list[Any]] = ([], [])
        for row in rows:
            parts[self.holds_recourse(row.expr)].append(row)
        return parts

    def has_linear_rows(self) -> bool:
        written = self.written
        terms = [term for terms in written.terms for term in terms]
        return not read_rows(self._curved_rows, [*written.firsts, *terms]).nonlinear

    def measure(self, weights: Floats) -> None:
        """Take the scale of these scenarios' losses from the current point."""
        start, used = self.point(), np.flatnonzero(weights)
        if all(map(np.array_equal, self._measured, (start, weights))):
            return

        def losses_after(step: float, seed: int = 0) -> Floats:
            return self._losses_at(self._nudged(start, self.free, step, seed), used)

        def change(step: float) -> float:
            with np.errstate(all="ignore"):
                changes = np.abs(losses_after(step, 1) - here)
            changes = changes[np.isfinite(changes)]
            return float(changes.mean()) if changes.any() else math.inf

        here = self._losses_at(start, used)
        constant = self._constant + float(weights @ self.constants)
        self.scale = ObjectiveScale.at(here, weights[used], constant, change)
        if self.scale.noise:  # a tiny value may be only the solver's distance from the bounds
            resting = self._losses_at(self._on_near_bounds(start), used)
            if abs(weights[used] @ resting - self.scale.offset) <= self.scale.noise:
                self.scale = self.scale._replace(size=self.scale.slope)
        self._measured = start, weights

    def _on_near_bounds(self, point: Floats) -> Floats:
        point = np.where(self.upper - point < FEASIBLE / 10, self.upper, point)
        return np.where(point - self.lower < FEASIBLE / 10, self.lower, point)

    def _losses_at(self, point: Floats, scenarios: Ints) -> Floats:
        return self._outcomes.at(point, scenarios) + self._cost.at(point, np.zeros(1, int))

    @property
    def unit(self) -> float:
        return self.scale.unit(self.largest_objective)

    def held(self) -> Bools:
        return np.array([variable.fixed for variable in self.variables], dtype=bool)

    def point(self) -> Floats:
        return np.array([variable.value for variable in self.variables], dtype=float)

    def move_to(self, point: Floats) -> None:
        set_values(self.variables, point.tolist())

    def nudge(self, which: Bools, step: float, seed: int = 0) -> None:
        """Move these variables by unequal amounts of up to `step`, away from their bounds."""
        self.move_to(self._nudged(self.point(), which, step, seed))

    def _nudged(self, point: Floats, which: Bools, step: float, seed: int) -> Floats:
        way = np.where(self.upper - point >= point - self.lower, 1.0, -1.0)
        room = np.clip((self.upper - self.lower) / 2, 0.0, 1.0)
        shares = np.random.default_rng(seed).uniform(0.25, 1.0, len(point))
        return point + step * which * way * room * shares

    def step_inside(self) -> None:
        point = self.point()
        on_edge = (point == 0) | (np.minimum(point - self.lower, self.upper - point) < 1e-6)
        self.nudge(~self.held() & on_edge, 0.01)

    def leave_overflow(self, weights: Floats) -> None:
        """If the losses are huge or undefined, move to the least of a few points, near and far.

        On an exponential, each of Newton's steps gains only a factor of e.
        """
        start, movable = self.point(), ~self.held()

        def highest_at(point: Floats) -> float:
            self.move_to(point)
            return float(np.abs(self.evaluation().losses[weights > 0]).max())

        if (here := highest_at(start)) > ENDLESS:
            steps = [way * 10.0**power for power in range(7) for way in (1, -1)]
            points = [np.where(movable, self.tidied(start + step), start) for step in steps]
            best = min(points, key=highest_at)
            self.move_to(best if highest_at(best) < here else start)

    def beyond(self, size: float) -> Bools:
        """The variables that are this far out, on a side where they have no bound."""
        point = self.point()
        is_open = np.abs(np.where(point > 0, self.upper, self.lower)) >= ENDLESS
        return ~self.held() & is_open & (np.abs(point) > size)

    def tidied(self, point: Floats) -> Floats:
        point = np.clip(point, self.lower, self.upper)
        return np.where(self.integer, np.round(point), point) + 0.0

    def outcome_values(self) -> Floats:
        return self._outcomes.at(self.point(), np.arange(len(self.outcomes)))

    def evaluation(self) -> ScenarioValues:
        """At the current point, whether or not it is feasible."""
        losses = self._losses_at(self.point(), np.arange(len(self.outcomes)))
        pairs = zip(self.written.firsts, self.written.terms, strict=True)
        terms = np.array([number_of(first) + numbers_of(terms) for first, terms in pairs])
        losses[~np.isfinite(losses)] = np.inf
        return ScenarioValues(losses, terms.reshape(-1, len(losses)))

    @contextmanager
    def workspace(self, rows: Iterable[Any]) -> Iterator[Any]:
        """A block for one solve's own components, beside `rows` and no others."""
        chosen = {self._equalities.get(id(row), id(row)): row for row in rows}
        wanted = set(map(id, chosen.values()))
        for row in self.all_rows:
            if row.active != (id(row) in wanted):
                row.deactivate() if row.active else row.activate()
        try:
            work = self.model.work = pyo.Block()
            work.rows = pyo.ConstraintList()
            yield work
        finally:
            self.model.del_component("work")

    @contextmanager
    def fixed(self, which: Bools) -> Iterator[None]:
        """Hold these variables at their values. Held integers leave the model continuous."""
        held = [self.variables[k] for k in np.flatnonzero(which & self.free)]
        domains = [variable.domain for variable in held]
        try:
            for variable in held:
                variable.fixed, variable.domain = True, pyo.Reals
            yield
        finally:
            for variable, domain in zip(held, domains, strict=True):
                variable.fixed, variable.domain = False, domain

    @contextmanager
    def limited(self, limits: dict[int, tuple[float, float]]) -> Iterator[None]:
        """Give variables other bounds, by position. Equal bounds fix a variable, exactly."""
        earlier = {k: self.variables[k].bounds for k in limits}
        single = np.zeros(len(self.variables), dtype=bool)
        try:
            for k, (low, high) in limits.items():
                self.variables[k].bounds, single[k] = (float(low), float(high)), low == high
                self.variables[k].set_value(
                    float(np.clip(self.variables[k].value, low, high)), skip_validation=True
                )
            with self.fixed(single):
                yield
        finally:
            for k, bounds in earlier.items():
                self.variables[k].bounds = bounds

    def boxed(self, size: float) -> AbstractContextManager[None]:
        """Bound each variable where it has no bound."""
        lower = np.where(self.lower > -ENDLESS, self.lower, np.minimum(self.upper, 0) - size)
        upper = np.where(self.upper < ENDLESS, self.upper, np.maximum(self.lower, 0) + size)
        wide = ~self.held() & ((lower != self.lower) | (upper != self.upper))
        return self.limited({k: (lower[k], upper[k]) for k in np.flatnonzero(wide).tolist()})

    def pinned(self, rows: list[Any]) -> AbstractContextManager[None]:
        """Fix the variables of each linear row that they can meet only at their bounds."""
        lower, upper = self.lower.copy(), self.upper.copy()
        linear = [
            (np.array([self.position_of(v) for v in row.variables]), row)
            for row in map(RowTerms.of, rows)
            if row.is_linear and row.variables
            if all(row.coefficients) and all(id(v) in self._positions for v in row.variables)
        ]
        count = -1
        while count < (count := int((lower == upper).sum())):
            for at, row in linear:
                for sign, limit in ((1, row.upper), (-1, -row.lower)):
                    slopes = sign * np.array(row.coefficients)
                    least = np.where(slopes > 0, lower[at], upper[at])
                    if math.isfinite(limit) and abs(slopes @ least - limit) <= 1e-14 * abs(limit):
                        lower[at] = upper[at] = least
        single = np.flatnonzero((lower == upper) & ~self.held()).tolist()
        return self.limited({k: (lower[k], upper[k]) for k in single})


def _is_root(expr: Expression) -> bool:
    """Whether it is a square root or a fractional power of variables."""
    is_power = isinstance(expr, PowExpression) and is_constant(expr.args[1])
    is_root = number_of(expr.args[1]) % 1 != 0 if is_power else name_of_operation(expr) == "sqrt"
    return is_root and not is_constant(expr)


def _rewrite(row: Any, swaps: dict[int, Expression], unit: float = 1.0) -> None:
    sides = (x if x is None else replace_expressions(x, swaps) / unit for x in row.expr.args)
    row.set_value(row.expr.create_node_with_local_data(tuple(sides)))
