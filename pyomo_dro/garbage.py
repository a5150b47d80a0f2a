"""Keeps Python's garbage collector off Pyomo objects that are built to last."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_FEW = 2000  # objects, which the collector scans in well under a millisecond
_MOST_UNCOUNTED = 1_000_000  # objects, of about 150 MB

_uncounted: Counter[int] = Counter()  # by the number of full collections before them


@contextmanager
def building_to_last() -> Iterator[None]:
    """Pause collection, and afterwards move what was built straight to the oldest generation.

    On its way there it would be scanned twice, which takes a third as long as building it.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        if was_enabled:
            _promote_young_objects()
    finally:
        if was_enabled:
            gc.enable()


def _promote_young_objects() -> None:
    """Objects that are moved this way do not count towards the next full collection.

    So only so many are moved until there has been one, or models built in a loop would pile up.
    """
    young, collections = gc.get_count()[0], gc.get_stats()[-1]["collections"]
    if young < _FEW or _uncounted[collections] > _MOST_UNCOUNTED:
        return
    if gc.get_freeze_count() > _FEW:  # by the program; Python itself may freeze a few hundred
        return
    _uncounted[collections] += young
    gc.freeze()
    gc.unfreeze()
