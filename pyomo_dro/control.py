"""When to stop, and whom to tell meanwhile. Every call that can take time is given a `Control`."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

from pyomo_dro.errors import TimeLimitError

logger = logging.getLogger("pyomo_dro")
logger.addHandler(logging.NullHandler())  # silent, unless the user asks for the log

GRACE_SECONDS = 0.4  # to finish a result after a stop, which must take effect within a second


@dataclass
class Stop:
    """Why a block of work ended early, if it did."""

    reason: Literal["time_limit", "interrupted"] | None = None


@dataclass(frozen=True)
class Control:
    """A control derived from another shares its Ctrl-C, so one key press stops all the work."""

    tol: float = 1e-6  # on the relative gap
    deadline: float = math.inf  # on `time.monotonic`
    report: Callable[[float], None] | None = None  # called with the gap after each round
    interrupted: threading.Event = field(default_factory=threading.Event)

    @staticmethod
    def within(seconds: float, tol: float = 1e-6) -> Control:
        return Control(tol, time.monotonic() + seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process has another clock, so it is sent the time that is left."""
        return Control.within, (self.seconds_left, self.tol)

    @property
    def seconds_left(self) -> float:
        if self.deadline == math.inf:
            return 0.0 if self.interrupted.is_set() else math.inf
        return 0.0 if self.interrupted.is_set() else max(self.deadline - time.monotonic(), 0.0)

    def inner(self, tol: float | None = None, share: float = 1.0) -> Control:
        """For a step of the work: it reports no progress, and has a `share` of the time left."""
        deadline = self.deadline if share == 1 else time.monotonic() + share * self.seconds_left
        return replace(self, tol=tol or self.tol, deadline=deadline, report=None)

    def for_at_most(self, seconds: float) -> Control:
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def with_grace(self) -> Control:
        """For the last step of a result, which may run a moment past a stop."""
        if self.seconds_left > GRACE_SECONDS:
            return self
        return Control.within(GRACE_SECONDS, self.tol)

    def check(self) -> None:
        if self.seconds_left == 0:
            self.stop()

    def stop(self) -> NoReturn:
        if self.interrupted.is_set():
            raise KeyboardInterrupt
        raise TimeLimitError("No feasible decision was found in time. Raise time_limit.")

    @contextmanager
    def stoppable(self) -> Iterator[Stop]:
        """End the block quietly at the deadline or on Ctrl-C, for a caller with a result so far."""
        stop = Stop()
        try:
            yield stop
        except TimeLimitError:  # which also ends the grace after Ctrl-C
            stop.reason = "interrupted" if self.interrupted.is_set() else "time_limit"
        except KeyboardInterrupt:
            self.interrupted.set()
            stop.reason = "interrupted"
