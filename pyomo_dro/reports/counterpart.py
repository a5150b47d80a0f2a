"""The robust counterpart as a file for any solver."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

from pyomo.common.modeling import unique_component_name
from pyomo.core import Constraint, Objective, TransformationFactory
from pyomo.opt import ProblemFormat

from pyomo_dro.errors import UnsupportedError
from pyomo_dro.expressions.walker import degree_of
from pyomo_dro.reports.output import whole_file
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.sets.divergences import TotalVariation

FORMATS = {".nl": ProblemFormat.nl, ".lp": ProblemFormat.cpxlp, ".mps": ProblemFormat.mps}
SUFFIXES = tuple(FORMATS)


def write_counterpart(model: Model, divergence: Any, perturbation: Any, target: Path) -> None:
    """Transform the model in place, and write it. With no set, write the sample average."""
    if divergence is None and perturbation is None and record_of(model).applied is None:
        divergence = TotalVariation(0)
    for kind, chosen in (("perturbation", perturbation), ("divergence", divergence)):
        if chosen is not None:
            TransformationFactory(f"dro.{kind}").apply_to(model, **{kind: chosen})
    suffix = target.suffix.lower()
    if suffix != ".nl":
        for part in model.component_data_objects((Objective, Constraint), active=True):
            body = part.expr if part.ctype is Objective else part.body
            if degree_of([body]) > 2:
                raise UnsupportedError(
                    f"'{part.name}' is nonlinear, which {suffix} cannot hold. Write a .nl file, or "
                    "choose a set that keeps a model linear: total-variation, cvar or box."
                )
    naming = {"symbolic_solver_labels": True} if suffix == ".nl" else {"labeler": _PortableNames()}
    with whole_file(target) as draft:
        if suffix == ".mps":
            _write_mps(model, Path(draft), naming)
        else:
            model.write(str(draft), format=FORMATS[suffix], io_options=naming)


def _write_mps(model: Model, path: Path, naming: dict[str, Any]) -> None:
    """Always a minimisation: GLPK rejects a section OBJSENSE, and CBC ignores its MAX."""
    objective = next(model.component_data_objects(Objective, active=True))
    name = unique_component_name(model, "objective" if objective.sense > 0 else "negated_objective")
    model.add_component(name, Objective(expr=int(objective.sense) * objective.expr))
    objective.deactivate()
    try:
        options = naming | {"skip_objective_sense": True}
        model.write(str(path), format=ProblemFormat.mps, io_options=options)
    finally:
        model.del_component(name)
        objective.activate()


class _PortableNames:
    """Names that every reader takes. Pyomo's own refuse most alphabets, and may collide.

    CBC takes 100 characters, which must include what Pyomo adds to a row's name.
    """

    def __init__(self) -> None:
        self.uses: Counter[str] = Counter()

    def __call__(self, part: Any) -> str:
        name = re.sub(r"[^A-Za-z0-9()]", "_", part.name.replace("[", "(").replace("]", ")"))[:80]
        self.uses[name] += 1
        return name if self.uses[name] == 1 else f"{name}.{self.uses[name]}"
