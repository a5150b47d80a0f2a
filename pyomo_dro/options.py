"""Checks of the numbers that users pass as arguments."""

import math
from numbers import Integral, Real
from typing import Any

from pyomo_dro.errors import OptionError


def number_within(value: Any, name: str, low: float, high: float, *, below: bool = False) -> float:
    """`value` as a float from `low` up to `high`, which `below` leaves out."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low <= number <= high and not (below and number == high):
            return number
    limits = f"at least {low:g}"
    if high < math.inf:
        limits += f" and {'below' if below else 'at most'} {high:g}"
    raise OptionError(f"{name} must be a number that is {limits}, not {value!r}.")


def whole_number(value: object, name: str, low: int, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
    raise OptionError(f"{name} must be a whole number, {limits}, not {value!r}.")


def check_jobs(n_jobs: object) -> None:
    """As joblib counts them: -1 is every core, and -2 all but one."""
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise OptionError(f"n_jobs must be a number of workers, or -1 for all, not {n_jobs!r}.")
