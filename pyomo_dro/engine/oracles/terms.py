"""A batch's loss is a sum of terms, each a convex function of the decision in every scenario."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from pyomo_dro.arrays import Bools, Floats, sums_by_group
from pyomo_dro.control import Control
from pyomo_dro.engine.program.affine import AffineRows
from pyomo_dro.errors import SolverError
from pyomo_dro.matrices import Entries, Rows


class CostOverflow(SolverError):
    """At this decision, a convex recourse cost is too large for a float."""


class FeasibilityCut(NamedTuple):
    """slopes @ x <= limit, or `scenario` has no feasible recourse."""

    slopes: Floats
    limit: float
    scenario: int


class TermValue(Protocol):
    """A term at one decision. Later evaluations leave it unchanged."""

    @property
    def values(self) -> Floats:
        """For each scenario; infinite where there is no feasible recourse."""

    def duals(self) -> list[tuple[AffineRows, Floats]]:
        """Rows and their multipliers, rows x scenarios. Together they give the term's slopes."""

    def tangents(self, weights: Floats) -> Rows:
        """An affine minorant of each part's weighted value, which touches it at this decision."""

    def feasibility_cuts(self, among: Bools, control: Control) -> list[FeasibilityCut]: ...

    def fill(self, recourse: Floats) -> None:
        """Write the term's own variables into the batch's table of variables x scenarios."""


class Term(Protocol):
    part_count: int  # the term is a sum of this many independent parts

    @property
    def is_costly(self) -> bool:
        """Whether it calls a solver for every scenario."""

    def evaluate(self, x: Floats, control: Control) -> TermValue: ...


def tangents_of(slopes: Entries, values: Floats, x: Floats) -> Rows:
    """For each part, the affine function with its row of `slopes` that has its value at x."""
    slopes, count = slopes.where(slopes.col < len(x)), len(values)
    constants = values - sums_by_group(slopes.row, slopes.weight * x[slopes.col], count)
    entries = Entries.join(slopes, Entries.fixed(np.arange(count), len(x), constants))
    return Rows.at_most_zero(entries.merged(), count)


def reweighting_moments(jacobian: Floats, sensitivity: Floats, losses: Floats) -> Floats:
    """The second moments of (slopes, 1, loss), weighted by the worst weights' sensitivity."""
    root = np.sqrt(sensitivity)
    slopes, others = jacobian * root, np.array([root, root * losses])
    mixed = slopes @ others.T
    return np.block([[slopes @ slopes.T, mixed], [mixed.T, others @ others.T]])


def reweighting_curvature(moments: Floats) -> Floats:
    """What the weights add to the worst case's Hessian. They react only to the part of a change in
    the losses that is neither a shift nor a rescaling, so regress the slopes on (1, loss)."""
    for k in (-2, -1):
        if moments[k, k] > 0:
            moments = moments - np.outer(moments[k], moments[k] / moments[k, k])
    return moments[:-2, :-2]
