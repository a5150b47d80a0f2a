import pytest

from pyomo_dro.control import Control


@pytest.mark.parametrize(("pressed", "reason"), [(True, "interrupted"), (False, "time_limit")])
def test_a_grace_that_runs_out_keeps_the_reason_for_the_stop(pressed, reason):
    control = Control.within(0)
    if pressed:
        control.interrupted.set()
    with control.stoppable() as stop:
        control.with_grace().for_at_most(0).check()
    assert stop.reason == reason
