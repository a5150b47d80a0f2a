"""The parts of a model that state the problem, as they were before any transformation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pyomo.core import base

from pyomo_dro.arrays import Ints
from pyomo_dro.errors import ModelError
from pyomo_dro.scenarios.declaration import Record
from pyomo_dro.scenarios.linear import LinearRows, ids_of
from pyomo_dro.scenarios.problem import Expression, Model, Row, Variable

# Components that say nothing about what is feasible.
_HARMLESS = {
    base.Block,
    base.BooleanVar,
    base.BuildAction,
    base.BuildCheck,
    base.Expression,
    base.ExternalFunction,
    base.Param,
    base.RangeSet,
    base.Set,
    base.SetOf,
    base.Suffix,
}
_HARMLESS_NAMES = {"Port", "ContinuousSet"}
_FIXES = {
    "Disjunct": "Apply a GDP transformation first, such as TransformationFactory('gdp.bigm').",
    "LogicalConstraint": "Apply TransformationFactory('core.logical_to_linear') first.",
    "Arc": "Apply TransformationFactory('network.expand_arcs') first.",
    "SOSConstraint": "Write it with binary variables (for Piecewise, pass pw_repn='DCC').",
}
_FIXES["Disjunction"] = _FIXES["Disjunct"]


@dataclass
class Contents:
    objective: Any
    sense: int
    rows: list[Row]  # without the declared expectations
    expectations: list[tuple[Any, list[Expression] | None]]
    variables: list[Variable]  # all, in the order of their declaration
    var_components: list[tuple[Any, slice]]  # each Var, and where its entries are in `variables`

    def locate(self, ids: Ints) -> Ints:
        """Positions in `variables`; -1 for a variable that is not there."""
        return pd.Index(ids_of(self.variables)).get_indexer(ids)

    def locate_terms(self, read: LinearRows, ids: Ints) -> Ints:
        positions = self.locate(ids)
        if (positions < 0).any():
            stranger = read.variables[int(np.argmin(positions))]
            raise ModelError(
                f"Var '{stranger.name}' is used, but is not part of the declared model. Remove the "
                "constraint that uses it, or add the Var to the model."
            )
        return positions


def read_contents(model: Model, record: Record) -> Contents:
    applied = record.applied
    replaced = {id(item) for item in applied.deactivated} if applied else set()
    objectives: list[Any] = []
    rows: list[Row] = []
    variables: list[Variable] = []
    var_components = []
    has_references = False

    def visit(block: Any, active: bool) -> None:
        nonlocal has_references
        for component in block.component_objects(descend_into=False):
            ctype = component.ctype
            if ctype is base.Var or ctype.__name__ == "DerivativeVar":
                if not component.is_reference():
                    start = len(variables)
                    variables.extend(component.values())
                    var_components.append((component, slice(start, len(variables))))
            elif ctype is base.Constraint or ctype is base.Objective:
                has_references |= component.is_reference()
                if active:
                    (rows if ctype is base.Constraint else objectives).extend(
                        item for item in component.values() if item.active or id(item) in replaced
                    )
            elif active and ctype not in _HARMLESS:
                _refuse_if_active(component)
            if isinstance(component, base.Block) and not component.is_reference():
                for child in component.values():
                    if applied is None or child is not applied.block:
                        visit(child, active and child.active)

    visit(model, True)
    if has_references:
        rows, objectives = (list({id(x): x for x in xs}.values()) for xs in (rows, objectives))
    expectations = record.expectations
    if expectations:
        present = set(map(id, rows))
        expectations = [item for item in expectations if id(item[0]) in present]
        declared = {id(row) for row, _ in expectations}
        rows = [row for row in rows if id(row) not in declared]
    objective = _only(objectives)
    return Contents(objective, int(objective.sense), rows, expectations, variables, var_components)


def _refuse_if_active(component: Any) -> None:
    kind = component.ctype.__name__
    if kind in _HARMLESS_NAMES or not any(item.active for item in component.values()):
        return
    fix = _FIXES.get(kind, "Transform it into plain constraints, or deactivate it.")
    raise ModelError(f"'{component.name}' is a {kind}, which cannot be read as it is. {fix}")


def _only(objectives: list[Any]) -> Any:
    if not objectives:
        raise ModelError("The model has no active objective. Add or activate one.")
    if len(objectives) > 1:
        names = ", ".join(f"'{objective.name}'" for objective in objectives[:5])
        raise ModelError(
            f"The model has {len(objectives)} active objectives ({names}). Deactivate all but one."
        )
    return objectives[0]
