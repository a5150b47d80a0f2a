"""Times one side of a case in a process of its own, which a time cap can end."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

REPEATS = 5  # a quick side runs again, and its best time counts
SETUP_SECONDS = 120.0
clock = time.perf_counter  # or `cpu_seconds`


def cpu_seconds() -> float:
    """Of all threads, and of the programs that have run, such as a solver's executable.

    While the cap's timer runs, `time.process_time` only advances every 4 ms.
    """
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@dataclass
class Answer:
    value: float | None = None  # in the objective's own sense
    decision: Any = None
    status: str = "optimal"
    note: str = ""
    seconds: float | None = None  # for a side that must time itself


@dataclass
class Side:
    name: str
    run: Callable[[Any], Answer]
    setup: Callable[[Any], Any] | None = None  # turns the instance into run's argument, untimed
    baseline: bool = False  # it does another job, so only its time is compared
    once: bool = False  # for a side whose best time would hide what it is there to show
    from_pyomo: bool = True  # False: it starts from bare matrices, or another modelling language
    repeat_seconds: float = 0.4  # the first run in a forked process also pays for copying memory


@dataclass
class Timing:
    seconds: float  # the cap, if it was `capped`
    answer: Answer = field(default_factory=Answer)
    capped: bool = False
    error: str = ""
    peak_mb: float = 0.0  # of the whole process, imports and data included
    added_mb: float = 0.0  # above what it held at the start


def timed(side: Side, instance: Any, cap: float, repeats: int = REPEATS) -> Timing:
    """The child is forked, so it starts with the data and with every import done."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch:
        child = context.Process(target=_work, args=(side, instance, cap, repeats, sender, scratch))
        child.start()
        sender.close()
        try:
            timing = _best(receiver, cap if clock is time.perf_counter else 20 * cap + 60)
            child.join(0.1)
            return Timing(cap, capped=True) if child.exitcode == -signal.SIGPROF else timing
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # with any solver or worker that it started
            child.kill()
            child.join()


def _best(receiver: Any, cap: float) -> Timing:
    runs: list[Timing] = []
    limit = SETUP_SECONDS
    with contextlib.suppress(EOFError):
        while True:
            if not receiver.poll(limit):
                runs.append(Timing(cap, capped=True))
                break
            message = receiver.recv()
            limit = cap if message is None else SETUP_SECONDS
            if message == "done":
                break
            if message is not None:
                runs.append(message)
    if not runs:
        return Timing(0.0, error="the process died")
    best = min(runs, key=lambda run: (not run.error, run.capped, run.seconds))
    best.peak_mb, best.added_mb = runs[0].peak_mb, runs[0].added_mb
    return best


def _work(side: Side, instance: Any, cap: float, repeats: int, sender: Any, scratch: str) -> None:
    os.setsid()
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    os.dup2(sys.stderr.fileno(), 1)  # the table alone goes to standard output
    base, first = _peak_mb(), time.perf_counter()
    try:
        for _ in range(repeats):
            given = instance if side.setup is None else side.setup(instance)
            sender.send(None)
            if clock is cpu_seconds:
                signal.setitimer(signal.ITIMER_PROF, cap)  # its signal ends the process
            start = clock()
            answer = side.run(given)
            seconds = answer.seconds or clock() - start
            signal.setitimer(signal.ITIMER_PROF, 0)
            sender.send(Timing(seconds, answer, peak_mb=_peak_mb(), added_mb=_peak_mb() - base))
            is_long = answer.seconds is None and time.perf_counter() - first > side.repeat_seconds
            if is_long or side.once:
                break
    except Exception as error:
        sender.send(Timing(0.0, error=f"{type(error).__name__}: {error}"))
    sender.send("done")


def _peak_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
