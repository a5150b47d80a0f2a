"""Duals: the change in the objective, in its own sense, for each unit that a limit rises.

A constraint on the first stage, or across scenarios, gets a variable u that is added to its limit,
and a row u = 0. That row's dual is the derivative of the robust value, whatever a perturbation or
a risk measure makes of the constraint itself. A recourse constraint is priced in its scenario's
own LP, or the linearisation at the best recourse, which has the same multipliers.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from pyomo.core.base import Var
from pyomo.core.expr.numvalue import is_potentially_variable

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.prices import prices_of_pinned
from pyomo_dro.errors import InfeasibleError, UnsupportedError
from pyomo_dro.expressions.relations import excesses
from pyomo_dro.expressions.walker import Value, free_variables
from pyomo_dro.scenarios.builder.additions import scenario_around
from pyomo_dro.scenarios.builder.joining import at_place, is_joined, name_of, place_of
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.first_stage_bounds import (
    columns_of_decisions,
    decision_bounds,
    decision_by_id,
)
from pyomo_dro.scenarios.problem import Column, Expectation, Problem, Row, Template, Variable
from pyomo_dro.scenarios.risk import with_threshold
from pyomo_dro.solvers.answers.resolve import resolve
from pyomo_dro.solvers.answers.scenario_lp import scenario_duals
from pyomo_dro.solvers.compiler.program import NotLinear, compile_problem
from pyomo_dro.transforms.chance.sides import ChanceRows

if TYPE_CHECKING:
    from pyomo_dro.solvers.answers.solved import SolvedModel

FINE_TOL = 1e-9  # a smooth model's duals are only as accurate as the square root of the gap
# Of a constraint's size. The solves' error of FINE_TOL and the curvature each cost about as much.
_STEP = 1e-4


class Prices:
    def __init__(self, solved: SolvedModel) -> None:
        self.solved, self.problem = solved, solved.problem
        problem = self.problem
        self.place = {
            id(row): (t, k)
            for t, template in enumerate(problem.templates)
            for k, row in enumerate(template.rows)
        }
        sources = [item.source for item in problem.expectations]
        self.shared = set(map(id, [*problem.rows, *problem.nominal, *sources]))
        self.recourse = {id(v) for template in problem.templates for v in template.variables}
        self._holds_recourse: dict[int, bool] = {}
        self._by_template: dict[int, Floats] = {}

    def has_dual(self, row: Any) -> bool:
        return id(row) in self.place or id(row) in self.shared

    def holds_recourse(self, row: Any) -> bool:
        """Whether it has a dual in each scenario."""
        if id(row) not in self._holds_recourse:
            self._holds_recourse[id(row)] = id(row) in self.place and self._moves(row.expr)
        return self._holds_recourse[id(row)]

    def _moves(self, expr: Any) -> bool:
        return any(id(v) in self.recourse for v in free_variables([expr]))

    def in_scenario(self, row: Any, control: Control) -> Value:
        t, k = self.place[id(row)]
        if t not in self._by_template:
            template, sense = self.problem.templates[t], self.problem.sense
            pairs = zip(self._multipliers, template.terms, strict=True)
            loss = sense * template.outcome + sum(price * term for price, term in pairs if price)
            self._by_template[t] = sense * scenario_duals(
                template, loss, self.solved.values, self._waived(t), control
            )
        return _orientation(row) * self._by_template[t][k]

    def _waived(self, t: int) -> Bools:
        """Rows x members of a template: the chance constraints that its scenarios do not meet."""
        template, met = self.problem.templates[t], self.solved.met
        waived = np.zeros((len(template.rows), len(template.members)), bool)
        for chance, holds in zip(self._chances, () if met is None else met, strict=False):
            waived[[self.place[id(row)][1] for row in chance.rows[t]]] = ~holds[template.members]
        return waived

    @cached_property
    def _chances(self) -> list[Any]:
        return ChanceRows(self.problem).chances if self.problem.chances else []

    @cached_property
    def _multipliers(self) -> list[float]:
        """What a scenario's loss is charged for each unit of an expectation's term."""
        problem, solved, expectations = self.problem, self.solved, self.problem.expectations
        ties = [
            item.source
            for k, item in enumerate(expectations)
            if any(self._moves(template.terms[k]) for template in problem.templates)
        ] + problem.nominal
        prices = self.of_limits([[row] for row in ties], Control(FINE_TOL))
        price_of = {id(row): x for row, x in zip(ties, prices, strict=True) if abs(x) > FINE_TOL}
        is_average = not (solved.divergence or solved.perturbation or problem.risk)
        for row in problem.nominal if is_average else ties:
            if id(row) in price_of:
                raise UnsupportedError(
                    f"Constraint '{row.name}' binds and ties the scenarios' recourse, so they have "
                    "no prices of their own here. Put its dual into the objective as a penalty, "
                    "deactivate it, and solve again."
                )
        return [
            -problem.sense * self._side(item) * price_of.get(id(item.source), 0.0)
            for item in expectations
        ]

    def _side(self, item: Expectation) -> int:
        """-1 if the expectation's limit falls as that of the user's constraint rises."""
        model = self.problem.model
        for row, (place, side, _) in getattr(record_of(model).source, "averaged", ()):
            if row is item.source:  # the mean of a builder's constraint, less its limit
                written = (at_place(block, place) for block in model.scenario.values())
                return _excess_signs(next(each for each in written if each is not None))[side]
        if math.isfinite(item.lower) == math.isfinite(item.upper):
            return 1
        is_upper = _excess_signs(item.source)[0] > 0
        return 1 if is_upper == math.isfinite(item.upper) else -1

    def of_limits(self, groups: list[list[Any]], control: Control) -> list[float]:
        """The derivative of the value as all the rows of a group move their limit together."""
        if not groups:
            return []
        if self.problem.chances and (self.solved.is_approximate or self.solved.perturbation):
            raise UnsupportedError(
                f"The chance constraint '{self.problem.chances[0].name}' was met by a safe "
                "approximation or under a perturbation, which gives the first stage no duals. "
                "Solve again with the limit changed."
            )
        shifts = Var(range(len(groups)), initialize=0.0, name="shift")
        shifts.construct()
        problem = self._shifted(groups, list(shifts.values()))
        with self._integers_fixed(problem) as (problem, start):
            problem = replace(problem, decisions=[*problem.decisions, *shifts.values()])
            start = np.append(start, np.zeros(len(groups)))

            def pinned(levels: Floats) -> Problem:
                pairs = zip(shifts.values(), levels.tolist(), strict=True)
                return replace(problem, rows=[Row(u.name, u == x) for u, x in pairs] + problem.rows)

            prices = self._from_engine(pinned(np.zeros(len(groups))), len(groups), start, control)
            if prices is None:
                logger.info("the duals take a solve each, since no one LP holds this model")
                prices = self._by_differences(pinned, groups, control)
        return list((problem.sense * prices + 0.0).tolist())

    def _shifted(self, groups: list[list[Any]], shifts: list[Variable]) -> Problem:
        problem, pairs = self.problem, zip(groups, shifts, strict=True)
        shift_of = {id(row): u for group, u in pairs for row in group}
        if self.solved.met is not None and problem.chances:  # like integers, these stay as they are
            problem = ChanceRows(problem).enforcing(self.solved.met)
        if self.solved.perturbation is not None:
            from pyomo_dro.scenarios.movable import with_movable_data

            problem = with_movable_data(problem)
        # A builder's rows come back from that by name, as one side less the other.
        restated = {
            _local_name(row): (row, shift_of[id(row)])
            for group in groups
            for row in group
            if id(row) in self.place and self.solved.perturbation and is_joined(problem.model)
        }

        def shifted(rows: list[Row]) -> Iterator[Row]:
            previous = None
            for row in rows:
                if id(row) in shift_of:
                    side = int(len(row.expr.args) == 3 or _orientation(row) < 0)
                    yield _less(row, side, shift_of[id(row)])
                elif restated and isinstance(row, Row) and row.name in restated:
                    original, u = restated[row.name]
                    yield _less(row, 0, _excess_signs(original)[previous == row.name] * u)
                    previous = row.name
                else:
                    yield row

        return replace(
            problem,
            rows=list(shifted(problem.rows)),
            nominal=list(shifted(problem.nominal)),
            templates=[replace(t, rows=list(shifted(t.rows))) for t in problem.templates],
            expectations=[
                replace(
                    item, first=item.first - self._side(item) * shift_of.get(id(item.source), 0.0)
                )
                for item in problem.expectations
            ],
            written_out=False,
        )

    @contextlib.contextmanager
    def _integers_fixed(self, problem: Problem) -> Iterator[tuple[Problem, Floats]]:
        """The continuous problem that is left, and its part of the decision.

        Under a perturbation the integer recourse stays free, since it follows the moved data.
        """
        x, column_of = self.solved.x, columns_of_decisions(problem)
        integer = decision_bounds(problem)[2]
        twins = [twin for twin, _ in problem.copies]
        held = [(v, x[column_of[id(v)]]) for v in problem.decisions + twins]
        held = [(getattr(v, "original", v), at) for v, at in held if integer[column_of[id(v)]]]
        templates = problem.templates
        if self.solved.perturbation is None:
            held += [(v, 0.0) for t in templates for v in t.variables if not v.is_continuous()]
            templates = list(map(self._with_integers_as_data, templates))
        before = [(v, v.fixed, v.value) for v, _ in held]
        try:
            for variable, level in held:
                variable.fix(float(level), skip_validation=True)
            decisions = [
                v for v, whole in zip(problem.decisions, integer, strict=True) if not whole
            ]
            copies = [pair for pair in problem.copies if not integer[column_of[id(pair[0])]]]
            yield (
                replace(problem, decisions=decisions, copies=copies, templates=templates),
                x[~integer],
            )
        finally:
            for variable, was_fixed, level in reversed(before):
                variable.fixed = was_fixed
                variable.set_value(level, skip_validation=True)

    def _with_integers_as_data(self, template: Template) -> Template:
        integers = [v for v in template.variables if not v.is_continuous()]
        if not integers:
            return template
        everywhere = (
            np.broadcast_to(self.solved.values[id(v)], self.problem.size) for v in integers
        )
        levels = [np.round(each[template.members]) for each in everywhere]
        return replace(
            template,
            variables=[v for v in template.variables if v.is_continuous()],
            columns=template.columns + [Column(v, "integer", "integer") for v in integers],
            data=np.column_stack([template.data, *levels]),
        )

    def _from_engine(
        self, problem: Problem, count: int, start: Floats, control: Control
    ) -> Floats | None:
        divergence, perturbation = self.solved.divergence, self.solved.perturbation
        problem = with_threshold(problem)
        if perturbation is not None:
            from pyomo_dro.transforms.perturbation.rewriter import Rewriter

            rewriter = Rewriter(problem, perturbation, divergence)
            counterpart = rewriter.write(polyhedral=True, on_demand=True)
            if counterpart.on_demand:
                return None
            problem, divergence = counterpart.problem, counterpart.divergence
        try:
            program = compile_problem(problem).program
        except NotLinear:
            return None
        start = np.append(start, np.zeros(program.dimension - len(start)))
        return prices_of_pinned(program, count, divergence, problem.probabilities, start, control)

    def _by_differences(self, pinned: Any, groups: list[list[Any]], control: Control) -> Floats:
        """Central, or to one side where the other is infeasible."""

        def least_loss(levels: Floats) -> float:
            try:
                sets = self.solved.divergence, self.solved.perturbation
                found = resolve(pinned(levels), *sets, self.solved.solver, control)
                return self.problem.sense * found.value
            except InfeasibleError:
                return math.inf

        prices, here = np.zeros(len(groups)), least_loss(np.zeros(len(groups)))
        for k, (row, *others) in enumerate(groups):
            size = max(1.0, *(_size(each, self.solved.x, self.problem) for each in (row, *others)))
            if not others and self._is_slack(row, size):
                continue
            step = _STEP * size * (np.arange(len(groups)) == k)
            slopes = np.array([least_loss(step) - here, here - least_loss(-step)]) / step[k]
            prices[k] = (
                slopes[np.isfinite(slopes)].mean() if np.isfinite(slopes).any() else math.nan
            )
        return prices

    def _is_slack(self, row: Any, size: float) -> bool:
        if not any(row is own for own in self.problem.rows):
            return False
        return (
            max(excesses(row.expr, 0.0, decision_by_id(self.problem, self.solved.x)))
            < -_STEP * size
        )


def _orientation(row: Any) -> int:
    """1 if Pyomo takes the constraint's limit to be on its right, and -1 if on its left."""
    sides = row.expr.args
    return -1 if len(sides) == 2 and not is_potentially_variable(sides[0]) else 1


def _excess_signs(row: Any) -> list[int]:
    """For each limit of a constraint, from the lower: the sign of the body in its excess."""
    sides = row.expr.args
    if len(sides) == 2:
        return [_orientation(row)]
    return [sign for sign, side in ((-1, sides[0]), (1, sides[2])) if side is not None]


def _less(row: Row, side: int, shift: Any) -> Row:
    sides = [x - shift if k == side else x for k, x in enumerate(row.expr.args)]
    return Row(row.name, row.expr.create_node_with_local_data(tuple(sides)))


def _size(row: Any, x: Floats, problem: Problem) -> float:
    """The largest of a row's limits, or with none but zero, of its decisions."""
    limits = [abs(limit) for limit in (row.lb, row.ub) if limit]
    known = decision_by_id(problem, x) if not limits else {}
    return float(
        max(limits or [abs(known.get(id(v), 0)) for v in free_variables([row.expr])] or [1])
    )


def _local_name(row: Any) -> str:
    return name_of(place_of(row, scenario_around(row, row.model())))
