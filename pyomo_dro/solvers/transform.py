"""What both transformations do. It sits among the solvers because scaling needs a solve."""

from __future__ import annotations

from typing import Any

from pyomo.core import Block

from pyomo_dro.control import Control, logger
from pyomo_dro.errors import ModelError
from pyomo_dro.garbage import building_to_last
from pyomo_dro.scenarios.declaration import Applied, record_of
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import unused_features
from pyomo_dro.scenarios.multistage.describe import is_multistage
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.scenarios.risk import with_threshold
from pyomo_dro.sets.divergences import KL, Divergence, checked_divergence
from pyomo_dro.sets.perturbations import Box, checked_perturbation
from pyomo_dro.solvers.call import public_call
from pyomo_dro.solvers.chance.counterparts import counterpart_under
from pyomo_dro.solvers.chance.optimizer import ChanceOptimizer
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.solvers.load import check_defined_means
from pyomo_dro.solvers.multistage.counterpart import nested_counterpart
from pyomo_dro.solvers.scales import estimate_scales
from pyomo_dro.transforms.divergence import write_robust
from pyomo_dro.transforms.frozen import Frozen, guard, is_stale
from pyomo_dro.transforms.install import install
from pyomo_dro.transforms.perturbation import rewrite
from pyomo_dro.transforms.write_out import as_problem, write_out


def apply_set(model: Model, kind: str, given: Any) -> None:
    """Apply a "divergence" or a "perturbation", beside any set of the other kind."""
    applied = record_of(model).applied
    earlier = getattr(applied, kind, None)
    if earlier is not None and not (applied and is_stale(applied.block)):
        raise ModelError(
            f"'dro.{kind}' has already been applied to this model, with {earlier!r}. To try "
            "several sets, use create_using on the original model, or call dro.solve on it."
        )
    divergence: Divergence | None
    if kind == "divergence":
        divergence = KL() if given is None else checked_divergence(given)
        perturbation = applied.perturbation if applied else None
    else:
        divergence = applied.divergence if applied else None
        perturbation = Box() if given is None else checked_perturbation(given)
    for note in unused_features(model):
        logger.warning("%s For one period's, call dro.solve with given=.", note)
    with public_call() as control:
        install(model, lambda: _counterpart(model, divergence, perturbation, control))


def refreshed(model: Model, applied: Applied, control: Control) -> Applied:
    """The applied counterpart, written again if anything that it was built on has changed."""
    if is_stale(applied.block):
        install(
            model, lambda: _counterpart(model, applied.divergence, applied.perturbation, control)
        )
    return record_of(model).applied or applied


def _counterpart(
    model: Model, divergence: Divergence | None, perturbation: Any, control: Control
) -> Applied:
    with building_to_last():
        if is_multistage(model):
            return nested_counterpart(model, divergence, perturbation, control)
        problem = original = describe(model, live=True)
        sized = None if divergence is None else divergence.sized(problem.sample_size)
        block = Block(concrete=True)
        block.exact, block.held_still = True, []
        if problem.chances:
            optimizer = ChanceOptimizer(problem, optimizer_for)
            chances = counterpart_under(optimizer, sized, perturbation, control)
            problem, block.exact = chances.write(), not chances.approximations
        if perturbation is not None:
            check_defined_means(problem, None, control)
            rewritten = rewrite(problem, perturbation, sized)
            problem, sized = rewritten.problem, rewritten.divergence
            block.exact, block.held_still = block.exact and rewritten.exact, rewritten.held_still
        written = write_out(problem, block)
        scales = [] if sized is None else estimate_scales(with_threshold(problem), control)
        write_robust(problem, written, sized, scales)
        counterpart = None if problem.written_out else as_problem(problem, written)
        replaced = [problem.objective, *written.replaced]
        frozen = Frozen(original, replaced, is_copied=not problem.written_out)
        if original.chances:
            frozen.hold_first_stage(original)
        if perturbation is not None:
            frozen.hold_numbers(original)
        guard(block, frozen)
        return Applied(block, replaced, divergence, perturbation, counterpart)
