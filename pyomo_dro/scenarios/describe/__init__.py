"""From a declared model to its `Problem`, in these steps:

1. `read_contents` collects the model's active parts.
2. `recover_data` puts back the Params that Pyomo's transformations turned into numbers.
3. `with_disjunctions` turns disjunctions into rows.
4. `describe_samples` or `describe_scenarios` splits the parts into first stage and scenarios.
5. Each of the record's `reformulations` turns the `Problem` into another.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from pyomo.common.gc_manager import PauseGC

from pyomo_dro.errors import ModelError, UnsupportedError
from pyomo_dro.garbage import building_to_last
from pyomo_dro.scenarios.contents import read_contents
from pyomo_dro.scenarios.data.lost_data import recover_data
from pyomo_dro.scenarios.declaration import Record, Samples, record_of
from pyomo_dro.scenarios.declare import check_still_declared, entries
from pyomo_dro.scenarios.describe.disjunctions import with_disjunctions
from pyomo_dro.scenarios.describe.one_scenario import describe_samples, with_other_samples
from pyomo_dro.scenarios.first_stage_bounds import bounds_restored
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.scenarios.stages import ScenarioTree, TimeIndexed
from pyomo_dro.scenarios.written_out.describe import describe_scenarios


def describe(model: Model, samples: Any = None, *, live: bool = False) -> Problem:
    """Read the model as it is now. With `samples`, those take the place of its own.

    With `live`, mutable Params and fixed variables stay symbolic everywhere, which is slower.
    """
    record = record_of(model)
    problem = _as_declared(model, record, samples, live)
    problem.risk = record.risk
    for reformulation in record.reformulations:
        problem = reformulation.apply(problem)
    return problem


def _as_declared(model: Model, record: Record, samples: Any, live: bool) -> Problem:
    declaration = record.declaration
    if declaration is None:
        raise ModelError(
            f"Model '{model.name}' does not say what is uncertain. Call dro.declare_scenarios or "
            "dro.declare_samples first."
        )
    if isinstance(declaration, TimeIndexed | ScenarioTree):
        raise UnsupportedError(
            f"Model '{model.name}' is multistage, and this needs a two-stage model. With "
            "dro.declare_stages or a scenario tree, use dro.solve, dro.evaluate and dro.tune."
        )
    check_still_declared(model, record)
    if record.applied is not None:
        record.applied.check_unedited()
    if samples is not None:
        if record.source is not None:
            return describe(record.source.rebuild(samples))
        if not isinstance(declaration, Samples):
            raise UnsupportedError(
                "This model writes its scenarios out, so it cannot take other samples. Declare it "
                "with dro.declare_samples or dro.from_builder."
            )
    if record.unjoined is not None and not live:
        with building_to_last():
            if problem := record.unjoined.describe():
                return problem
    if isinstance(declaration, Samples):
        declaration, table = with_other_samples(model, declaration, samples)
        params = [column.param for column in table.columns]
        split = partial(describe_samples, declaration=declaration, table=table)
    else:
        params = entries(declaration.uncertain)
        split = partial(describe_scenarios, declaration=declaration)
    with PauseGC(), bounds_restored(record.applied.deactivated if record.applied else ()):
        contents = read_contents(model, record)
        recover_data(model, contents, record, params)
        contents = with_disjunctions(contents, set(map(id, params)), live)
        return split(model, contents, live=live)
