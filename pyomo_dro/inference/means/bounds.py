"""Confidence bounds on the mean of given losses, by empirical likelihood (Owen, 1988)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import OptionError
from pyomo_dro.inference.means.dependence import TIED, choose_block_length, variance_inflation
from pyomo_dro.options import number_within, whole_number
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.mean_bounds import spread, upper_bound

SIDES = ("both", "lower", "upper")


@dataclass(frozen=True)
class Calibration:
    """How much the samples are worth: their number, and how far their dependence reaches."""

    size: float
    block_length: int = 1

    def upper(
        self,
        losses: Floats,
        weights: Floats,
        tail: float,
        *,
        refitted: bool = False,
        credit: float = 0,
    ) -> float:
        """A value that the true mean exceeds with probability `tail`; see `upper_bound`."""
        losses, weights = supported(losses, weights)
        if self.size <= 1 or np.isinf(losses).any():
            return math.inf
        blocks = self.size / self.block_length
        freedom = (blocks - 1) * (1 if self.block_length == 1 else 1.5)
        inflation = variance_inflation(losses, weights, self.block_length)
        return upper_bound(
            losses, weights, tail, self.size, freedom, inflation, refitted=refitted, credit=credit
        )

    def lower(
        self,
        losses: Floats,
        weights: Floats,
        tail: float,
        *,
        refitted: bool = False,
        credit: float = 0,
    ) -> float:
        """A value that the true mean is below with probability `tail`."""
        return -self.upper(-losses, weights, tail, refitted=refitted, credit=credit)

    def standard_error(self, losses: Floats, weights: Floats) -> float:
        losses, weights = supported(losses, weights)
        inflation = variance_inflation(losses, weights, self.block_length)
        return spread(losses, weights) * math.sqrt(inflation / self.size)


def calibrate(problem: Problem, block_length: int | None, *series: Floats) -> Calibration:
    """With no `block_length`, the one that the first of these series of losses to vary needs.

    Without a sample size, the samples are worth too little for any bound.
    """
    used = problem.probabilities > 0
    count = int(used.sum())
    size = problem.sample_size or 1.0
    if block_length is not None:
        return Calibration(size, whole_number(block_length, "block_length", 1, max(count // 2, 1)))
    # The order of a histogram, or of the outcomes that a file lists, says nothing about time.
    if not problem.ordered or size != count or np.ptp(problem.probabilities[used]) > 1e-9 / count:
        return Calibration(size)
    finite = [losses[used] for losses in series if np.isfinite(losses[used]).all()]
    varying = (losses for losses in finite if np.ptp(losses) > TIED * np.abs(losses).max())
    return Calibration(size, next(map(choose_block_length, varying), 1))


def sample_size_of(problem: Problem, purpose: str) -> float:
    if problem.sample_size is None:
        raise OptionError(
            f"{purpose} needs a sample size, and the probabilities are not equal. Give "
            "sample_size= in the declaration: the number of observations behind them."
        )
    return problem.sample_size


def tail_of(confidence: float, side: str = "both") -> float:
    """The chance of a miss that each finite end may have."""
    if isinstance(confidence, Divergence):
        raise OptionError(f"confidence is {confidence!r}. Pass that as divergence=.")
    if side not in SIDES:
        raise OptionError(f"side must be 'both', 'lower' or 'upper', not {side!r}.")
    miss = 1 - number_within(confidence, "confidence", 0.5, 1, below=True)
    return miss / 2 if side == "both" else miss


def rho_of(tail: float) -> float:
    """The square of the normal quantile: the ball whose ends each miss with this chance."""
    return NormalDist().inv_cdf(tail) ** 2


def sampling_error(problem: Problem, losses: Floats) -> float:
    """The standard error of the mean loss, for independent samples."""
    return spread(*supported(losses, problem.probabilities)) / math.sqrt(problem.effective_size)


def supported(losses: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Without the scenarios of weight zero, whose losses may be infinite."""
    used = weights > 0
    return (losses, weights) if used.all() else (losses[used], weights[used])


def in_sense(sense: int, low: float, high: float) -> tuple[float, float]:
    """An interval of losses as one of objective values."""
    return (low, high) if sense > 0 else (-high, -low)
