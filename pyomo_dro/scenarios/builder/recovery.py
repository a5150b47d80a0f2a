"""Turns the scenarios of `from_builder` into templates whose data sits in Params."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pyomo.core.base import Param, Reals, Var
from pyomo.core.expr.relational_expr import EqualityExpression, InequalityExpression
from pyomo.core.expr.visitor import identify_mutable_parameters, identify_variables

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import DataError, UnsupportedError
from pyomo_dro.scenarios.builder.additions import cannot_follow, common_term, scenario_around
from pyomo_dro.scenarios.builder.affine import AffineFit, subject_of
from pyomo_dro.scenarios.builder.extremes import INSIDE, box_corners, extreme_points, inner_points
from pyomo_dro.scenarios.builder.joining import Place, at_place, name_of
from pyomo_dro.scenarios.builder.recipe import Recipe, Side
from pyomo_dro.scenarios.builder.rows import (
    Path,
    column_name,
    component_name,
    is_number,
    items_of,
    with_numbers,
)
from pyomo_dro.scenarios.builder.skeleton import Skeleton, SkeletonWriter, skeleton_of
from pyomo_dro.scenarios.problem import Column, Problem, Row, Template, Variable
from pyomo_dro.sets.perturbation_regions import Region

_NEARBY = 2.0**-10  # of a column's range: a step this short leaves its slopes 11 digits


def recover_templates(problem: Problem, recipe: Recipe, control: Control) -> Problem:
    try:
        return _Recovery(problem, recipe, control).run()
    except UnsupportedError:
        control.check()  # a probe takes a stop for the builder's refusal
        raise


class _Recovery:
    def __init__(self, problem: Problem, recipe: Recipe, control: Control) -> None:
        self.control = control
        self.problem, self.recipe, self.model = problem, recipe, problem.model
        self.labels = problem.labels.tolist()
        self.items = [dict(items_of(recipe.rows[label])) for label in self.labels]
        self.paths = self._moving_paths()
        self.data = np.array([[own[path] for path in self.paths] for own in self.items], float)
        sides = {id(row): side for row, side in recipe.averaged}
        self.sides: dict[int, Side] = {}
        self.added: dict[int, Skeleton] = {}
        for k, expectation in enumerate(problem.expectations):
            if id(expectation.source) in sides:
                self.sides[k] = sides[id(expectation.source)]
            else:
                self.added[k] = common_term(problem, k)
        self.domains: list[Any] = [Reals] * len(self.paths)
        self.first_stage_rows: list[Row] = []
        self.confirmed: set[tuple[int, bytes]] = set()  # (scenario, move) that were built
        self.kink: str | None = None  # the refusal, if no one affine fit suits all the data

    def _moving_paths(self) -> list[Path]:
        wanted = self.recipe.uncertain
        paths = [
            path
            for path in dict.fromkeys(p for own in self.items for p in own if is_number(own[p]))
            if wanted is None or column_name(path) in wanted or component_name(path) in wanted
        ]
        if not paths:
            raise UnsupportedError(
                "The samples hold no numbers that a perturbation could move. Pass from_builder a "
                "table of the data itself."
            )
        for label, own in zip(self.labels, self.items, strict=True):
            for path in paths:
                if not (is_number(own.get(path)) and math.isfinite(own[path])):
                    raise DataError(
                        f"Sample {label!r} has no finite number for '{column_name(path)}'. List "
                        "only the columns that may move in from_builder's uncertain=[...]."
                    )
        return paths

    def run(self) -> Problem:
        problem = self.problem
        skeletons = {int(t.members[0]): self._skeleton_of_template(t) for t in problem.templates}
        self._read_domains()
        try:
            fits = self._fit_all(skeletons, 1.0)
        except UnsupportedError as error:
            # The builder may still be affine around each sample, as far as the moves go.
            logger.info("The builder is not affine across the samples; trying near each one.")
            self.kink = str(error)
            fits = self._fit_all(skeletons, _NEARBY)
        templates = [self._template(fit, members) for fit, members in fits]
        rows = problem.rows + self.first_stage_rows
        return replace(problem, templates=templates, rows=rows, written_out=False)

    def _fit_all(
        self, skeletons: dict[int, Skeleton], reach: float
    ) -> list[tuple[AffineFit, list[int]]]:
        """Each affine fit, with the scenarios that follow it."""
        names = [column_name(path) for path in self.paths]
        found = []
        pending = list(skeletons)
        while pending:
            first = pending[0]
            fit = AffineFit(partial(self._probe, first), self.data, first, names, reach)
            if (fault := fit.mismatch(skeletons[first], self.data[first])) is not None:
                raise UnsupportedError(
                    f"{subject_of(fault)} of scenario {self.labels[first]!r} is not what the "
                    "builder gives now. Make every change in the builder, and let it depend on "
                    "its row alone."
                )
            fits = {k: k == first or self._fits(fit, k, skeletons[k]) for k in pending}
            found.append((fit, [k for k in pending if fits[k]]))
            pending = [k for k in pending if not fits[k]]
            # The rest may differ through their labels or other columns, not through what moves.
            if pending and self.kink is None:
                fit.require(self.data[pending[0]])
        return found

    def _fits(self, fit: AffineFit, position: int, skeleton: Skeleton) -> bool:
        """A match at its own data is not enough: a price of 0 hides what it multiplies."""
        self.control.check()
        if fit.mismatch(skeleton, self.data[position]) is not None:
            return False
        probe = fit.probe if self.kink is None else fit.probe - fit.origin + self.data[position]
        try:
            shifted = self._skeleton_at(position, probe)
        except Exception:
            return False  # it gets a fit of its own, with shifts that it accepts
        return fit.mismatch(shifted, probe) is None

    def _probe(self, position: int, point: Floats) -> Skeleton:
        self.control.check()
        return self._skeleton_at(position, point)

    def _skeleton_at(self, position: int, point: Floats) -> Skeleton:
        label = self.labels[position]
        numbers = dict(zip(self.paths, point.tolist(), strict=True))
        skeleton, terms = self.recipe.read_fresh(
            with_numbers(self.recipe.rows[label], numbers), label
        )
        for k, side in self.sides.items():
            skeleton.add(("term", side[0], k), terms[side][0])
        return skeleton

    def _skeleton_of_template(self, template: Template) -> Skeleton:
        self.control.check()
        block = self.model.scenario[self.labels[template.members[0]]]
        for row in [*template.rows, *self.problem.nominal]:
            if not isinstance(row, Row) and scenario_around(row, self.model) is not block:
                raise cannot_follow(row.name)
        skeleton = skeleton_of(block, template.rows, template.outcome)
        for k, side in self.sides.items():
            skeleton.add(("term", side[0], k), template.terms[k])
        return skeleton

    def _read_domains(self) -> None:
        """A column that the builder copies into a Param takes that Param's domain."""
        block = self.model.scenario[self.labels[0]]
        blocks = [self.model.scenario[label] for label in self.labels]
        for param in block.component_objects(Param):
            if not any(map(is_number, param.domain.bounds())):
                continue
            twins = [
                other.find_component(param.getname(True, relative_to=block)) for other in blocks
            ]
            tables: list[dict[Any, Any]] = [
                {} if twin is None else twin.extract_values() for twin in twins
            ]
            for index in tables[0]:
                values = np.array([table.get(index, np.nan) for table in tables])
                for column in np.flatnonzero((values[:, None] == self.data).all(axis=0)):
                    # One number alone may be equal by chance.
                    if np.ptp(values) or param.local_name == component_name(self.paths[column]):
                        self.domains[column] = param.domain

    def _template(self, fit: AffineFit, members: list[int]) -> Template:
        columns = []
        for path, domain, value in zip(self.paths, self.domains, fit.origin.tolist(), strict=True):
            param = Param(name=column_name(path), mutable=True, initialize=value, within=domain)
            param.construct()
            columns.append(Column(param, column_name(path), component_name(path)))
        block = self.model.scenario[self.labels[members[0]]]
        recourse: dict[Place, Variable] = {}

        def variable_at(place: Place) -> Variable:
            if place not in recourse:
                shared = at_place(self.model, place)
                if getattr(shared, "ctype", None) is Var:
                    return shared
                variable = recourse[place] = Var(name=name_of(place))
                variable.construct()
                variable.domain = at_place(block, place).domain
                variable.bounds = [numbers.get((("bound", place, k), None)) for k in (0, 1)]
            return recourse[place]

        numbers = fit.expressions([column.param for column in columns])
        writer = SkeletonWriter(fit.skeleton, numbers, variable_at)
        stated: list[Row] = []
        for key, is_equality in fit.skeleton.shape.items():
            part: Any = key
            if part[0] == "row":
                args = (writer.write(part), 0.0)
                relation = (
                    EqualityExpression(args) if is_equality else InequalityExpression(args, False)
                )
                stated.append(Row(name_of(part[1]), relation))
            elif part[0] == "bound":
                _, place, is_upper = part
                bound, shared = writer.write(part), at_place(self.model, place)
                moves = not isinstance(bound, float)
                if getattr(shared, "ctype", None) is not Var:
                    if moves and fit.skeleton.shape["domain", place] is not None:
                        variable_at(place)  # its bounds may cross, even if no row uses it
                elif moves or bound != shared.bounds[is_upper]:
                    sides = (shared, bound) if is_upper else (bound, shared)
                    relation = InequalityExpression(sides, False)
                    stated.append(Row(f"the bound of {shared.name}", relation))
        rows: list[Row] = []
        for row in stated:
            is_first_stage = (
                len(members) == len(self.labels)  # else it is these scenarios' own
                and not list(identify_mutable_parameters(row.expr))
                and all(variable.model() is self.model for variable in identify_variables(row.expr))
            )
            (self.first_stage_rows if is_first_stage else rows).append(row)
        terms = [
            writer.write(("term", self.sides[k][0], k))
            if k in self.sides
            else SkeletonWriter(self.added[k], self.added[k].numbers, variable_at).write(
                ("term", k, 0)
            )
            for k in range(len(self.problem.expectations))
        ]
        outcome = writer.write(("outcome", (), 0))
        return Template(
            members=np.array(members),
            variables=list(recourse.values()),
            rows=rows,
            outcome=outcome,
            terms=terms,
            columns=columns,
            data=np.asfortranarray(self.data[members]),
            confirm=partial(self._confirm, fit),
        )

    def _confirm(
        self, fit: AffineFit, labels: pd.Index, where: Region | Floats, control: Control
    ) -> None:
        """Build these scenarios across a region of moves, or each at its row of moved data.

        The samples may all lie on one side of a kink that the moves cross.
        """
        members = self.problem.labels.get_indexer(labels).tolist()
        data = self.data[members]
        points: Iterable[tuple[int, Floats]] | None
        if not isinstance(where, Region):
            points = enumerate(data + INSIDE * (where - data))
        elif self.kink is None:
            points = extreme_points(data, where, fit.slopes)
        elif (points := box_corners(data, where)) is None:
            raise UnsupportedError(self.kink)
        if isinstance(where, Region):
            points = chain(points, inner_points(data, where, fit.slopes))
        for sample, point in points:
            # A worst case is often a corner that was built before, but for rounding.
            move = (point - data[sample]).astype(np.float32)
            if move.any() and (key := (members[sample], move.tobytes())) not in self.confirmed:
                control.check()
                fit.require(point, partial(self._skeleton_at, members[sample]))
                self.confirmed.add(key)
