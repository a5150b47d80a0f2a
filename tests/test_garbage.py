import gc
import weakref

import pytest

from pyomo_dro import garbage
from pyomo_dro.garbage import building_to_last


class Cycle:
    def __init__(self, size=20_000):
        self.parts = [[self] for _ in range(size)]


def is_oldest(item):
    return any(other is item for other in gc.get_objects(2))


def test_what_was_built_is_old_at_once_and_can_still_be_collected():
    gc.collect()
    with building_to_last():
        assert not gc.isenabled()
        built = Cycle()
    assert gc.isenabled() and is_oldest(built)
    watched = weakref.ref(built)
    del built
    gc.collect()
    assert watched() is None


def test_models_built_in_a_loop_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(garbage, "_MOST_UNCOUNTED", 100_000)
    gc.collect()
    watched = []
    for _ in range(60):
        with building_to_last():
            watched.append(weakref.ref(Cycle()))
        Cycle(2000)  # the work between two builds
    assert sum(each() is not None for each in watched) < 20


def test_the_programs_own_settings_stay():
    gc.freeze()
    try:
        with building_to_last():
            Cycle()
        assert gc.get_freeze_count() > 10_000
    finally:
        gc.unfreeze()
    gc.disable()
    try:
        with building_to_last():
            Cycle()
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_collection_resumes_after_an_error():
    with pytest.raises(KeyError), building_to_last():
        raise KeyError
    assert gc.isenabled()
