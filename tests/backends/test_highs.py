"""A stop takes effect even where HiGHS does not ask for one, and leaves the program usable."""

import signal
import threading
import time

import highspy
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, linprog, milp

from pyomo_dro.backends import highs
from pyomo_dro.backends.highs import LinearProgram
from pyomo_dro.backends.interface import Termination
from pyomo_dro.control import Control
from pyomo_dro.matrices import Bounds, Entries, Rows

RNG = np.random.default_rng(0)
WEIGHTS, COST = RNG.uniform(1, 9, (4, 25)), -RNG.uniform(1, 9, 25)
ROOM = WEIGHTS.sum(axis=1) / 2
OPTIMUM = milp(
    COST, integrality=1, bounds=(0, 1), constraints=LinearConstraint(WEIGHTS, ub=ROOM)
).fun


def knapsack(is_integer):
    row, col = np.nonzero(WEIGHTS)
    rows = Rows(Entries.fixed(row, col, WEIGHTS.ravel()), Bounds(np.full(4, -np.inf), ROOM))
    program = LinearProgram(COST, Bounds(np.zeros(25), np.ones(25)), rows)
    if is_integer:
        program.set_integer(np.arange(25))
    return program


@pytest.fixture
def every_run_is_long(monkeypatch):
    monkeypatch.setattr(highs, "_LONG_LP", 0)
    monkeypatch.setattr(highs, "_LONG_MILP", 0)


@pytest.mark.parametrize("by_ctrl_c", [False, True])
def test_a_search_that_does_not_stop_is_left_behind(every_run_is_long, by_ctrl_c):
    program, released = knapsack(True), threading.Event()

    def hang(event):
        if event.data_out.mip_primal_bound < 0 and not released.is_set():
            if by_ctrl_c:
                signal.raise_signal(signal.SIGINT)
            released.wait(30)

    program.highs.cbMipInterrupt.subscribe(hang)
    began = time.monotonic()
    try:
        ending = program.solve(Control() if by_ctrl_c else Control.within(0.5))
        assert time.monotonic() - began < 10
        assert ending is Termination.STOPPED and program.has_point
        assert (WEIGHTS @ program.point() <= ROOM + 1e-6).all()
        assert program.value == pytest.approx(COST @ program.point())
        assert program.bound <= OPTIMUM + 1e-6
        assert program.solve(Control()) is Termination.OPTIMAL
        assert program.value == pytest.approx(OPTIMUM, rel=1e-4)
    finally:
        released.set()


def test_ctrl_c_while_the_thread_starts_does_not_leave_highs_running(
    every_run_is_long, monkeypatch
):
    start, handler, control = threading.Thread.start, signal.getsignal(signal.SIGINT), Control()

    def interrupted_start(thread):
        start(thread)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with control.stoppable() as stop:
        knapsack(True).solve(control)
    assert stop.reason is None and control.interrupted.is_set()
    assert signal.getsignal(signal.SIGINT) is handler


def test_ctrl_c_inside_an_lp_leaves_it_usable(every_run_is_long, monkeypatch):
    program, control, run = knapsack(False), Control(), highspy.Highs.run

    def interrupted_run(solver):
        signal.raise_signal(signal.SIGINT)
        return run(solver)

    with monkeypatch.context() as patch, control.stoppable():
        patch.setattr(highspy.Highs, "run", interrupted_run)
        program.solve(control)
    assert control.interrupted.is_set()
    assert program.solve(Control()) is Termination.OPTIMAL
    assert program.value == pytest.approx(linprog(COST, WEIGHTS, ROOM, bounds=(0, 1)).fun)


def test_an_error_from_a_signal_handler_waits_for_the_search_to_end(every_run_is_long):
    """Callers change the model as they unwind, which they must not do under a running search."""
    program, has_paused = knapsack(True), threading.Event()

    def give_up(number, frame):
        raise SystemExit

    def pause(event):
        if not has_paused.is_set():
            time.sleep(0.05)
            signal.raise_signal(signal.SIGTERM)
            time.sleep(0.3)
            has_paused.set()

    program.highs.cbMipInterrupt.subscribe(pause)
    usual = signal.signal(signal.SIGTERM, give_up)
    try:
        with pytest.raises(SystemExit):
            program.solve(Control())
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert has_paused.is_set()
    assert program.solve(Control()) is Termination.OPTIMAL
    assert program.value == pytest.approx(OPTIMUM, rel=1e-4)
