"""Stochastic dual dynamic programming (Pereira and Pinto, 1991), under a risk measure at each node.

A forward pass follows the cuts along one random path. The backward pass then cuts the future loss
at each state x0 on that path, with the successors' values V_s, slopes g_s and worst-case weights p:

    future(x) >= sum_s p_s (V_s + g_s (x - x0))

(Philpott, de Matos and Kapelevich, 2018). The first node's value is a lower bound. Where the tree
is small enough to sweep whole, this is nested Benders (Birge, 1985), and the policy's exact value
is an upper bound. Cuts come from the LP relaxation, and the policy keeps the integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats, Ints, key_of
from pyomo_dro.backends.interface import Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.master import FEASIBILITY, OPTIMALITY
from pyomo_dro.engine.methods.search import Candidate, Infeasible, Search, Unbounded, close_gap
from pyomo_dro.engine.multistage.graph import Arrival, Graph, branches, certain_nodes, has_integers
from pyomo_dro.engine.multistage.stage import MILP_COST, Cut, NodeChoice, StageMaster, loss_unit
from pyomo_dro.errors import SolverError
from pyomo_dro.matrices import Bounds
from pyomo_dro.sets.ball import Extreme

MOST_SWEEP_SOLVES = 50_000  # about ten seconds
_FEWEST_PASSES = 20  # before a flat bound means anything
_SOLVED_OUTCOMES = 8  # in a backward step; the pool of duals stands in for the others
_INTEGER_PASS = 5  # every so many forward passes keep the integers
_SWEEP_PATIENCE = 6
_FARTHEST = 1e12  # of a box on the state, while too few cuts leave a master unbounded
_MOST_REPAIRS = 1000  # rounds of feasibility cuts at one visit
_ROUNDING = 1e-11

NO_STATE: Floats = np.empty(0)
Trials = list[tuple[int, Floats]]  # nodes, each with a state that it passes on


class Outlook(NamedTuple):
    """The values of a node's outcomes at one state."""

    values: Floats
    duals: Floats


