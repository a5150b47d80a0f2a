"""The size of a problem's outcomes, from a rough solve of a few scenarios.

Only the conditioning of a written-out dual depends on the result, never its value.
"""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import DROError
from pyomo_dro.expressions.walker import bounds_of, evaluate, free_variables
from pyomo_dro.scenarios.problem import Expression, Problem, Template, columns_of
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.transforms.divergence import Scale

_SCENARIOS = 30
_SECONDS = (1.0, 30.0)  # the second only if the first finds no decision
_ROUGH_TOL = 0.02
_PROBED = 3  # templates whose response to their variables is measured


def estimate_scales(problem: Problem, control: Control) -> list[Scale]:
    """For the outcomes, and then for each expectation's terms. No variable is changed."""
    sample = problem.subset(_representatives(problem.probabilities))
    shared, recourse = _rough_solution(sample, control)
    values = np.empty((1 + len(sample.expectations), sample.size))
    responses = np.zeros(len(values))
    with np.errstate(all="ignore"):
        for position, template in enumerate(sample.templates):
            point = columns_of(template) | shared
            if recourse is not None:
                point.update(zip(map(id, template.variables), recourse[position].T, strict=True))
            for k, expr in enumerate([template.outcome, *template.terms]):
                if recourse is None or position < _PROBED:
                    responses[k] = max(responses[k], _response(expr, template, point))
                values[k, template.members] = evaluate(expr, point)
    scales = [
        Scale.of(row, sample.probabilities, r)
        for row, r in zip(values, responses.tolist(), strict=True)
    ]
    if recourse is not None:
        return scales
    # At a mere guess of the variables, the outcomes may differ far less than they will.
    return [Scale(c, max(s, r)) for (c, s), r in zip(scales, responses.tolist(), strict=True)]


def _representatives(q: Floats) -> Ints:
    used = np.flatnonzero(q)
    if len(used) <= _SCENARIOS:
        return used
    return np.sort(np.random.default_rng(0).choice(len(q), _SCENARIOS, replace=False, p=q))


def _rough_solution(
    sample: Problem, control: Control
) -> tuple[dict[int, Floats], list[Floats] | None]:
    """First-stage values by id, and the recourse; nothing if the solve fails."""
    recourse = None
    try:
        optimizer = optimizer_for(sample)
        for seconds in _SECONDS:
            with (brief := control.inner(_ROUGH_TOL).for_at_most(seconds)).stoppable():
                optimum = optimizer.minimise(None, sample.probabilities, brief)
                recourse = optimizer.recourse(optimum, control)
                break
    except DROError as error:
        # The robust problem may be solvable all the same: its average can be unbounded, or need
        # a solver that only the user has.
        logger.info("the dual is scaled by a guess, as a rough solve failed: %s", error)
    control.check()
    if recourse is None:
        return {}, None
    shared = dict(zip(map(id, sample.decisions), optimum.x[:, None], strict=True))
    shared.update({id(twin): shared[id(x)] for twin, x in sample.copies if id(x) in shared})
    return shared, recourse


def _response(expr: Expression, template: Template, point: dict[int, Floats]) -> float:
    """How much `expr` changes when its variables change by about their own size.

    Variables that `point` lacks are added to it, at their values or near 1.
    """
    variables = free_variables([expr])
    lacking = [variable for variable in variables if id(variable) not in point]
    for variable, lower, upper, _ in zip(lacking, *bounds_of(lacking, point), strict=True):
        point[id(variable)] = np.atleast_1d(np.clip(variable.value or 1.0, lower, upper))
    sizes = [np.abs(point[id(variable)]) for variable in variables]
    if not any(size.max() > 1e-7 for size in sizes):
        sizes = [size + 1 for size in sizes]
    rng, shape = np.random.default_rng(0), (8, len(template.members))
    steps = [size * rng.random(shape) for size in sizes]

    def change(share: float) -> float:
        pairs = zip(variables, steps, strict=True)
        moved = {id(variable): point[id(variable)] + share * step for variable, step in pairs}
        changes = np.atleast_1d(np.abs(evaluate(expr, point | moved) - evaluate(expr, point)))
        changes = changes[np.isfinite(changes)]
        return float(changes.mean()) if len(changes) else 0.0

    # What grows faster than a square is measured near by.
    return min(change(1.0), 1e6 * change(1e-3) or np.inf)
