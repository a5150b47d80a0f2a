"""The one description of a two-stage problem, in Pyomo's own expressions.

    optimise   cost(x) + sum_i p_i outcome_i(x, y_i)
    subject to rows(x), each scenario's rows(x, y_i),
               lower_k <= first_k(x) + sum_i p_i term_ik(x, y_i) <= upper_k

A description only points into the user's model and never changes it. A rewrite returns a new
one, and may use variables that belong to no model.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from pyomo.core import Param

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.expressions.private import Expression as Expression
from pyomo_dro.expressions.private import Variable as Variable
from pyomo_dro.expressions.private import sealed
from pyomo_dro.expressions.walker import leaves_in

if TYPE_CHECKING:
    from pyomo_dro.control import Control
    from pyomo_dro.expressions.linear import LinearRows
    from pyomo_dro.sets.perturbation_regions import Region
    from pyomo_dro.sets.risk import Risk

Model: TypeAlias = Any  # a ConcreteModel, or an instance of an AbstractModel


class Row(NamedTuple):
    """A constraint outside any model. A `ConstraintData` serves wherever a `Row` does."""

    name: str
    expr: Expression


class DefinedMean(NamedTuple):
    """A variable that only holds a value for the objective, which has `expr` in its place."""

    variable: Variable
    expr: Expression
    row: Any  # the user's ConstraintData that says so


class Column(NamedTuple):
    """One uncertain number of a scenario."""

    param: Any  # the ParamData that stands for it in the template
    name: str  # as users write it: "demand[fish]"
    component: str  # "demand"


@dataclass
class Template:
    """Scenarios that share their expressions, and differ only in the values of `columns`.

    A one-scenario model is one template with n members. A written-out model is n templates with
    one member each, and no columns until a perturbation asks for them.
    """

    members: Ints  # positions in `Problem.labels`
    variables: list[Variable]  # the recourse; bounds may hold the columns' Params
    rows: list[Row]
    outcome: Expression  # in the objective's own sense
    terms: list[Expression]  # one for each of `Problem.expectations`
    columns: list[Column] = field(default_factory=list)
    data: Floats = field(default_factory=lambda: np.empty((1, 0)))  # members x columns
    # If the expressions were inferred from a builder: given the members' labels, refuses a region
    # of moves, or moved data (members x columns), where they fail.
    confirm: Callable[[pd.Index, Region | Floats, Control], None] | None = field(
        default=None, repr=False
    )

    def __post_init__(self) -> None:
        for expr in (self.outcome, *self.terms):
            sealed(expr)


def with_column(template: Template, name: str, values: Floats) -> tuple[Template, Expression]:
    """The template with one more number for each member, and the Param that stands for it."""
    param = Param(mutable=True, initialize=float(values[0]), name=name)
    param.construct()
    columns = [*template.columns, Column(param, name, name)]
    return replace(template, columns=columns, data=np.column_stack([template.data, values])), param


def data_of(template: Template, member: int = 0) -> dict[int, Any]:
    """One scenario's data, by the id of each Param."""
    params = (id(column.param) for column in template.columns)
    return dict(zip(params, template.data[member].tolist(), strict=True))


def columns_of(template: Template) -> dict[int, Floats]:
    """Its data, by the id of each Param."""
    return {id(column.param): template.data[:, k] for k, column in enumerate(template.columns)}


@dataclass
class ScenarioTerms:
    """Scenarios that are written out one by one, as numbers."""

    read: LinearRows
    ids: Ints  # of `read.variables`
    coefs: Floats  # `read.coefs`
    scenario_of_row: Ints  # -1: the row belongs to no scenario
    output_of_row: Ints  # -1 for a constraint, 0 for the outcome, k + 1 for expectation k's term


@dataclass
class Expectation:
    """lower <= first + E[term] <= upper; a missing side is infinite."""

    source: Any  # the user's ConstraintData, or a Row
    first: Expression
    lower: float
    upper: float


@dataclass(frozen=True)
class Chance:
    """Rows of the scenarios that need only hold, all together, with this probability."""

    name: str
    probability: float
    confidence: float | None
    method: str
    entries: dict[int, str]  # by the id of each row, its name within a scenario


