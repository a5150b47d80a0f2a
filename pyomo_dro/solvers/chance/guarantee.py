"""Decisions that meet a chance constraint under the true distribution, with a given confidence.

Some samples shape a family of ever safer decisions, and the other m choose among them. A decision
passes if its k failures have P(Binomial(m, alpha) <= k) <= 1 - confidence. Testing from the safest
down, and stopping at the first that does not pass, keeps that confidence for all that did. This
holds for any model and any number of independent samples (Angelopoulos et al., 2021).

Where the sides are separable, b_j(x) + c_j <= 0, the family is one of boxes c <= u + t sigma. The
test then picks t as an order statistic, and the decision is the best that covers the box (Hong,
Huang and Lam, 2021). Otherwise the family comes from spreading the samples out about their mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import bdtr

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.control import Control
from pyomo_dro.engine.interfaces import Optimum
from pyomo_dro.errors import (
    DataError,
    InfeasibleError,
    ModelError,
    UnboundedError,
    UnsupportedError,
)
from pyomo_dro.expressions.walker import evaluate
from pyomo_dro.quantiles import are_equal, quantile
from pyomo_dro.scenarios.first_stage_bounds import decision_by_id
from pyomo_dro.scenarios.movable import with_movable_data
from pyomo_dro.scenarios.problem import Chance, Problem
from pyomo_dro.solvers.chance.policy import RecoursePolicy
from pyomo_dro.solvers.chance.reliability import ChanceOptimum
from pyomo_dro.transforms.chance.sides import ChanceRows, SideKey
from pyomo_dro.transforms.perturbation.reading import sites_of

FEWEST_TO_SHAPE = 10
# The test's margin costs more than a rough shape does, so the test gets most of the samples.
SHAPING_SHARE = 0.25
# A box takes its shape from the CVaR approximation at this many times alpha, which is steadier
# than the few samples in the tail itself.
SHAPING_TAIL = 4.0
SPREADS = (10, 6.5, 5, 4.2, 3.6, 3.1, 2.6, 2.2, 1.8, 1.55, 1.4, 1.3, 1.2, 1.1, 1, 0.93, 0.85, 0.75)
# Above this spread no sample is given up. Those that were come back from the mean, with only the
# spread beyond it: at their full spread, one step of the family can double the cost.
_SPREAD_FOR_ALL = 2.0
RISK_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)  # of alpha, for a model that does not name its data
_ROUGH_TOL = 0.02  # for the choice of samples to give up, which the test does not rely on
_SPLIT_SEED = 2_718_281  # not one that simulated samples are likely to share


class TooFewSamples(DataError):
    """The samples cannot show that any decision meets the probability."""

    @property
    def reason(self) -> str:
        """The message without its last sentence, which gives the fix."""
        return str(self).rpartition(". ")[0]


def fewest_to_test(alpha: float, miss: float) -> int:
    return math.ceil(math.log(miss) / math.log1p(-alpha))


def allowed_failures(size: int, alpha: float, miss: float) -> int:
    """The most failures with which a decision still passes; -1 if none can."""
    return int((bdtr(np.arange(size + 1), size, alpha) <= miss).sum()) - 1


class Guarantee:
    """For the constraints that declare a confidence. `minimise` solves a problem that has none."""

    def __init__(
        self, policy: RecoursePolicy, among: Bools, minimise: Callable[..., Optimum]
    ) -> None:
        self.policy, self.minimise = policy, minimise
        problem = self.problem = policy.problem
        self.chances = {c: x for c, x in enumerate(problem.chances) if x.confidence is not None}
        sides = [policy.rows.chances[c] for c in self.chances]
        self.has_boxes = all(own.is_separable for own in sides)
        # Boxes are tested one by one, so they share what the confidence leaves.
        shares = len(self.chances) if self.has_boxes else 1
        self.misses = {c: (1 - (x.confidence or 0)) / shares for c, x in self.chances.items()}
        needs_shape = not self.has_boxes or any(len(own.places) > 1 for own in sides)
        self.shaping, self.testing = self._split(np.flatnonzero(among), needs_shape)

    def _split(self, samples: Ints, needs_shape: bool) -> tuple[Ints, Ints]:
        problem, size = self.problem, len(samples)
        c = max(self.chances, key=lambda c: self._fewest(c))
        chance, q = self.chances[c], problem.probabilities[samples]
        if not are_equal(q) or (problem.sample_size or math.inf) < size - 0.5:
            raise UnsupportedError(
                f"confidence= for '{chance.name}' needs independent samples of equal probability. "
                "Declare the observations one by one, or leave confidence= out."
            )
        needed = self._fewest(c) + FEWEST_TO_SHAPE * needs_shape
        if size < needed:
            raise TooFewSamples(
                f"To show that '{chance.name}' holds with probability {chance.probability:g} at "
                f"confidence {chance.confidence:g} takes at least {needed:,} samples, and there "
                f"are {size:,}. Add samples, or lower probability= or confidence=."
            )
        if not needs_shape:
            return samples[:0], samples
        count = max(size - max(round(SHAPING_SHARE * size), FEWEST_TO_SHAPE), self._fewest(c))
        order = np.random.default_rng(_SPLIT_SEED).permutation(samples)
        return np.sort(order[count:]), np.sort(order[:count])

    def _fewest(self, c: int) -> int:
        return fewest_to_test(1 - self.chances[c].probability, self.misses[c])

    def _allowed(self, c: int) -> int:
        return allowed_failures(len(self.testing), 1 - self.chances[c].probability, self.misses[c])

    def _restated(self, problem: Problem, change: Callable[[Chance], Chance]) -> Problem:
        """On the shaping samples, with each guaranteed constraint changed into a plain one."""
        chances = [
            change(replace(chance, confidence=None)) if c in self.chances else chance
            for c, chance in enumerate(problem.chances)
        ]
        return replace(problem.subset(self.shaping), chances=chances)

    def levels(self) -> dict[int, dict[SideKey, float]]:
        """For each separable side, the constant with which it has to hold."""
        point = self._shaping_decision() if len(self.shaping) else None
        found: dict[int, dict[SideKey, float]] = {}
        for c, chance in self.chances.items():
            own = self.policy.rows.chances[c]
            if not own.separable:
                found[c] = {}
                continue
            constants = np.column_stack([side.constants for side in own.separable.values()])
            corner: Floats = np.zeros(constants.shape[1])
            spreads: Floats = np.ones(constants.shape[1])
            if len(spreads) > 1:
                seen = constants[self.shaping]
                weights = np.full(len(seen), 1 / len(seen))
                corner = quantile(seen, weights, (1 - chance.probability) / len(spreads))
                if point is not None:  # a side with room to spare need not keep all of it
                    bodies = [evaluate(side.body, point) for side in own.separable.values()]
                    corner = np.minimum(-np.array(bodies, float), seen.max(axis=0))
                corner = np.where(np.isfinite(corner), corner, 0.0)
                spreads = np.array([own.spread(key, self.shaping) for key in own.separable])
                # A side that has not varied yet stays where it is, unless too many samples pass it.
                spreads[spreads == 0] = 1e-9 * (spreads.max() or 1.0)
            scores = ((constants[self.testing] - corner) / spreads).max(axis=1)
            margin = np.sort(scores)[-1 - self._allowed(c)]
            levels = (corner + margin * spreads).tolist()
            found[c] = {k: x for k, x in zip(own.separable, levels, strict=True) if x > -math.inf}
        return found

    def _shaping_decision(self) -> dict[int, float] | None:
        def steadier(chance: Chance) -> Chance:
            tail = min(SHAPING_TAIL * (1 - chance.probability), 0.5)
            return replace(chance, probability=min(1 - tail, chance.probability), method="cvar")

        with suppress(InfeasibleError, UnboundedError):
            x = self.minimise(self._restated(self.problem, steadier)).x
            return decision_by_id(self.problem, x)
        return None

    def passing(self, control: Control) -> list[tuple[Floats, Bools]]:
        """The decisions that pass, from the safest, each with the constraints that it meets."""
        found = []
        for problem in self._family():
            control.check()
            try:
                x = self.minimise(problem).x
            except InfeasibleError:
                continue
            holds = self.policy.holds(x, control)
            if any((~holds[c, self.testing]).sum() > self._allowed(c) for c in self.chances):
                break
            found.append((x, holds))
        return found

    def _family(self) -> Iterator[Problem]:
        """From the safest down. The testing samples have no say in any of them."""
        try:
            movable = with_movable_data(self.problem)
        except (DataError, ModelError, UnsupportedError):
            for share in RISK_SHARES:

                def safer(chance: Chance, share: float = share) -> Chance:
                    return replace(chance, probability=1 - share * (1 - chance.probability))

                yield self._restated(self.problem, safer)
            return
        base = self._restated(movable, lambda chance: chance)
        # Which samples to give up is decided once, so that each later solve needs no binaries.
        given_up = self.minimise(base, _ROUGH_TOL)
        assert isinstance(given_up, ChanceOptimum)
        is_guaranteed = np.array([[c in self.chances] for c in range(len(base.chances))])
        sites = sites_of(base)
        mean = sites.data.mean(axis=0)
        lower = np.maximum(sites.lower, np.where(sites.data.min(axis=0) >= 0, 0, -np.inf))
        is_returning = np.reshape(~given_up.holds.any(axis=0), (-1, 1))
        for spread in SPREADS:
            keeps_all = spread > _SPREAD_FOR_ALL
            spreads = spread - _SPREAD_FOR_ALL * (is_returning & keeps_all)
            data = np.clip(mean + spreads * (sites.data - mean), lower, sites.upper)
            data = np.where(sites.categorical, sites.data, data)
            templates = [replace(t, data=data[t.members]) for t in base.templates]
            kept = given_up.holds | (is_guaranteed & keeps_all)
            yield ChanceRows(replace(base, templates=templates)).enforcing(kept)

    def failure(self) -> TooFewSamples:
        chance = next(iter(self.chances.values()))
        size = len(self.shaping) + len(self.testing)
        return TooFewSamples(
            f"These {size:,} samples show no feasible decision to meet '{chance.name}' with "
            f"probability {chance.probability:g} at confidence {chance.confidence:g}. If the model "
            f"has one with room to spare, about {4 * size:,} samples may show it. Otherwise lower "
            "probability= or confidence=."
        )
