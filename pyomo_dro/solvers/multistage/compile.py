"""From a `Horizon` and its sets to the engine's policy graph."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pyomo_dro.arrays import Floats, sums_by_group
from pyomo_dro.engine.multistage.graph import Graph, GraphNode
from pyomo_dro.engine.program import Batch
from pyomo_dro.errors import DataError, UnsupportedError
from pyomo_dro.scenarios.multistage.horizon import Horizon
from pyomo_dro.scenarios.problem import Problem, Template
from pyomo_dro.sets.ball import Divergence, RiskMeasure
from pyomo_dro.sets.perturbation_base import Perturbation, RegionMixture
from pyomo_dro.sets.perturbation_regions import Region
from pyomo_dro.sets.vertices import WorstVertex
from pyomo_dro.transforms.perturbation.reading import sites_of

MOST_VERTICES = 256  # of one sample's moves in one stage


@dataclass
class PolicyGraph:
    nodes: Graph  # one for each of the horizon's situations
    data: list[Floats]  # each node's outcomes x uncertain numbers
    divergence: Divergence | None  # sized, if the size is the same at every node
    perturbation: Perturbation | None


def paths_problem(horizon: Horizon) -> Problem:
    """The paths as the scenarios of a problem with nothing to solve, for code that weighs them."""
    table, q = horizon.table, horizon.probabilities
    if table is None or q is None:
        raise UnsupportedError(
            "This needs sample paths, and the model is a scenario tree. Declare it with "
            "dro.declare_stages."
        )
    samples = Template(np.arange(len(q)), [], [], 0.0, [], table.columns, table.data)
    return replace(horizon.as_problem(table.labels, q, horizon.sample_size), templates=[samples])


def compile_horizon(
    horizon: Horizon, divergence: Divergence | None, perturbation: Perturbation | None = None
) -> PolicyGraph:
    situations, moves = horizon.situations, None
    if perturbation is not None:
        sites = sites_of(paths_problem(horizon))
        perturbation = perturbation.resolved(sites)
        if not isinstance(moves := perturbation.ambiguity(sites), RegionMixture):
            raise _inexact(perturbation, "its budget is shared between samples")
    nodes: Graph = []
    tables, merges, regions = [], [], []
    is_known = True  # so far, and what is known does not move
    for situation in situations:
        step, data = horizon.steps[situation.step], situation.data
        is_known = is_known and not np.ptp(data, axis=0).any() and len(nodes) == situation.step
        if isinstance(moves, RegionMixture) and not is_known:
            corners = [_corners(horizon, len(nodes), r, perturbation) for r in moves.regions]
            merges.append(np.arange(len(data)))
            regions.append(np.tile([each.shape[1] for each in corners], len(data)))
            moved = data[:, None] + np.concatenate(corners, axis=1)
            data = moved.reshape(moved.shape[0] * moved.shape[1], -1)
        else:  # equal outcomes are one: no divergence can tell them apart
            data, merged = np.unique(data, axis=0, return_inverse=True)
            merges.append(merged.ravel())
            regions.append(np.empty(0, int))
        values = checked_values(horizon, situation.step, data)
        members = np.arange(len(data))
        batch = Batch(members, values, step.entries, step.limits, step.bounds, step.integer)
        nodes.append(GraphNode(situation.name, batch, len(step.incoming), step.outgoing))
        tables.append(data)

    balls = set()
    for node, situation in zip(nodes, situations, strict=True):
        if not (successors := situation.successors):
            continue
        edges = np.cumsum([len(merges[k]) for k in successors])[:-1]
        parts = zip(successors, np.split(situation.probabilities, edges), strict=True)
        q = np.concatenate([sums_by_group(merges[k], part) for k, part in parts])
        risk: RiskMeasure | None = None
        if divergence is not None and len(q) > 1:
            balls.add(ball := divergence.sized(situation.sample_size))
            risk = None if ball.is_point else ball
        if horizon.risk is not None and len(q) > 1:
            risk = horizon.risk.under(risk)
        counts = np.concatenate([regions[k] for k in successors])
        if isinstance(moves, RegionMixture) and len(counts):
            risk = WorstVertex(risk, counts, tuple(moves.shares))
            q = np.repeat(np.outer(q, moves.shares).ravel() / counts, counts)
        node.successors, node.probabilities, node.risk = successors, q, risk
    return PolicyGraph(nodes, tables, balls.pop() if len(balls) == 1 else divergence, perturbation)


def checked_values(horizon: Horizon, step: int, data: Floats) -> Floats:
    with np.errstate(all="ignore"):
        values = horizon.steps[step].values(data)
    if not np.isfinite(values).all():
        raise DataError(
            f"The data of stage {horizon.step_labels[step]!r} gives a missing or infinite number. "
            "Correct the data, or the functions of it."
        )
    return values


def _corners(horizon: Horizon, node: int, region: Region, perturbation: object) -> Floats:
    """Samples x vertices x data, where the stage's value is convex in the numbers that move."""
    situation = horizon.situations[node]
    step, rows = horizon.steps[situation.step], situation.rows
    assert rows is not None
    columns = [c - len(horizon.copies) for c in step.data]
    moving = [k for k, c in enumerate(columns) if c in region.position]
    if not moving:
        return np.zeros((len(rows), 1, len(columns)))
    own = region.restricted([columns[k] for k in moving]).of_samples(rows)
    if not set(own.columns) <= set(columns):
        raise _inexact(perturbation, "it ties the moves of different stages together")
    if any(later.integer.any() for later in horizon.steps[situation.step :]):
        raise _inexact(perturbation, "integer variables are chosen after the data moves")
    if (found := own.corners(MOST_VERTICES, {})) is None:
        raise _inexact(perturbation, f"it has no list of up to {MOST_VERTICES} vertices in a stage")
    moves = np.zeros((len(rows), found.shape[1], len(columns)))
    moves[..., [columns.index(c) for c in own.columns]] = found
    for k in step.data_in_factors():
        if moves[..., k].any():
            name = horizon.names[step.data[k]]
            raise _inexact(perturbation, f"'{name}' is a price or a coefficient")
    return np.unique(moves, axis=1)


def _inexact(perturbation: object, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{perturbation!r} has no exact form stage by stage, since {reason}. In a multistage "
        "model, use a divergence, or a Box or Budgeted set on right-hand sides, named in params=."
    )


def relaxed(graph: Graph) -> Graph:
    """Without integers or risk."""
    batches = (replace(n.batch, integer=np.zeros_like(n.batch.integer)) for n in graph)
    return [replace(n, batch=batch, risk=None) for n, batch in zip(graph, batches, strict=True)]
