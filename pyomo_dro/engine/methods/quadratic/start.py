"""Where Benders starts on quadratic recourse."""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from pyomo_dro.engine.methods.search import Search
from pyomo_dro.engine.methods.starts import spread_sample
from pyomo_dro.engine.program import Program
from pyomo_dro.engine.program.curves import CurvedCost

_MOST_QUADRATIC_NONZEROS = 5000  # HiGHS's quadratic solver is slow on more


def quadratic_subsample_optimum(program: Program, search: Search) -> Floats | None:
    """Near the optimum of a few scenarios, if they are small enough for HiGHS."""
    small = program.subset(spread_sample(search.task.probabilities))
    if small.nonzeros > _MOST_QUADRATIC_NONZEROS:
        return None
    form = ExtensiveForm(small)
    lp, (cost, curvature) = form.master.backend, np.zeros((2, len(form.master.bounds.lower)))
    cost[form.outputs[0]] = 1.0
    for batch, start, stop in zip(small.batches, form.starts, form.starts[1:], strict=False):
        curved = CurvedCost(batch.curves, np.arange(len(batch.integer)), batch.values)
        zero = np.zeros((len(batch.integer), batch.size))
        cost[start:stop], curvature[start:stop] = (curved.at(zero, k).T.ravel() for k in (1, 2))
    lp.set_cost(np.arange(len(cost)), cost)
    point = lp.quadratic_guess(curvature, search.control)
    return None if point is None else np.clip(point[: program.dimension], *program.bounds)
