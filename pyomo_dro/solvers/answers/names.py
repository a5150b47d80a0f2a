"""From the name that a user gives to its entries, each with its scenario and the rest of its index.

`sold[s, j]`, `day[s].sold[j]` and a one-scenario model's `sold[j]` all have the index j.
"""

from __future__ import annotations

import datetime
import difflib
import re
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

from pyomo.core.base.component import ComponentBase

from pyomo_dro.errors import OptionError
from pyomo_dro.expressions.walker import leaves_in
from pyomo_dro.labels import index_parts, label_starts, plain_label
from pyomo_dro.scenarios.declaration import Scenarios, record_of
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.scenarios.written_out.ownership import Axes
from pyomo_dro.solvers.answers.state import Key, Located, ModelState

Name: TypeAlias = str | ComponentBase

_SUBSCRIPT = re.compile(r"\[(.*?)\](?=\.|$)")
_WILDCARDS = ("*", ":", "**", "...")
_READABLE = (str, Number, datetime.date, datetime.time)


class NamedEntry(NamedTuple):
    scenario: int | None  # None if it belongs to no one scenario
    key: Key
    item: Any


class Catalogue:
    def __init__(self, problem: Problem, state: ModelState) -> None:
        self.problem, self.state = problem, state
        self.position = {index_parts(label): k for k, label in enumerate(problem.labels.tolist())}

    def entries(self, name: Name, kinds: tuple[type, ...]) -> list[NamedEntry]:
        text = name if isinstance(name, str) else getattr(name, "name", None)
        if not isinstance(text, str):
            raise OptionError(f"Give a component or its name, not {type(name).__name__}.")
        found = self.placed(self._components(text, kinds))
        parts = ",".join(_SUBSCRIPT.findall(text)).split(",")
        wanted = plain_label(",".join(part for part in parts if part.strip() not in _WILDCARDS))
        if wanted:
            found = [
                entry._replace(key=entry.key[width:])
                for entry in found
                for width in range(1, len(entry.key) + 1)
                if plain_label(entry.key[:width]) == wanted
            ]
        if not found:
            raise OptionError(
                f"'{text}' has no such entry. Leave the scenario out of the index, or give the "
                "name alone to see all entries."
            )
        return found

    @cached_property
    def _by_path(self) -> dict[str, list[Located]]:
        """A component in an indexed Block has one path, such as "day.sold", for all its copies."""
        found: dict[str, list[Located]] = {}
        for each in self.state.components:
            found.setdefault(".".join([*each.blocks, each.component.local_name]), []).append(each)
        return found

    def groups(self, kind: type) -> list[list[Located]]:
        return [group for group in self._by_path.values() if isinstance(group[0].component, kind)]

    def _components(self, text: str, kinds: tuple[type, ...]) -> list[Located]:
        """Blocks may be left out of a name, as long as one component is meant."""
        by_path = self._by_path
        path = text if text in by_path else _SUBSCRIPT.sub("", text).replace("'", "")
        matches = [path] if path in by_path else [p for p in by_path if p.endswith(f".{path}")]
        suitable = {p: own for p, own in by_path.items() if isinstance(own[0].component, kinds)}
        chosen = [match for match in matches if match in suitable]
        if f"scenario.{path}" in chosen:
            chosen = [f"scenario.{path}"]
        if len(chosen) == 1:
            return suitable[chosen[0]]
        if chosen:
            listed = " or ".join(f"'{match.removeprefix('scenario.')}'" for match in chosen[:5])
            raise OptionError(f"Several components are called '{text}'. Write {listed}.")
        what = " or ".join(kind.__name__ for kind in kinds)
        known = list(dict.fromkeys(each.removeprefix("scenario.") for each in suitable))
        near = difflib.get_close_matches(path, known, n=12, cutoff=0.0)
        raise OptionError(
            f"The solved model has no {what} '{text}'. It has: {', '.join(near) or 'none'}."
        )

    def placed(self, components: list[Located]) -> list[NamedEntry]:
        keys = [each.prefix + index_parts(index) for each in components for index in each.entries]
        items = [item for each in components for item in each.entries.values()]
        declaration = record_of(self.problem.model).declaration
        if not isinstance(declaration, Scenarios) or not items:
            return [NamedEntry(None, _readable(k), x) for k, x in zip(keys, items, strict=True)]
        axes = Axes(declaration)
        owners = [owner for each in components for owner in self._owners(each, axes)]
        is_known = any(owner is not None for owner in owners)
        is_decision = not is_known and self._are_decisions(items)
        width = len(next(iter(self.position)))
        own = [None if k is None else index_parts(declaration.labels[k]) for k in owners]
        for start in () if is_decision else label_starts(keys, own):
            scenarios = [self.position.get(key[start : start + width]) for key in keys]
            if None not in scenarios and (is_known or len(set(scenarios)) == self.problem.size):
                owners, keys = scenarios, [key[:start] + key[start + width :] for key in keys]
                break
        return list(map(NamedEntry, owners, map(_readable, keys), items))

    def _owners(self, located: Located, axes: Axes) -> list[int | None]:
        """By the scenario Set in the index, or else by the variables."""
        if located.scenario is not None:
            return [located.scenario] * len(located.entries)
        if (certain := axes.certain(located.component, list(located.entries))) is not None:
            return list(certain.tolist())
        owners = []
        for item in located.entries.values():
            leaves = leaves_in([getattr(item, "expr", item)])
            found = {self._owner_of.get(id(leaf)) for leaf in leaves} - {None}
            owners.append(found.pop() if len(found) == 1 else None)
        return owners

    @cached_property
    def _owner_of(self) -> dict[int, int]:
        return {id(v): int(t.members[0]) for t in self.problem.templates for v in t.variables}

    def _are_decisions(self, items: list[Any]) -> bool:
        """Three items that are numbered like three scenarios are still items."""
        first = {id(getattr(x, "original", x)) for x in self.problem.decisions + self.problem.rows}
        return all(id(item) in first for item in items)


def _readable(key: Key) -> Key:
    """Modelling frameworks index by objects of their own, which print as their labels."""
    return tuple(part if isinstance(part, _READABLE) else str(part) for part in key)
