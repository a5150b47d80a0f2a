"""Putting a counterpart on the user's model: all of it, or none."""

from __future__ import annotations

from collections.abc import Callable
from itertools import filterfalse

from pyomo_dro.errors import ModelError
from pyomo_dro.scenarios.declaration import Applied, record_of
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.scenarios.snapshot import is_deleted

BLOCK_NAME = "dro"


def install(model: Model, build: Callable[[], Applied]) -> None:
    """Take any earlier counterpart off, and put on the one that `build` makes of the original."""
    record = record_of(model)
    earlier, later = record.applied, None
    if earlier is None and hasattr(model, BLOCK_NAME):
        raise ModelError(
            f"The counterpart goes on a new block named '{BLOCK_NAME}', and the model already has "
            "something of that name. Rename it."
        )
    if earlier is not None:
        earlier.check_unedited()
    try:
        _take_off(model, earlier)
        later = build()
        _put_on(model, later)
    except BaseException:
        _take_off(model, later)
        _put_on(model, earlier)
        raise


# Both steps may be repeated, and each undoes any part of the other.
def _take_off(model: Model, applied: Applied | None) -> None:
    if applied is not None:
        if model.component(BLOCK_NAME) is applied.block:
            model.del_component(BLOCK_NAME)
        for item in filterfalse(is_deleted, applied.deactivated):
            item.activate()
        record_of(model).applied = None


def _put_on(model: Model, applied: Applied | None) -> None:
    if applied is not None:
        if model.component(BLOCK_NAME) is not applied.block:
            model.add_component(BLOCK_NAME, applied.block)
        for item in filterfalse(is_deleted, applied.deactivated):
            item.deactivate()
        record_of(model).applied = applied
