"""Stops a counterpart from being solved once a number that it was built on has changed.

Which moves hurt, and which rows bind, depend on the values of Params and fixed variables, and on
the first stage's bounds. So those cannot stay symbolic in the counterpart.
"""

from __future__ import annotations

from typing import Any

from pyomo.core import value
from pyomo.core.base.objective import ScalarObjective

from pyomo_dro.errors import ModelError
from pyomo_dro.scenarios.linear import leaves_in
from pyomo_dro.scenarios.movable import expressions_of
from pyomo_dro.scenarios.problem import Expression, Problem, Variable
from pyomo_dro.transforms.perturbation.reading import range_of

_SLACK = 1e-6  # a variable may be fixed at a solver's value, which meets its bounds only roughly


class Frozen:
    """The numbers that a rewrite of the problem takes as given."""

    def __init__(self, problem: Problem) -> None:
        symbolic = {id(v) for v in problem.decisions} | {id(copy) for copy, _ in problem.copies}
        symbolic |= {id(c.param) for template in problem.templates for c in template.columns}
        leaves = leaves_in(expr for t in problem.templates for _, expr in expressions_of(t))
        given = {id(leaf): leaf for leaf in leaves if id(leaf) not in symbolic and leaf.is_fixed()}
        self.values = [
            (leaf, value(leaf, exception=False))
            for leaf in given.values()
            if leaf.is_component_type()
        ]
        self.ranges = [(variable, *range_of(variable)) for variable in problem.decisions]

    def change(self) -> str | None:
        """The first that no longer holds."""
        for leaf, old in self.values:
            if not leaf.is_fixed():
                return f"'{leaf.name}' is no longer fixed"
            if (new := value(leaf, exception=False)) != old:
                return f"'{leaf.name}' has changed from {old} to {new}"
        for variable, lower, upper in self.ranges:
            if not _is_within(variable, lower, upper):
                return f"'{variable.name}' is no longer held within [{lower:g}, {upper:g}]"
        return None


def _is_within(variable: Variable, lower: float, upper: float) -> bool:
    low, high = range_of(variable)
    slack = _SLACK * max(1, abs(variable.value or 0)) if variable.fixed else 0.0
    return low >= lower - slack and high <= upper + slack


class CheckedObjective(ScalarObjective):
    """Every solver and file writer reads `expr`, on each solve, so the check sits there."""

    frozen: Frozen | None = None

    @property
    def expr(self) -> Expression:
        if self.frozen is not None and (change := self.frozen.change()):
            raise ModelError(
                f"The counterpart is out of date: since 'dro.perturbation' was applied, {change}. "
                "Apply 'dro.perturbation' again, or call dro.solve; either one rewrites it."
            )
        return super().expr

    @expr.setter
    def expr(self, expr: Expression) -> None:
        self.set_value(expr)


def guard(block: Any, problem: Problem) -> None:
    """Give the counterpart of `problem` on `block` an objective that checks it is current."""
    plain = block.objective
    block.del_component(plain)
    block.objective = CheckedObjective(expr=plain.expr, sense=plain.sense)
    block.objective.frozen = Frozen(problem)


def is_stale(block: Any) -> bool:
    frozen = getattr(block.component("objective"), "frozen", None)
    return frozen is not None and frozen.change() is not None
