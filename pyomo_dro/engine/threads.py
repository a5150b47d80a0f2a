"""Leaves HiGHS's thread count open for others in the process to choose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import highspy


@contextmanager
def releasing_highs() -> Iterator[None]:
    """A thread's first run of HiGHS fixes the count, and a later run that asks for another fails.

    Undoing that takes as long as a small solve, so it is done around public calls only.
    """
    probe = highspy.Highs()
    probe.silent()
    probe.setOptionValue("threads", 1)
    if probe.run() != highspy.HighsStatus.kOk:  # someone has fixed a count, which must stand
        yield
        return
    probe.resetGlobalScheduler(True)
    try:
        yield
    finally:
        probe.resetGlobalScheduler(True)
