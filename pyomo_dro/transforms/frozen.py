"""Stops a counterpart from being solved once something that it was built on has changed.

It holds copies of the probabilities, the samples and the components that it replaces.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from pyomo.core import Block, Constraint, value
from pyomo.core.base.objective import ScalarObjective

from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.walker import leaves_in, operations_in
from pyomo_dro.scenarios.data.probabilities import read_probabilities
from pyomo_dro.scenarios.data.samples import read_table
from pyomo_dro.scenarios.declaration import Samples, record_of
from pyomo_dro.scenarios.declare import entries
from pyomo_dro.scenarios.movable import expressions_of
from pyomo_dro.scenarios.problem import Expression, Problem, Variable
from pyomo_dro.scenarios.snapshot import Snapshot, is_deleted
from pyomo_dro.transforms.perturbation.reading import range_of

_SLACK = 1e-6  # a variable may be fixed at a solver's value, which meets its bounds only roughly


class Frozen:
    """What a counterpart takes as given. With `is_copied`, it has recourse variables of its own."""

    rows: Sequence[Any] = ()  # of the first stage, if big Ms were derived from them

    def __init__(self, problem: Problem, replaced: list[Any], is_copied: bool) -> None:
        self.model, self.labels = problem.model, problem.labels
        self.kind = "divergence"
        self.probabilities = problem.probabilities
        self.data = problem.templates[0].data
        self.values = values_of(_dropped_leaves(problem))
        self.ranges: list[tuple[Variable, float, float]] = []
        declaration: Any = record_of(self.model).declaration
        # The counterpart has other variables and numbers in the place of these.
        self.copied: list[Any] = []
        operations = operations_in(item.expr for item in replaced)
        watched = [*replaced, *(node for node in operations if node.is_component_type())]
        if is_copied:
            recourse = [v for template in problem.templates for v in template.variables]
            watched += recourse
            self.copied = recourse + [column.param for column in problem.templates[0].columns]
            self.copied += entries(getattr(declaration, "uncertain", []))
        # All samples share a fixed variable, which would be recourse if it were free.
        self.fixed: list[Variable] = []
        if isinstance(declaration, Samples):
            first_stage = set(map(id, entries(declaration.first_stage)))
            self.fixed = [
                leaf
                for leaf, _ in values_of(leaves_in(item.expr for item in replaced))
                if leaf.is_variable_type() and id(leaf) not in first_stage
            ]
        self.snapshot = Snapshot(watched)

    def hold_numbers(self, problem: Problem) -> None:
        """For a perturbation: which moves hurt, and which rows bind, depend on these."""
        self.kind = "perturbation"
        symbolic = {id(v) for v in problem.decisions} | {id(copy) for copy, _ in problem.copies}
        symbolic |= {id(c.param) for template in problem.templates for c in template.columns}
        leaves = leaves_in(expr for t in problem.templates for _, expr in expressions_of(t))
        self.values += values_of(leaf for leaf in leaves if id(leaf) not in symbolic)
        self.ranges = [(variable, *range_of(variable)) for variable in problem.decisions]

    def hold_first_stage(self, problem: Problem) -> None:
        """For chance constraints: their quantiles and big Ms rest on all the model's numbers."""
        self.hold_numbers(problem)
        self.kind = "divergence"
        self.rows = [row for row in problem.rows if getattr(row, "ctype", None) is Constraint]
        self.values += values_of(leaves_in(row.expr for row in self.rows))
        self.snapshot = Snapshot([*self.snapshot, *self.rows])

    def change(self, block: Any) -> str | None:
        """The first thing that no longer holds for the counterpart on `block`."""
        return self._in_numbers() or self._in_components(block) or self._in_data()

    def _in_numbers(self) -> str | None:
        for leaf in [*self.fixed, *(leaf for leaf, _ in self.values)]:
            if not leaf.is_fixed():
                return f"'{leaf.name}' is no longer fixed"
        for leaf, old in self.values:
            if (new := value(leaf, exception=False)) != old:
                return f"'{leaf.name}' has changed from {old} to {new}"
        for variable, lower, upper in self.ranges:
            if not _is_within(variable, lower, upper):
                return f"'{variable.name}' is no longer held within [{lower:g}, {upper:g}]"
        return None

    def _in_components(self, block: Any) -> str | None:
        if (item := self.snapshot.changed()) is not None:
            return f"'{item.name}' has been changed"
        for item in self.snapshot:
            if is_deleted(item):
                return f"'{item.name}' has been deleted"
        for row in (row for row in self.rows if not row.active):
            return f"'{row.name}' has been deactivated"
        copied = set(map(id, self.copied))
        for row in _rows_outside(self.model, block) if copied else ():
            for leaf in leaves_in([row.expr]):
                if id(leaf) in copied:
                    return f"'{row.name}' has come to use '{leaf.name}', which varies by scenario"
        return None

    def _in_data(self) -> str | None:
        declaration: Any = record_of(self.model).declaration
        if isinstance(declaration, Samples):
            table = read_table(self.model, declaration.samples)
            if not np.array_equal(table.data, self.data):
                return "the samples have changed"
        given = read_probabilities(self.model, declaration.probabilities, self.labels)
        if not np.array_equal(given / given.sum(), self.probabilities):
            return "the probabilities have changed"
        return None


