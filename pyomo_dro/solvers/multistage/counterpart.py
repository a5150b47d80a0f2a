"""The nested counterpart of a tree, as plain Pyomo.

Each history n has its own variables and rows. Its future loss is a variable that is held above the
dual of the worst case, over its children m, of loss_m + future_m.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
from pyomo.core import Block, Constraint, ConstraintList, Integers, Objective, Var, quicksum, value

from pyomo_dro.arrays import Floats, positions_by_group
from pyomo_dro.control import Control
from pyomo_dro.engine.multistage.extensive import WrittenTree
from pyomo_dro.engine.multistage.graph import GraphNode, certain_nodes
from pyomo_dro.errors import InfeasibleError, UnboundedError, UnsupportedError
from pyomo_dro.expressions.walker import leaves_in, operations_in
from pyomo_dro.expressions.writing import weighted_sum
from pyomo_dro.scenarios.declaration import Applied, record_of
from pyomo_dro.scenarios.multistage.describe import describe_horizon
from pyomo_dro.scenarios.multistage.horizon import Horizon
from pyomo_dro.scenarios.multistage.periods import read_paths
from pyomo_dro.scenarios.problem import Expression, Model
from pyomo_dro.scenarios.risk import risk_adjusted
from pyomo_dro.scenarios.snapshot import Snapshot
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.risk import RobustRisk
from pyomo_dro.solvers.multistage.compile import compile_horizon, relaxed
from pyomo_dro.solvers.multistage.solve import check_writable
from pyomo_dro.transforms.divergence import Scale, write_extreme
from pyomo_dro.transforms.frozen import Frozen, guard, values_of


def nested_counterpart(
    model: Model, divergence: Divergence | None, perturbation: Any, control: Control
) -> Applied:
    if perturbation is not None:
        raise UnsupportedError(
            "'dro.perturbation' does not take a multistage model. Pass perturbation= to dro.solve."
        )
    horizon = describe_horizon(model)
    graph = compile_horizon(horizon, divergence).nodes
    check_writable(graph, "Call dro.solve, which does not write the tree out.")
    average = WrittenTree(relaxed(graph))
    tree, start = average.tree, None
    with suppress(InfeasibleError, UnboundedError):  # it only sets the scales and the first values
        start = average.solve(control)

    block, certain = Block(concrete=True), certain_nodes(graph)
    block.exact, block.held_still, block.node = True, [], Block(range(len(tree)))
    variables: list[list[Any]] = []
    losses, paid = [], np.zeros(len(tree))  # paid: the losses up to each branch, at the start
    for k, branch in enumerate(tree):
        node, step = graph[branch.node], horizon.situations[branch.node].step
        is_own = horizon.leaf_labels is not None or branch.node in certain
        point = start.points[k] if start else np.clip(0.0, *node.batch.bounds)
        variables.append(_variables(block.node[k], horizon, step, is_own, point))
        incoming = variables[branch.parent][: node.incoming] if k else []
        terms = (
            node.batch.entries.weight * node.batch.values[node.batch.entries.source, branch.outcome]
        )
        losses.append(_rows(block.node[k], node, [*incoming, 1.0, *variables[k]], terms))
        before = (
            start.points[branch.parent][: node.incoming] if start and k else np.zeros(node.incoming)
        )
        levels = terms * np.concatenate([before, [1.0], point])[node.batch.entries.col]
        paid[k] = (
            paid[branch.parent] * (k > 0)
            + levels[node.batch.entries.row == node.batch.row_count].sum()
        )
    for k, branch in reversed(list(enumerate(tree))):
        if branch.children:
            node, later = graph[branch.node], [losses[m] for m in branch.children]
            scale = Scale()
            if start is not None:
                seen = start.values[branch.children] - paid[k]
                typical = Scale.of(start.optimum.losses, average.probabilities).spread
                scale = Scale.of(seen, node.probabilities)
                scale = scale._replace(spread=max(scale.spread, 0.1 * typical))
            losses[k] = losses[k] + _future(block.node[k], node, later, scale)
    block.objective = Objective(expr=horizon.sense * losses[0], sense=horizon.sense)
    guard(block, FrozenHorizon(horizon))
    return Applied(block, horizon.replaced, divergence)


def _variables(block: Any, horizon: Horizon, step: int, is_own: bool, point: Floats) -> list[Any]:
    """With `is_own`, the model's variables serve themselves."""
    own = horizon.steps[step]
    kept = dict(horizon.chosen_at(step)) if is_own else {}
    new = {horizon.names[c]: k for k, c in enumerate(own.own) if k not in kept}
    block.var = Var(list(new))
    for name, k in new.items():
        variable = block.var[name]
        variable.bounds = [float(side[k]) if np.isfinite(side[k]) else None for side in own.bounds]
        if own.integer[k]:
            variable.domain = Integers
        variable.set_value(float(point[k]), skip_validation=True)
    return [
        horizon.copies[c][0] if k in kept else block.var[horizon.names[c]]
        for k, c in enumerate(own.own)
    ]


