"""A confidence interval for the true optimal value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from pyomo_dro.display import Fact, Result, margin_of, rounded, span, text_of
from pyomo_dro.inference.calibration.ends import Ends, IntervalEnds, ends_of
from pyomo_dro.inference.calibration.extreme_optima import End, Proof
from pyomo_dro.inference.calibration.unfinished import FULL_SHARE, UNFINISHED, UnfinishedEnds
from pyomo_dro.inference.fitting import subject_of
from pyomo_dro.inference.means.bounds import (
    in_sense,
    rho_of,
    sample_size_of,
    sampling_error,
    tail_of,
)
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.features import unused_features
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.divergences import EmpiricalLikelihood, checked_divergence
from pyomo_dro.sets.mean_bounds import FEW
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.call import SolverChoice, public_call

PROOFS = {
    "proven": "proven",
    "local": "from a local search",
    "bound": "a min-max bound, which may lie further out (as with integer variables)",
}


@dataclass(repr=False)
class ConfidenceInterval(Result):
    """Where the optimum under the true distribution lies, in the objective's own sense."""

    lower: float  # with `upper`, the interval to quote
    upper: float
    l_n: float  # the least and greatest optimal value over the ball: DGN's (4b) and (4a)
    u_n: float
    saa: float  # the sample optimum
    normal: tuple[float, float]  # DGN's (12)
    confidence: float
    side: str
    divergence: Divergence  # the ball of l_n and u_n
    rho: float | None
    sample_size: float | None
    block_length: int
    optimism: float  # by how much decisions did worse on held-out samples than `saa`
    l_n_status: Proof
    u_n_status: Proof
    perturbation: Perturbation | None = None  # the one applied to the model
    exact: bool = True  # or else the interval is for a safe bound on the perturbed optimum
    caveats: tuple[str, ...] = ()  # on the solves behind it
    finished: bool = True  # or else it is the wider interval from a time limit or Ctrl-C

    def title(self) -> str:
        what = "interval for" if self.side == "both" else f"{self.side} bound on"
        return f"{100 * self.confidence:g}% confidence {what} the true optimal value"

    def facts(self) -> list[Fact]:
        error = margin_of(self.lower, self.upper, self.saa)
        return [
            ("interval", span(self.lower, self.upper, error)),
            ("sample optimum", rounded(self.saa, error)),
            ("samples", self.sample_size and round(self.sample_size)),
        ]

    def diagnostics(self) -> list[Fact]:
        blocks = ("block length", self.block_length if self.block_length > 1 else None)
        if math.isnan(self.optimism):  # there was no search over the ball
            return [blocks]
        return [
            ("[l_n, u_n]", (self.l_n, self.u_n)),
            ("normal interval", self.normal),
            blocks,
            "Quote the interval: it allows for the optimism of the sample optimum, which "
            "[l_n, u_n] and the normal interval do not.",
            f"l_n is {PROOFS[self.l_n_status]}, and u_n is {PROOFS[self.u_n_status]}.",
        ]

    def notes(self) -> list[str]:
        notes = [] if self.finished else [UNFINISHED]
        notes += self.caveats
        if self.perturbation is not None:
            notes.append(
                f"The model is transformed with {self.perturbation!r}, so the value in question is "
                "the best expected outcome when every sample is moved to its worst."
            )
        if not self.exact:
            notes.append(
                "The counterpart is a safe bound and not exact, so only the pessimistic end holds "
                "for the perturbed problem itself."
            )
        if self.block_length > 1:
            notes.append(
                f"The samples count as dependent, in blocks of {text_of(self.block_length)}. If "
                "their order is not that of time, shuffle them or pass block_length=1."
            )
        if self.sample_size is None:
            notes.append(
                "The probabilities are not equal, so a finite interval needs sample_size= in the "
                "declaration."
            )
        elif self.sample_size <= 1:
            notes.append("One sample says nothing about the spread, so the interval is infinite.")
        elif math.isinf(self.optimism):
            notes.append(
                "One end is infinite: some of the samples have no optimum, or their decision has "
                "no feasible recourse in the others. A new sample could do the same. Allow every "
                "shortfall at a price, or bound the decision."
            )
        elif self.sample_size < FEW:
            notes.append(
                f"Fewer than {FEW} samples often show nothing of a long tail, and the interval "
                "then covers less than its level."
            )
        return notes

    def to_frame(self) -> pd.DataFrame:
        rows = [(self.lower, self.upper), (self.l_n, self.u_n), self.normal]
        methods = pd.Index(["default", "dgn", "normal"], name="method")
        return pd.DataFrame(rows, index=methods, columns=["lower", "upper"])


