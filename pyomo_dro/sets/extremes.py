"""The worst and best expectation of plain numbers over a divergence ball."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DataError
from pyomo_dro.options import number_within
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.divergences import checked_divergence

Numbers: TypeAlias = ArrayLike | pd.Series | Mapping[Any, float]


@dataclass(frozen=True)
class Case:
    """An expectation, and the probabilities that attain it."""

    value: float
    weights: Floats | pd.Series  # a Series if the values have labels


def worst_case(
    values: Numbers,
    divergence: Divergence,
    probabilities: Numbers | None = None,
    *,
    sample_size: float | None = None,
) -> Case:
    """The highest expectation of `values` over the ball: they are losses, so high is bad.

    `probabilities` are equal if left out, and match by label if both arguments have labels.
    `sample_size` sizes `rho=` and `confidence=` when the probabilities are not equal.
    """
    return _extreme(1, values, divergence, probabilities, sample_size)


def best_case(
    values: Numbers,
    divergence: Divergence,
    probabilities: Numbers | None = None,
    *,
    sample_size: float | None = None,
) -> Case:
    """The lowest expectation of `values` over the ball. The arguments are `worst_case`'s."""
    return _extreme(-1, values, divergence, probabilities, sample_size)


def _extreme(
    sign: int,
    values: Numbers,
    divergence: Divergence,
    probabilities: Numbers | None,
    sample_size: float | None,
) -> Case:
    divergence = checked_divergence(divergence)
    losses, labels = _numbers(values, "values")
    q = _base_weights(probabilities, labels, len(losses))
    used = q[q > 0]
    if sample_size is not None:
        sample_size = number_within(sample_size, "sample_size", 1, math.inf)
    elif np.ptp(used) <= 1e-6 * used.max():
        sample_size = len(used)
    found = divergence.sized(sample_size).worst(sign * losses, q)
    weights = found.weights if labels is None else pd.Series(found.weights, labels, name="weight")
    return Case(sign * found.value, weights)


def _base_weights(probabilities: Numbers | None, labels: pd.Index | None, size: int) -> Floats:
    if probabilities is None:
        return np.full(size, 1 / size)
    q, own_labels = _numbers(probabilities, "probabilities")
    if len(q) != size:
        raise DataError(f"There are {size} values but {len(q)} probabilities. Give one for each.")
    if labels is not None and own_labels is not None and not labels.equals(own_labels):
        if not (labels.is_unique and labels.isin(own_labels).all()):
            raise DataError(
                "The values and the probabilities have different labels. Give both the same "
                "labels, each once, or pass plain arrays to match by position."
            )
        q = q[own_labels.get_indexer(labels)]
    if q.min() < 0:
        raise DataError(f"One of the probabilities is {q.min():g}. None may be negative.")
    if abs(q.sum() - 1) > 1e-6:
        raise DataError(f"The probabilities sum to {q.sum():.9g}, not 1. Divide them by their sum.")
    return q / q.sum()


def _numbers(given: Numbers, name: str) -> tuple[Floats, pd.Index | None]:
    if isinstance(given, Mapping):
        given = pd.Series(given)
    labels = given.index if isinstance(given, pd.Series) else None
    try:
        numbers = np.asarray(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError(f"The {name} must be a sequence of numbers: {error}.") from error
    if numbers.ndim != 1 or not len(numbers):
        raise DataError(
            f"The {name} have shape {numbers.shape}. Give one number for each scenario, and at "
            "least one scenario."
        )
    if not np.isfinite(numbers).all():
        bad = int(np.argmin(np.isfinite(numbers)))
        where = bad if labels is None else labels[bad]
        raise DataError(f"{name}[{where}] is {numbers[bad]}. Drop or replace it.")
    return numbers, labels
