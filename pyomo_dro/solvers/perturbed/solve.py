"""`solve` under a perturbation: rewrite the problem, solve the counterpart, and map back."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimizer, Optimum, relative_gap
from pyomo_dro.engine.methods.search import Search
from pyomo_dro.errors import InfeasibleError, LimitError, UnboundedError, UnsupportedError
from pyomo_dro.scenarios.convexity import has_integers
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import Divergence, worst_weights
from pyomo_dro.sets.perturbation_base import ColumnLimits, Perturbation, RegionMixture, Transport
from pyomo_dro.sets.perturbations import Shrunk
from pyomo_dro.sets.risk import measure_of
from pyomo_dro.solvers.fallback import WithFallback
from pyomo_dro.solvers.load import load as load_decision
from pyomo_dro.solvers.perturbed.first_answer import (
    minimise_from_first_answer,
    needs_first_answer,
    solve_as_given,
)
from pyomo_dro.solvers.perturbed.generation import (
    NoSafeDecision,
    VertexGeneration,
    candidate_of,
    search_for,
)
from pyomo_dro.solvers.perturbed.points import OptimizerFor
from pyomo_dro.solvers.perturbed.worst_samples import SolvedCounterpart
from pyomo_dro.solvers.solution import Solution, solution_of
from pyomo_dro.transforms.perturbation.messages import WHY_INFINITE, other_set
from pyomo_dro.transforms.perturbation.rewriter import Rewriter
from pyomo_dro.transforms.perturbation.wasserstein import SLOPES_FOR_RULES

_SEARCH_SHARE = 0.9  # of the time left, so that the decision can still be evaluated as given
_FIXED_TOL = 1e-8  # for a solve that only evaluates a fixed decision


def solve_perturbed(
    problem: Problem,
    perturbation: Perturbation,
    divergence: Divergence | None,
    control: Control,
    optimizer_for: OptimizerFor,
    load: bool = True,
    start: Floats | None = None,
) -> Solution:
    """`divergence` is already sized. With `load`, the decision goes into the model.

    A figure that a stop leaves no time for, such as the nominal value, is NaN.
    """
    searching = replace(control.inner(share=_SEARCH_SHARE), report=control.report)
    rewriter = Rewriter(problem, perturbation, divergence, control=searching)
    if isinstance(rewriter.ambiguity, ColumnLimits) and not has_integers(problem):
        rewriter.prefers_smooth = isinstance(optimizer_for(problem), WithFallback)  # the engine
    solved = _minimise(rewriter, searching, optimizer_for, start=start)
    if any(template.confirm for template in rewriter.problem.templates):
        _confirm_builder(solved, control.with_grace())
    optimum, counterpart = solved.optimum, solved.counterpart
    if not counterpart.exact:
        optimum = _with_true_bound(solved, searching.inner())
    elif counterpart.adds_decisions and solved.is_proven:
        optimum = _recomputed(solved, control.with_grace())
    losses, weights = counterpart.by_sample(optimum.losses, optimum.weights)
    optimum = replace(optimum, x=solved.x, losses=losses, weights=weights)

    optimizer = optimizer_for(problem.held_at(optimum.x) if problem.expectations else problem)
    unmoved = _unmoved(problem, optimizer, optimum, control.with_grace())
    if rewriter.threshold is not None:  # the counterpart's losses are risk-adjusted
        optimum = replace(optimum, losses=_own_losses(solved, unmoved, control.with_grace()))
    solution = solution_of(problem, optimum, divergence)
    solution.nominal = problem.sense * unmoved.value + 0.0
    solution.perturbation, solution.exact = rewriter.perturbation, solved.exact
    solution.held_still = counterpart.held_still
    # Reading this field is a request of its own, which may come long after the deadline.
    solution.worst_samples = lambda: solved.worst_samples(Control(control.tol))
    if isinstance(shrunk := rewriter.perturbation, Shrunk):
        solution.two_state_value = problem.sense * _two_state_value(solved, shrunk, control)
        solution.shrinkage_bound = shrunk.bound(rewriter.sites)
    if load:
        load_decision(problem, optimizer, unmoved, control)
    return solution


def _minimise(
    rewriter: Rewriter,
    control: Control,
    optimizer_for: OptimizerFor,
    on_demand: bool = True,
    start: Floats | None = None,
) -> SolvedCounterpart:
    counterpart = rewriter.write(polyhedral=True, on_demand=on_demand)
    problem, moves, is_proven = counterpart.problem, list[Floats](), True
    logger.info(
        "the counterpart of %r is %s",
        rewriter.perturbation,
        "exact" if counterpart.exact else f"a safe bound, since {counterpart.approximations[0]}",
    )
    is_hurried = not counterpart.exact and control.deadline < math.inf
    is_wide, as_given = needs_first_answer(counterpart), None
    if is_hurried or is_wide:
        as_given = solve_as_given(rewriter, control, optimizer_for, start)
    floor = -math.inf if as_given is None else as_given.bound
    start = None if counterpart.adds_decisions else start
    try:
        if counterpart.on_demand:
            generation = VertexGeneration(counterpart, optimizer_for)
            optimum, moves, is_proven = generation.minimise(control, start)
        elif is_wide:
            optimum = minimise_from_first_answer(counterpart, as_given, optimizer_for, control)
        else:
            optimizer = optimizer_for(problem)
            optimum = optimizer.minimise(
                counterpart.divergence, problem.probabilities, control, start=start
            )
        known = {each.part: own for each, own in zip(counterpart.on_demand, moves, strict=True)}
        return SolvedCounterpart(
            rewriter, counterpart, optimum, known, optimizer_for, is_proven, floor
        )
    except NoSafeDecision:
        logger.info("no decision could be proven safe, so the recourse follows affine rules")
        return _minimise(rewriter, control, optimizer_for, on_demand=False)
    except UnboundedError:
        if not counterpart.on_demand:
            raise
        logger.info("the vertices tried leave the objective without a limit, so all are listed")
        try:
            return _minimise(rewriter, control, optimizer_for, on_demand=False)
        except LimitError:
            raise LimitError(
                "The set has too many vertices to list, and against those tried the objective has "
                "no limit. Others may give it one. Bound the first-stage variables."
            ) from None
    except InfeasibleError as error:
        if any(why.startswith(SLOPES_FOR_RULES) for why in counterpart.approximations):
            return _minimise(rewriter, control, optimizer_for, on_demand=False)
        if rewriter.reweighting:
            # The perturbation alone gives the better message, if it is the cause.
            with contextlib.suppress(UnboundedError):
                alone = Rewriter(rewriter.problem, rewriter.perturbation, control=control)
                _minimise(alone, control, optimizer_for)
            raise UnsupportedError(
                f"No decision has a worst case that is known to be finite. {WHY_INFINITE}"
            ) from None
        if counterpart.exact:
            raise InfeasibleError(
                f"No decision is feasible for every move of {rewriter.perturbation!r}. Use a "
                f"smaller set, or limit the moves with the Params' domains or support=. {error}"
            ) from None
    if isinstance(rewriter.ambiguity, RegionMixture):
        VertexGeneration(rewriter.relaxation_of(counterpart), optimizer_for).check_feasible(control)
    raise UnsupportedError(
        f"There is no safe counterpart, since {counterpart.approximations[0]}, and then no "
        f"decision is feasible. Use {other_set(rewriter.perturbation)}, or add continuous slack to "
        "the row."
    )


def _confirm_builder(solved: SolvedCounterpart, control: Control) -> None:
    """Expressions that were inferred from a builder must match what it builds at the worst case.

    They matched across the set before the solve, so after a stop the decision stands, as unproven.
    """
    with control.stoppable() as stop:
        for moves in solved.worst_moves(control):
            moved = solved.moved(moves)
            for template in moved.templates:
                if template.confirm is not None:
                    template.confirm(moved.labels[template.members], template.data, control)
    if stop.reason:
        solved.optimum, solved.is_proven = replace(solved.optimum, status=stop.reason), False


def _recomputed(solved: SolvedCounterpart, control: Control) -> Optimum:
    """The original model's value at the worst samples, where the counterpart's is too low.

    The counterpart's value rests on the prices and norms that it added to the first stage.
    """
    rewriter, optimum = solved.rewriter, solved.optimum
    is_mixture = isinstance(rewriter.ambiguity, RegionMixture)
    if rewriter.problem.expectations and is_mixture:
        return optimum  # the recourse is not chosen for each sample alone
    with control.stoppable() as stop:
        states = [solved.losses_after(moves, control) for moves in solved.worst_moves(control)]
    if stop.reason:
        return replace(optimum, status=stop.reason)
    if not states:
        return optimum
    losses, q = np.concatenate(states), np.kron(rewriter.shares, rewriter.problem.probabilities)
    value = worst_weights(losses, q, rewriter.measure).value
    if not is_mixture:
        # The counterpart's losses hold a price on the shared budget; report the samples' own.
        optimum = replace(optimum, losses=losses)
    if not optimum.value < value < math.inf:
        return optimum
    gap = relative_gap(value, optimum.bound, optimum)
    is_open = optimum.status == "optimal" and gap > optimum.gap + control.tol
    return replace(optimum, value=value, gap=gap, status="stalled" if is_open else optimum.status)


def _with_true_bound(solved: SolvedCounterpart, control: Control) -> Optimum:
    """A safe counterpart's own bound says nothing about the true optimum, which may be lower."""
    optimum, search = solved.optimum, search_for(solved.counterpart, control)
    # Equal losses have no spread to set the tolerance, so their value may all be a constant.
    search.constant = optimum.constant if np.ptp(optimum.losses) else optimum.value
    search.keep(candidate_of(optimum))
    search.raise_bound(solved.floor)
    with search.stoppable():
        for relax in (_bound_by_relaxation, _bound_at_worst_samples, _bound_by_smaller_ball):
            if not search.is_closed:
                control.check()
                with contextlib.suppress(UnboundedError):
                    relax(solved, search)
    gap = relative_gap(optimum.value, search.bound, optimum)
    status = optimum.status
    if status == "optimal" and not search.is_closed:
        status = search.stopped or "safe_bound"
    return replace(optimum, bound=search.bound, gap=gap, status=status)


