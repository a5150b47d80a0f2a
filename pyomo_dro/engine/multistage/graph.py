"""A multistage problem as a policy graph (Dowson, 2020).

    V_n(x, s) = min  loss_ns(x, y) + risk_n [ V_m(state(y), s') over the successors m, s' ]

A node n sees the incoming state x and one of its outcomes s, and then chooses y. Independent stages
have one node each, a Markov chain has one for each regime, and a tree has one for each history.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.methods.search import Task
from pyomo_dro.engine.program import Batch
from pyomo_dro.sets.ball import RiskMeasure


@dataclass
class GraphNode:
    """The batch's decisions are the incoming state, and its scenarios are the outcomes."""

    name: str
    batch: Batch
    incoming: int
    outgoing: int  # the first of the batch's variables are the state that is passed on
    successors: list[int] = field(default_factory=list)
    probabilities: Floats = field(default_factory=lambda: np.empty(0))  # of their outcomes, in turn
    risk: RiskMeasure | None = None

    @property
    def task(self) -> Task:
        return Task(self.risk, self.probabilities, np.ones(len(self.probabilities), bool))


Graph: TypeAlias = list[GraphNode]  # each node before its successors; the first has one outcome


class Arrival(NamedTuple):
    """At a node, with its data as a column of `Batch.values`."""

    node: int
    values: Floats


def branches(graph: Graph, node: int) -> list[tuple[int, int]]:
    """(successor, outcome), in the order of the node's probabilities."""
    return [(k, s) for k in graph[node].successors for s in range(graph[k].batch.size)]


def written_size(graph: Graph) -> tuple[int, int]:
    """The paths and the nonzeros of the graph written out as a tree."""
    paths, nonzeros = [1] * len(graph), [len(node.batch.entries.row) for node in graph]
    for k, node in reversed(list(enumerate(graph))):
        if node.successors:
            paths[k] = sum(graph[m].batch.size * paths[m] for m in node.successors)
            nonzeros[k] += sum(graph[m].batch.size * nonzeros[m] for m in node.successors)
    return paths[0], nonzeros[0]


def certain_nodes(graph: Graph) -> list[int]:
    """The first nodes, which come before anything is uncertain."""
    nodes = [0]
    while len(graph[nodes[-1]].probabilities) == 1:
        nodes += graph[nodes[-1]].successors
    return nodes


def is_two_stage(graph: Graph) -> bool:
    """Whether all that is uncertain is seen at once."""
    return not any(graph[k].successors for k in graph[certain_nodes(graph)[-1]].successors)


def has_integers(graph: Graph) -> bool:
    return any(node.batch.integer.any() for node in graph)
