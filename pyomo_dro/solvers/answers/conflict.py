"""A small set of the user's constraints that no decision meets together.

HiGHS's irreducible infeasible subsystem (IIS) gives it wherever the linear constraints conflict by
themselves. Where it takes integers, nonlinear terms, an expectation or a perturbation, constraints
are left out for as long as the rest stay infeasible (Chinneck and Dravnieks, 1991).
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import DROError, InfeasibleError
from pyomo_dro.expressions.linear import read_rows
from pyomo_dro.expressions.walker import bounds_of
from pyomo_dro.labels import first_few
from pyomo_dro.matrices import Bounds, Entries, Rows
from pyomo_dro.scenarios.builder.joining import is_joined
from pyomo_dro.scenarios.first_stage_bounds import columns_of_decisions, decision_bounds
from pyomo_dro.scenarios.problem import Problem, data_of
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.answers.resolve import resolve
from pyomo_dro.solvers.answers.solved import alone
from pyomo_dro.solvers.call import SolverChoice
from pyomo_dro.transforms.chance.sides import ChanceRows

_SECONDS = 5.0  # for the search; when they run out, the set is larger than it need be
_MOST_SHOWN = 10
_JOINED = re.compile(r"\bscenario\[.*?\]\.")  # what joining a builder's scenarios puts before names

Item = TypeVar("Item")


class Member(NamedTuple):
    """A constraint or a variable, and its scenario if it has one."""

    item: Any
    scenario: int | None


@contextlib.contextmanager
def naming_conflicts(
    problem: Problem,
    divergence: Divergence | None,
    perturbation: Perturbation | None,
    solver: SolverChoice,
    control: Control,
) -> Iterator[None]:
    """Gives an `InfeasibleError` its `rows`, `bounds` and `scenarios`, also in its text."""
    try:
        yield
    except InfeasibleError as error:
        if error.rows:  # chance constraints have named themselves
            raise
        if problem.chances:
            never = np.zeros((len(problem.chances), problem.size), bool)
            problem = ChanceRows(problem).enforcing(never)
        control = replace(Control.within(min(_SECONDS, control.seconds_left)), tol=control.tol)
        search = _ConflictSearch(problem, divergence, perturbation, solver, control)
        with control.stoppable(), contextlib.suppress(DROError):
            search.run(error.suspects)
        search.report(error)
        raise


class _ConflictSearch:
    def __init__(
        self,
        problem: Problem,
        divergence: Divergence | None,
        perturbation: Perturbation | None,
        solver: SolverChoice,
        control: Control,
    ) -> None:
        templates = [replace(template, outcome=0.0) for template in problem.templates]
        self.problem = replace(problem, cost=0.0, templates=templates, risk=None)
        self.original, self.divergence, self.perturbation = problem, divergence, perturbation
        self.solver, self.control = solver, control
        self.rows: list[Member] = []
        self.bounds: list[Member] = []

    def run(self, suspects: Sequence[int] | None) -> None:
        logger.info("looking for the constraints that conflict")
        if self.perturbation is not None:
            try:
                resolve(self.problem, None, None, self.solver, self.control)
            except InfeasibleError as error:  # the data as given is the cause
                self.perturbation, suspects = None, error.suspects
        if self.perturbation is None and suspects is not None and self._by_iis(suspects):
            return
        if self.perturbation is not None:
            from pyomo_dro.scenarios.movable import with_movable_data
            from pyomo_dro.transforms.perturbation.rewriter import Rewriter

            movable = with_movable_data(self.original)
            self.perturbation = Rewriter(movable, self.perturbation).perturbation  # sized for all
            templates = [replace(template, outcome=0.0) for template in movable.templates]
            self.problem = replace(movable, cost=0.0, templates=templates, risk=None)
            # A counterpart may hold each sample at several points, and number those instead.
            samples = [k for k in suspects or () if k < movable.size]
            is_enough = samples and self._is_infeasible(alone(self.problem, samples))
            suspects = samples if is_enough else None
        self._by_deletion(suspects)

    def _by_iis(self, suspects: Sequence[int]) -> bool:
        """On the first stage and these scenarios, without integrality and nonlinear rows."""
        problem, parts = self.problem, []
        lower, upper, _ = decision_bounds(problem)
        column_of, boxes = columns_of_decisions(problem), [Bounds(lower, upper)]
        rows, columns = list[Member](), [Member(variable, None) for variable in problem.decisions]
        pieces: list[tuple[Any, ...]] = [(None, problem.rows, [], {})]
        for template in problem.templates:
            for at in np.flatnonzero(np.isin(template.members, suspects)).tolist():
                data = data_of(template, at)
                pieces.append((int(template.members[at]), template.rows, template.variables, data))
        for scenario, own_rows, variables, data in pieces:
            self.control.check()
            column_of |= {id(variable): len(columns) + k for k, variable in enumerate(variables)}
            columns += [Member(variable, scenario) for variable in variables]
            rows += [Member(row, scenario) for row in own_rows]
            boxes.append(Bounds(*np.array(bounds_of(variables, data)[:2], float)))
            read = read_rows(own_rows, (), data)
            limits = np.array([read.lowers, read.uppers], float) - np.array(read.constants, float)
            limits[:, list(read.nonlinear)] = [[-np.inf], [np.inf]]
            places = [column_of[id(variable)] for variable in read.variables]
            parts.append(Rows(Entries.fixed(read.row_of_term, places, read.coefs), Bounds(*limits)))
        entries, sides = Rows.stack(parts)
        lp = LinearProgram(
            np.zeros(len(columns)), Bounds.join(*boxes), Rows(entries.merged(), sides)
        )
        in_rows, in_columns = lp.conflict(self.control)
        self.rows, self.bounds = [rows[k] for k in in_rows], [columns[k] for k in in_columns]
        return bool(self.rows or self.bounds)

    def _by_deletion(self, suspects: Sequence[int] | None) -> None:
        problem = self.problem
        kept = list(range(problem.size)) if suspects is None else list(suspects)
        if suspects is not None or not (problem.expectations or problem.nominal):
            templates = [replace(template, terms=[]) for template in problem.templates]
            problem = replace(problem, expectations=[], templates=templates)

            def within(scenarios: list[int]) -> Problem:
                # A first stage that fails by itself still needs a scenario to be solved with.
                return alone(problem, scenarios or [0])

            _drop_needless(kept, lambda fewer: bool(fewer) and self._is_infeasible(within(fewer)))
            problem = within(kept)
        rows = [*problem.rows, *problem.nominal, *(item.source for item in problem.expectations)]
        members = [Member(row, None) for row in rows]
        for template in problem.templates:
            is_single = len(template.members) == 1 and bool(kept)
            scenario = kept[template.members[0]] if is_single else None
            members += [Member(row, scenario) for row in template.rows]
        self.rows = members
        _drop_needless(members, lambda fewer: self._is_infeasible(_with_only(problem, fewer)))
        if len(kept) < self.problem.size:
            sampled = {id(row) for t in problem.templates if len(t.members) > 1 for row in t.rows}
            self.rows = [
                Member(row, s)
                for row, own in members
                for s in (kept if id(row) in sampled else [own])
            ]

    def _is_infeasible(self, problem: Problem) -> bool:
        self.control.check()
        divergence = self.divergence if problem.expectations else None
        try:
            resolve(problem, divergence, self.perturbation, self.solver, self.control)
        except DROError as error:
            return isinstance(error, InfeasibleError)
        return False

    def report(self, error: InfeasibleError) -> None:
        model, labels = self.problem.model, self.problem.labels.tolist()

        def name(member: Member) -> str:
            return _JOINED.sub("", member.item.name) if is_joined(model) else str(member.item.name)

        def listed(members: list[Member]) -> str:
            texts = [
                f"'{name(each)}'"
                + ("" if each.scenario is None else f" in scenario {labels[each.scenario]}")
                for each in members
            ]
            return first_few(texts, _MOST_SHOWN)

        error.rows = list(dict.fromkeys(map(name, self.rows)))
        error.bounds = list(dict.fromkeys(map(name, self.bounds)))
        scenarios = {each.scenario for each in self.rows + self.bounds}
        error.scenarios = [labels[k] for k in sorted(k for k in scenarios if k is not None)]
        parts = [listed(self.rows)] if self.rows else []
        parts += [f"the bounds of {listed(self.bounds)}"] if self.bounds else []
        if parts:
            error.args = (f"{error} These conflict: {'; '.join(parts)}.",)


def _with_only(problem: Problem, members: list[Member]) -> Problem:
    ids = {id(member.item) for member in members}

    def only(rows: list[Any]) -> list[Any]:
        return [row for row in rows if id(row) in ids]

    kept = [k for k, item in enumerate(problem.expectations) if id(item.source) in ids]
    return replace(
        problem,
        rows=only(problem.rows),
        nominal=only(problem.nominal),
        expectations=[problem.expectations[k] for k in kept],
        templates=[
            replace(t, rows=only(t.rows), terms=[t.terms[k] for k in kept])
            for t in problem.templates
        ],
        written_out=False,
    )


def _drop_needless(items: list[Item], is_infeasible: Callable[[list[Item]], bool]) -> None:
    """In place, and in ever shorter runs, so that the items conflict whenever it is stopped."""
    length = len(items)
    while length > 1:
        length, start = (length + 1) // 2, 0
        while start < len(items):
            if is_infeasible(items[:start] + items[start + length :]):
                del items[start : start + length]
            else:
                start += length
