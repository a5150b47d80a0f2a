"""A policy's losses along whole paths, for `evaluate` and `tune`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control
from pyomo_dro.errors import InfeasibleError, OptionError, UnboundedError
from pyomo_dro.inference.folds import Fold
from pyomo_dro.inference.scoring.tied_recourse import Score
from pyomo_dro.inference.sweep import Sweep
from pyomo_dro.scenarios.data.probabilities import sample_size_of
from pyomo_dro.scenarios.multistage.chains import situations_of
from pyomo_dro.scenarios.multistage.describe import describe_horizon, refuse_solver
from pyomo_dro.scenarios.multistage.horizon import Horizon
from pyomo_dro.scenarios.problem import Model, Problem
from pyomo_dro.solvers.multistage.along_paths import AlongPaths
from pyomo_dro.solvers.multistage.files import structure_digest
from pyomo_dro.solvers.multistage.load import given_policy
from pyomo_dro.solvers.multistage.policy import Paths, Policy
from pyomo_dro.solvers.multistage.solve import train_policy

_TUNING_PASSES = 100  # held-out scores settle long before the bound does


def _score(losses: Floats) -> Score:
    return Score(losses, losses, np.empty(0), np.empty(0), np.empty((2, 0)))


def score_policy(
    model: Model, samples: Any, decision: Any, solver: Any, control: Control
) -> tuple[Problem, Score, Any]:
    """The problem has the paths as its scenarios, and nothing to solve."""
    refuse_solver(solver)
    policy, horizon = given_policy(decision, model), describe_horizon(model)
    if structure_digest(horizon) != structure_digest(policy.horizon):
        raise OptionError(
            "The policy comes from another model, or this one has changed since. Solve it again."
        )
    paths = policy.paths(samples, horizon)
    problem = problem_of_paths(horizon, paths, is_new=samples is not None)
    return problem, score_along(policy, paths, control), AlongPaths(policy, paths)


def problem_of_paths(horizon: Horizon, paths: Paths, *, is_new: bool) -> Problem:
    size = sample_size_of(paths.probabilities, None if is_new else horizon.sample_size)
    problem = horizon.as_problem(paths.labels, paths.probabilities, size)
    problem.ordered = is_new or horizon.probabilities is not None
    return problem


def score_along(policy: Policy, paths: Paths, control: Control) -> Score:
    return _score(policy.losses(paths.routes, control))


def score_fold(
    model: Model, sweep: Sweep, solver: Any, control: Control, fold: Fold
) -> tuple[list[Score], list[str]]:
    """For each size: the held-out score of a policy from the other paths, and its status."""
    refuse_solver(solver)
    whole = describe_horizon(model)
    assert whole.probabilities is not None
    size = whole.sample_size and whole.sample_size * whole.probabilities[fold.training > 0].sum()
    horizon = replace(whole, probabilities=fold.training, sample_size=size)
    horizon.situations = situations_of(horizon)
    assert horizon.table is not None
    held, scores, statuses = horizon.table.data[fold.held > 0], [], []
    for sets in map(sweep.sets_at, sweep.sizes):
        try:
            policy = train_policy(horizon, *sets, control, _TUNING_PASSES)
            losses, status = policy.losses(policy.routes(held), control), "trained"
        except (InfeasibleError, UnboundedError) as error:
            status = "infeasible" if isinstance(error, InfeasibleError) else "unbounded"
            losses = np.full(len(held), np.inf)
        scores.append(_score(losses))
        statuses.append(status)
    return scores, statuses
