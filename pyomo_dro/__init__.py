"""Distributionally robust decisions and confidence intervals for Pyomo models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pyomo_dro import plugins as plugins  # registers the transformations and solvers

if TYPE_CHECKING:
    from pyomo_dro.api import *  # noqa: F403


# Every `pyomo` command imports this package, so NumPy, SciPy and pandas load on first use.
def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    api = import_module("pyomo_dro.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module 'pyomo_dro' has no attribute {name!r}")
    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted(__getattr__("__all__"))
