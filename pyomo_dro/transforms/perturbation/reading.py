"""Reads a problem's templates as forms, and stacks those that have the same structure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyomo_dro.arrays import Ints
from pyomo_dro.control import Control
from pyomo_dro.errors import DataError, ModelError
from pyomo_dro.expressions.forms import (
    ONE,
    Form,
    Relation,
    Symbol,
    is_array,
    maxima_in,
    maximum,
    pieces_of,
    sign_of,
    squeezed,
)
from pyomo_dro.expressions.identities import as_softplus
from pyomo_dro.expressions.private import given_bounds
from pyomo_dro.expressions.reading import FormReader
from pyomo_dro.expressions.stacking import stack_alike
from pyomo_dro.expressions.walker import domain_of
from pyomo_dro.scenarios.data.samples import domain_limits
from pyomo_dro.scenarios.problem import Problem, Template, Variable
from pyomo_dro.sets.perturbation_sites import Sites


@dataclass
class ScenarioForms:
    """Scenarios with one structure: each minimises `loss` within `rows`."""

    members: Ints
    loss: Form
    rows: list[Relation]
    terms: list[Form]


def sites_of(problem: Problem) -> Sites:
    """The samples of all the templates in one table, with columns matched by name."""
    columns = {c.name: c for template in problem.templates for c in template.columns}
    if not columns:
        raise ModelError(
            "A perturbation needs data to move, and the declaration names none. List the mutable "
            "Params in declare_scenarios(..., uncertain=[...])."
        )
    first = problem.templates[0]
    if len(first.members) == problem.size and (np.diff(first.members) == 1).all():
        data = first.data
    else:
        data = np.full((problem.size, len(columns)), np.nan, order="F")
        place = {name: k for k, name in enumerate(columns)}
        for template in problem.templates:
            places = np.array([place[column.name] for column in template.columns], dtype=int)
            data[np.ix_(template.members, places)] = template.data
    domains = [_domain(column.param) for column in columns.values()]
    lower, upper, categorical = map(np.array, zip(*domains, strict=True))
    return Sites(
        names=list(columns),
        components=[column.component for column in columns.values()],
        data=data,
        labels=problem.labels,
        probabilities=problem.probabilities,
        sample_size=problem.effective_size,
        lower=lower,
        upper=upper,
        categorical=categorical,
    )


def _domain(param: Any) -> tuple[float, float, bool]:
    """The least and greatest value, and whether the domain lists categories."""
    domain = param.parent_component().domain
    listed = domain.isfinite() and (len(domain) <= 2 or domain.get_interval()[2] != 1)
    return *domain_limits(param), listed


def range_of(variable: Variable) -> tuple[float, float]:
    """Its bounds, which a fixed variable returns to when it is freed, and its fixed value."""
    lower, upper = variable.bounds
    lower, upper = -math.inf if lower is None else lower, math.inf if upper is None else upper
    if variable.fixed and variable.value is not None:
        lower, upper = min(lower, variable.value), max(upper, variable.value)
    return float(lower), float(upper)


def decision_symbols(problem: Problem) -> list[Symbol]:
    return [Symbol(v.name, *range_of(v), shared=True) for v in problem.decisions]


def read_batches(
    problem: Problem, sites: Sites, decisions: Sequence[Symbol], moving: set[int], control: Control
) -> list[ScenarioForms]:
    shared = {id(v): Form.of(s) for v, s in zip(problem.decisions, decisions, strict=True)}
    shared |= {id(copy): shared[id(v)] for copy, v in problem.copies if id(v) in shared}
    place = {name: k for k, name in enumerate(sites.names)}
    recourse: dict[tuple[int, bool], Symbol] = {}  # by position, so that templates can match
    read = []
    for template in problem.templates:
        control.check()
        reader = _TemplateReader(shared)
        for k, column in enumerate(template.columns):
            move = Form.move(place[column.name]) if place[column.name] in moving else Form()
            reader.known[id(column.param)] = move + squeezed(template.data[:, k])
        read.append(reader.batch(template, problem.sense, recourse))
    # A template of several samples holds arrays already, and stays alone.
    kinds = [(len(b.members) > 1 and id(b), *(row.equal for row in b.rows)) for b in read]
    batches = []
    for group, (loss, *rest) in stack_alike(list(map(_forms, read)), kinds, linear=True):
        pairs = zip(read[group[0]].rows, rest, strict=False)
        rows = [row._replace(form=form) for row, form in pairs]
        members = np.concatenate([read[k].members for k in group])
        batches.append(_settled(ScenarioForms(members, loss, rows, rest[len(rows) :])))
    for batch in batches:
        _check_finite(batch, sites)
    return batches


class _TemplateReader(FormReader):
    reads_moves = True

    def __init__(self, decisions: dict[int, Form]) -> None:
        super().__init__({}, {})
        self.decisions = decisions

    def leaf(self, leaf: Any) -> Any:
        return self.decisions.get(id(leaf)) or super().leaf(leaf)

    def function(self, name: str, arg: Form) -> Form | None:
        if name == "abs":  # as pieces, whose worst cases are found one at a time
            return maximum([arg, -arg])
        return (name == "log" and as_softplus(arg)) or super().function(name, arg)

    def batch(
        self, template: Template, sense: int, recourse: dict[tuple[int, bool], Symbol]
    ) -> ScenarioForms:
        rows = []
        for k, variable in enumerate(template.variables):
            if variable.fixed:
                continue
            lower, upper, integer = domain_of(variable)
            if (k, integer) not in recourse:
                recourse[k, integer] = Symbol(variable.name, integer=integer)
            self.known[id(variable)] = own = Form.of(recourse[k, integer])
            name = f"the bounds of {recourse[k, integer].name}"
            for low, high in ((lower, upper), given_bounds(variable)):
                if low is not None:
                    rows += _pieces(Relation(name, self.form(low) - own))
                if high is not None:
                    rows += _pieces(Relation(name, own - self.form(high)))
        for row in template.rows:
            rows += [p for side in self.relations(row.name, row.expr) for p in _pieces(side)]
        loss = self.form(template.outcome).scaled(float(sense))
        return ScenarioForms(
            template.members, loss, rows, [self.form(term) for term in template.terms]
        )


def _pieces(row: Relation) -> list[Relation]:
    """A row for each piece of its one maximum, and none for an infinite bound."""
    if not is_array(row.form.constant) and row.form.constant == -math.inf:
        return []
    splits = not row.equal and len(maxima_in(row.form)) == 1
    return [Relation(row.name, piece) for piece in pieces_of(row.form)] if splits else [row]


def _forms(batch: ScenarioForms) -> list[Form]:
    return [batch.loss, *(row.form for row in batch.rows), *batch.terms]


def _settled(batch: ScenarioForms) -> ScenarioForms:
    """With the batch's own symbols, and with rows that only bound one of them made its bounds."""
    forms = [form.mapped(squeezed) for form in _forms(batch)]
    own = {s: s.copy() for form in forms for s in form.symbols if not s.shared}
    loss, *rest = (form.at(own) for form in forms)
    rows = []
    for row, form in zip(batch.rows, rest, strict=False):
        symbol = next(iter(form.symbols), None)
        if row.equal or not symbol or symbol.shared or form.terms.keys() - {ONE} != {(symbol, ())}:
            rows.append(row._replace(form=form))
            continue
        slope, implied = form.coefficient(symbol), False
        if np.all(slope != 0) and (side := sign_of(slope)):
            bound = squeezed(-form.constant / slope)
            lower = max(symbol.lower, float(np.min(bound))) if side < 0 else symbol.lower
            upper = min(symbol.upper, float(np.max(bound))) if side > 0 else symbol.upper
            if lower <= upper:
                symbol.lower, symbol.upper, implied = lower, upper, not is_array(bound)
        if not implied:
            rows.append(row._replace(form=form))
    return ScenarioForms(batch.members, loss, rows, rest[len(batch.rows) :])


def _check_finite(batch: ScenarioForms, sites: Sites) -> None:
    for name, form, _ in (Relation("the objective", batch.loss), *batch.rows):
        for value in form.terms.values():
            if not (finite := np.isfinite(value)).all():
                label = sites.labels[batch.members[np.argmin(finite)]]
                raise DataError(
                    f"A coefficient of {name} is not finite in sample {label}. Correct the data."
                )