@dataclass
class Problem:
    model: Model
    objective: Any  # the user's ObjectiveData
    sense: int  # 1 to minimise, -1 to maximise
    decisions: list[Variable]  # the first stage: the order of every decision vector
    cost: Expression  # the objective's first-stage part
    rows: list[Row]  # on the first stage alone
    templates: list[Template]
    labels: pd.Index
    probabilities: Floats
    sample_size: float | None  # None: unequal probabilities, and none declared
    expectations: list[Expectation] = field(default_factory=list)
    nominal: list[Row] = field(default_factory=list)  # tie scenarios, and are kept as written
    # (copy, decision): first-stage copies that the non-anticipativity rows in `links` make equal.
    # Expressions may use either; `decisions` and `rows` hold no copy and no link.
    copies: list[tuple[Variable, Variable]] = field(default_factory=list)
    links: list[Row] = field(default_factory=list)
    written_out: bool = False  # the templates' variables and rows are the model's own, one to one
    ordered: bool = True  # False: the scenarios' order says nothing about time
    # (variable, side): limits of copies that the scenarios' rows state, and that bind no other
    scenario_limits: Sequence[tuple[Variable, str]] = ()
    definitions: Sequence[DefinedMean] = ()  # each may use the variables of later ones
    idle: Sequence[Variable] = ()  # of a reformulation that the rows do without
    chances: Sequence[Chance] = ()  # their rows are among the templates'
    risk: Risk | None = None  # with it, the objective is a blend of the outcomes' mean and CVaR
    # If this is a risk-averse problem with its threshold written out: that one. `replace` drops it.
    implicit: Problem | None = field(default=None, init=False, repr=False)
    # The linear terms, if describing the model has read them already. `replace` drops them.
    terms_read: ScenarioTerms | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for expr in (self.cost, *(item.first for item in self.expectations)):
            sealed(expr)

    @property
    def size(self) -> int:
        return len(self.probabilities)

    @property
    def effective_size(self) -> float:
        """The sample size, or without one Kish's effective number of samples, 1 / sum(q^2)."""
        return self.sample_size or 1 / float(self.probabilities @ self.probabilities)

    def held_at(self, x: Floats) -> Problem:
        """With its first decisions held at x. The rows are kept only for any further decisions."""
        pairs = zip(self.decisions, x.tolist(), strict=False)
        rows = [Row(f"the decision {v.name}", v == value) for v, value in pairs if not v.fixed]
        return replace(self, rows=rows if len(x) == len(self.decisions) else rows + self.rows)

    def terms_with_recourse(self) -> Bools:
        """For each expectation, whether the recourse can move it."""
        found = np.zeros(len(self.expectations), bool)
        for template in self.templates:
            for k in np.flatnonzero(~found):
                recourse = set(map(id, template.variables))
                found[k] = not recourse.isdisjoint(map(id, leaves_in([template.terms[k]])))
        return found

    def recourse_tables(self, values: Floats) -> list[Floats]:
        """All the recourse in one vector, as a table of members x variables for each template."""
        shapes = [(len(t.members), len(t.variables)) for t in self.templates]
        parts = np.split(values, np.cumsum(np.prod(shapes, axis=1))[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def subset(self, positions: Ints) -> Problem:
        """The problem on these distinct scenarios alone, without rows that tie scenarios."""
        renumbered = np.full(self.size, -1)
        renumbered[positions] = np.arange(len(positions))
        templates = []
        for template in self.templates:
            members = renumbered[template.members]
            kept = members >= 0
            if kept.any():
                templates.append(replace(template, members=members[kept], data=template.data[kept]))
        mass = self.probabilities[positions]
        mass = mass if mass.any() else np.ones(len(mass))  # scenarios kept for their constraints
        return replace(
            self,
            templates=templates,
            labels=self.labels[positions],
            probabilities=mass / mass.sum(),
            sample_size=self.sample_size and self.sample_size * len(positions) / self.size,
            nominal=[],
        )