def values_of(leaves: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The Params and fixed variables among them, each once and with its value."""
    given = {id(leaf): leaf for leaf in leaves if leaf.is_fixed() and leaf.is_component_type()}
    return [(leaf, value(leaf, exception=False)) for leaf in given.values()]


def _dropped_leaves(problem: Problem) -> Iterator[Any]:
    """What the objective and expectations hold, but the description has as numbers or not at all.

    These are the limits of a range, and the weights of scenarios that are written out.
    """
    relations = [item.source.expr for item in problem.expectations]
    ranges = [r.args[::2] for r in relations if r.nargs() == 3]
    yield from leaves_in(x for sides in ranges if all(x is not None for x in sides) for x in sides)
    if problem.written_out:
        given = [
            x
            for x in leaves_in(
                [
                    problem.objective.expr,
                    *relations,
                    *(item.row.expr for item in problem.definitions),
                ]
            )
            if x.is_fixed()
        ]
        parts = [problem.cost, *(item.first for item in problem.expectations)]
        parts += [part for t in problem.templates for part in (t.outcome, *t.terms)]
        kept = set(map(id, leaves_in(parts))) if given else set()
        yield from (leaf for leaf in given if id(leaf) not in kept)


def _rows_outside(model: Any, block: Any) -> Iterator[Any]:
    yield from model.component_data_objects(Constraint, active=True, descend_into=False)
    for child in model.component_data_objects(Block, active=True, descend_into=False):
        if child is not block:
            yield from _rows_outside(child, block)


def _is_within(variable: Variable, lower: float, upper: float) -> bool:
    low, high = range_of(variable)
    slack = _SLACK * max(1, abs(variable.value or 0)) if variable.fixed else 0.0
    return low >= lower - slack and high <= upper + slack


class CheckedObjective(ScalarObjective):
    """Every solver and file writer reads `expr`, on each solve, so the check sits there."""

    frozen: Frozen | None = None

    @property
    def expr(self) -> Expression:
        if self.frozen is not None and (change := self.frozen.change(self.parent_block())):
            name = f"'dro.{self.frozen.kind}'"
            raise ModelError(
                f"The counterpart is out of date: since {name} was applied, {change}. "
                f"Apply {name} again, or call dro.solve; either one rewrites it."
            )
        return super().expr

    @expr.setter
    def expr(self, expr: Expression) -> None:
        self.set_value(expr)


def guard(block: Any, frozen: Frozen) -> None:
    """Give the counterpart on `block` an objective that checks it is current."""
    plain = block.objective
    block.del_component(plain)
    block.objective = CheckedObjective(expr=plain.expr, sense=plain.sense)
    block.objective.frozen = frozen


def is_stale(block: Any) -> bool:
    frozen = getattr(block.component("objective"), "frozen", None)
    return frozen is not None and frozen.change(block) is not None
