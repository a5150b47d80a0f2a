"""A scenario with raw numbers, taken apart into its shape and its numbers, and put back together.

Two scenarios that differ only in their data have equal shapes. The linear reader multiplies out
sums and constant factors, since Pyomo writes 1 * x as x and drops a term of 0. Nonlinear operations
stay as they are written: a `Form` would simplify them differently for different numbers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

from pyomo.core.base import Var
from pyomo.core.expr.relational_expr import RelationalExpression

from pyomo_dro.expressions.linear import Terms
from pyomo_dro.expressions.relations import differences_of
from pyomo_dro.expressions.walker import name_of_operation
from pyomo_dro.scenarios.builder.joining import Place, place_of
from pyomo_dro.scenarios.problem import Expression, Row, Variable

# A part is one sum: (kind, place or number, side), then (term, argument) for each step into a
# nonlinear term. Its terms are None for the constant, a variable's place, or a nonlinear term's
# number.
Part: TypeAlias = tuple[Hashable, ...]
Key: TypeAlias = tuple[Part, Any]


class Skeleton:
    def __init__(self, root: Any) -> None:
        self.shape: dict[Hashable, Hashable] = {}
        self.numbers: dict[Key, float] = defaultdict(float)  # one that is missing is 0
        self.variables: dict[Place, Variable] = {}
        self.operations: dict[Key, Expression] = {}
        self._root = root
        self._places: dict[int, Place] = {}

    def add(self, part: Part, expr: Expression) -> None:
        terms = Terms()
        self.numbers[part, None] = float(terms.add(expr))
        for variable, coef in zip(terms.variables, terms.coefs, strict=True):
            self.numbers[part, self.place(variable)] += coef
        for count, (coef, operation) in enumerate(terms.nonlinear):
            self.numbers[part, count] = coef
            self.operations[part, count] = operation
            self.shape[part, count] = name_of_operation(operation), operation.nargs()
            for position, argument in enumerate(operation.args):
                self.add((*part, count, position), argument)

    def add_row(self, row: Any) -> None:
        for side, (excess, is_equality) in enumerate(differences_of(row)):
            part = ("row", place_of(row, self._root), side)
            self.shape[part] = is_equality
            self.add(part, excess)

    def add_variable(self, variable: Variable) -> None:
        place = self.place(variable)
        self.shape["domain", place] = None if variable.fixed else variable.domain.get_interval()
        for side, bound in enumerate([variable.value] * 2 if variable.fixed else variable.bounds):
            if bound is not None:
                self.shape["bound", place, side] = True
                self.numbers[("bound", place, side), None] = bound

    def matches(self, other: Skeleton) -> bool:
        return (self.shape, self.numbers) == (other.shape, other.numbers)

    def place(self, variable: Variable) -> Place:
        """A shared variable and its copy in the scenario have the same place."""
        if id(variable) not in self._places:
            block = variable.parent_block()
            while block is not self._root and block.parent_block() is not None:
                block = block.parent_block()
            place = self._places[id(variable)] = place_of(variable, block)
            self.variables.setdefault(place, variable)
        return self._places[id(variable)]


def skeleton_of(scenario: Any, rows: Iterable[Any], outcome: Expression) -> Skeleton:
    skeleton = Skeleton(scenario)
    for row in rows:
        if not isinstance(row, Row):  # that restates a first-stage bound, which is added below
            skeleton.add_row(row)
    skeleton.add(("outcome", (), 0), outcome)
    for variable in scenario.component_data_objects(Var):
        skeleton.add_variable(variable)
    return skeleton


class SkeletonWriter:
    """Writes a skeleton's parts again, with other variables, and expressions for its numbers."""

    def __init__(
        self,
        skeleton: Skeleton,
        numbers: Mapping[Key, Expression],
        variable_at: Callable[[Place], Variable],
    ) -> None:
        self._operations, self._variable_at = skeleton.operations, variable_at
        self._parts: dict[Part, dict[Any, Expression]] = defaultdict(dict)
        for (part, term), number in numbers.items():
            self._parts[part][term] = number

    def write(self, part: Part) -> Expression:
        total = []
        for term, number in self._parts[part].items():
            if term is None:
                total.append(number)
            elif isinstance(term, int):
                operation = self._operations[part, term]
                args = tuple(self.write((*part, term, k)) for k in range(operation.nargs()))
                written = operation.create_node_with_local_data(args)
                if isinstance(written, RelationalExpression):  # the condition of an Expr_if
                    return written
                total.append(number * written)
            else:
                total.append(number * self._variable_at(term))
        return sum(total)
