"""When one recourse is best for the objective and for every expectation, scenarios separate."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.presolve import components_of
from pyomo_dro.engine.program import Batch, Program, add_up
from pyomo_dro.engine.search import Side, sides_of


def is_separable(program: Program) -> bool:
    goals = [Side(-1, 1, 0.0), *sides_of(program.expectations)]
    return not len(program.ties.limits.lower) and (
        len(goals) == 1 or all(_agree(batch, goals, program.dimension) for batch in program.batches)
    )


def _agree(batch: Batch, goals: list[Side], one: int) -> bool:
    """In each component and scenario, the goals' costs must point the same way, or be zero."""
    count = len(batch.integer)
    entries = batch.entries.where(batch.entries.col > one)
    entries = entries._replace(col=entries.col - one - 1)
    rows = entries.where(entries.row < batch.row_count)
    component, _ = components_of(rows.row, rows.col, batch.row_count, count)

    def cost(goal: Side) -> Floats:
        _, col, source, weight = entries.where(
            entries.row == batch.row_count + 1 + goal.expectation
        )
        return add_up(col, count, source, goal.sign * weight, batch.values)

    def inner(left: Floats, right: Floats) -> Floats:
        products = left * right
        total = np.zeros_like(products)
        np.add.at(total, component, products)
        return total

    return all(
        (inner(a, b) >= (1 - 1e-15) * np.sqrt(inner(a, a) * inner(b, b))).all()
        for a, b in combinations(map(cost, goals), 2)
    )
