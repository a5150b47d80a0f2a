"""The worst case over a divergence ball, as the minimum of its dual.

    max_p sum_i p_i loss_i  =  centre + scale * min dual((loss_i - centre) / scale)

holds for any centre and any positive scale. The right ones make the dual well conditioned.
The objective and each side of each expectation get a dual of their own.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from pyomo.core import Block, Constraint, ConstraintList, Objective, Var, log, value
from pyomo.core.base.expression import ScalarExpression
from pyomo.core.base.units_container import PyomoUnitsContainer, UnitsError, units

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import InfeasibleError
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.scenarios.problem import Expectation, Expression, Problem, Variable
from pyomo_dro.scenarios.risk import risk_adjusted
from pyomo_dro.sets.ball import Divergence, Dual
from pyomo_dro.sets.mean_bounds import spread
from pyomo_dro.sets.risk import Risk, RobustRisk
from pyomo_dro.transforms.bulk_components import add_variables, indexed_rows
from pyomo_dro.transforms.write_out import Written


class Scale(NamedTuple):
    """Roughly the mean and the standard deviation of an outcome or term, near the optimum."""

    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def of(cls, values: Floats, q: Floats, response: float = 0.0) -> Scale:
        """Values that are all alike are measured by their `response` to the variables instead."""
        used = np.isfinite(values) & (q > 0)
        if not used.any():
            return cls()
        values, q = values[used], q[used] / q[used].sum()
        centre = float(q @ values)
        size = spread(values, q)
        if size <= 1e-5 * response + 1e-12 * abs(centre):
            size = response or 1e-3 * abs(centre)
        return cls(centre, size or 1.0)


class Readout(ScalarExpression):
    """An expression that reads like a variable."""

    @property
    def value(self) -> float | None:
        found: float | None = self(exception=False)
        return found


def write_robust(
    problem: Problem, written: Written, divergence: Divergence | None, scales: Sequence[Scale] = ()
) -> None:
    """Add the objective and the expectation constraints to `written.block`.

    The divergence is sized; with none, they are plain averages. `scales` has one entry for the
    outcomes, then one for each expectation.
    """
    block, q = written.block, problem.probabilities
    scales = scales or [Scale()] * (1 + len(problem.expectations))
    outcomes = written.outcomes
    if problem.risk is not None:
        block.risk = Block(concrete=True)
        outcomes = _with_risk(block.risk, outcomes, problem.risk, problem.sense)
    if divergence is None:
        robust = written.cost + weighted_sum(q, outcomes)
    else:
        block.worst_case = Block(concrete=True)
        dual = write_extreme(block.worst_case, outcomes, q, divergence, scales[0], problem.sense)
        robust = written.cost + dual.value
        block.eta = Readout(expr=written.cost + dual.eta)
        block.lam = Readout(expr=dual.lam)
    block.objective = Objective(expr=robust, sense=problem.sense)

    if divergence is not None and divergence.is_point:
        divergence = None
    if problem.expectations:
        block.expectations = Block(range(len(problem.expectations)))
    for k, expectation in enumerate(problem.expectations):
        first, terms, part = written.firsts[k], written.terms[k], block.expectations[k]
        _hold(part, expectation, first, terms, q, divergence, scales[k + 1])


def _with_risk(block: Any, outcomes: list[Expression], risk: Risk, sense: int) -> list[Expression]:
    """Outcomes whose mean, at the best `threshold`, is the blend of mean and CVaR."""
    unit, scenarios = _unit(outcomes), range(len(outcomes))
    block.threshold = Var(initialize=0.0)
    block.excess = Var(scenarios, bounds=(0, None), initialize=0.0)
    block.outcomes = outcomes
    pairs = [
        risk_adjusted(risk, sense, outcome, block.threshold * unit, excess * unit)
        for outcome, excess in zip(outcomes, block.excess.values(), strict=True)
    ]
    block.tail = indexed_rows(scenarios, (row for _, row in pairs))
    return [adjusted for adjusted, _ in pairs]


def settle_risk(block: Any, risk: RobustRisk, sense: int, q: Floats) -> None:
    """Give the threshold and the excesses their best values, for the outcomes as they are."""
    losses = sense * np.array([value(outcome) for outcome in block.outcomes])
    threshold = risk.saddle(losses, q).threshold
    block.threshold.set_value(sense * threshold)
    block.excess.set_values(dict(enumerate(np.maximum(losses - threshold, 0).tolist())))


def _hold(
    block: Any,
    expectation: Expectation,
    first: Expression,
    terms: list[Expression],
    q: Floats,
    divergence: Divergence | None,
    scale: Scale,
) -> None:
    """lower <= first + E[term] <= upper, for every distribution in the ball."""
    lower, upper, unit = expectation.lower, expectation.upper, _unit(terms)
    block.holds = ConstraintList()

    def require(low: float, body: Expression, high: float) -> None:
        if not isinstance(body, int | float):
            sides = [None if math.isinf(side) else side * unit for side in (low, high)]
            block.holds.add(body == sides[0] if low == high else (sides[0], body, sides[1]))
        elif not low - 1e-9 * abs(low) <= body <= high + 1e-9 * abs(high):
            name = expectation.source.name
            raise InfeasibleError(f"Expectation '{name}' has no variable, and does not hold.")

    if divergence is None:
        require(lower, first + weighted_sum(q, terms), upper)
    elif lower == upper:
        # Any ball can shift some mass between any two scenarios, so each must meet it alone.
        for scenario in np.flatnonzero(q).tolist():
            require(lower, first + terms[scenario], upper)
    else:
        if upper < math.inf:
            block.upper = Block(concrete=True)
            highest = write_extreme(block.upper, terms, q, divergence, scale, 1).value
            require(-math.inf, first + highest, upper)
        if lower > -math.inf:
            block.lower = Block(concrete=True)
            lowest = write_extreme(block.lower, terms, q, divergence, scale, -1).value
            require(lower, first + lowest, math.inf)


def write_extreme(
    block: Any, terms: list[Expression], q: Floats, divergence: Divergence, scale: Scale, sign: int
) -> Dual:
    """The highest (sign 1) or lowest (sign -1) expectation of `terms`, in their own units."""
    scenarios, unit = np.flatnonzero(q).tolist(), _unit(terms)
    factor, shift = sign / scale.spread / unit, sign * scale.centre / scale.spread
    losses = [factor * terms[scenario] - shift for scenario in scenarios]
    block.scaled_losses = losses
    dual = divergence.dual(losses, q[scenarios], _PyomoAlgebra(block, scenarios, q[scenarios]))
    centre, spread = scale.centre * unit, scale.spread * unit
    return Dual(
        centre + sign * spread * dual.value, centre + sign * spread * dual.eta, spread * dual.lam
    )


def settle_duals(block: Any, divergence: Divergence, q: Floats) -> None:
    """Give the duals' variables their best values, for the values that all others have."""
    for part in block.block_data_objects():
        if hasattr(part, "scaled_losses"):
            losses = np.array([value(loss) for loss in part.scaled_losses])
            for name, values in divergence.dual_point(losses, q[q > 0]).items():
                pairs = zip(part.component(name).values(), np.ravel(values).tolist(), strict=True)
                for variable, number in pairs:
                    lowest = -math.inf if variable.lb is None else variable.lb
                    variable.set_value(max(number, lowest))


