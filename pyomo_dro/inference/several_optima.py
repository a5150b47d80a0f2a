"""The rho of DGN's Remark 1, for problems whose optimum may not be unique."""

from __future__ import annotations

import contextlib
import math

import numpy as np

from pyomo_dro.errors import InfeasibleError, UnboundedError
from pyomo_dro.inference.calibration.extreme_optima import scattered
from pyomo_dro.inference.fitting import Fitter, subject_of
from pyomo_dro.inference.means.bounds import rho_of, tail_of
from pyomo_dro.options import whole_number
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.solvers.call import SolverChoice, public_call

DRAWS = 100_000
WORSE = 3.0  # standard errors behind the sample optimum that rule a decision out


def simulated_rho(
    model: Model,
    confidence: float = 0.95,
    side: str = "both",
    *,
    candidates: int = 40,
    solver: SolverChoice = None,
    time_limit: float | None = None,
    tee: bool = False,
) -> float:
    """The `confidence` quantile of the largest G(x)^2 / Var loss(x) over near-optimal x.

    G is the Gaussian process with the covariance of the losses. The decisions x are the optima
    under `candidates` random weightings, less those that the samples show to be worse. With one
    such decision this is the usual chi-square quantile. Use it as `EmpiricalLikelihood(rho=...)`.
    """
    usual = rho_of(tail_of(confidence, side))
    candidates = whole_number(candidates, "candidates", 1)
    with public_call(time_limit=time_limit, tee=tee) as control:
        fitter = Fitter(subject_of(model, solver, control).solver)
        rng, average = np.random.default_rng(0), fitter.average
        found = [average.losses]
        for k in range(candidates):
            with contextlib.suppress(InfeasibleError, UnboundedError):
                weights = scattered(fitter.q, (2, 4)[k % 2], rng)
                found.append(fitter.fit(weights, fitter.rough, average).losses)

    used = fitter.q > 0
    q, losses = fitter.q[used], np.array(found)[:, used]
    excess = losses - losses[0]
    behind = excess @ q
    errors = np.sqrt((excess - behind[:, None]) ** 2 @ q / fitter.problem.effective_size)
    losses = losses[(behind <= WORSE * errors) & (np.ptp(losses, axis=1) > 0)]
    if len(losses) < 2:
        return usual
    scores = (losses - (losses @ q)[:, None]) * np.sqrt(q)
    scores /= np.linalg.norm(scores, axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(scores @ scores.T)
    kept = variances > 1e-9
    if kept.sum() == 1 and (axes[:, kept] * axes[0, kept] > 0).all():
        return usual
    process = rng.normal(size=(DRAWS, kept.sum())) @ (axes[:, kept] * np.sqrt(variances[kept])).T
    largest = (np.abs(process) if side == "both" else process).max(axis=1)
    return max(math.pow(np.quantile(largest, confidence), 2), usual)
