"""The profile divergence R_n(theta), and tests of "the optimum is theta"."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pyomo.core.base.block import BlockData

from pyomo_dro.arrays import Floats
from pyomo_dro.display import Fact, Result, rounded
from pyomo_dro.errors import DataError, OptionError
from pyomo_dro.inference.calibration.ends import IntervalEnds
from pyomo_dro.inference.calibration.extreme_optima import SAME
from pyomo_dro.inference.fitting import Fitter, subject_of
from pyomo_dro.inference.interval import family_for
from pyomo_dro.inference.means.bounds import rho_of, sample_size_of, sampling_error
from pyomo_dro.inference.means.likelihood import least_rho, scalar_profile, vector_profile
from pyomo_dro.inference.solving import ProblemSolver
from pyomo_dro.scenarios.features import unused_features
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.divergences import EmpiricalLikelihood, checked_divergence
from pyomo_dro.solvers.call import SolverChoice, public_call

CURVE = np.linspace(0.35, 3.5, 10) ** 2  # the statistics at which a whole curve is drawn
SMALLEST_TAIL = 1e-16  # a p-value below twice this is reported as 0

_FEW_TESTS = 5  # more are the points of a curve, whose p-values nobody asked for one by one


@dataclass(repr=False)
class Profile(Result):
    """Each field from `theta` on is a number for one theta, and an array for several."""

    subject: str  # "optimum" or "mean"
    estimate: float | Floats  # the sample optimum or the sample mean
    sample_size: float
    degrees_of_freedom: int
    theta: float | Floats
    statistic: float | Floats  # n R_n(theta): the least rho whose ball holds theta
    p_value: float | Floats  # the one to quote; for an optimum, as `confidence_interval`
    asymptotic_p_value: float | Floats  # by the chi-square limit; as [l_n, u_n]
    caveats: tuple[str, ...] = ()  # on the solves behind it

    @property
    def divergence(self) -> float | Floats:
        """R_n(theta)."""
        return self.statistic / self.sample_size

    def title(self) -> str:
        return f"Which values of the true {self.subject} the samples allow"

    def facts(self) -> list[Fact]:
        name, table = f"sample {self.subject}", self.to_frame()
        if len(table) <= _FEW_TESTS or np.ndim(self.estimate):
            p_values = table[["p_value"]].rename_axis("true value")
            return [(name, np.asarray(self.estimate).tolist()), ("", p_values)]
        return [
            (name, rounded(float(self.estimate), float(np.ptp(self.theta)) / 4)),
            f"The further a value lies from the {name}, the more the samples speak against it.",
        ]

    def notes(self) -> list[str]:
        return list(self.caveats)

    def diagnostics(self) -> list[Fact]:
        return [
            ("degrees of freedom", self.degrees_of_freedom),
            (f"Tests that the true {self.subject} is theta", self.to_frame()),
            "The p-value is for independent samples, and exact only as their number grows."
            if self.subject == "mean"
            else "Quote p_value. In small samples asymptotic_p_value rejects the truth too often, "
            "since the sample optimum is optimistic.",
        ]

    def to_frame(self) -> pd.DataFrame:
        thetas = np.atleast_1d(self.theta).tolist()
        if np.ndim(self.estimate):
            thetas = list(map(tuple, np.atleast_2d(self.theta).tolist()))
        names = ("statistic", "divergence", "p_value", "asymptotic_p_value")
        columns = {name: np.atleast_1d(getattr(self, name)) for name in names}
        return pd.DataFrame(columns, pd.Index(thetas, name="theta", tupleize_cols=False))


def profile(
    model: BlockData | pd.DataFrame | ArrayLike,
    theta: ArrayLike | Mapping[str, float] | None = None,
    divergence: Divergence | None = None,
    *,
    block_length: int | None = None,
    solver: SolverChoice = None,
    tol: float = 1e-6,
    time_limit: float | None = None,
    tee: bool = False,
) -> Profile:
    """How far the probabilities must move for the optimal value to be `theta`.

    `theta` is a number or several; without it, the result is the whole curve. In place of a model,
    pass a sample of numbers to test its mean, or a table with a row for each sample to test a
    vector mean. Only the family of `divergence` counts: by default, empirical likelihood.
    """
    if isinstance(model, BlockData):
        family = family_for(model, divergence)
        if divergence is None and not family.smooth:
            family = EmpiricalLikelihood()
        thetas = None if theta is None else _finite(theta, "theta", 0, 1)
        with public_call(tol=tol, time_limit=time_limit, tee=tee) as control:
            subject = subject_of(model, solver, control)
            found = _of_optimum(subject.solver, thetas, family.with_rho(0), block_length)
        return replace(found, caveats=(*found.caveats, *unused_features(model)))
    if block_length not in (None, 1):
        raise OptionError(
            "The test of a plain mean is for independent samples, so block_length does not apply. "
            "Pass the means of the blocks as the sample."
        )
    family = checked_divergence(divergence or EmpiricalLikelihood()).with_rho(0)
    if isinstance(model, pd.DataFrame) and isinstance(theta, dict | pd.Series):
        theta = pd.Series(theta).reindex(model.columns)
    sample = _finite(model, "The sample", 1, 2)
    if sample.ndim == 2 and sample.shape[1] == 1 and np.asarray(theta).ndim == 0:
        sample = sample[:, 0]
    return (
        _of_mean(sample, theta, family) if sample.ndim == 1 else _of_vector(sample, theta, family)
    )


def _finite(given: Any, name: str, *dimensions: int) -> Floats:
    try:
        numbers = np.asarray(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must hold numbers: {error}.") from error
    if numbers.ndim not in dimensions or not numbers.size or not np.isfinite(numbers).all():
        shapes = " or ".join(("a number", "a sequence", "a table")[d] for d in dimensions)
        raise DataError(f"{name} must be {shapes}, with no missing or infinite values.")
    return numbers


def _result(
    subject: str, estimate: Any, n: float, freedom: int, theta: Any, statistic: Any, p: Any = 0.0
) -> Profile:
    from scipy.special import chdtrc

    asymptotic = chdtrc(max(freedom, 1), statistic)
    arrays = map(np.asarray, (theta, statistic, np.maximum(p, asymptotic), asymptotic))
    fields: list[Any] = [array if array.ndim else float(array) for array in arrays]
    return Profile(subject, estimate, n, freedom, *fields)


def _of_mean(sample: Floats, theta: Any, family: Divergence) -> Profile:
    n = len(sample)
    q, mean = np.full(n, 1 / n), float(sample.mean())
    if theta is None:
        balls = [family.with_rho(rho).sized(n) for rho in CURVE]
        ends = [[side * ball.worst(side * sample, q).value for ball in balls] for side in (-1, 1)]
        thetas, statistics = _curve(mean, *ends)
    else:
        thetas = _finite(theta, "theta", 0, 1)
        statistics = np.vectorize(lambda t: scalar_profile(sample, q, t, family, n))(thetas)
    return _result("mean", mean, n, 1, thetas, statistics)


def _of_vector(sample: Floats, theta: Any, family: Divergence) -> Profile:
    thetas = _finite(theta, "For a vector mean, theta", 1, 2)
    if thetas.shape[-1] != sample.shape[1]:
        raise DataError(
            f"The sample has {sample.shape[1]} columns, but theta has {thetas.shape[-1]} values. "
            "Give one for each column."
        )
    found = [vector_profile(sample, row, family) for row in np.atleast_2d(thetas)]
    statistics = np.reshape([statistic for statistic, _ in found], thetas.shape[:-1])
    return _result("mean", sample.mean(axis=0), len(sample), found[0][1], thetas, statistics)


def _curve(centre: float, lows: list[float], highs: list[float]) -> tuple[Floats, Floats]:
    """In order of theta. Where a larger ball reaches no further, the smallest counts."""
    thetas, first = np.unique([centre, *lows, *highs], return_index=True)
    finite = np.isfinite(thetas)
    return thetas[finite], np.concatenate([[0.0], CURVE, CURVE])[first][finite]


def _of_optimum(
    solver: ProblemSolver, thetas: Floats | None, family: Divergence, block_length: int | None
) -> Profile:
    n, sense = sample_size_of(solver.problem, "A profile"), solver.problem.sense
    fitter = Fitter(solver)
    bounds = IntervalEnds(fitter, family.with_rho(rho_of(0.025)).sized(n), block_length)
    centre, error = fitter.average.value, sampling_error(solver.problem, fitter.average.losses)

    def end(side: int, rho: float) -> float:
        ball = family.with_rho(rho).sized(n)
        return (bounds.highest(ball) if side > 0 else bounds.lowest(ball)).value if rho else centre

    def statistic(loss: float) -> float:
        distance = abs(loss - centre)
        if distance <= SAME * fitter.scale:
            return 0.0
        side = 1 if loss > centre else -1
        guess = min((distance / error) ** 2, n) if error else 1.0
        return least_rho(lambda rho: side * (loss - end(side, rho)), guess, n, 1e-7)

    if thetas is None:
        ends = [[sense * end(side, rho) for rho in CURVE] for side in (-1, 1)]
        thetas, statistics = _curve(sense * centre, *ends)
    else:
        statistics = np.vectorize(statistic, otypes=[float])(sense * thetas)
    p_values = np.vectorize(lambda loss: _p_value(bounds, loss), otypes=[float])(sense * thetas)
    found = _result("optimum", sense * centre, n, 1, thetas, statistics, p_values)
    return replace(found, caveats=fitter.caveats)


def _p_value(bounds: IntervalEnds, loss: float) -> float:
    """One minus the level at which the default interval just holds this loss."""
    from scipy.special import chdtrc

    above = loss > bounds.fitter.average.value

    def shortfall(rho: float) -> float:
        tail = bounds.tail_for_both(max(float(chdtrc(1, rho)) / 2, SMALLEST_TAIL))
        return loss - bounds.upper(tail) if above else bounds.lower(tail) - loss

    return float(chdtrc(1, least_rho(shortfall, rho_of(0.025), 1, 1e-9)))