def confidence_interval(
    model: Model,
    confidence: float = 0.95,
    divergence: Divergence | None = None,
    side: str = "both",
    *,
    block_length: int | None = None,
    starts: int | None = None,
    solver: SolverChoice = None,
    tol: float = 1e-6,
    time_limit: float | None = None,
    tee: bool = False,
) -> ConfidenceInterval:
    """An interval for the optimal value under the distribution that the samples came from.

    `divergence` gives the ball of `l_n` and `u_n`: by default the one that was applied to the
    model, or else empirical likelihood. Without a size of its own, `confidence` and `side` size
    it. `side` is "both", or "lower" or "upper" for a one-sided bound. `block_length` is the reach
    of serial dependence, chosen from the losses if left out. `starts` is the number of extra
    starts in the local search. If `time_limit` or Ctrl-C stops the work, the interval is a wider
    one, and `finished` is False. The model's variables keep their values.
    """
    tail_of(confidence, side)
    with public_call(tol=tol, time_limit=time_limit, tee=tee) as control:
        recipe = IntervalRecipe(
            float(confidence), family_for(model, divergence), block_length, starts
        )
        subject = subject_of(model, solver, control.inner(share=FULL_SHARE))
        if not recipe.family.has_size:
            sample_size_of(subject.solver.problem, "A confidence level")
        with control.stoppable() as stop:
            [found] = recipe.intervals(subject.solver, [side])
        if stop.reason:
            ends = UnfinishedEnds(subject.solver, control, block_length)
            found = recipe.interval(subject.solver.problem, ends, side)
    caveats = (*found.caveats, *unused_features(model))
    return replace(found, perturbation=subject.perturbation, exact=subject.exact, caveats=caveats)


def family_for(model: Model, divergence: Divergence | None) -> Divergence:
    if divergence is not None:
        return checked_divergence(divergence)
    applied = record_of(model).applied
    return (applied and applied.divergence) or EmpiricalLikelihood()


@dataclass(frozen=True)
class IntervalRecipe:
    """The arguments of `confidence_interval` that hold for any samples."""

    confidence: float
    family: Divergence
    block_length: int | None
    starts: int | None

    def intervals(self, solver: ProblemSolver, sides: Sequence[str]) -> list[ConfidenceInterval]:
        """One for each of `sides`, which share nearly all of the work."""
        problem = solver.problem
        ball = self._ball(problem, "both")
        # The ends need a search at about their own level, whatever size the user's ball has.
        tail = tail_of(self.confidence)
        if self.family.has_size and problem.sample_size is not None:
            ball = EmpiricalLikelihood(rho=rho_of(tail)).sized(problem.sample_size)
        ends = ends_of(solver, ball, self.block_length, self.starts, tail)
        return [self.interval(problem, ends, side) for side in sides]

    def interval(self, problem: Problem, ends: Ends, side: str) -> ConfidenceInterval:
        sense, size, average = problem.sense, problem.sample_size, ends.average
        tail, ball = tail_of(self.confidence, side), self._ball(problem, side)
        full = ends if isinstance(ends, IntervalEnds) else None
        each_tail = full.tail_for_both(tail) if full and side == "both" else tail
        lower, upper, margin = ends.lower(each_tail), ends.upper(each_tail), math.inf
        low, high = End(-math.inf, "bound"), End(math.inf, "bound")
        if full:
            low, high = full.lowest(ball), full.highest(ball)
            upper = max(upper, high.value)
            if self.family.has_size or not full.cross.overfitting.excess:
                lower = min(lower, low.value)
            if size is not None and size > 1:
                margin = math.sqrt(rho_of(tail)) * sampling_error(problem, average.losses)
        saa = sense * average.value
        l_n_status, u_n_status = (low.proof, high.proof)[::sense]
        return ConfidenceInterval(
            *_one_sided(in_sense(sense, lower, upper), side),
            *in_sense(sense, min(low.value, average.value), max(high.value, average.value)),
            saa=saa,
            normal=_one_sided((saa - margin, saa + margin), side),
            confidence=self.confidence,
            side=side,
            divergence=ball,
            rho=ball.r * size if ball.smooth and size is not None else None,
            sample_size=size,
            block_length=ends.calibration.block_length,
            optimism=full.optimism if full else math.nan,
            l_n_status=l_n_status,
            u_n_status=u_n_status,
            caveats=ends.notes(tail),
            finished=not isinstance(ends, UnfinishedEnds),
        )

    def _ball(self, problem: Problem, side: str) -> Divergence:
        rho = rho_of(tail_of(self.confidence, side))
        family = self.family if self.family.has_size else self.family.with_rho(rho)
        return family.sized(problem.sample_size)


def _one_sided(ends: tuple[float, float], side: str) -> tuple[float, float]:
    return -math.inf if side == "upper" else ends[0], math.inf if side == "lower" else ends[1]