class Sddp:
    def __init__(self, graph: Graph, seed: int | np.random.SeedSequence = 0) -> None:
        self.graph, self.rng, self.unit = graph, np.random.default_rng(seed), loss_unit(graph)
        self.masters: dict[int, StageMaster] = {}
        self.weights = [node.probabilities for node in graph]  # the latest worst case
        self.bounds: list[float] = []  # after each pass
        self.swept_mean = math.nan  # under the base probabilities, of the best policy swept
        self.solves_all = False  # once an outcome has been infeasible, none is left unsolved
        self.dead_end: int | None = None  # a node that no state makes feasible
        self.after_pass: Callable[[Control], None] = lambda control: None
        self.parents: list[list[int]] = [[] for _ in graph]
        for k, node in enumerate(graph):
            for successor in node.successors:
                self.parents[successor].append(k)

    def master(self, node: int) -> StageMaster:
        if node not in self.masters:
            self.masters[node] = StageMaster(self.graph[node], self.unit)
        return self.masters[node]

    @property
    def solves(self) -> int:
        """The work so far, in LP solves."""
        return sum(stage.solves for stage in self.masters.values())

    @cached_property
    def _branches(self) -> list[list[tuple[int, int]]]:
        return [branches(self.graph, k) for k in range(len(self.graph))]

    def arrival(self, node: int, outcome: int = 0) -> Arrival:
        return Arrival(node, self.graph[node].batch.values[:, outcome])

    def draw(self, node: int, weights: Floats) -> tuple[int, Arrival]:
        edges = np.cumsum(weights)
        k = min(int(np.searchsorted(edges, self.rng.random() * edges[-1], "right")), len(edges) - 1)
        return k, self.arrival(*self._branches[node][k])

    # One node.

    def choose(
        self, at: Arrival, x: Floats, control: Control, integer: bool = True
    ) -> NodeChoice | None:
        """The policy. None if nothing is feasible."""
        stage = self.master(at.node)
        activity = stage.activity_at(x, at.values)
        return stage.choice(activity) if self._solve(at, activity, control, integer) else None

    def _solve(
        self, at: Arrival, activity: Floats, control: Control, integer: bool = False
    ) -> bool:
        """Whether it is feasible. A master that is unbounded, or has no cut, gets cuts first."""
        stage, reach = self.master(at.node), 1e3
        for _ in range(_MOST_REPAIRS):
            ending = stage.solve(activity, at.values, control, integer=integer)
            if ending is Termination.INFEASIBLE:
                return False
            if ending is Termination.OPTIMAL and stage.master.has_objective:
                return True
            if ending is Termination.UNBOUNDED:
                # Only later stages can show that a far state does not pay.
                state, reach = self._state_in_box(stage, activity, at.values, reach, control)
                self.backward(self.forward(control, after=(at.node, state)), control, exact=True)
            else:
                self.cut(at.node, stage.choice(activity).state, control, exact=True)
        raise SolverError(
            f"The feasibility cuts of {stage.node.name} do not settle. Give the later stages a "
            "penalised slack."
        )

    def _state_in_box(
        self, stage: StageMaster, activity: Floats, values: Floats, reach: float, control: Control
    ) -> tuple[Floats, float]:
        """The best state in the first box that has one, and the next box's half-width."""
        state = np.arange(stage.master.t)
        while stage.node.successors and reach < _FARTHEST:
            box, reach = np.full(len(state), reach), reach * 2
            with stage.master.within(state, Bounds(-box, box)):
                if stage.solve(activity, values, control) is Termination.OPTIMAL:
                    return stage.choice(activity).state, reach
        raise Unbounded(stage.node.name)

    def outlook(self, node: int, x: Floats, control: Control, solves: float) -> Outlook | None:
        """About `solves` outcomes are solved, and the others bounded. None if one is infeasible."""
        stage, values = self.master(node), self.graph[node].batch.values
        activities = stage.activities(x)
        known, count = stage.estimates(activities), values.shape[1]
        # In the order of their values, each outcome starts from a basis near its own.
        order: Ints = np.arange(count) if known is None else np.argsort(known[0])
        if known is not None and solves == 0:
            return Outlook(*known)
        if is_partial := stage.pool is not None and solves < count:
            steps = (np.arange(solves) + self.rng.random()) * count / max(solves, 1)
            order = order[steps.astype(int)] if solves else order[:1]
        found = Outlook(np.empty(count), np.empty(activities.shape))
        for s in order.tolist():
            if not self._solve(Arrival(node, values[:, s]), activities[:, s], control):
                return None
            found.values[s], found.duals[:, s] = stage.tangent(activities[:, s])
        known = stage.estimates(activities) if is_partial else None
        return found if known is None else Outlook(*known)

    def cut(self, node: int, state: Floats, control: Control, exact: bool = False) -> None:
        """Cut this node at the state, and any other node whose successors are among its own."""
        graph, successors, outlooks = self.graph, self.graph[node].successors, {}
        solves = math.ceil(_SOLVED_OUTCOMES / math.sqrt(len(successors)))
        for k in successors:
            found = self.outlook(
                k, state, control, math.inf if exact or self.solves_all else solves
            )
            if found is None:
                return self.exclude(k, state, control)
            outlooks[k] = found
        for parent in {parent for k in successors for parent in self.parents[k]}:
            own, stage = graph[parent], self.master(parent)
            if not outlooks.keys() >= set(own.successors):
                continue
            worst = own.task.weigh(np.concatenate([outlooks[k].values for k in own.successors]))
            self.weights[parent], slopes, start = worst.weights, np.zeros(len(state)), 0
            for k in own.successors:
                weights = worst.weights[start : (start := start + graph[k].batch.size)]
                slopes += self.master(k).slopes(outlooks[k].duals, weights)
            if worst.value - stage.future(state) > _ROUNDING * max(abs(worst.value), self.unit):
                stage.add_cut(Cut(slopes, float(slopes @ state) - worst.value, OPTIMALITY, state))

    def exclude(self, node: int, x: Floats, control: Control) -> None:
        """Keep the nodes before this one from the state, where its relaxation is infeasible."""
        self.solves_all = True
        for slopes, limit, _ in self.master(node).feasibility_cuts(x, control):
            if self.dead_end is None and not slopes.any():
                self.dead_end = node
            for parent in self.parents[node]:
                self.master(parent).add_cut(Cut(slopes, limit, FEASIBILITY, x))

    # Passes.

    def start(self, control: Control) -> None:
        """Give each node a cut, the last first, so that no call nests as deep as the graph."""
        trials: Trials = []
        states = {0: NO_STATE}
        for k, node in enumerate(self.graph):
            if not node.successors or k not in states or self.master(k).master.has_objective:
                continue
            stage, values = self.master(k), node.batch.values[:, 0]
            activity = stage.activity_at(states[k], values)
            is_solved = stage.solve(activity, values, control) is Termination.OPTIMAL
            state = stage.choice(activity).state if is_solved else np.zeros(node.outgoing)
            states |= dict.fromkeys(node.successors, state)
            trials.append((k, state))
        self.backward(trials, control)

    def forward(
        self, control: Control, integer: bool = False, after: tuple[int, Floats] | None = None
    ) -> Trials:
        """Half of the draws follow the worst-case weights, since those decide the bound."""
        trials: Trials = []
        at, x = self.arrival(0), NO_STATE
        if after is not None:
            trials, x = [after], after[1]
            _, at = self.draw(after[0], self.graph[after[0]].probabilities)
        while (node := self.graph[at.node]).successors:
            if (choice := self.choose(at, x, control, integer)) is None:
                if trials:
                    self.exclude(at.node, x, control)
                break
            trials.append((at.node, x := choice.state))
            _, at = self.draw(at.node, node.probabilities + self.weights[at.node])
        return trials

    def backward(self, trials: Trials, control: Control, exact: bool = False) -> None:
        for node, state in reversed(trials):
            self.cut(node, state, control, exact)

    def bound(self, control: Control) -> float:
        choice = self.choose(self.arrival(0), NO_STATE, control, integer=False)
        if choice is None:
            raise Infeasible
        return choice.loss + choice.future

    def first_choices(self, control: Control) -> list[NodeChoice]:
        """The policy until something is uncertain; cut short where it finds nothing feasible."""
        choices: list[NodeChoice] = []
        for node in certain_nodes(self.graph):
            choice = self.choose(
                self.arrival(node), choices[-1].state if node else NO_STATE, control
            )
            if choice is None:
                break
            choices.append(choice)
        return choices

    def sample(self, search: Search, passes: float, progress: float) -> None:
        """Pass until there have been so many, or the last third has raised the bound by less than
        the share `progress`."""
        bounds, integer = self.bounds, has_integers(self.graph)

        def paths() -> Iterator[Trials]:
            while len(bounds) < passes:
                if len(bounds) >= _FEWEST_PASSES:
                    rise = bounds[-1] - bounds[min(2 * len(bounds) // 3, len(bounds) - 15)]
                    if rise < progress * max(abs(bounds[-1]), 1e-4 * self.unit):
                        return
                yield self.forward(search.control, integer and len(bounds) % _INTEGER_PASS == 1)

        def improve(search: Search, trials: Trials) -> None:
            self.backward(trials, search.control)
            self.after_pass(search.control)
            self._raise_bound(search)

        close_gap(search, paths(), improve, name="SDDP")

    def _raise_bound(self, search: Search) -> None:
        search.raise_bound(self.bound(search.control))
        self.bounds.append(search.bound)

    def sweep(self, search: Search) -> bool:
        """Nested Benders. Returns whether the policy meets few enough states for that."""
        swept = []

        def sweeps() -> Iterator[Trials]:
            while (trials := self._sweep(search)) is not None:
                swept.append(True)
                if not trials:
                    return
                yield trials

        def improve(search: Search, trials: Trials) -> None:
            self.backward(trials, search.control, exact=True)
            self._raise_bound(search)

        # A correction moves back a stage at each sweep that meets new states.
        patience = _SWEEP_PATIENCE * (1 if has_integers(self.graph) else 5)
        close_gap(search, sweeps(), improve, patience=patience, name="nested Benders")
        return bool(swept)

    def _sweep(self, search: Search) -> Trials | None:
        """Offer the policy's exact value, and return the states whose future the cuts underrate.

        Paths that meet in one state are followed once.
        """
        graph, control = self.graph, search.control
        costs = [n.batch.size * (MILP_COST if n.batch.integer.any() else 1) for n in graph]
        ahead = [0] * len(graph)  # solves along the longest path, if the states stay as many
        for k in reversed(range(len(graph))):
            ahead[k] = costs[k] + max((ahead[m] for m in graph[k].successors), default=0)
        states: list[dict[bytes, Floats]] = [{b"": NO_STATE}] + [{} for _ in graph[1:]]
        choices: list[dict[bytes, list[tuple[float, float, bytes] | None]]] = [{} for _ in graph]
        first: list[NodeChoice] = []
        spent = 0
        for k, node in enumerate(graph):
            if spent + len(states[k]) * ahead[k] > MOST_SWEEP_SOLVES:
                return None
            spent += len(states[k]) * costs[k]
            for key, x in states[k].items():
                row = choices[k][key] = []
                for outcome in range(node.batch.size):
                    choice = self.choose(self.arrival(k, outcome), x, control)
                    if choice is None:
                        row.append(None)
                        continue
                    name = self._key(k, choice.state)
                    row.append((choice.loss, choice.future, name))
                    for successor in node.successors:
                        states[successor].setdefault(name, choice.state)
                    if len(first) < len(self._certain) and k == self._certain[len(first)]:
                        first.append(choice)

        values: list[dict[bytes, Floats]] = [{} for _ in graph]  # outcomes x (worst case, mean)
        trials: Trials = []
        for k, node in reversed(list(enumerate(graph))):
            futures: dict[bytes, Floats] = {}
            for key, row in choices[k].items():
                values[k][key] = np.full((len(row), 2), np.inf)
                for outcome, (loss, rated, name) in ((s, c) for s, c in enumerate(row) if c):
                    if node.successors and name not in futures:
                        later = np.concatenate([values[m][name] for m in node.successors])
                        futures[name] = np.full(2, np.inf)
                        if np.isfinite(later).all():
                            worst = node.task.weigh(later[:, 0].copy()).value
                            futures[name][:] = worst, node.probabilities @ later[:, 1]
                        if futures[name][0] - rated > _ROUNDING * max(abs(rated), self.unit):
                            trials.append((k, states[node.successors[0]][name]))
                    values[k][key][outcome] = loss + futures.get(name, 0.0)
        search.raise_bound(self.bound(control))
        value, mean = values[0][b""][0].tolist()
        offer(search, value, first)
        if search.value == value:
            self.swept_mean = mean
        return trials[::-1]

    @cached_property
    def _certain(self) -> list[int]:
        return certain_nodes(self.graph)

    def _key(self, node: int, state: Floats) -> bytes:
        return key_of(np.round(state / self.master(node).y_unit[: len(state)], 9))


def offer(search: Search, value: float, first: list[NodeChoice]) -> None:
    """A proven value, and the first choices that lead to it."""
    if value < math.inf:
        x = np.concatenate([choice.point for choice in first])
        search.offer(Candidate(x, np.array([value]), Extreme(value, np.ones(1))))
