import numpy as np
import pytest

import pyomo_dro as dro
from pyomo_dro.control import Control
from pyomo_dro.engine.engine import Engine
from pyomo_dro.engine.methods import cut_pool
from pyomo_dro.engine.methods.choice import Method
from tests.engine.problems import drawn, program_of


@pytest.mark.parametrize("limit", [("_MOST_CUTS_PER_SCENARIO", 3), ("_MOST_NONZEROS", 150)])
def test_a_full_pool_forgets_cuts_and_the_answers_stay_right(limit, monkeypatch):
    monkeypatch.setattr(cut_pool, *limit)
    arrays = drawn(20, varies="hqTW")
    engine = Engine(program_of(arrays.model()), method=Method.MULTI_CUT)
    for tail in (0.9, 0.1, 0.5):
        found = engine.minimise(dro.CVaR(tail), arrays.probabilities, Control(), start=np.zeros(3))
        assert (found.method, found.status) == (Method.MULTI_CUT, "optimal")
        assert found.value == pytest.approx(arrays.optimum(tail), rel=2e-6)
    assert len(engine.methods._cut_pool.scenarios) <= 4 * 20
