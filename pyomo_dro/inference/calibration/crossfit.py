"""Cross-fitting: the losses of decisions on samples that did not choose them.

No decision beats the optimum, so an upper confidence bound on such losses bounds the optimum too
(Mak, Morton and Wood, 1999).
"""

from __future__ import annotations

import math
from functools import cached_property, partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pyomo.core.expr import UnaryFunctionExpression

from pyomo_dro.arrays import Floats
from pyomo_dro.control import logger
from pyomo_dro.errors import InfeasibleError, SolverError, UnboundedError
from pyomo_dro.expressions.walker import operations_in
from pyomo_dro.inference.calibration.overfitting import Overfitting
from pyomo_dro.inference.fitting import Fit, Fitter
from pyomo_dro.inference.folds import Fold, pooled, random_folds, weighted_part
from pyomo_dro.inference.means.bounds import Calibration, rho_of
from pyomo_dro.inference.scoring.scores import Scorer

# Halves and not tenths: when several decisions are about equally good, ten folds agree on the
# one that was lucky in the whole sample, and their held-out losses keep much of its optimism.
SPLITS = 4
UNPRICED_SPLITS = 2  # the margins on the limits leave more slack than further splits would remove
MANY_FOLDS = 10  # half of the samples may leave the problem unbounded where nine tenths do not
# Under a steep penalty even a half chooses a decision that almost no sample exceeds. One chosen by
# a fifth is exceeded often enough to show the tail, but with fewer samples than this for each
# variable its losses show only its own noise.
SMALL_FOLDS = 5
SAMPLES_PER_DECISION = 2
USUAL_TAIL = 0.025


class HeldOutLosses(NamedTuple):
    """A loss for each sample, from decisions that did not see it."""

    losses: Floats
    weights: Floats

    @property
    def mean(self) -> float:
        return float(self.weights @ self.losses)


