"""Planning models with integer decisions, under KL, beside the plain average's extensive form."""

from __future__ import annotations

import os
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import pyomo_dro as dro
from benchmarks.comparison import Case
from benchmarks.instances import Extensive, Instance, MissingDataError, loaded_highs
from benchmarks.routes import solved
from benchmarks.timing import Answer, Side
from pyomo_dro.engine.methods.extensive import ExtensiveForm
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.solvers.compiler.program import compile_problem


class Planning(Instance):
    """A function of planning_models.py, which lies beside the folder of outside data."""

    quick_to_judge = False

    def __init__(self, name: str, *sizes: int, **options: Any) -> None:
        path = Path(os.environ.get("PYOMO_DRO_DATA", "")).parent / "planning_models.py"
        if not path.exists():
            raise MissingDataError("put planning_models.py beside the folder PYOMO_DRO_DATA.")
        self.build = partial(runpy.run_path(str(path))[name], *sizes, **options)

    def model(self) -> Any:
        model, samples, first_stage = self.build()
        return dro.declare_samples(model, samples, first_stage=first_stage)


def _extensive_form(instance: Planning) -> Any:
    """In HiGHS, with the outcomes' costs on the variables themselves, as one would write it."""
    from scipy import sparse

    form = ExtensiveForm(compile_problem(describe(instance.model())).program)
    (row, col, _, weight), limits = form.rows
    width = int(form.starts[-1])
    matrix = sparse.csr_array((weight, (row, col)), (len(limits.lower), width + form.outputs.size))
    is_outcome = np.diff(matrix[:, width:].indptr) > 0
    cost = matrix[is_outcome][:, :width].mean(axis=0)
    integer = np.isin(np.arange(width), form.master.integer)
    bounds, rows = form.master.bounds.where(slice(width)), matrix[~is_outcome][:, :width]
    return loaded_highs(
        Extensive(cost, None, *bounds, rows, *limits.where(~is_outcome), integer), cost
    )


def _by_highs(gap: float, highs: Any) -> Answer:
    highs.setOptionValue("mip_rel_gap", gap)
    highs.run()
    return Answer(highs.getObjectiveValue())


def _in_scip(instance: Planning) -> Any:
    import tempfile

    import pyscipopt

    scip, path = pyscipopt.Model(), str(Path(tempfile.gettempdir(), "extensive.mps"))
    _extensive_form(instance).writeModel(path)
    scip.hideOutput()
    scip.readProblem(path)
    return scip


def _by_scip(gap: float, scip: Any) -> Answer:
    scip.setParam("limits/gap", gap)
    scip.optimize()
    return Answer(scip.getObjVal())


def plain_average(gap: float) -> list[Side]:
    """Only the solvers' own runs are timed."""
    return [
        Side("HiGHS extensive form", partial(_by_highs, gap), _extensive_form, baseline=True),
        Side("SCIP extensive form", partial(_by_scip, gap), _in_scip, baseline=True),
    ]


def named(name: str, *sizes: int) -> tuple[str, Any]:
    return "-".join(map(str, (name, *sizes))), partial(Planning, name, *sizes)


_RACES = (
    (("depots", 200), 1e-4, 20),
    (("depots", 1000), 1e-4, 100),
    (("depots", 200, 30, 60), 1e-3, 10),
    (("commitment", 50), 3e-3, 5),
    (("commitment", 200), 5e-3, 20),
)
_LARGEST = "commitment", 200, 24

PLANNING = {
    "planning": [
        *(
            Case(*named(*model), solved(dro.KL(), tol=gap), plain_average(gap), target)
            for model, gap, target in _RACES
        ),
        Case(*named(*_LARGEST), solved(dro.KL(), tol=0.01), cap=60),
    ],
}
