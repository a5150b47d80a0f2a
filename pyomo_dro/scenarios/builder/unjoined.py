"""Scenarios that stay in the models they were built in, until someone looks at the joined model.

Moving them into blocks, linking their first stages and working out again what belongs to which
takes twice as long as building them. A solve needs none of that.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import pandas as pd
from pyomo.common.gc_manager import PauseGC
from pyomo.core import base

from pyomo_dro.arrays import positions_by_group
from pyomo_dro.control import logger
from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.linear import ids_of
from pyomo_dro.expressions.private import NAMING_ATTRIBUTES, components_in, entries_of
from pyomo_dro.scenarios.data.probabilities import read_probabilities, sample_size_of
from pyomo_dro.scenarios.declaration import Scenarios, record_of
from pyomo_dro.scenarios.first_stage_bounds import with_bounds_of_copies
from pyomo_dro.scenarios.problem import Model, Problem, Template, Variable
from pyomo_dro.scenarios.terms import read_templates

_NO_ROWS = {base.Expression, base.Objective, base.Param, base.RangeSet, base.Set, base.BuildAction}


class UnjoinedModel(base.ConcreteModel):
    """Becomes the joined ConcreteModel at any use but that of its name or a first-stage Var."""

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__
        if name not in NAMING_ATTRIBUTES and not isinstance(
            own(self, "__dict__").get(name), base.Var
        ):
            record_of(self).unjoined.join()
        return own(self, name)

    def is_constructed(self) -> bool:
        return True


@dataclass
class Unjoined:
    """What `model` still lacks: the contents of its scenarios' blocks, and the rows of `links`."""

    model: Model
    declaration: Scenarios
    objective: Any
    links: Any  # the ConstraintList for non-anticipativity
    scenarios: list[Model]
    objectives: list[Any]  # each scenario's own
    decisions: list[Variable]  # the shared variables, in the model's order
    copies: list[tuple[Variable, Variable]]  # (copy, shared variable)
    is_started: bool = False

    def postpone(self) -> None:
        record_of(self.model).unjoined = self
        self.model.__class__ = UnjoinedModel

    def join(self) -> None:
        if self.is_started:
            raise ModelError("Joining this model's scenarios was interrupted. Declare it again.")
        logger.info("Joining %d scenarios into one Pyomo model.", len(self.scenarios))
        self.is_started, model, record = True, self.model, record_of(self.model)
        try:
            object.__setattr__(model, "__class__", base.ConcreteModel)
            with PauseGC():
                for label, scenario in zip(self.declaration.labels, self.scenarios, strict=True):
                    model.scenario[label].transfer_attributes_from(scenario)
                for objective in self.objectives:
                    objective.deactivate()
                for copy, shared in self.copies:
                    self.links.add(copy == shared)
            self.declaration.first_stage = self.decisions + [copy for copy, _ in self.copies]
            record.unjoined = None
        finally:
            if record.unjoined is not None:  # half a model must not be solved
                model.__class__ = UnjoinedModel

    def describe(self) -> Problem | None:
        """What the joined model would give. None leaves anything unusual, or faulty, to that."""
        if self.is_started or record_of(self.model).declaration is not self.declaration:
            return None
        templates = []
        for position, scenario in enumerate(self.scenarios):
            outcome = self.declaration.outcomes[position]
            templates.append(Template(np.array([position]), [], [], outcome, []))
            if not _collect(scenario, templates[-1]):
                return None
        try:
            terms = read_templates(templates)
        except ModelError:
            return None
        variables = [variable for template in templates for variable in template.variables]
        known = pd.Index(ids_of(variables))
        owner = np.repeat(np.arange(len(templates)), [len(t.variables) for t in templates])
        if not known.is_unique:
            return None
        used = known.get_indexer(terms.ids)
        twins = [copy for copy, _ in self.copies]
        copied = known.get_indexer(ids_of(twins))
        constants = np.array(terms.read.constants, float)
        if (
            (np.append(used, copied) < 0).any()
            or (owner[used] != terms.scenario_of_row[terms.read.row_of_term]).any()
            or not np.isfinite(np.append(terms.coefs, constants[terms.output_of_row == 0])).all()
            or np.isnan(constants).any()
        ):
            return None

        is_recourse = np.bincount(used, minlength=len(variables)) > 0
        is_recourse[copied] = False
        recourse_of = positions_by_group(np.where(is_recourse, owner, -1), len(templates))
        for template, recourse in zip(templates, recourse_of, strict=True):
            template.variables = [variables[k] for k in recourse.tolist()]
        problem = self._problem(templates)
        problem.terms_read = terms
        # The copies of each decision follow each other.
        changes = np.flatnonzero(np.diff(ids_of([shared for _, shared in self.copies]))) + 1
        spans = starmap(slice, pairwise([0, *changes.tolist(), len(twins)]))
        owners = owner[copied].tolist()
        groups = (dict(zip(owners[span], twins[span], strict=True)) for span in spans)
        return with_bounds_of_copies(problem, groups)

    def _problem(self, templates: list[Template]) -> Problem:
        declaration = self.declaration
        labels = pd.Index(declaration.labels, tupleize_cols=False)
        probabilities = read_probabilities(self.model, declaration.probabilities, labels)
        return Problem(
            model=self.model,
            objective=self.objective,
            sense=int(self.objective.sense),
            decisions=list(self.decisions),
            cost=0.0,
            rows=[],
            templates=templates,
            labels=labels,
            probabilities=probabilities / probabilities.sum(),
            sample_size=sample_size_of(probabilities, declaration.sample_size),
            copies=list(self.copies),
            written_out=True,
        )


def _collect(block: Any, template: Template) -> bool:
    """Give it the block's rows and all its variables. False if the block holds other kinds."""
    for component in components_in(block):
        kind = component.ctype
        if kind in _NO_ROWS or (kind is base.Var and component.is_reference()):
            continue
        if kind is base.Var:
            template.variables += entries_of(component).values()
        elif kind is base.Constraint and not component.is_reference():
            template.rows += [row for row in entries_of(component).values() if row.active]
        elif kind is base.Block and not component.is_reference():
            if not all(part.active and _collect(part, template) for part in component.values()):
                return False
        else:
            return False
    return True