def _rows(block: Any, node: GraphNode, columns: list[Any], terms: Floats) -> Expression:
    """Write the node's constraints, and return its loss."""
    (row, col, _, _), weights = node.batch.entries, terms.tolist()
    *bodies, loss = (
        quicksum(weights[k] * columns[col[k]] for k in own.tolist())
        for own in positions_by_group(row, node.batch.row_count + 1)
    )
    block.rows = ConstraintList()
    for body, lower, upper in zip(
        bodies, *(side.tolist() for side in node.batch.limits), strict=True
    ):
        if isinstance(body, int | float):
            if not lower - 1e-9 <= body <= upper + 1e-9:
                raise InfeasibleError(f"In {node.name}, a constraint on the data does not hold.")
        elif lower == upper:
            block.rows.add(body == lower)
        elif np.isfinite([lower, upper]).any():
            block.rows.add(
                (lower if lower > -np.inf else None, body, upper if upper < np.inf else None)
            )
    return loss


def _future(block: Any, node: GraphNode, later: list[Expression], scale: Scale) -> Expression:
    risk, q = node.risk, node.probabilities
    if isinstance(risk, RobustRisk):
        block.level = Var(initialize=scale.centre)
        block.excess = Var(range(len(q)), bounds=(0, None), initialize=scale.spread)
        pairs = [
            risk_adjusted(risk.risk, 1, loss, block.level, excess)
            for loss, excess in zip(later, block.excess.values(), strict=True)
        ]
        block.tail = Constraint(range(len(q)), rule=lambda _, k: pairs[k][1])
        later = [adjusted for adjusted, _ in pairs]
        risk = risk.ball
    if not isinstance(risk, Divergence):
        return weighted_sum(q, later)
    block.worst_case = Block(concrete=True)
    dual = write_extreme(block.worst_case, later, q, risk, scale, 1)
    block.future = Var(initialize=1.0)
    block.covers = Constraint(expr=(dual.value - scale.centre) / scale.spread <= block.future)
    return scale.centre + scale.spread * block.future


class FrozenHorizon(Frozen):
    """The counterpart holds numbers in the place of every Param and fixed variable."""

    def __init__(self, horizon: Horizon) -> None:
        self.kind = "divergence"
        self.horizon, exprs = horizon, [item.expr for item in horizon.replaced]
        variables = [variable for group in horizon.copies for variable in group]
        named = [node for node in operations_in(exprs) if node.is_component_type()]
        self.snapshot = Snapshot([*horizon.replaced, *variables, *named])
        bounds = [side for v in variables for side in (v.lower, v.upper) if side is not None]
        sampled = {id(column.param) for column in horizon.table.columns} if horizon.table else set()
        self.values = values_of(x for x in leaves_in(exprs + bounds) if id(x) not in sampled)

    def change(self, block: Any) -> str | None:
        horizon = self.horizon
        for leaf, old in self.values:
            if not leaf.is_fixed() or value(leaf, exception=False) != old:
                return f"'{leaf.name}' has been changed"
        if (item := self.snapshot.changed()) is not None:
            return f"'{item.name}' has been changed"
        if horizon.table is not None and horizon.probabilities is not None:
            table, _ = read_paths(horizon, record_of(horizon.model).declaration.samples)  # type: ignore[union-attr]
            if not np.array_equal(table.data, horizon.table.data):
                return "the samples have changed"
        return None
