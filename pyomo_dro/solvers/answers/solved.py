"""A decision in each scenario: its recourse, and the tables of `by_scenario` and `duals`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pyomo.core.base import Constraint, Expression, Objective, Param, Suffix, Var

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimum, ScenarioValues
from pyomo_dro.errors import DROError, OptionError
from pyomo_dro.expressions.walker import Columns, Value, Walker, bounds_of, is_constant
from pyomo_dro.labels import index_from
from pyomo_dro.scenarios.builder.recipe import Recipe
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.first_stage_bounds import decision_by_id
from pyomo_dro.scenarios.problem import Problem, Row, columns_of, with_column
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.answers.names import Catalogue, Name, NamedEntry
from pyomo_dro.solvers.answers.prices import FINE_TOL, Prices
from pyomo_dro.solvers.answers.rounding import rounded_decision
from pyomo_dro.solvers.answers.state import Key, ModelState
from pyomo_dro.solvers.call import SolverChoice, public_call
from pyomo_dro.solvers.chance.optimizer import ChanceOptimizer
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.solvers.solution import Solution

_ROOM = 1e-9  # relative: a term that is held to its earlier level may pass it by this much


@dataclass(eq=False)
class SolvedModel:
    """It keeps no optimizer and no recourse until it is asked, and is left out of a pickle."""

    problem: Problem
    x: Floats
    solver: SolverChoice
    found: Optimum | ScenarioValues | None = None  # on the samples as given, if known
    divergence: Divergence | None = None
    perturbation: Perturbation | None = None
    is_loaded: bool = False  # the model's variables hold the recourse
    met: Bools | None = None  # chance constraints x scenarios
    is_approximate: bool = False  # the chance constraints are met with room to spare
    _rounded: Floats | None = None

    def __post_init__(self) -> None:
        self.problem = replace(self.problem)  # without the terms that were read
        self.state = ModelState(self.problem.model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> SolvedModel:
        return self

    @contextmanager
    def as_solved(self) -> Iterator[None]:
        """Undo later edits to the model, for a while."""
        with public_call(), self.state.restored():
            yield

    @cached_property
    def _names(self) -> Catalogue:
        return Catalogue(self.problem, self.state)

    def by_scenario(self, name: Name) -> pd.Series | pd.DataFrame:
        with self.as_solved():
            entries = self._names.entries(name, (Var, Expression, Objective, Param))
            walker = _UnknownAsNaN(self.values)
            return self._table(name, entries, [walker.walk(entry.item) for entry in entries])

    def expression_sizes(self) -> dict[str, int]:
        """By the name of each Expression, the number of its entries in one scenario."""
        with self.as_solved():
            groups = {
                ".".join([*g[0].blocks, g[0].component.local_name]): g
                for g in self._names.groups(Expression)
            }
            if isinstance(record_of(self.problem.model).source, Recipe):
                groups.pop("outcome", None)  # joining the scenarios added it, and not the user
            return {name: len({x.key for x in self._names.placed(g)}) for name, g in groups.items()}

    def rounded(self, solution: Solution) -> Floats:
        """`x` in fewer digits, if that is as good as `solution`."""
        if self._rounded is None:
            with self.as_solved():
                self._rounded = rounded_decision(self, solution)
        return self._rounded

    def duals(self, name: Name) -> float | pd.Series | pd.DataFrame:
        with self.as_solved():
            entries = self._names.entries(name, (Constraint,))
            prices = self._duals(entries, Control(FINE_TOL))
        if any(self._prices.holds_recourse(entry.item) for entry in entries):
            return self._table(name, entries, prices)
        by_key = {entry.key: float(price) for entry, price in zip(entries, prices, strict=True)}
        if list(by_key) == [()]:
            return by_key[()]
        return pd.Series(list(by_key.values()), _index(list(by_key)), name=_text(name))

    def fill_suffixes(self, control: Control, recourse_only: bool = False) -> None:
        """Give each `dual` Suffix the constraints in its block that have a single dual.

        The recourse of a one-scenario model has them only if the problem is one of its samples.
        """
        model = self.problem.model
        if record_of(model).unjoined is not None:
            return  # such scenarios hold no Suffix, and looking would join them
        suffixes = {
            id(suffix.parent_block()): suffix
            for suffix in model.component_objects(Suffix, active=True)
            if suffix.local_name == "dual" and suffix.import_enabled()
        }
        if not suffixes:
            return
        is_single = all(len(template.members) == 1 for template in self.problem.templates)
        entries = [
            entry._replace(key=(number, *entry.key))
            for number, group in enumerate(self._names.groups(Constraint))
            for entry in self._names.placed(group)
            if self._prices.has_dual(entry.item)
            and (is_single if self._prices.holds_recourse(entry.item) else not recourse_only)
        ]
        if not entries:
            return
        prices = None
        with control.stoppable():
            try:
                prices = self._duals(entries, control.inner(FINE_TOL))
            except DROError as error:
                logger.warning("The Suffix 'dual' stays empty. %s", error)
        for entry, price in zip(entries, prices or [], strict=False):
            block = entry.item.parent_block()
            while block is not None:
                if id(block) in suffixes:
                    suffixes[id(block)][entry.item] = float(np.ravel(price)[0])
                block = block.parent_block()

    @cached_property
    def _prices(self) -> Prices:
        return Prices(self)

    def _duals(self, entries: list[NamedEntry], control: Control) -> list[Value]:
        """Copies of a first-stage constraint, one in each scenario, share one limit."""
        prices = self._prices
        if not any(prices.has_dual(entry.item) for entry in entries):
            raise OptionError(
                f"Constraint '{entries[0].item.name}' has no dual, since it was deactivated, or "
                "rewritten as a disjunction, a chance constraint or a link between scenarios."
            )
        groups: dict[Key, list[Any]] = defaultdict(list)
        for entry in entries:
            if prices.has_dual(entry.item) and not prices.holds_recourse(entry.item):
                groups[entry.key].append(entry.item)
        shared = dict(zip(groups, prices.of_limits(list(groups.values()), control), strict=True))
        return [
            prices.in_scenario(entry.item, control)
            if prices.holds_recourse(entry.item)
            else shared.get(entry.key, math.nan)
            for entry in entries
        ]

    def _table(self, name: Name, entries: list[NamedEntry], values: list[Value]) -> Any:
        column_of = {key: k for k, key in enumerate(dict.fromkeys(entry.key for entry in entries))}
        table = np.full((self.problem.size, len(column_of)), math.nan, order="F")
        for (scenario, key, _), value in zip(entries, values, strict=True):
            if scenario is None:
                table[:, column_of[key]] = value
            else:
                table[scenario, column_of[key]] = np.ravel(value)[0]
        table += 0.0
        if list(column_of) == [()]:
            return pd.Series(table[:, 0], self.problem.labels, name=_text(name))
        return pd.DataFrame(table, self.problem.labels, _index(list(column_of)))

    @cached_property
    def values(self) -> Columns:
        """By id, each variable and each uncertain Param: a number, or one for each sample."""
        problem = self.problem
        known = decision_by_id(problem, self.x)
        for template, recourse in zip(problem.templates, self._recourse(), strict=True):
            own = columns_of(template) | dict(
                zip(map(id, template.variables), recourse.T, strict=True)
            )
            known |= own if len(recourse) > 1 else {key: x.item() for key, x in own.items()}
        for variable, expr, _ in reversed(problem.definitions):
            known[id(variable)] = Walker(known).walk(expr)
        return known

    def _recourse(self) -> list[Floats]:
        """For each template, members x variables. NaN in a scenario that has none."""
        problem, found = self.problem, self.found
        if self.is_loaded:
            loaded = [np.array([[v.value for v in t.variables]], float) for t in problem.templates]
            if not any(np.isnan(values).any() for values in loaded):
                return loaded
        if isinstance(found, Optimum) and found.status == "locally_optimal":
            # Another solve might end at another local optimum.
            return optimizer_for(problem, self.solver).recourse(found, Control())
        tables = [np.full((len(t.members), len(t.variables)), math.nan) for t in problem.templates]
        feasible = np.ones(problem.size, bool) if found is None else np.isfinite(found.losses)
        if not feasible.any() or not any(table.size for table in tables):
            return tables
        if found is not None and problem.expectations:
            problem = _with_terms_held(problem, found.terms)
        problem = replace(problem, risk=None)
        if not feasible.all():
            problem = alone(problem, np.flatnonzero(feasible))
        recourse = iter(self._best_recourse(problem, feasible))
        for template, table in zip(self.problem.templates, tables, strict=True):
            if (kept := feasible[template.members]).any():
                table[kept] = next(recourse)
                lowers, uppers, _ = bounds_of(template.variables, columns_of(template))
                for column, lower, upper in zip(table.T, lowers, uppers, strict=True):
                    np.clip(column, lower, upper, out=column)  # or rounding leaves a -1e-13
        return tables

    def _best_recourse(self, problem: Problem, feasible: Bools) -> list[Floats]:
        control, q = Control(FINE_TOL), problem.probabilities
        if self.met is not None and problem.chances:
            chances = ChanceOptimizer(problem, partial(optimizer_for, solver=self.solver))
            return chances.recourse_at(self.x, self.met[:, feasible], None, q, control)
        if problem.expectations or problem.nominal:
            optimizer = optimizer_for(problem.held_at(self.x), self.solver)
            optimum = optimizer.minimise(None, q, control)
        else:
            optimizer = optimizer_for(problem, self.solver)
            optimum = Optimum.at(self.x, q)
        return optimizer.recourse(optimum, control)


def alone(problem: Problem, positions: ArrayLike) -> Problem:
    """These scenarios with equal probabilities, since their own may all be zero."""
    return replace(problem, probabilities=np.ones(problem.size)).subset(np.asarray(positions))


class _UnknownAsNaN(Walker):
    """A variable that no constraint or objective uses has no value."""

    def leaf(self, leaf: Any) -> Value:
        return super().leaf(leaf) if is_constant(leaf) else math.nan


def _with_terms_held(problem: Problem, terms: Floats) -> Problem:
    """The scenarios alone, each with the share of the expectations' limits that it had."""
    templates = []
    for template in problem.templates:
        rows = list(template.rows)
        for item, term, levels in zip(problem.expectations, template.terms, terms, strict=True):
            own = np.nan_to_num(levels[template.members], posinf=0.0, neginf=0.0)
            for sign, limit in ((1, item.upper), (-1, item.lower)):
                if math.isfinite(limit) and not is_constant(term):
                    template, cap = with_column(template, "level", sign * own + _ROOM * np.abs(own))
                    rows.append(Row(item.source.name, sign * (item.first + term) <= cap))
        templates.append(replace(template, rows=rows, terms=[]))
    return replace(problem, templates=templates, expectations=[], written_out=False)


def _index(keys: list[Key]) -> pd.Index:
    if len(set(map(len, keys))) == 1 and len(keys[0]) > 1:
        return pd.MultiIndex.from_tuples(keys)
    return pd.Index(list(map(index_from, keys)), tupleize_cols=False)


def _text(name: Name) -> str:
    return name if isinstance(name, str) else str(name.name)
