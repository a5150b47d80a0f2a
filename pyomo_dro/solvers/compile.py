"""From a `Problem` to the engine's arrays. Expressions are read once, never once per sample."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats, Ints, positions_by_group
from pyomo_dro.engine.program import Batch, Box, Entries, Program, Rows
from pyomo_dro.errors import DataError, ModelError
from pyomo_dro.scenarios.linear import LinearRows, ScenarioTerms, ids_of, read_rows
from pyomo_dro.scenarios.problem import Problem, Row, Template, Variable
from pyomo_dro.scenarios.values import bounds_of, columns_of
from pyomo_dro.solvers.tabulate import Numbers, Shape, tabulate

SHARD = 32_768  # samples whose arrays stay in the processor's cache


class NotLinear(Exception):
    """The engine cannot take this problem."""


@dataclass
class Compiled:
    program: Program
    templates_of: list[Ints]  # for each batch, the template of each of its scenarios


def compile_problem(problem: Problem) -> Compiled:
    """Raises `NotLinear` unless all is linear but convex objective terms in the first stage."""
    return _Compiler(problem).compile()


class _Compiler:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.one = problem, len(problem.decisions)
        self.column_of = {id(variable): k for k, variable in enumerate(problem.decisions)}
        self.column_of.update({id(a): self.column_of[id(b)] for a, b in problem.copies})
        self.outputs = 1 + len(problem.expectations)

    def compile(self) -> Compiled:
        problem = self.problem
        firsts = [problem.cost, *(expectation.first for expectation in problem.expectations)]
        read, count = read_rows(problem.rows, firsts), len(problem.rows)
        first = self._fixed_rows(read, self._columns(read, {}), problem.rows)
        self.shared_outputs = first.entries.rows(count + np.arange(self.outputs))
        smooth = self._smooth(read, count, {}, 1)

        batches, templates_of = [], []
        several = [k for k, template in enumerate(problem.templates) if _is_sampled(template)]
        for k in several:
            for batch in self._sampled(problem.templates[k]):
                batches.append(batch)
                templates_of.append(np.full(batch.size, k))
        single = np.setdiff1d(np.arange(len(problem.templates)), several)
        for batch, templates in self._written_out([problem.templates[k] for k in single]):
            batches.append(batch)
            templates_of.append(single[templates])

        lower, upper, integer = self._decision_bounds()
        program = Program(
            bounds=Box(lower, upper),
            integer=integer,
            rows=Rows(
                first.entries.where(first.entries.row < count), first.limits.where(slice(count))
            ),
            batches=batches,
            labels=problem.labels,
            expectations=Box(
                *np.reshape([(e.lower, e.upper) for e in problem.expectations], (-1, 2)).T * 1.0
            ),
            expectation_names=[expectation.source.name for expectation in problem.expectations],
            ties=self._ties(batches, templates_of),
            smooth=smooth,
        )
        return Compiled(program, templates_of)

    def _decision_bounds(self) -> tuple[Floats, Floats, np.ndarray]:
        variables = self.problem.decisions + [copy for copy, _ in self.problem.copies]
        column = np.array([self.column_of[id(variable)] for variable in variables], int)
        lowers, uppers, integers = bounds_of(variables, {})
        lower, upper = np.full(self.one, -np.inf), np.full(self.one, np.inf)
        with np.errstate(invalid="ignore"):
            np.maximum.at(lower, column, lowers)
            np.minimum.at(upper, column, uppers)
        for k in np.flatnonzero(np.isnan(lower) | np.isnan(upper))[:1]:
            raise DataError(f"A bound of '{variables[k].name}' is missing. Correct its data.")
        integer = np.bincount(column, integers, self.one) > 0
        lower[integer], upper[integer] = (
            np.ceil(lower[integer] - 1e-9),
            np.floor(upper[integer] + 1e-9),
        )
        return lower, upper, integer

    def _columns(self, read: LinearRows, recourse: dict[int, int]) -> Ints:
        known = self.column_of | recourse
        try:
            return np.array([known[id(variable)] for variable in read.variables], int)
        except KeyError:
            raise _stranger(next(v for v in read.variables if id(v) not in known)) from None

    def _fixed_rows(self, read: LinearRows, columns: Ints, rows: list[Row]) -> Rows:
        if read.nonlinear.keys() - {len(rows)}:
            raise NotLinear
        numbers = _numbers(read, columns, np.empty((0, 1)), np.empty((0, 1)))
        shape = Shape(self.one, len(read.constants), np.zeros(0, bool), 1)
        batch = tabulate(numbers, shape, np.zeros(1, int), self._namer(rows, [], None))
        return Rows(batch.entries, batch.limits)

    def _smooth(self, read: LinearRows, row: int, columns: dict[int, Floats], size: int) -> Any:
        if not read.nonlinear:
            return None
        from pyomo_dro.solvers.smooth import smooth_part

        if read.nonlinear.keys() != {row}:
            raise NotLinear
        terms = [(self.problem.sense * coef, expr) for coef, expr in read.nonlinear[row]]
        return smooth_part(terms, self.column_of, columns, size) or _not_linear()

    def _namer(self, rows: list[Row], variables: list[Variable], members: Ints | None) -> Any:
        def name(kind: str, position: int, scenario: int) -> str:
            if kind == "variable":
                subject = f"A bound of '{variables[position].name}'"
            elif position < len(rows):
                subject = f"Constraint '{rows[position].name}'"
            else:
                subject = "The objective" if position == len(rows) else "An expectation"
            if members is None:
                return subject
            return f"{subject}, in scenario {self.problem.labels.tolist()[members[scenario]]!r},"

        return name

    def _finish(self, batch: Batch) -> Batch:
        """Add the outputs' first-stage parts, and turn the objective into a loss."""
        shared = self.shared_outputs._replace(row=self.shared_outputs.row + batch.row_count)
        entries = Entries.join(batch.entries, shared)
        weight = np.where(entries.row == batch.row_count, self.problem.sense, 1) * entries.weight
        batch.entries = entries._replace(weight=weight).merged()
        return batch

    def _sampled(self, template: Template) -> list[Batch]:
        recourse = {id(v): self.one + 1 + k for k, v in enumerate(template.variables)}
        batches, everything = [], columns_of(template)
        shards = -(-len(template.members) // SHARD)
        edges = np.linspace(0, len(template.members), shards + 1).astype(int)
        for span in map(slice, edges, edges[1:]):
            members = template.members[span]
            columns = {key: values[span] for key, values in everything.items()}
            with np.errstate(all="ignore"):
                read = read_rows(template.rows, [template.outcome, *template.terms], columns)
            smooth = self._smooth(read, len(template.rows), columns, len(members))
            lowers, uppers, integers = bounds_of(template.variables, columns)
            numbers = _numbers(read, self._columns(read, recourse), lowers, uppers)
            shape = Shape(self.one, len(template.rows), np.array(integers, bool), len(members))
            namer = self._namer(template.rows, template.variables, members)
            batches.append(self._finish(tabulate(numbers, shape, members, namer)))
            batches[-1].smooth = smooth
        return batches

    def _written_out(self, templates: list[Template]) -> list[tuple[Batch, Ints]]:
        """Scenarios of one shape become one batch, as if they had been samples."""
        if not templates:
            return []
        terms = self.problem.terms_read or _read_templates(templates)
        read, count = terms.read, len(templates)
        variables = [variable for template in templates for variable in template.variables]
        widths = np.array([len(template.variables) for template in templates])
        heights = np.array([len(template.rows) for template in templates])
        first_variable = np.cumsum(widths) - widths
        local = np.arange(len(variables)) - np.repeat(first_variable, widths)
        known = pd.Index(np.append(ids_of(variables), list(self.column_of)).astype(np.intp))
        place = known.get_indexer(terms.ids)
        owner = terms.scenario_of_row[read.row_of_term]
        for term in np.flatnonzero((place < 0) & (owner >= 0))[:1]:
            raise _stranger(read.variables[term])
        column = np.concatenate([self.one + 1 + local, list(self.column_of.values()), [0]])[place]

        # Within a scenario the constraints come in order, and then the outputs.
        rows = np.flatnonzero(terms.scenario_of_row >= 0)
        rows = rows[np.argsort(terms.scenario_of_row[rows], kind="stable")]
        first_row = np.cumsum(heights + self.outputs) - heights - self.outputs
        local_row = np.zeros(len(terms.scenario_of_row), int)
        local_row[rows] = np.arange(len(rows)) - np.repeat(first_row, heights + self.outputs)
        sides = np.array([read.constants, read.lowers, read.uppers], float)[:, rows]
        *bounds, integers = _bounds_of_templates(templates)
        terms_of = positions_by_group(owner, count)
        width = self.one + 1 + int(widths.max())
        cells = (local_row[read.row_of_term] * width + column).astype(int)
        if (
            terms.output_of_row[[r for r in read.nonlinear if terms.scenario_of_row[r] >= 0]]
        ).any():
            raise NotLinear

        row_kind = np.dot([1, 2, 4, 8], [*np.isinf(sides), sides[1] == sides[2]]).astype(np.int8)
        variable_kind = np.dot([1, 2, 4], [*np.isinf(bounds), integers]).astype(np.int8)
        groups: dict[tuple[bytes, bytes], list[int]] = {}
        for k, (row, variable) in enumerate(
            zip(first_row.tolist(), first_variable.tolist(), strict=True)
        ):
            key = (
                row_kind[row : row + heights[k] + self.outputs].tobytes(),
                variable_kind[variable : variable + widths[k]].tobytes(),
            )
            groups.setdefault(key, []).append(k)

        batches = []
        for group in _alike(list(groups.values()), terms_of, cells):
            model, size = templates[group[0]], len(group)
            taken = np.concatenate([terms_of[k] for k in group])
            scenario = np.repeat(np.arange(size), [len(terms_of[k]) for k in group])
            cell, used = pd.factorize(cells[taken])
            coefs = np.bincount(cell * size + scenario, terms.coefs[taken], len(used) * size)
            at_rows = np.arange(len(model.rows) + self.outputs)[:, None] + first_row[group]
            at_variables = np.arange(len(model.variables))[:, None] + first_variable[group]
            tables = [*sides[:, at_rows], *(side[at_variables] for side in bounds)]
            numbers = Numbers(used // width, used % width, coefs.reshape(-1, size), *tables)
            members = np.concatenate([templates[k].members for k in group])
            shape = Shape(self.one, len(model.rows), integers[at_variables[:, 0]] > 0, size)
            namer = self._namer(model.rows, model.variables, members)
            batch = self._finish(tabulate(numbers, shape, members, namer))
            batch.smooth = self._stacked_smooth(read, rows[at_rows[len(model.rows)]])
            batches.append((batch, np.array(group)))
        return batches

    def _stacked_smooth(self, read: LinearRows, outcome_rows: Ints) -> Any:
        if not read.nonlinear or read.nonlinear.keys().isdisjoint(outcome_rows.tolist()):
            return None
        from pyomo_dro.solvers.smooth import stacked_smooth_part

        terms = [
            [(self.problem.sense * coef, expr) for coef, expr in read.nonlinear.get(row, [])]
            for row in outcome_rows.tolist()
        ]
        return stacked_smooth_part(terms, self.column_of) or _not_linear()

    def _ties(self, batches: list[Batch], templates_of: list[Ints]) -> Rows:
        if not self.problem.nominal:
            return Rows.none()
        in_order = (
            variable
            for templates in templates_of
            for k in templates
            for variable in self.problem.templates[k].variables
        )
        recourse = {id(variable): self.one + 1 + k for k, variable in enumerate(in_order)}
        read = read_rows(self.problem.nominal)
        return self._fixed_rows(read, self._columns(read, recourse), self.problem.nominal)


def _numbers(read: LinearRows, columns: Ints, lowers: Any, uppers: Any) -> Numbers:
    return Numbers(
        read.row_of_term,
        columns,
        read.coefs,
        read.constants,
        read.lowers,
        read.uppers,
        lowers,
        uppers,
    )


def _is_sampled(template: Template) -> bool:
    """Whether to read it with its data as arrays, which nonlinear terms in the data also need."""
    if len(template.members) > 1 or not template.columns:
        return len(template.members) > 1
    return bool(read_rows([], [template.outcome], _own_data(template)).nonlinear)


def _own_data(template: Template) -> dict[int, Any]:
    params = (id(column.param) for column in template.columns)
    return dict(zip(params, template.data[0].tolist(), strict=True))


def _bounds_of_templates(templates: list[Template]) -> Floats:
    if not any(template.columns for template in templates):
        return np.array(bounds_of([v for template in templates for v in template.variables], {}))
    return np.hstack([bounds_of(each.variables, _own_data(each)) for each in templates])


def _read_templates(templates: list[Template]) -> ScenarioTerms:
    outputs = [[template.outcome, *template.terms] for template in templates]
    columns: dict[int, Any] = {}

    def with_own_data(lists: list[list[Any]]) -> Iterator[Any]:
        for template, items in zip(templates, lists, strict=True):
            columns.update(_own_data(template))
            yield from items

    rows = [template.rows for template in templates]
    read = read_rows(with_own_data(rows), with_own_data(outputs), columns)
    scenarios = np.arange(len(templates))
    of_constraint = np.repeat(scenarios, [len(template.rows) for template in templates])
    return ScenarioTerms(
        read,
        ids_of(read.variables),
        np.array(read.coefs, float),
        np.append(of_constraint, np.repeat(scenarios, len(outputs[0]))),
        np.append(
            np.full(len(of_constraint), -1), np.tile(np.arange(len(outputs[0])), len(outputs))
        ),
    )


def _alike(groups: list[list[int]], terms_of: list[Ints], cells: Ints) -> list[list[int]]:
    """Split the groups whose scenarios have their nonzeros in very different places."""
    result = []
    for group in groups:
        together = len(pd.unique(cells[np.concatenate([terms_of[k] for k in group])]))
        if together <= 3 * max(len(terms_of[k]) for k in group) + 100:
            result.append(group)
            continue
        patterns: dict[bytes, list[int]] = {}
        for k in group:
            patterns.setdefault(cells[terms_of[k]].tobytes(), []).append(k)
        result.extend(patterns.values())
    return result


def _not_linear() -> NoReturn:
    raise NotLinear


def _stranger(variable: Variable) -> ModelError:
    return ModelError(
        f"Var '{variable.name}' is used outside its own scenario. List it in first_stage=[...]."
    )
