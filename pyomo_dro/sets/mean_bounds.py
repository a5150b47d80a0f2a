"""A confidence bound on a mean: the worst case over an empirical-likelihood ball (Owen, 1988)."""

from __future__ import annotations

import math

from pyomo_dro.arrays import Floats
from pyomo_dro.sets.divergences import EmpiricalLikelihood

# A bound misses when the sample has not yet seen its long tail, and such a sample shows only a
# little skewness. So the bound moves out by SKEW_ALLOWANCE * skewness / sqrt(n) standard errors,
# up to FULL_SKEWNESS. Beyond TAIL_SEEN the allowance fades: empirical likelihood then has the tail.
SKEW_ALLOWANCE = 5.0
FULL_SKEWNESS = 2.0
TAIL_SEEN = 3.0
# Losses of decisions fitted to other weights show the tail as a few spikes, so their allowance
# neither stops nor fades. From 1.5 to 2, each quarter adds about half a point of coverage under a
# 20 to 1 penalty on lognormal demand at n = 40, and widens the interval for a CVaR by 5%.
REFITTED_SKEW_ALLOWANCE = 1.75
MOST_CREDIT = 0.75  # of a margin: an estimate of bias is noisy too, so it never takes all
FEW = 20  # samples


def upper_bound(
    losses: Floats,
    weights: Floats,
    tail: float,
    count: float,
    freedom: float,
    inflation: float = 1.0,
    *,
    refitted: bool = False,
    credit: float = 0,
) -> float:
    """A value that the true mean of `count` finite losses exceeds with probability `tail`.

    The ball is sized by Student's quantile with these degrees of `freedom`, which `credit` lowers
    by that many standard errors. Dependence multiplies the variance of the mean by `inflation`.
    """
    from scipy.special import stdtrit

    size = count / inflation
    errors = -float(stdtrit(max(freedom, 1.0), tail))
    errors -= min(credit, MOST_CREDIT * errors)
    skew = max(skewness(losses, weights), 0)
    if refitted:
        errors += REFITTED_SKEW_ALLOWANCE * skew / math.sqrt(size)
    else:
        counted = min(skew, FULL_SKEWNESS) * (TAIL_SEEN / max(skew, TAIL_SEEN)) ** 2
        errors += SKEW_ALLOWANCE * counted / math.sqrt(size)
    bound = EmpiricalLikelihood(rho=errors**2).sized(size).worst(losses, weights).value
    if count >= FEW:
        return bound
    # Empirical likelihood never passes the worst sample, but the mean of a few often does.
    error = spread(losses, weights) * math.sqrt(inflation / (count - 1))
    return max(bound, float(weights @ losses) + errors * error)


def spread(losses: Floats, weights: Floats) -> float:
    """The standard deviation, for finite losses."""
    return math.sqrt(weights @ (losses - weights @ losses) ** 2)


def skewness(losses: Floats, weights: Floats) -> float:
    deviation = spread(losses, weights)
    if deviation == 0:
        return 0.0
    scores = (losses - weights @ losses) / deviation
    return float(weights @ (scores * scores * scores))
