"""Worst cases with kinks of their own, rounded off so that Newton's method can minimise them.

CVaR is the least eta + E[max(loss - eta, 0)] / tail, and total variation adds a share of the
largest loss to such a tail. Rounding off those maxima keeps the weights within the ball.
"""

from __future__ import annotations

import numpy as np
from scipy import optimize, special

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.methods.search import Task
from pyomo_dro.engine.oracles.terms import reweighting_curvature, reweighting_moments
from pyomo_dro.sets.ball import Extreme
from pyomo_dro.sets.divergences import CVaR, TotalVariation

_SATURATED = 50.0  # widths from the threshold, at which a weight no longer changes


def has_kinks(task: Task) -> bool:
    return isinstance(task.risk, CVaR | TotalVariation) and not task.risk.is_point


def rounded_worst_case(task: Task, losses: Floats, width: float) -> list[Extreme]:
    """Terms that add up to it."""
    risk, probabilities = task.risk, task.probabilities
    if not has_kinks(task):
        return [task.weigh(losses)]
    if isinstance(risk, CVaR):
        tail = max(risk.tail or 0.0, 0.5 * probabilities[probabilities > 0].min())
        return [_tail(losses, probabilities / tail, 1.0, width)]
    assert isinstance(risk, TotalVariation)
    moved, levels = min(risk.radius or 0.0, 1.0), np.where(probabilities > 0, losses, -np.inf)
    weights = moved * special.softmax(levels / width)
    top = Extreme(moved * width * special.logsumexp(levels / width), weights, weights / width)
    return [top, _tail(losses, probabilities, 1 - moved, width)] if moved < 1 else [top]


def add_reweighting(
    hessian: Floats, task: Task, terms: list[Extreme], jacobian: Floats, centred: Floats
) -> None:
    """Add the curvature from the weights of `terms`, given the losses less their worst case."""
    # With a fixed width, the weights react to a rescaling of the losses too.
    centred = centred * (not has_kinks(task))
    for each in (term.sensitivity for term in terms if term.sensitivity is not None):
        hessian += reweighting_curvature(reweighting_moments(jacobian, each, centred))


def _tail(losses: Floats, caps: Floats, mass: float, width: float) -> Extreme:
    """The most of weights @ losses, for weights within their caps that add up to `mass`."""
    if caps.sum() <= mass * (1 + 1e-12):
        return Extreme(float(caps @ losses), caps)
    # Measured from the quantile, the threshold is small, however many widths the losses span.
    order = np.argsort(-losses)
    level = losses[order[np.searchsorted(np.cumsum(caps[order]), mass)]]
    scaled = (losses - level) / width

    def surplus(threshold: float) -> float:
        return float(caps @ special.expit(scaled - threshold)) - mass

    if surplus(-_SATURATED) > 0 > surplus(_SATURATED):
        threshold = optimize.brentq(surplus, -_SATURATED, _SATURATED)
    else:  # whole scenarios make up the mass
        threshold = min(-_SATURATED, _SATURATED, key=lambda end: abs(surplus(end)))
    shares = special.expit(scaled - threshold)
    excess = caps @ np.logaddexp(scaled - threshold, 0.0)
    weights = caps * shares * (mass / (caps @ shares))
    value = mass * level + width * (mass * threshold + excess)
    return Extreme(float(value), weights, weights * (1 - shares) / width)
