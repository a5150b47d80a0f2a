"""`dro.solve`, answering as a Pyomo solver does."""

from __future__ import annotations

import inspect
import time
from typing import Any

from pyomo.core import Var
from pyomo.opt import TerminationCondition

from pyomo_dro.errors import InfeasibleError, TimeLimitError, UnboundedError
from pyomo_dro.scenarios.contents import read_contents
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.solvers.results import attach_solution, new_results, unsolved
from pyomo_dro.solvers.solution import Solution
from pyomo_dro.solvers.solve import solve

OPTIONS = list(inspect.signature(solve).parameters)[1:]

_CONDITIONS = {
    "optimal": TerminationCondition.optimal,
    "locally_optimal": TerminationCondition.locallyOptimal,
    "time_limit": TerminationCondition.maxTimeLimit,
    "interrupted": TerminationCondition.userInterrupt,
    InfeasibleError: TerminationCondition.infeasible,
    UnboundedError: TerminationCondition.unbounded,
    TimeLimitError: TerminationCondition.maxTimeLimit,
}


def solve_to_results(
    model: Model, options: dict[str, Any], load_solutions: bool
) -> tuple[Any, Solution | None]:
    contents, started = read_contents(model, record_of(model)), time.monotonic()
    before = [] if load_solutions else [(v, v.value) for v in model.component_data_objects(Var)]
    try:
        solution = solve(model, **options)
    except (InfeasibleError, UnboundedError, TimeLimitError) as error:
        return unsolved("dro", _CONDITIONS[type(error)], str(error), load_solutions), None

    condition = _CONDITIONS.get(solution.status, TerminationCondition.feasible)
    results = new_results("dro", condition, f"{solution.status}, with a gap of {solution.gap:.2g}")
    results.solver.time = time.monotonic() - started
    results.problem.sense = contents.objective.sense
    bounds = (solution.bound, solution.value)[:: contents.sense]
    results.problem.lower_bound, results.problem.upper_bound = bounds

    decisions = [model.find_component(name) for name in dict(solution.decision)]
    changed = [variable for variable, value in before if variable.value != value]
    reported = {id(v): (v, v.value) for v in decisions + changed if v is not None}
    attach_solution(results, reported.values(), objectives=[(contents.objective, solution.value)])
    results.solution(0).gap = solution.gap
    if load_solutions:
        model.solutions.load_from(results, select=None)  # the values are in place already
    for variable, value in before:
        variable.set_value(value, skip_validation=True)
    return results, solution
