"""Trains a policy, and then bounds its value in the best way that the graph's size allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Status
from pyomo_dro.engine.methods.search import Infeasible, Search, Task, Unbounded
from pyomo_dro.engine.multistage.graph import Graph, certain_nodes, has_integers
from pyomo_dro.engine.multistage.sddp import MOST_SWEEP_SOLVES, Sddp, offer
from pyomo_dro.engine.multistage.stage import Cut
from pyomo_dro.engine.multistage.upper_bounds import inner_bound, simulated_loss
from pyomo_dro.errors import InfeasibleError, SolverError, UnboundedError
from pyomo_dro.sets.mean_bounds import upper_bound

Evidence: TypeAlias = Literal["proven", "statistical", "estimated"]
Cuts: TypeAlias = dict[int, list[Cut]]  # by node

MOST_PASSES = 1000
CONFIDENCE = 0.95
_ROUGH, _FINE = 1e-3, 1e-4  # a rise in the bound that ends the passes before a sweep, and for good
_TRAINING_SHARE = 0.85  # of a time limit; the rest is for the upper bound
_FEWEST_PATHS, _MOST_PATHS = 30, 1000
_SIMULATION_SHARE, _SIMULATION_SOLVES = 0.1, 3000  # of the training's solves, and at least
_MOST_RETRAININGS = 20  # each follows a simulated path that had no feasible choice
_PASSES_APART = 25  # that each worker makes before the cuts are shared


class Estimate(NamedTuple):
    mean: float
    error: float
    limit: float = math.inf  # above the true mean, with `CONFIDENCE`


@dataclass
class Trained:
    x: Floats  # the variables of the nodes before anything is uncertain
    value: float
    evidence: Evidence  # for `value`, as an upper bound
    bound: float
    gap: float
    status: Status
    method: str
    worst: Estimate | None = None  # of the policy's value, by simulation
    mean: Estimate | None = None  # the same under the base probabilities


class Workers(NamedTuple):
    """Other processes that make passes of their own."""

    submit: Callable[..., Future[Cuts]]
    size: int


def train(
    sddp: Sddp, control: Control, passes: int | None = None, workers: Workers | None = None
) -> Trained:
    """With `passes`, that many more are made, unless the gap closes first."""
    with _searching(sddp, control) as search:
        is_swept = _improve(sddp, search, passes, workers)
        return _assess(sddp, search, is_swept)


def improve(sddp: Sddp, control: Control, passes: int | None = None) -> None:
    """Train without bounding the value. With `passes`, make at most that many, and no sweep."""
    with _searching(sddp, control) as search:
        if passes is None:
            _improve(sddp, search, None, None)
        else:
            sddp.start(control)
            sddp.sample(search, passes, _ROUGH)


@contextmanager
def _searching(sddp: Sddp, control: Control) -> Iterator[Search]:
    try:
        yield Search(Task(None, np.ones(1), np.ones(1, bool)), control, sddp.unit)
    except Infeasible:
        where = "" if sddp.dead_end is None else sddp.graph[sddp.dead_end].name
        cause = f": whatever is decided before, {where} can run out of choices" if where else ""
        raise InfeasibleError(
            f"No policy is feasible on every path{cause}. Give its constraints a penalised slack."
        ) from None
    except Unbounded as error:
        raise UnboundedError(
            f"The objective improves without limit in {error}, at a state that the search has "
            "reached. Add the missing bounds or constraints, or check the objective's sense."
        ) from None


def _improve(sddp: Sddp, search: Search, passes: int | None, workers: Workers | None) -> bool:
    """Returns whether the tree could be swept."""
    control, is_swept, made = search.control, False, len(sddp.bounds)
    sddp.start(control)
    search.raise_bound(sddp.bound(control))
    if control.deadline < math.inf:
        search.control = replace(control.inner(share=_TRAINING_SHARE), report=control.report)
    sddp.after_pass = _Exchange(sddp, workers).after_pass if workers else lambda control: None
    most = made + (passes or MOST_PASSES)
    with search.stoppable():
        sddp.sample(search, most, _ROUGH)
        is_swept = sddp.sweep(search)
        if not (search.is_done or (is_swept and has_integers(sddp.graph))):
            sddp.sample(search, most, -math.inf if passes else _FINE)
            is_swept = sddp.sweep(search) or is_swept
    search.control = control
    return is_swept


def _assess(sddp: Sddp, search: Search, is_swept: bool) -> Trained:
    graph, control, certain = sddp.graph, search.control, len(certain_nodes(sddp.graph))
    is_robust, worst = any(node.risk is not None for node in graph), None
    solves = sddp.solves
    budget = max(_SIMULATION_SHARE * solves, _SIMULATION_SOLVES)
    if search.best is None or not is_swept:
        worst = _estimate(sddp, search, budget, worst=True)
        mean = _estimate(sddp, search, budget, worst=False) if is_robust else worst
    else:
        mean = Estimate(sddp.swept_mean, 0.0)
    first = sddp.first_choices(Control(control.tol))
    if search.best is None and (len(first) < certain or (worst and worst.mean == math.inf)):
        if search.stopped:
            control.stop()
        raise SolverError(
            "No policy was found that is feasible on every path. Give the constraints of later "
            "stages a penalised slack."
        )
    # A proof is worth its cost if nothing else bounds the value, or if it may close the gap.
    is_near = worst and worst.mean - search.bound < _ROUGH * abs(search.bound)
    if worst and (is_robust or is_near) and not has_integers(graph):
        with search.stoppable():
            offer(search, inner_bound(sddp, first, max(solves, MOST_SWEEP_SOLVES), control), first)

    x = np.concatenate([choice.point for choice in first])
    value = search.value
    evidence: Evidence = "proven"
    if worst and not is_robust and not search.is_closed and worst.limit < value:
        value, evidence = max(worst.limit, search.bound), "statistical"
    if value == math.inf and worst:
        value, evidence = max(worst.mean, search.bound), "estimated"
    if value == math.inf:
        control.stop()
    gap = search.gap
    if evidence == "statistical":
        gap = (value - search.bound) / max(abs(value), 1e-4 * sddp.unit)
    elif search.best is not None:
        x = search.best.x
    status = search.status
    method = "nested Benders" if is_swept else "SDDP"
    logger.info("%s: %s, at a %s gap of %.1e", method, status, evidence, gap)
    return Trained(x, value, evidence, search.bound, gap, status, method, worst, mean)


def _estimate(sddp: Sddp, search: Search, solves: float, *, worst: bool) -> Estimate | None:
    """The number of paths is fixed by their cost, never by their losses. None if time runs out."""
    losses: list[float] = []
    control, retrainings = search.control.with_grace(), 0

    if control.deadline < math.inf:
        control = control.inner(share=0.5)
    with control.stoppable():
        start = sddp.solves
        while len(losses) < _FEWEST_PATHS or (
            len(losses) < _MOST_PATHS and sddp.solves < start + solves
        ):
            losses.append(simulated_loss(sddp, control, worst=worst))
            if losses[-1] == math.inf:
                if (retrainings := retrainings + 1) > _MOST_RETRAININGS:
                    return Estimate(math.inf, 0.0)
                losses.clear()
                sddp.backward(sddp.forward(control), control)
                search.raise_bound(sddp.bound(control))
    if not losses:
        return None
    count, mean = len(losses), float(np.mean(losses))
    if count < _FEWEST_PATHS:
        return Estimate(mean, math.inf)
    limit = upper_bound(
        np.array(losses), np.full(count, 1 / count), 1 - CONFIDENCE, count, count - 1
    )
    return Estimate(mean, float(np.std(losses, ddof=1)) / math.sqrt(count), limit)


def cuts_of(sddp: Sddp) -> Cuts:
    return {k: list(stage.cuts) for k, stage in sddp.masters.items() if stage.cuts}


def add_cuts(sddp: Sddp, cuts: Cuts) -> None:
    for node, own in cuts.items():
        for cut in own:
            sddp.master(node).add_cut(cut)


class _Exchange:
    """Each worker starts from the cuts so far, and sends back the new ones that it has kept."""

    def __init__(self, sddp: Sddp, workers: Workers) -> None:
        self.sddp, self.workers = sddp, workers
        self.running: list[Future[Cuts]] = []

    def after_pass(self, control: Control) -> None:
        if (len(self.sddp.bounds) + 1) % _PASSES_APART:
            return
        for future in self.running:
            add_cuts(self.sddp, future.result())
        shared = self.sddp.graph, cuts_of(self.sddp), control
        seeds = self.sddp.rng.integers(2**62, size=self.workers.size).tolist()
        self.running = [self.workers.submit(_passes_apart, *shared, seed) for seed in seeds]


def _passes_apart(graph: Graph, cuts: Cuts, control: Control, seed: int) -> Cuts:
    sddp = Sddp(graph, seed)
    add_cuts(sddp, cuts)
    with control.stoppable():
        for _ in range(_PASSES_APART):
            sddp.backward(sddp.forward(control), control)
    old = {id(cut) for own in cuts.values() for cut in own}
    return {k: [cut for cut in own if id(cut) not in old] for k, own in cuts_of(sddp).items()}
