"""Bulk creation of variables and constraints, filed under the names of their originals."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from pyomo.common.modeling import unique_component_name
from pyomo.core import Any as AnyIndex
from pyomo.core import Block, Constraint, Var

from pyomo_dro.expressions.private import entries_of, put_copy, put_row
from pyomo_dro.labels import index_from, index_parts
from pyomo_dro.scenarios.problem import Expression, Variable


def indexed_rows(keys: Iterable[Any], relations: Iterable[Expression]) -> Any:
    component = Constraint(AnyIndex)
    component.construct()
    for key, relation in zip(keys, relations, strict=True):
        put_row(component, key, relation)
    return component


class ComponentCopies:
    """A block of indexed components: the copy of `sold[j]` for scenario 3 is `sold[3, j]`."""

    def __init__(self, parent: Any, name: str, kind: type) -> None:
        self.block = Block(concrete=True)
        parent.add_component(name, self.block)
        self._kind = kind
        self._components: dict[tuple[str, str], Any] = {}

    def place(self, original: Any, prefix: tuple[int, ...]) -> tuple[Any, tuple[Any, ...]]:
        """The component for copies of `original`, and an index that is free after `prefix`."""
        source = original.parent_component() if hasattr(original, "parent_component") else None
        units = source.get_units() if source is not None and self._kind is Var else None
        named = source is not None and source.parent_block() is not None
        name = source.local_name if source is not None and named else "auxiliary"
        component = self._components.get((name, str(units)))
        if component is None:
            options = {"dense": False, "units": units} if self._kind is Var else {}
            component = self._components[name, str(units)] = self._kind(AnyIndex, **options)
            self.block.add_component(unique_component_name(self.block, name), component)
        if named:
            index = index_parts(original.index())
            if (prefix or index) and index_from(prefix + index) not in entries_of(component):
                return component, index
        return component, (f"#{len(entries_of(component))}",)


def add_variables(
    block: Any, name: str, indices: Iterable[Any], start: float, lower: float | None = None
) -> list[Variable]:
    """The entries of a new indexed Var on the block."""
    component, pattern = Var(AnyIndex, dense=False), Var(initialize=start, bounds=(lower, None))
    block.add_component(name, component)
    pattern.construct()
    return [put_copy(component, index, pattern) for index in indices]