class CrossFit:
    def __init__(self, fitter: Fitter, calibration: Calibration) -> None:
        self.fitter, self.calibration = fitter, calibration
        self.halves: list[HeldOutLosses] = []  # one for each split; none if a fold has no optimum
        self.fifths: HeldOutLosses | None = None
        self.fits: list[Fit] = []  # of the halves
        # Of the expectations, for each fold: with prices, the held-out terms and their weights, and
        # without, the held-out levels less those in the samples that chose the decision.
        self.terms: list[tuple[Floats, Floats]] = []
        self.drifts: list[Floats] = []
        self.rng = np.random.default_rng(0)
        problem = fitter.problem
        if calibration.size <= 1:
            return
        if not problem.decisions and not problem.expectations:
            self.halves = [HeldOutLosses(fitter.average.losses, fitter.q)]
            return
        splits = 1 if fitter.is_costly else UNPRICED_SPLITS if fitter.is_unpriced else SPLITS
        for count, repeats in ((2, splits), (MANY_FOLDS, 1)):
            try:
                self.halves = [held for _ in range(repeats) for held in self._split(count)]
                break
            except (InfeasibleError, UnboundedError):
                logger.info("cross-fitting in %d folds failed, as one has no optimum", count)
                self.fits, self.terms, self.drifts = [], [], []
        if self.optimism < math.inf and self._suits_small_folds():
            self.fifths = self._from_small_folds()

    @cached_property
    def optimism(self) -> float:
        """How much worse decisions do on held-out samples than the sample optimum says."""
        means = [held.mean for held in self.halves]
        return float(np.mean(means)) - self.fitter.average.value if means else math.inf

    @cached_property
    def overfitting(self) -> Overfitting:
        """None is credited without halves, or where their limits differ from the true ones."""
        is_halved = self.fits and len(self.fits) == 2 * len(self.halves)
        if not is_halved or self.fitter.is_unpriced or not math.isfinite(self.optimism):
            return Overfitting()
        value = self.fitter.average.value
        # Under a steep penalty, the margin shows far more noise than the standard deviation does.
        margin = self.upper(USUAL_TAIL) - value - self.optimism
        errors = [self.calibration.standard_error(*held) for held in self.halves]
        error = max(fmean(errors), margin / math.sqrt(rho_of(USUAL_TAIL)))
        if not 0 < error < math.inf:
            return Overfitting()
        drop = value - fmean(fit.value for fit in self.fits)
        return Overfitting(self.optimism / error, drop / error)

    def lower(self, tail: float, credit: float) -> float:
        """The sample optimum, less the held-out losses' margin.

        Under a steep penalty one large sample can raise the optimum, and yet show no spike in the
        losses of the decision that was fitted around it.
        """
        if not math.isfinite(self.optimism):
            return math.inf
        lower = partial(self.calibration.lower, tail=tail, refitted=True, credit=credit)
        return fmean(lower(*held) for held in self.halves) - self.optimism

    def upper(self, tail: float) -> float:
        """The halves' mean bound, or the fifths' margin around the halves' mean if that is more."""
        if not math.isfinite(self.optimism):
            return math.inf
        calibration, average = self.calibration, self.fitter.average
        # The halves of a single split may agree on one lucky decision, which doubles the misses.
        own_tail = tail / 2 if self.fitter.is_costly and self.fits else tail
        bound = fmean(calibration.upper(*held, own_tail, refitted=True) for held in self.halves)
        if self.fifths is not None:
            worse_by = max(self.fifths.mean - average.value - self.optimism, 0.0)
            bound = max(bound, calibration.upper(*self.fifths, tail, refitted=True) - worse_by)
        # A solve that starts from the sample optimum may keep as much of its luck as its gap.
        bound += fmean([fit.gap for fit in self.fits] or [0.0])
        return max(bound, calibration.upper(average.losses, self.fitter.q, tail))

    def _split(self, count: int) -> list[HeldOutLosses]:
        """One, or none if the samples are too few to split."""
        if not (folds := random_folds(self.fitter.q, self.calibration, count, self.rng)):
            return []
        fits = [self._fit_without(fold) for fold in folds]
        self.fits += fits
        own = [fit.losses[fold.held > 0] for fit, fold in zip(fits, folds, strict=True)]
        return [HeldOutLosses(*pooled(folds, own))]

    def _suits_small_folds(self) -> bool:
        """Under a function such as exp, a few samples may have no attained optimum."""
        fitter, problem = self.fitter, self.fitter.problem
        fewest = SMALL_FOLDS * SAMPLES_PER_DECISION * len(problem.decisions)
        if fitter.is_costly or fitter.is_unpriced or self.calibration.size < fewest:
            return False
        parts = [e for t in problem.templates for e in (t.outcome, *(row.expr for row in t.rows))]
        return not any(type(node) is UnaryFunctionExpression for node in operations_in(parts))

    def _from_small_folds(self) -> HeldOutLosses | None:
        """Each fold chooses alone, and each sample gets its mean loss under the other folds."""
        q = self.fitter.q
        folds = random_folds(q, self.calibration, SMALL_FOLDS, self.rng)
        parts = [fold.held for fold in folds]
        rests = [sum(parts[:k] + parts[k + 1 :], np.zeros(len(q))) for k in range(len(parts))]
        try:
            fits = [
                self._fit_without(Fold(part / part.sum(), rest))
                for part, rest in zip(parts, rests, strict=True)
            ]
        except (InfeasibleError, SolverError, UnboundedError):
            logger.info("a fifth of the samples has no optimum, so the halves stand alone")
            return None
        losses = np.average(
            np.where(np.array(rests) > 0, [fit.losses for fit in fits], 0.0)[:, q > 0],
            axis=0,
            weights=np.array(rests)[:, q > 0],
        )
        return HeldOutLosses(losses, q[q > 0]) if np.isfinite(losses).all() else None

    def _fit_without(self, fold: Fold) -> Fit:
        fitter, held = self.fitter, fold.held > 0
        if fitter.is_unpriced:
            return self._scored_apart(fold)
        among = (fold.training > 0) | (fitter.q == 0)
        fit = fitter.fit(fold.training, fitter.rough, fitter.average, among)
        if fitter.problem.expectations:
            # A fold's own prices are too low where it has seen too little of the tail.
            whole = fitter.average.prices
            fit = fitter.at_prices(fit, np.where(whole != 0, whole, fit.prices))
            self.terms.append((fit.terms[:, held], fold.held[held]))
        return fit

    def _scored_apart(self, fold: Fold) -> Fit:
        """With no prices to steer it, the held-out recourse is chosen under the limits."""
        fitter, problem, held = self.fitter, self.fitter.problem, fold.held > 0
        chooser = fitter.solver.on(weighted_part(problem, fold.training, keep=fitter.q == 0))
        weights = chooser.problem.probabilities
        found = chooser.minimise(None, weights, fitter.rough)
        scorer = Scorer(fitter.solver.on(weighted_part(problem, fold.held)), restate=False)
        score = scorer.score(found.x)
        losses = np.full(problem.size, math.inf)
        losses[held] = score.losses - fitter.baseline[held]
        fit = Fit(found.x, found.value, losses, weights, found.terms)
        self.drifts.append(score.levels - fit.levels)
        return fit
