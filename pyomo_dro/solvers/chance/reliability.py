"""How often a decision meets its chance constraints, and what that says about the truth."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv, gammaln

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.engine.interfaces import Optimum
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import RiskMeasure
from pyomo_dro.transforms.chance.sides import ROUNDING

CONFIDENCE = 0.95  # of the lower bound, for a constraint that declares none


class Reliability(dict[str, float]):
    """The share of the samples in which each chance constraint holds, by its name.

    With `each=True` the keys are entries, such as "served[fish]", and "served" gives a Series of
    them all. A joint constraint on a list is also found under the name of any of its members.
    """

    def __missing__(self, name: str) -> float | pd.Series:
        for key, share in self.items():
            if name in key.split(", "):
                return share
        entries = {k[len(name) + 1 : -1]: x for k, x in self.items() if k.startswith(f"{name}[")}
        if not entries:
            raise KeyError(f"No chance constraint is called {name!r}. There are: {list(self)[:10]}")
        index = [int(k) if k.lstrip("-").isdigit() else k for k in entries]
        return pd.Series(list(entries.values()), index, name=name)


@dataclass(frozen=True, kw_only=True)
class ChanceOptimum(Optimum):
    holds: Bools  # constraints x samples
    supports: list[int]  # for each constraint, the most samples that can hold the decision in place
    approximations: list[str]  # why the decision is only safe, and not known to be the best
    task: tuple[RiskMeasure | None, Floats]  # the ball and the probabilities that it is for


def shares_of(problem: Problem, holds: Bools, weights: Floats | None = None) -> Reliability:
    q = problem.probabilities if weights is None else weights
    shares = np.round(holds @ q / q.sum(), 12).tolist()
    return Reliability(zip((chance.name for chance in problem.chances), shares, strict=True))


def missed_chances(problem: Problem, shares: Reliability) -> list[str]:
    """The chance constraints that hold less often than they must."""
    return [x.name for x in problem.chances if shares[x.name] < x.probability - ROUNDING]


def binomial_interval(share: float, size: float, tail: float) -> tuple[float, float]:
    """Clopper and Pearson's (1934) ends, each of which misses with probability `tail`."""
    held, failed = share * size, (1 - share) * size
    lower = betaincinv(held, failed + 1, tail) if held > 0 else 0.0
    upper = betaincinv(held + 1, failed, 1 - tail) if failed > 0 else 1.0
    return float(lower), float(upper)


def fitted_lower_bound(share: float, size: float, support: int, tail: float) -> float:
    """A bound on the true reliability of a decision that these same samples chose.

    If k of n samples fail and at most d hold the decision in place, its risk is above e with a
    probability of at most C(k + d - 1, k) P(Binomial(n, e) <= k + d - 1) (Campi and Garatti, 2011).
    """
    failed, others = (1 - share) * size, max(support, 1) - 1
    if failed + others >= size:
        return 0.0
    ways = gammaln(failed + others + 1) - gammaln(failed + 1) - gammaln(others + 1)
    level = max(tail * math.exp(-ways), 1e-300)
    return binomial_interval(share - others / size, size, level)[0]


def fitted_table(problem: Problem, holds: Bools, supports: list[int]) -> pd.DataFrame:
    """A row for each chance constraint, for the samples that chose the decision."""
    rows = []
    shares = shares_of(problem, holds)
    for chance, support in zip(problem.chances, supports, strict=True):
        share, lower = shares[chance.name], chance.probability
        if chance.confidence is None:
            lower = fitted_lower_bound(share, problem.effective_size, support, 1 - CONFIDENCE)
        rows.append((chance.probability, share, lower, chance.confidence or CONFIDENCE))
    return pd.DataFrame(
        rows, list(shares), ["required", "in samples", "true at least", "confidence"]
    )


def fitted_fields(problem: Problem, optimum: Optimum) -> dict[str, Any]:
    """What a `Solution` says about the chance constraints."""
    if not isinstance(optimum, ChanceOptimum):
        return {}
    return {
        "reliability": shares_of(problem, optimum.holds),
        "met": pd.DataFrame(optimum.holds.T, problem.labels, [x.name for x in problem.chances]),
        "chance_constraints": fitted_table(problem, optimum.holds, optimum.supports),
        "approximations": optimum.approximations,
        "exact": not optimum.approximations,
    }


def fitted_notes(table: pd.DataFrame, approximations: Sequence[str]) -> list[str]:
    notes = [f"The decision is safe, but a better one may exist: {x}." for x in approximations[:3]]
    short = table.index[table["true at least"] < table["required"]]
    if not len(short):
        return notes
    required, share, lower, confidence = table.loc[short[0]]
    return [
        *notes,
        f"'{short[0]}' holds in {share:.1%} of the samples, but those chose the decision. With "
        f"{100 * confidence:g}% confidence its true reliability is only known to be {lower:.1%} or "
        f"more. To be sure of {100 * required:g}%, pass confidence= to dro.declare_chance.",
    ]