def _bound_by_relaxation(solved: SolvedCounterpart, search: Search) -> None:
    if solved.rewriter.has_relaxation:
        relaxation = solved.rewriter.relaxation_of(solved.counterpart)
        VertexGeneration(relaxation, solved.optimizer_for).raise_bound(search, solved.optimum.x)


def _bound_at_worst_samples(solved: SolvedCounterpart, search: Search) -> None:
    rewriter, control = solved.rewriter, search.control
    if not isinstance(rewriter.ambiguity, RegionMixture):
        moves = solved.worst_moves(control)
        problem = solved.moved(moves[0]) if moves else rewriter.problem
        optimizer = solved.optimizer_for(problem)
        found = optimizer.minimise(rewriter.divergence, problem.probabilities, control)
        search.raise_bound(found.bound)


def _bound_by_smaller_ball(solved: SolvedCounterpart, search: Search) -> None:
    """A Wasserstein ball may be exact with the divergence's chords, or with the 1-norm."""
    outer, ball = solved.rewriter, solved.rewriter.ambiguity
    if not (isinstance(ball, Transport) and ball.splits):
        return
    has_tangents = outer.reweighting is not None and not outer.reweighting.ball.exact
    for norm in dict.fromkeys([ball.norm, 1.0]):
        if norm == ball.norm and not has_tangents:
            continue
        smaller = replace(ball, norm=norm)
        given = (outer.problem, outer.perturbation, outer.divergence, smaller)
        rewriter = Rewriter(*given, by_chords=True, control=search.control)
        with contextlib.suppress(LimitError, UnboundedError, UnsupportedError):
            inner = _minimise(rewriter, search.control, solved.optimizer_for)
            if inner.counterpart.exact:
                search.raise_bound(inner.optimum.bound)
                return


