import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of outside data, which is not part of the project."""
    folder = os.environ.get("PYOMO_DRO_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set PYOMO_DRO_DATA to the folder of outside data")
    return Path(folder)


def pytest_collection_modifyitems(items):
    """The manual is slowest to test. Run last, it would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")
