"""A model's components and their contents at one time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, is_not
from typing import Any, NamedTuple

from pyomo.core.base import Block, Constraint, Expression, Objective, Param, Var

from pyomo_dro.expressions.private import (
    BODY,
    DOMAIN,
    FIXED,
    RELATION,
    SIDES,
    VALUE,
    components_in,
    entries_of,
)
from pyomo_dro.garbage import building_to_last
from pyomo_dro.labels import index_parts
from pyomo_dro.scenarios.declaration import Record, record_of
from pyomo_dro.scenarios.problem import Model

Key = tuple[Hashable, ...]

_FIELDS: dict[type, tuple[str, ...]] = {
    Var: (*SIDES, DOMAIN, FIXED, VALUE),
    Param: (VALUE,),
    Constraint: (RELATION,),
    Expression: (BODY,),
    Objective: (BODY,),
    Record: ("declaration", "source"),
}


class Located(NamedTuple):
    """A component, with the names and the indices of the blocks around it."""

    blocks: tuple[str, ...]
    prefix: Key
    component: Any
    entries: dict[Any, Any]
    scenario: int | None  # of a builder's model that is not yet a block of the joined one


class ModelState:
    """It holds references and copies no expression, since expressions never change."""

    def __init__(self, model: Model) -> None:
        record = record_of(model)
        self.components: list[Located] = []
        self._items: dict[type, list[Any]] = {kind: [] for kind in _FIELDS} | {Record: [record]}
        self._counterpart = record.applied and record.applied.block
        with building_to_last():
            if (unjoined := record.unjoined) is None:
                self._visit(model, (), (), None)
            else:
                self._items[Var] += unjoined.decisions
                for k, label in enumerate(unjoined.declaration.labels):
                    self._visit(unjoined.scenarios[k], ("scenario",), index_parts(label), k)
            self._contents = [
                (items, field, list(map(attrgetter(field), items)))
                for kind, items in self._items.items()
                for field in _FIELDS[kind]
            ]

    def _visit(self, block: Any, blocks: tuple[str, ...], prefix: Key, scenario: Any) -> None:
        for component in components_in(block):
            kind = Var if isinstance(component, Var) else component.ctype
            if kind in _FIELDS and (kind is not Param or component.mutable):
                entries = dict(entries_of(component))
                self._items[kind] += entries.values()
                self.components.append(Located(blocks, prefix, component, entries, scenario))
            elif isinstance(component, Block) and not component.is_reference():
                inner = (*blocks, component.local_name)
                for index, child in entries_of(component).items():
                    if child is not self._counterpart:
                        self._visit(child, inner, prefix + index_parts(index), scenario)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Undo the edits made since, for a while."""
        edits = []
        for items, field, old in self._contents:
            new = list(map(attrgetter(field), items))
            changed = compress(range(len(new)), map(is_not, new, old))
            edits += [(items[k], field, old[k], new[k]) for k in changed]
        try:
            for item, field, then, _ in edits:
                setattr(item, field, then)
            yield
        finally:
            for item, field, _, now in edits:
                setattr(item, field, now)