def _unmoved(problem: Problem, optimizer: Optimizer, optimum: Optimum, control: Control) -> Optimum:
    """The decision on the samples as given."""
    q = problem.probabilities
    with control.stoppable():
        if not problem.expectations:
            losses = optimizer.evaluate(optimum.x, control.inner()).losses
            value = worst_weights(losses, q, measure_of(problem.risk, None)).value
            return replace(optimum, value=value, losses=losses, weights=q, point=None)
        try:
            return replace(optimizer.minimise(None, q, control.inner(_FIXED_TOL)), x=optimum.x)
        except InfeasibleError:
            return replace(optimum, value=math.inf)
    return replace(optimum, value=math.nan)


def _own_losses(solved: SolvedCounterpart, unmoved: Optimum, control: Control) -> Floats:
    """At the worst samples, or as given where the samples split."""
    with control.stoppable():
        for moves in solved.worst_moves(control):
            return solved.losses_after(moves, control)
    return unmoved.losses


def _two_state_value(solved: SolvedCounterpart, shrunk: Shrunk, control: Control) -> float:
    """The decision's loss if each sample is right, or with probability alpha at its worst."""
    own, control = solved.rewriter, control.with_grace().inner(_FIXED_TOL)
    held = own.problem.held_at(solved.x)
    with control.stoppable():
        two_states = shrunk.two_state(own.sites)
        rewriter = Rewriter(held, shrunk, own.divergence, two_states, control=control)
        try:
            found = _minimise(rewriter, control, solved.optimizer_for).optimum
        except (InfeasibleError, UnsupportedError):
            return math.inf
        if found.status not in ("time_limit", "interrupted"):
            return found.value
    return math.nan
