"""A policy: what to choose at any stage, from any state, whatever the data."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats, key_of
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.search import Unbounded
from pyomo_dro.engine.multistage.extensive import WrittenTree, unrolled
from pyomo_dro.engine.multistage.graph import Arrival, certain_nodes, has_integers, written_size
from pyomo_dro.engine.multistage.sddp import NO_STATE, Sddp
from pyomo_dro.engine.multistage.training import Cuts, add_cuts, cuts_of, improve
from pyomo_dro.errors import InfeasibleError, OptionError, UnboundedError
from pyomo_dro.scenarios.multistage.chains import spreads
from pyomo_dro.scenarios.multistage.horizon import Horizon
from pyomo_dro.scenarios.multistage.periods import read_paths
from pyomo_dro.solvers.call import public_call
from pyomo_dro.solvers.multistage.compile import PolicyGraph, checked_values
from pyomo_dro.solvers.multistage.files import save_policy
from pyomo_dro.solvers.multistage.given import numbers_of
from pyomo_dro.solvers.solution import Decision

_MOST_LISTED_PATHS, _DRAWN_PATHS = 10_000, 1000  # of a tree that comes with no sample paths

Route = list[Arrival]


class Paths(NamedTuple):
    routes: list[Route]
    labels: pd.Index
    probabilities: Floats
    data: Floats | None = None  # paths x uncertain numbers, unless they come from a tree


class StageDecision(Decision):
    """A stage's variables by name. Pass it whole as the next stage's `state`.

    It includes the next stage's variables in `ahead=`. `state` holds what later stages depend on.
    """

    state: dict[str, float]
    node: int


class Policy:
    """Decides stage by stage. `dro.solve` makes one, and `dro.load_policy` reads one from a file.

    A policy solves its stage with cuts in the place of the future. One with integers that came
    from the extensive form solves the rest of the tree instead.
    """

    def __init__(self, horizon: Horizon, graph: PolicyGraph, cuts: Cuts | None) -> None:
        self.horizon, self.graph, self._cuts = horizon, graph, cuts
        self.first: list[Floats] = []  # the variables of the nodes before anything is uncertain
        self.bounds: list[float] = []  # on the loss, after each pass
        self._known: dict[tuple[int, bytes, bytes], Floats] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if name != "_sddp"}

    def __repr__(self) -> str:
        count = sum(map(len, (self._cuts or {}).values()))
        return f"<Policy for {len(self.stages)} stages, with {count:,} cuts>"

    @property
    def stages(self) -> list[Hashable]:
        return [label for label in dict.fromkeys(self.horizon.step_labels) if label is not None]

    def decide(self, stage: Hashable, state: Any = None, observed: Any = None) -> StageDecision:
        """The variables of a stage, once its data is seen.

        `state` is what the previous stage's `decide` returned, or a mapping by name such as
        {"stock[2]": 40} or {"stock": 40}. The first stage needs none. `observed` is this stage's
        data, such as {"demand[3]": 55} or {"demand": 55}; with one Param, the values will do. In
        a tree from mpi-sppy, it is the node's name or the scenario's.
        """
        horizon, before = self.horizon, getattr(state, "node", None)
        nodes = [
            k for k, s in enumerate(horizon.situations) if horizon.step_labels[s.step] == stage
        ]
        if stage is None or not nodes:
            raise OptionError(f"{stage!r} is not one of the stages {self.stages[:12]}.")
        if horizon.table is None:
            names = {horizon.situations[k].name: k for k in nodes}
            if len(nodes) > 1 and str(observed) not in names:
                raise OptionError(f"observed= must name a node of this stage: {list(names)[:10]}.")
            node, data = names.get(str(observed), nodes[0]), NO_STATE
        else:
            step = horizon.situations[nodes[0]].step
            data = numbers_of(horizon, horizon.steps[step].data, observed, "observed", self._facts)
            node = self._node_for(step, data, before)
        step = horizon.situations[node].step
        own, given = horizon.steps[step], getattr(state, "state", state)
        x = numbers_of(horizon, own.incoming, given, "state", self._facts)
        with public_call() as control:
            at = Arrival(node, checked_values(horizon, step, data[None])[:, 0])
            point = self.choose(at, x, control)
        if point is None:
            raise InfeasibleError(
                f"Stage {stage!r} has no feasible choice from this state with this data, or none "
                "that keeps later stages feasible. Give its constraints a penalised slack."
            )
        chosen = horizon.chosen_at(step)
        values = (point + 0.0).tolist()
        decision = StageDecision(
            [horizon.copies[c][0] for _, c in chosen], [values[k] for k, _ in chosen]
        )
        passed = (horizon.names[c] for c in own.own[: own.outgoing])
        decision.state, decision.node = dict(zip(passed, values, strict=False)), node
        return decision

    def simulate(self, samples: Any = None) -> pd.DataFrame:
        """Follow the policy along each path of `samples`, or of the model's own.

        The table has a row for each path and a column for each variable, by name. A path is blank
        from a stage that has no feasible choice.
        """
        return self.variables_along(self.paths(samples))

    def variables_along(self, paths: Paths) -> pd.DataFrame:
        horizon = self.horizon
        table = np.full((len(paths.labels), len(horizon.copies)), np.nan)
        chosen = [np.reshape(horizon.chosen_at(k), (-1, 2)).T for k in range(len(horizon.steps))]
        with public_call() as control:
            for row, route in zip(table, paths.routes, strict=True):
                for at, _, point in self.follow(route, control):
                    places, columns = chosen[horizon.situations[at.node].step].astype(int)
                    row[columns] = point[places] + 0.0
        return pd.DataFrame(table, paths.labels, horizon.names[: len(horizon.copies)])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a .json file, which `dro.load_policy` reads."""
        save_policy(self, path)

    # One choice.

    def cuts(self, control: Control) -> Cuts:
        """After the extensive form, they are made when they are first needed."""
        if self._cuts is None:
            improve(sddp := Sddp(self.graph.nodes), control.inner())
            control.check()
            self._cuts = cuts_of(sddp)
            vars(self).pop("_sddp", None)
        return self._cuts

    @property
    def solves_trees(self) -> bool:
        return self._cuts is None and has_integers(self.graph.nodes)

    @cached_property
    def _sddp(self) -> Sddp:
        add_cuts(sddp := Sddp(self.graph.nodes), self._cuts or {})
        return sddp

    def remember(self, at: Arrival, x: Floats, point: Floats) -> None:
        """The policy keeps to a choice that has been reported, even where others are as good."""
        self._known[at.node, key_of(at.values), key_of(x)] = point

    def remembered(self) -> list[tuple[int, Floats, Floats, Floats]]:
        """Each such choice's node, data, state and variables."""
        return [
            (node, np.frombuffer(values), np.frombuffer(x), point)
            for (node, values, x), point in self._known.items()
        ]

    def start_with(self, points: list[Floats]) -> None:
        self.first, x = points, NO_STATE
        for k, point in zip(certain_nodes(self.graph.nodes), points, strict=True):
            self.remember(Arrival(k, self.graph.nodes[k].batch.values[:, 0]), x, point)
            x = point[: self.graph.nodes[k].outgoing]

    def choose(self, at: Arrival, x: Floats, control: Control) -> Floats | None:
        """The node's variables; None if nothing is feasible."""
        known = self._known.get((at.node, key_of(at.values), key_of(x)))
        if known is not None:
            return known
        if self.graph.nodes[at.node].successors and self.solves_trees:
            try:
                found = WrittenTree(self.graph.nodes, at, x).solve(control.inner())
            except InfeasibleError:
                return None
            control.check()
            self.remember(at, x, found.points[0])
            return found.points[0]
        if self.graph.nodes[at.node].successors:
            self.cuts(control)
        self._sddp.master(at.node).forget_basis()
        try:
            choice = self._sddp.choose(at, x, control)
        except Unbounded as error:
            raise UnboundedError(f"With this data, {error} is unbounded. Add bounds.") from None
        return None if choice is None else choice.point

    @cached_property
    def _facts(self) -> dict[int, float]:
        """By column, what goes without saying: the first decisions, and data that never varies."""
        horizon = self.horizon
        facts = dict(zip(horizon.steps[0].own, self.first[0].tolist(), strict=True))
        for k in certain_nodes(self.graph.nodes):
            columns = horizon.steps[horizon.situations[k].step].data
            facts |= dict(zip(columns, self.graph.data[k][0].tolist(), strict=True))
        return facts

    @cached_property
    def _nodes_at(self) -> dict[int, list[int]]:
        nodes: dict[int, list[int]] = {}
        for k, situation in enumerate(self.horizon.situations):
            nodes.setdefault(situation.step, []).append(k)
        return nodes

    @cached_property
    def _spreads(self) -> list[Floats]:
        return [spreads(self.horizon, step) for step in range(len(self.horizon.steps))]

    def _node_for(self, step: int, data: Floats, before: int | None) -> int:
        """The regime with the nearest centre; in a tree, the child with the nearest outcome."""
        situations, nodes = self.horizon.situations, self._nodes_at[step]
        if len(nodes) == 1:
            return nodes[0]
        after = [k for k in (situations[before].successors if before else ()) if k in nodes]
        is_tree = situations[nodes[0]].centre is None
        nodes = (after or nodes) if is_tree else after + nodes
        unit = 1.0 if is_tree else self._spreads[step]
        centres: Any = (situations[k].data if is_tree else situations[k].centre for k in nodes)
        distances = [np.min((((c - data) / unit) ** 2).sum(axis=-1)) for c in centres]
        return nodes[int(np.argmin(np.round(distances, 12)))]

    # Whole paths.

    def paths(self, samples: Any = None, of: Horizon | None = None) -> Paths:
        """Those of `samples`, or else the declared ones: of a like model, or of the policy's."""
        horizon, nodes = of or self.horizon, self.graph.nodes
        if samples is not None:
            table, q = read_paths(horizon, samples)
            return Paths(self.routes(table.data), table.labels, q / q.sum(), table.data)
        if horizon.table is not None and horizon.probabilities is not None:
            data = horizon.table.data
            return Paths(self.routes(data), horizon.table.labels, horizon.probabilities, data)
        if horizon.leaf_labels is None and written_size(nodes)[0] > _MOST_LISTED_PATHS:
            sddp, routes = Sddp(nodes), []
            for _ in range(_DRAWN_PATHS):
                routes.append(route := [sddp.arrival(0)])
                while (node := nodes[route[-1].node]).successors:
                    route.append(sddp.draw(route[-1].node, node.probabilities)[1])
            return Paths(routes, pd.RangeIndex(_DRAWN_PATHS), np.full(len(routes), 1 / len(routes)))
        tree, routes = unrolled(nodes), []
        for branch in tree:
            at = Arrival(branch.node, nodes[branch.node].batch.values[:, branch.outcome])
            routes.append([*routes[branch.parent], at] if routes else [at])
        leaves = [k for k, branch in enumerate(tree) if not branch.children]
        labels = pd.RangeIndex(len(leaves))
        if names := horizon.leaf_labels:
            labels = pd.Index(
                [names[tree[k].node - len(nodes)] for k in leaves], tupleize_cols=False
            )
        chances = np.array([tree[k].probability for k in leaves])
        return Paths([routes[k] for k in leaves], labels, chances)

    def routes(self, table: Floats) -> list[Route]:
        routes: list[Route] = [[] for _ in table]
        for step in range(len(self.horizon.steps)):
            data = self.horizon.data_at(step, table)
            values = checked_values(self.horizon, step, data).T
            for route, seen, column in zip(routes, data, values, strict=True):
                node = self._node_for(step, seen, route[-1].node if route else None)
                route.append(Arrival(node, column))
        return routes

    def follow(self, route: Route, control: Control) -> Iterator[tuple[Arrival, Floats, Floats]]:
        """Each arrival with its incoming state and its variables, as far as any are feasible."""
        x = NO_STATE
        for at in route:
            if (point := self.choose(at, x, control)) is None:
                return
            yield at, x, point
            x = point[: self.graph.nodes[at.node].outgoing]

    def losses(self, routes: list[Route], control: Control) -> Floats:
        """Infinite where a stage has no feasible choice."""
        batches = [node.batch for node in self.graph.nodes]
        terms = [batch.entries.where(batch.entries.row == batch.row_count) for batch in batches]
        losses = np.full(len(routes), np.inf)
        for k, route in enumerate(routes):
            parts = []
            for at, x, point in self.follow(route, control):
                _, col, source, weight = terms[at.node]
                parts.append(weight * at.values[source] @ np.concatenate([x, [1.0], point])[col])
            if len(parts) == len(route):
                losses[k] = sum(parts)
        return losses


def policy_of(decision: Any) -> Policy:
    policy = getattr(decision, "policy", decision)
    if not isinstance(policy, Policy):
        raise OptionError(
            "A multistage model needs a whole policy here, since first-stage values do not say "
            "what to do later. Pass the result of dro.solve, or a policy's file."
        )
    return policy
