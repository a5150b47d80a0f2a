"""An answer to fall back on, where a counterpart may take all the time.

The counterpart of a few samples is quick to solve, both freely and with the decision that is best
for the samples as given. Either point's value in the whole counterpart is a safe upper bound. The
optimum of the samples as given is a lower bound.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimizer, Optimum, relative_gap
from pyomo_dro.engine.methods.starts import spread_sample
from pyomo_dro.errors import DROError
from pyomo_dro.sets.ball import worst_weights
from pyomo_dro.sets.perturbation_base import RegionMixture
from pyomo_dro.solvers.perturbed.points import OptimizerFor
from pyomo_dro.transforms.perturbation.counterpart import Counterpart
from pyomo_dro.transforms.perturbation.rewriter import Rewriter

_ROUGH_TOL = 1e-3  # for a step that only a stop will need
_AS_GIVEN_SHARE, _FEW_SAMPLES_SHARE = 0.2, 0.5  # of the time left, for those steps
_MOST_SECONDS = 5.0  # for each, where there is no deadline
_MANY_ADDED = 200  # decisions: cuts then need hundreds of rounds, and the extensive form seconds


def needs_first_answer(counterpart: Counterpart) -> bool:
    """Whether one is worth its time, and each scenario alone can show that it is feasible."""
    problem = counterpart.problem
    is_tied = problem.expectations or problem.nominal or problem.chances or counterpart.on_demand
    return not is_tied and len(problem.decisions) - len(counterpart.symbols) > _MANY_ADDED


def solve_as_given(
    rewriter: Rewriter, control: Control, optimizer_for: OptimizerFor, start: Floats | None
) -> Optimum | None:
    """None if it fails, or if the set leaves out the unmoved samples, so that it bounds nothing."""
    problem, ambiguity = rewriter.problem, rewriter.ambiguity
    if isinstance(ambiguity, RegionMixture) and any(r.anchor().any() for r in ambiguity.regions):
        return None
    with contextlib.suppress(DROError):
        optimizer, q = optimizer_for(problem), problem.probabilities
        return optimizer.minimise(
            rewriter.divergence, q, _brief(control, _AS_GIVEN_SHARE), start=start
        )
    return None


def minimise_from_first_answer(
    counterpart: Counterpart,
    as_given: Optimum | None,
    optimizer_for: OptimizerFor,
    control: Control,
) -> Optimum:
    """The counterpart's optimum, or after a stop the best that is known."""
    problem, ball = counterpart.problem, counterpart.divergence
    optimizer, q = optimizer_for(problem), problem.probabilities
    few = problem.subset(np.flatnonzero(spread_sample(q)))
    answers, found = [], None
    with control.stoppable() as stop:
        for small in [few] if as_given is None else [few, few.held_at(as_given.x)]:
            with contextlib.suppress(DROError):
                brief = _brief(control, _FEW_SAMPLES_SHARE)
                rough = optimizer_for(small).minimise(None, small.probabilities, brief)
                answers += _in_all_samples(rough, counterpart, optimizer, control)
        start = min(answers, key=_value).x if answers else None
        answers.append(found := optimizer.minimise(ball, q, control, start=start))
    if not answers:
        control.stop()
    if found is not None and found.status == "optimal":
        return found
    best = min(answers, key=_value)
    bound = min(max(each.bound for each in (*answers, as_given) if each is not None), best.value)
    gap, status = relative_gap(best.value, bound, best), stop.reason or answers[-1].status
    return replace(best, bound=bound, gap=gap, status=status)


def _in_all_samples(
    rough: Optimum, counterpart: Counterpart, optimizer: Optimizer, control: Control
) -> list[Optimum]:
    """The decision with its value in the whole counterpart, unless some sample rules it out."""
    losses = optimizer.evaluate(rough.x, control.inner()).losses
    if not np.isfinite(losses).all():
        return []
    worst = worst_weights(losses, counterpart.problem.probabilities, counterpart.measure)
    logger.info("a few samples give a first safe decision")
    return [
        Optimum(
            x=rough.x,
            value=worst.value,
            bound=-math.inf,
            gap=math.inf,
            status="stalled",
            losses=losses,
            weights=worst.weights,
            terms=np.empty((0, len(losses))),
            method=f"{rough.method}, on a few samples",
            constant=rough.constant,
        )
    ]


def _value(optimum: Optimum) -> float:
    return optimum.value


def _brief(control: Control, share: float) -> Control:
    inner = control.inner(max(control.tol, _ROUGH_TOL), share)
    return inner if control.deadline < math.inf else inner.for_at_most(_MOST_SECONDS)
