"""Solves a multistage model: by its extensive form if that is small, and otherwise by SDDP."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from pyomo.core.staleflag import StaleFlagManager

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.multistage.extensive import WrittenTree
from pyomo_dro.engine.multistage.graph import (
    Arrival,
    Graph,
    certain_nodes,
    has_integers,
    is_two_stage,
    written_size,
)
from pyomo_dro.engine.multistage.sddp import NO_STATE, Sddp
from pyomo_dro.engine.multistage.training import (
    Estimate,
    Trained,
    Workers,
    add_cuts,
    cuts_of,
    improve,
    train,
)
from pyomo_dro.engine.oracles.cluster import checked_client
from pyomo_dro.errors import InfeasibleError, LimitError, OptionError, UnboundedError
from pyomo_dro.options import check_jobs, whole_number
from pyomo_dro.scenarios.multistage.chains import serial_correlation
from pyomo_dro.scenarios.multistage.describe import describe_horizon, refuse_solver
from pyomo_dro.scenarios.multistage.horizon import Horizon
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.sets.divergences import checked_divergence
from pyomo_dro.sets.perturbations import checked_perturbation
from pyomo_dro.solvers.call import public_call
from pyomo_dro.solvers.load import clear_imports
from pyomo_dro.solvers.multistage.along_paths import AlongPaths
from pyomo_dro.solvers.multistage.compile import PolicyGraph, compile_horizon
from pyomo_dro.solvers.multistage.files import digest
from pyomo_dro.solvers.multistage.load import given_policy
from pyomo_dro.solvers.multistage.policy import Policy
from pyomo_dro.solvers.multistage.solution import MultistageSolution
from pyomo_dro.solvers.solution import Decision, sense_name

METHODS = ("extensive form", "SDDP")
MOST_WRITTEN = 3_000_000  # nonzeros of a tree that is written out
_SMALL_LP, _SMALL_MILP = 10_000, 60_000  # nonzeros; with more, nested Benders is quicker


@dataclass(frozen=True)
class Training:
    """How to solve a multistage model. Pass it to `solve` as `training=`.

    `iterations` is the number of SDDP's forward and backward passes. By default they go on until
    the bound stops rising, up to 1,000.
    `method` is "extensive form" or "SDDP", in place of the choice by size. `n_jobs` processes
    make passes side by side and share their cuts, with -1 for all cores. `seed` fixes the paths.
    """

    iterations: int | None = None
    method: str | None = None
    n_jobs: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.iterations is not None:
            whole_number(self.iterations, "iterations", 1)
        whole_number(self.seed, "seed", 0)
        check_jobs(self.n_jobs)
        if self.method not in (None, *METHODS):
            raise OptionError(f"method must be 'extensive form' or 'SDDP', not {self.method!r}.")


def solve_multistage(
    model: Model,
    divergence: Any,
    perturbation: Any,
    solver: Any,
    control: Control,
    training: Training | None,
    start: Any,
    client: Any,
) -> MultistageSolution:
    refuse_solver(solver)
    start = None if start is None else given_policy(start, model, divergence, perturbation)
    horizon = describe_horizon(model)
    solution = _solution(horizon, divergence, perturbation, control, training, start, client)
    _load(solution, control)
    return solution


def _solution(
    horizon: Horizon,
    divergence: Any,
    perturbation: Any,
    control: Control,
    training: Training | None,
    start: Any,
    client: Any,
) -> MultistageSolution:
    if not isinstance(training := Training() if training is None else training, Training):
        raise OptionError(f"training= must be a dro.Training(...), not {training!r}.")
    graph = compile_horizon(
        horizon,
        None if divergence is None else checked_divergence(divergence),
        None if perturbation is None else checked_perturbation(perturbation),
    )
    workers, weights = _workers(training.n_jobs, client), None
    if (training.method or _method(graph.nodes, bool(start or training.iterations))) == "SDDP":
        policy, found = _by_cuts(horizon, graph, control, training, start, workers)
    else:
        policy, found, weights = _by_extensive_form(horizon, graph, control)
    certain = certain_nodes(graph.nodes)
    edges = np.cumsum([len(graph.nodes[k].batch.integer) for k in certain])[:-1]
    policy.start_with(np.split(found.x, edges))
    chosen = [
        (horizon.copies[column][0], float(point[place]) + 0.0)
        for k, point in zip(certain, policy.first, strict=True)
        for place, column in horizon.chosen_at(horizon.situations[k].step)
    ]
    sense, paths, has_paths = horizon.sense, cache(policy.paths), horizon.probabilities is not None

    def series(name: str, values: Floats | None = None) -> pd.Series:
        return pd.Series(
            paths().probabilities if values is None else values, paths().labels, name=name
        )

    def outcomes() -> pd.Series:
        with public_call() as control:
            return series("outcome", sense * policy.losses(paths().routes, control) + 0.0)

    is_listed = weights is not None and not has_paths and len(weights) == len(paths().labels)
    is_robust = any(node.risk is not None for node in graph.nodes)

    def worst_weights() -> pd.Series:
        unknown = np.full(len(paths().labels), np.nan) if is_robust else None
        return series("weight", weights if is_listed else unknown)

    estimate = found.worst or Estimate(found.value, 0.0)
    return MultistageSolution(
        value=sense * found.value + 0.0,
        bound=sense * found.bound + 0.0,
        gap=found.gap,
        status=found.status,
        nominal=sense * found.mean.mean + 0.0 if found.mean else math.nan,
        decision=Decision(*zip(*chosen, strict=True)),
        outcomes=outcomes,
        weights=worst_weights,
        probabilities=partial(series, "probability"),
        sense=sense_name(sense),
        method=found.method,
        divergence=graph.divergence,
        perturbation=graph.perturbation,
        risk=horizon.risk,
        _solved=AlongPaths(policy),  # type: ignore[arg-type]
        policy=policy,
        evidence=found.evidence,
        estimate=sense * estimate.mean + 0.0,
        standard_error=estimate.error,
        iterations=len(policy.bounds),
        stages=horizon.stage_table(),
        correlation=serial_correlation(horizon) if has_paths else None,
    )


def train_policy(
    horizon: Horizon, divergence: Any, perturbation: Any, control: Control, passes: int
) -> Policy:
    """A policy alone, with no bounds on its value."""
    graph = compile_horizon(horizon, divergence, perturbation)
    if _method(graph.nodes, True) != "SDDP":
        return _by_extensive_form(horizon, graph, control)[0]
    improve(sddp := Sddp(graph.nodes), control, passes)
    return Policy(horizon, graph, cuts_of(sddp))


def _method(graph: Graph, wants_cuts: bool) -> str:
    paths, nonzeros = written_size(graph)
    is_tree = sum(len(node.successors) for node in graph) < len(graph) and paths <= len(graph)
    is_integer = has_integers(graph)
    width = max(2, *(node.outgoing for node in graph))  # a wide state needs many cuts
    most: float = min(max(_SMALL_LP * width // 2, _SMALL_MILP * is_integer), MOST_WRITTEN)
    most = math.inf if is_two_stage(graph) else MOST_WRITTEN if is_tree else most
    method = METHODS[nonzeros > most or (wants_cuts and not is_integer)]
    logger.info("%s, for a tree of about 1e%d nonzeros", method, math.log10(nonzeros or 1))
    return method


def check_writable(graph: Graph, advice: str) -> None:
    if (nonzeros := written_size(graph)[1]) > MOST_WRITTEN:
        raise LimitError(
            f"Written out, the tree has about 1e{math.log10(nonzeros):.0f} nonzeros, and the limit "
            f"is {MOST_WRITTEN:,}. {advice}"
        )


def _by_extensive_form(
    horizon: Horizon, graph: PolicyGraph, control: Control
) -> tuple[Policy, Trained, Floats]:
    if not is_two_stage(graph.nodes):  # the engine decomposes those by itself
        check_writable(graph.nodes, "Leave method= out, or use fewer stages or samples.")
    written, policy = WrittenTree(graph.nodes), Policy(horizon, graph, None)
    try:
        optimum, points, _ = written.solve(control)
    except InfeasibleError:
        raise InfeasibleError(
            "No policy is feasible on every path. Give the later stages' constraints a penalised "
            "slack."
        ) from None
    except UnboundedError:
        raise UnboundedError(
            "The objective improves without limit. Add the missing bounds or constraints, or check "
            "the objective's sense."
        ) from None
    for branch, point in zip(written.tree, points, strict=True):
        node = graph.nodes[branch.node]
        x = points[branch.parent][: node.incoming] if branch.node else NO_STATE
        policy.remember(Arrival(branch.node, node.batch.values[:, branch.outcome]), x, point)
    x = np.concatenate(points[: len(certain_nodes(graph.nodes))])
    mean = Estimate(float(written.probabilities @ optimum.losses), 0.0)
    proof = optimum.value, "proven", optimum.bound, optimum.gap, optimum.status, optimum.method
    return policy, Trained(x, *proof, mean=mean), optimum.weights  # type: ignore[arg-type]


def _by_cuts(
    horizon: Horizon,
    graph: PolicyGraph,
    control: Control,
    training: Training,
    start: Policy | None,
    workers: Workers | None,
) -> tuple[Policy, Trained]:
    sddp = Sddp(
        graph.nodes, np.random.SeedSequence([training.seed, len(start.bounds) if start else 0])
    )
    if start is not None:
        if digest(start.horizon, start.graph) != digest(horizon, graph):
            sets = " and ".join(
                repr(s) for s in (start.graph.divergence, start.graph.perturbation) if s
            )
            raise OptionError(
                f"start= was trained on another model, other samples or other sets "
                f"({sets or 'none'}), so its cuts need not hold. Pass the same, or leave it out."
            )
        add_cuts(sddp, {} if start.solves_trees else start.cuts(control))
        sddp.bounds += start.bounds
    found = train(sddp, control, training.iterations, workers)
    policy = Policy(horizon, graph, cuts_of(sddp))
    policy.bounds = sddp.bounds
    return policy, found


def _workers(n_jobs: int, client: Any) -> Workers | None:
    if client is not None:
        threads = sum(checked_client(client).nthreads().values())
        return Workers(partial(client.submit, pure=False), threads)
    if n_jobs == 1:
        return None
    from joblib import effective_n_jobs
    from joblib.externals.loky import get_reusable_executor

    others = effective_n_jobs(n_jobs) - 1
    return Workers(get_reusable_executor(others).submit, others) if others else None


def _load(solution: MultistageSolution, control: Control) -> None:
    """Put the first decisions into the model, and clear the rest. A written-out tree gets all."""
    policy, horizon = solution.policy, solution.policy.horizon
    points = dict(zip(certain_nodes(policy.graph.nodes), policy.first, strict=True))
    if horizon.leaf_labels is not None:
        with control.stoppable():
            for route in policy.paths().routes:
                points |= {at.node: y for at, _, y in policy.follow(route, control.with_grace())}
    values: list[float | None] = [None] * len(horizon.copies)
    for node, point in points.items():
        for place, column in horizon.chosen_at(horizon.situations[node].step):
            values[column] = float(point[place]) + 0.0
    StaleFlagManager.mark_all_as_stale()
    for group, value in zip(horizon.copies, values, strict=True):
        for variable in group:
            if not variable.fixed:
                variable.set_value(value, skip_validation=True)
    if "dual" in clear_imports(horizon.model):
        logger.warning("The Suffix 'dual' stays empty. A multistage solution has no duals.")
