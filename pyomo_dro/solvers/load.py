"""Puts an optimum into the user's model."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from pyomo.core.base import BooleanVar, Suffix
from pyomo.core.staleflag import StaleFlagManager

from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import Optimizer, Optimum
from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.private import set_values
from pyomo_dro.expressions.walker import bounds_of, evaluate
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.first_stage_bounds import first_stage_columns
from pyomo_dro.scenarios.problem import Model, Problem, Variable
from pyomo_dro.solvers.choose import optimizer_for

_BOUND_SLACK = 1e-6  # relative; solvers meet their rows to a tenth of this


class _Loaded(NamedTuple):
    """Two lists, since a pair for each variable would set off the garbage collector."""

    variables: list[Variable]
    values: list[float]


def load(problem: Problem, optimizer: Optimizer, optimum: Optimum, control: Control) -> None:
    """Put the decision into the model, and the recourse too if the model writes it out.

    Whatever an earlier solve left, and this one does not replace, is cleared.
    """
    loaded, cleared = _first_stage(problem, optimum), [*problem.idle]
    recourse = None
    if problem.written_out and math.isfinite(optimum.value):
        control = control.with_grace()
        with control.stoppable():  # the decision is worth having without it
            recourse = _recourse(problem, optimizer, optimum, control)
    if recourse is None:
        cleared += [variable for template in problem.templates for variable in template.variables]
        cleared += [definition.variable for definition in problem.definitions]
    record = record_of(problem.model)
    starts = [*record.starts, *((v, v.value) for v in cleared if v.value is not None)]
    record.starts = list({id(variable): (variable, start) for variable, start in starts}.values())
    for variable in cleared:
        if not variable.fixed:
            variable.set_value(None)
    StaleFlagManager.mark_all_as_stale()
    for part in filter(None, (loaded, recourse)):
        set_values(*part)
    if record.unjoined is not None:
        return  # such scenarios hold neither kind, and looking would join them
    follow_binaries(problem.model)
    clear_imports(problem.model)


def clear_imports(model: Model) -> list[str]:
    """Empty the Suffixes that solvers fill, and give their names."""
    suffixes = [each for each in model.component_objects(Suffix) if each.import_enabled()]
    for suffix in suffixes:
        suffix.clear_all_values()
    return [suffix.local_name for suffix in suffixes]


def check_defined_means(problem: Problem, solver: Any, control: Control) -> None:
    """Refuses bounds on a Var that holds a mean, if they cut off the sample average's optimum."""
    if any(item.variable.has_lb() or item.variable.has_ub() for item in problem.definitions):
        optimizer = optimizer_for(problem, solver)
        optimum = optimizer.minimise(None, problem.probabilities, control)
        _recourse(problem, optimizer, optimum, control)


def follow_binaries(block: Any) -> None:
    for boolean in block.component_data_objects(BooleanVar):
        binary = boolean.get_associated_binary()
        if binary is not None and not boolean.fixed:
            boolean.set_value(None if binary.value is None else bool(binary.value > 0.5))


def _first_stage(problem: Problem, optimum: Optimum) -> _Loaded:
    variables = problem.decisions + [twin for twin, _ in problem.copies]
    return _Loaded(variables, (optimum.x + 0.0)[first_stage_columns(problem)].tolist())


def _recourse(
    problem: Problem, optimizer: Optimizer, optimum: Optimum, control: Control
) -> _Loaded:
    """Of a model that writes its scenarios out, with the variables that hold its means."""
    variables: list[Variable] = []
    levels: list[float] = []
    found = optimizer.recourse(optimum, control)
    for template, values in zip(problem.templates, found, strict=True):
        variables += template.variables
        levels += values[0].tolist()
    if problem.definitions:
        first = _first_stage(problem, optimum)
        known = dict(zip(map(id, first.variables + variables), first.values + levels, strict=True))
        for variable, expr, row in reversed(problem.definitions):
            level = known[id(variable)] = float(evaluate(expr, known))
            _check_within_bounds(variable, level, row.name)
            variables.append(variable)
            levels.append(level)
    return _Loaded(variables, levels)


def _check_within_bounds(variable: Variable, level: float, row: str) -> None:
    """The problem leaves these bounds out, which changes nothing as long as they hold."""
    (lower,), (upper,), _ = bounds_of([variable], {})
    if max(lower - level, level - upper) > _BOUND_SLACK * max(abs(level), 1):
        raise ModelError(
            f"'{row}' sets '{variable.name}' to {level:.6g}, outside its bounds, so they limit an "
            "expected value. Remove them; to keep the limit, write it as a Constraint on the sum, "
            "and call dro.declare_expectation on that."
        )