def _unit(terms: list[Expression]) -> Any:
    """The terms' physical unit; 1 if they have none."""
    # `units` takes this class at its first use. Before that, any attribute of it imports pint.
    if type(units) is not PyomoUnitsContainer:
        return 1
    term = next((term for term in terms if not isinstance(term, int | float)), 0.0)
    try:
        unit = units.get_units(term)
    except (UnitsError, TypeError):  # Pyomo solves models whose units do not add up
        return 1
    return 1 if unit is None or str(unit) == "dimensionless" else unit


class _PyomoAlgebra:
    """Writes a dual on a block. Components are indexed by the scenarios' positions."""

    log = staticmethod(log)

    def __init__(self, block: Any, scenarios: list[int], q: Floats) -> None:
        self.block, self.scenarios, self.q = block, scenarios, q

    def variable(self, name: str, start: float, lower: float | None = None) -> Variable:
        variable = Var(initialize=start, bounds=(lower, None))
        self.block.add_component(name, variable)
        return variable

    def variables(self, name: str, start: float, lower: float | None = None) -> list[Variable]:
        return add_variables(self.block, name, self.scenarios, start, lower)

    def require(self, name: str, relation: Expression) -> None:
        self.block.add_component(name, Constraint(expr=relation))

    def require_each(self, name: str, relations: Iterable[Expression]) -> None:
        self.block.add_component(name, indexed_rows(self.scenarios, relations))

    def mean(self, terms: Iterable[Expression]) -> Expression:
        return weighted_sum(self.q, terms)
