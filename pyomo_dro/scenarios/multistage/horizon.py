"""The one description of a multistage problem: its steps, and the situations in which they come."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.labels import first_few, index_from
from pyomo_dro.scenarios.contents import Contents
from pyomo_dro.scenarios.data.samples import SampleTable
from pyomo_dro.scenarios.multistage.reading import HorizonTerms
from pyomo_dro.scenarios.multistage.steps import OBJECTIVE, Step, WholeHorizon
from pyomo_dro.scenarios.problem import Model, Problem, Variable
from pyomo_dro.scenarios.stages import Situation
from pyomo_dro.sets.risk import Risk


@dataclass
class Horizon:
    """Under `declare_stages`, step 0 comes before any data, and step k + 1 is stage k."""

    model: Model
    replaced: list[Any]  # the objective, and the constraints that the steps hold
    sense: int
    steps: list[Step]
    step_labels: list[Any]  # each one's stage; None before the first
    names: list[str]  # of the columns
    step_of: Ints
    copies: list[list[Variable]]  # for each of the first columns, the model's variables
    sums: dict[int, dict[int, float]]
    situations: list[Situation]
    table: SampleTable | None = None  # its columns follow those of the variables
    probabilities: Floats | None = None  # of the table's rows, if they are paths
    sample_size: float | None = None  # behind those probabilities
    regimes: int = 1
    risk: Risk | None = None  # at each node
    leaf_labels: list[Any] | None = None  # of the last steps, if they are written-out scenarios

    def chosen_at(self, step: int) -> list[tuple[int, int]]:
        """(position in the step, column) for the model's variables that the step chooses."""
        pairs = enumerate(self.steps[step].own)
        own = [(k, c) for k, c in pairs if c < len(self.copies) and self.step_of[c] == step]
        return sorted(own, key=lambda pair: pair[1])

    def entry(self, column: int) -> Any:
        """The model's variable or Param entry."""
        if column < len(self.copies) or self.table is None:
            return self.copies[column][0]
        return self.table.columns[column - len(self.copies)].param

    def index_in_stage(self, column: int) -> Any:
        """Its index without the stage's label, which for one in `ahead=` is the next step's."""
        index, step = self.entry(column).index(), int(self.step_of[column])
        parts = list(index) if isinstance(index, tuple) else [index]
        for label in [label for label in self.step_labels[step : step + 2] if label in parts][:1]:
            parts.remove(label)
        return index_from(parts)

    def data_at(self, step: int, table: Floats) -> Floats:
        return table[:, np.array(self.steps[step].data, int) - len(self.copies)]

    def as_problem(self, labels: pd.Index, probabilities: Floats, size: float | None) -> Problem:
        """Paths as the scenarios of a problem with nothing to solve."""
        known = self.model, self.replaced[0], self.sense
        return Problem(*known, [], 0.0, [], [], labels, probabilities, size, risk=self.risk)

    def stage_table(self) -> pd.DataFrame:
        """What was found: each stage's variables, its uncertain numbers and the state it leaves."""
        rows: dict[Any, list[Any]] = {}
        for k, (label, step) in enumerate(zip(self.step_labels, self.steps, strict=True)):
            if step.own or k:
                state = first_few([self.names[c] for c in step.own[: step.outgoing]], 4) or "none"
                row = [len(self.chosen_at(k)), len(step.data), state]
                rows.setdefault("first" if label is None else label, row)
        labels = pd.Index(list(rows), name="stage", tupleize_cols=False)
        return pd.DataFrame(list(rows.values()), labels, ["variables", "uncertain", "state"])


def refuse_unsupported(contents: Contents) -> None:
    if contents.expectations:
        raise UnsupportedError(
            f"Constraint '{contents.expectations[0][0].name}' is an expectation, which a "
            "multistage model cannot have. Price it in the objective."
        )
    if contents.disjunctions:
        raise UnsupportedError(
            f"'{contents.disjunctions[0].name}' is a Disjunction, which a multistage model cannot "
            "have. Write it with a binary variable in each stage."
        )


def refuse_nonlinear(terms: HorizonTerms) -> None:
    for row in terms.nonlinear:
        raise UnsupportedError(
            f"{terms.subjects[row]} is not linear in the variables, and a multistage model must "
            "be. Write a convex cost as linear pieces."
        )


def whole_horizon(
    terms: HorizonTerms,
    names: list[str],
    sense: int,
    steps: tuple[Ints, Ints, Ints],
    parents: list[int],
) -> WholeHorizon:
    """`steps` are those of the columns, of the entries and of the constraints."""
    (row, _, _, weight), count = terms.entries, len(terms.limits.lower)
    is_loss = row >= count
    entries = terms.entries._replace(
        row=np.where(is_loss, OBJECTIVE, row), weight=np.where(is_loss, sense * weight, weight)
    )
    return WholeHorizon(
        names=names,
        step_of=steps[0],
        bounds=terms.bounds,
        integer=terms.integer,
        stand_ins=terms.stand_ins,
        entries=entries,
        entry_steps=steps[1],
        factors=terms.factors,
        limits=terms.limits,
        row_steps=steps[2],
        row_names=[subject.partition("'")[2][:-1] for subject in terms.subjects[:count]],
        parents=parents,
    )
