"""Runs of HiGHS that a deadline or Ctrl-C ends promptly.

HiGHS asks whether to stop between simplex iterations and between nodes. It does not ask in presolve
or in a MILP's heuristics, which can take seconds, so a run with those is left behind if it is late.
"""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import highspy
import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control

_POLL_SECONDS = 0.05
_WIND_DOWN_SECONDS = 0.15  # after a stop, for HiGHS to end by itself


@dataclass
class AbandonedRun:
    """What a run had reported when it was left behind. It still holds its `Highs` object."""

    successor: highspy.Highs  # has the same model and options
    point: Floats | None
    value: float
    bound: float


def run_in_place(highs: highspy.Highs, is_integer: bool, control: Control) -> None:
    """Python handles Ctrl-C whenever HiGHS calls it to ask whether to stop."""

    def poll(event: Any) -> None:
        event.interrupt(control.interrupted.is_set())

    hooks = dict.fromkeys(_interrupt_hooks(highs, is_integer), poll)
    with _ctrl_c_as_flag(control), _subscribed(hooks):
        highs.run()


def run_aside(highs: highspy.Highs, is_integer: bool, control: Control) -> AbandonedRun | None:
    """Run in a thread. None if it has ended; otherwise `highs` must not be touched again."""
    model, options, done = highs.getLp(), highs.getOptions(), threading.Event()
    best: tuple[Floats | None, float] = None, math.inf
    bound, is_unwanted = -math.inf, False

    def poll(event: Any) -> None:
        nonlocal bound
        bound = event.data_out.mip_dual_bound if is_integer else bound
        event.interrupt(is_unwanted or control.interrupted.is_set())

    def improve(event: Any) -> None:
        nonlocal best
        best = np.array(event.data_out.mip_solution), event.data_out.objective_function_value

    def run() -> None:
        try:
            hooks = dict.fromkeys(_interrupt_hooks(highs, is_integer), poll)
            with _subscribed(hooks | {highs.cbMipImprovingSolution: improve}):
                highs.run()
        finally:
            done.set()

    with _ctrl_c_as_flag(control):
        # Not a daemon: Python must not shut down under a thread that may call back into it.
        threading.Thread(target=run, daemon=False).start()
        try:
            while not done.wait(_POLL_SECONDS) and control.seconds_left:
                pass
            is_unwanted = True
            if done.wait(_WIND_DOWN_SECONDS):
                return None
        except BaseException:  # from a signal handler; callers change the model as they unwind
            is_unwanted = True
            done.wait()
            raise
        successor = highspy.Highs()
        successor.passOptions(options)
        successor.passModel(model)
        return AbandonedRun(successor, *best, bound)


def _interrupt_hooks(highs: highspy.Highs, is_integer: bool) -> list[Any]:
    if is_integer:
        return [highs.cbMipInterrupt]
    return [highs.cbSimplexInterrupt, highs.cbIpmInterrupt]


@contextmanager
def _subscribed(callbacks: Mapping[Any, Callable[[Any], None]]) -> Iterator[None]:
    for hook, callback in callbacks.items():
        hook.subscribe(callback)
    try:
        yield
    finally:
        for hook, callback in callbacks.items():
            hook.unsubscribe(callback)


@contextmanager
def _ctrl_c_as_flag(control: Control) -> Iterator[None]:
    """A KeyboardInterrupt must neither unwind through HiGHS nor leave it running unnoticed."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def flag(number: int, frame: FrameType | None) -> None:
        with control.stoppable():
            usual(number, frame)

    try:
        signal.signal(signal.SIGINT, flag)
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
