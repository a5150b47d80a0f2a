"""What every public call that solves does first and last."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol, TypeAlias

from pyomo_dro.backends.highs import releasing_highs
from pyomo_dro.control import Control
from pyomo_dro.errors import OptionError
from pyomo_dro.options import number_within
from pyomo_dro.solvers.progress import gap_bar, showing_log


class SolverObject(Protocol):
    """What `SolverFactory` returns."""

    def solve(self, *args: Any, **options: Any) -> object: ...


SolverChoice: TypeAlias = str | SolverObject | None


@contextmanager
def public_call(
    *,
    tol: float = 1e-6,
    time_limit: float | None = None,
    progress: bool | None = False,
    tee: bool = False,
) -> Iterator[Control]:
    """Check the options that all calls share, show the work as they ask, and yield the `Control`.

    One public call may open inside another.
    """
    tol = number_within(tol, "tol", 1e-12, 1)
    seconds = (
        math.inf if time_limit is None else number_within(time_limit, "time_limit", 0, math.inf)
    )
    for name, value in (("progress", progress), ("tee", tee)):
        if value not in (None, True, False):
            raise OptionError(f"{name} must be True or False, not {value!r}.")
    if tee and progress is None:
        progress = False  # the bar would break up the log's lines
    log = showing_log(sys.stdout) if tee else nullcontext()
    with releasing_highs(), log, gap_bar(tol, progress) as report:
        yield Control(tol, time.monotonic() + seconds, report)
