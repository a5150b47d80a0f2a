"""The samples at their worst against a decision, also where they share one budget."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.interfaces import Optimum, gap_scale
from pyomo_dro.readers.tables.read import PROBABILITY
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import worst_weights
from pyomo_dro.sets.perturbation_base import ColumnLimits, RegionMixture, Transport
from pyomo_dro.sets.perturbation_regions import fill_in_order
from pyomo_dro.solvers.perturbed.adversary import Adversary
from pyomo_dro.solvers.perturbed.costs import CostMoves, worst_together
from pyomo_dro.solvers.perturbed.points import OptimizerFor
from pyomo_dro.solvers.perturbed.transport_plan import (
    Distribution,
    Points,
    TransportPlan,
    weighting_options,
    worst_distribution,
)
from pyomo_dro.transforms.perturbation.counterpart import Counterpart
from pyomo_dro.transforms.perturbation.parts import Part, joined
from pyomo_dro.transforms.perturbation.recourse import is_linear
from pyomo_dro.transforms.perturbation.rewriter import Rewriter
from pyomo_dro.transforms.perturbation.transport import ball_of


@dataclass
class SolvedCounterpart:
    """Moves are tables of samples x columns."""

    rewriter: Rewriter
    counterpart: Counterpart
    optimum: Optimum
    known: dict[Part, Floats]  # the worst moves that the solve has found already
    optimizer_for: OptimizerFor
    is_proven: bool = True  # False: `known` holds only bad moves, and the value is a bound
    floor: float = -np.inf  # under the true optimum, whatever the counterpart approximates
    _worst_moves: list[Floats] | None = None

    @property
    def exact(self) -> bool:
        return self.counterpart.exact and self.is_proven

    @property
    def x(self) -> Floats:
        return self.optimum.x[: len(self.counterpart.symbols)]

    def worst_samples(self, control: Control) -> pd.DataFrame | None:
        """The moved samples, labelled like those that the user gave."""
        ambiguity = self.rewriter.ambiguity
        if isinstance(ambiguity, Transport) and ambiguity.splits:
            return _split_samples(self, ambiguity, control)
        sites, moves = self.rewriter.sites, self.worst_moves(control)
        tables = [pd.DataFrame(sites.moved_by(each), sites.labels, sites.names) for each in moves]
        if len(tables) > 1:
            return pd.concat(tables, keys=range(len(tables)), names=["set"])
        return tables[0] if tables else None

    def worst_moves(self, control: Control) -> list[Floats]:
        """For each of the set's regions. Empty for Wasserstein, whose worst may not be attained."""
        if self._worst_moves is None:
            self._worst_moves = self._find_moves(control.inner())
        return self._worst_moves

    def _find_moves(self, control: Control) -> list[Floats]:
        ambiguity = self.rewriter.ambiguity
        if isinstance(ambiguity, RegionMixture) or not self.rewriter.layouts:
            return [self.moves_in(state, control) for state in range(len(self.rewriter.shares))]
        if isinstance(ambiguity, ColumnLimits):
            return [_along_residuals(self, ambiguity)]
        if ambiguity.splits:
            return []
        spread = _over_costs(self, ambiguity, control)
        return [_by_gain(self, ambiguity, control) if spread is None else spread]

    def moves_in(self, state: int, control: Control) -> Floats:
        """Where each sample goes by itself, within one of the set's regions."""
        problem, decision = self.rewriter.problem, self.counterpart.decision(self.x)
        moves = np.zeros(self.rewriter.sites.data.shape, order="F")
        for layout in self.rewriter.layouts:
            if state in layout.states:
                size, plan = len(layout.members), layout.states[state].plan
                adversary = Adversary(problem, decision, size, self.optimizer_for, control)
                moves[layout.members] = adversary.against_plan(plan, self.known)
        return moves

    def moved(self, moves: Floats) -> Problem:
        """The original problem on the moved samples. A template may lack some of the columns."""
        problem, sites = self.rewriter.problem, self.rewriter.sites
        data, place = sites.moved_by(moves), {name: k for k, name in enumerate(sites.names)}
        templates = [
            replace(t, data=data[t.members][:, [place[column.name] for column in t.columns]])
            for t in problem.templates
        ]
        return replace(problem, templates=templates)

    def losses_after(self, moves: Floats, control: Control) -> Floats:
        return self.optimizer_for(self.moved(moves)).evaluate(self.x, control.inner()).losses


@dataclass
class _WorstPoints:
    """Where a Wasserstein ball may send each sample's mass."""

    solved: SolvedCounterpart
    ball: Transport
    control: Control

    def _at(self, moves: Floats) -> Points:
        distances = np.linalg.norm(moves, self.ball.norm, axis=1)
        return Points(moves, distances, self.solved.losses_after(moves, self.control))

    def within(self, distances: Floats) -> Points:
        solved, rewriter = self.solved, self.solved.rewriter
        if not (distances.any() and rewriter.layouts):
            return self._at(np.zeros(rewriter.sites.data.shape))
        balls = RegionMixture([ball_of(self.ball, self.ball.room, distances[:, None])], [1.0])
        own = Rewriter(replace(rewriter.problem, risk=None), rewriter.perturbation, None, balls)
        counterpart = replace(solved.counterpart, symbols=own.decisions)
        in_balls = replace(solved, rewriter=own, counterpart=counterpart, known={})
        return self._at(in_balls.moves_in(0, self.control))

    def improved(self, moves: Floats, rates: Floats) -> Points | None:
        """In the 1-norm, a convex loss is worst where each column stays or meets the support."""
        if self.ball.norm != 1:
            return None
        best, room = self._at(moves), self.ball.room
        for column, ends in enumerate(zip(room.lower.T, room.upper.T, strict=True)):
            for end in (0.0, *(end for end in ends if np.isfinite(end).all() and end.any())):
                trial = best.moves.copy()
                trial[:, column] = end
                found = self._at(trial)
                gains = found.losses - best.losses > rates * (found.distances - best.distances)
                best = Points(
                    *(np.where(gains, a.T, b.T).T for a, b in zip(found, best, strict=True))
                )
        return None if (best.moves == moves).all() else best


def _split_samples(solved: SolvedCounterpart, ball: Transport, control: Control) -> pd.DataFrame:
    """A row for each point of a worst distribution, with its sample and its probability."""
    rewriter, optimum = solved.rewriter, solved.optimum
    problem, sites = rewriter.problem, rewriter.sites
    scale = gap_scale(optimum.value, optimum.losses, optimum.weights) or 1.0

    def shortfall(found: Distribution) -> float:
        value = worst_weights(found.losses, found.masses, rewriter.measure).value
        return (optimum.value - value) / scale - control.tol

    options = weighting_options(rewriter.divergence, problem.risk)
    plan = TransportPlan(problem.probabilities, ball.budget or 1.0, scale, control.tol, options)
    found, missed = worst_distribution(plan, _WorstPoints(solved, ball, control), shortfall)
    if missed > optimum.gap and solved.exact:
        logger.warning("worst_samples falls short of the worst case by a share of %.1e.", missed)
    if problem.risk is None:
        weights = worst_weights(found.losses, found.masses, rewriter.divergence).weights
    else:
        measure = problem.risk.under(rewriter.divergence)
        weights = measure.saddle(found.losses, found.masses).probabilities
    levels = [range(len(weights)), sites.labels[found.samples].to_flat_index(), weights]
    return pd.DataFrame(
        np.clip(sites.data[found.samples] + found.moves, sites.lower, sites.upper),
        pd.MultiIndex.from_arrays(levels, names=["point", "sample", PROBABILITY]),
        sites.names,
    )


def _over_costs(solved: SolvedCounterpart, transport: Transport, control: Control) -> Floats | None:
    """A concave loss spreads the budget. None unless the recourse is an LP whose costs move."""
    rewriter, batches = solved.rewriter, []
    parts = list(rewriter.parts)
    if any(part.why_inexact for part in parts) or not any(part.has_moving_costs for part in parts):
        return None
    for layout in rewriter.layouts:
        plan = layout.plan
        piece = joined(part.simplified for part in plan.parts).at(
            solved.counterpart.decision(solved.x)
        )
        if not is_linear(piece.at(dict.fromkeys(piece.moves, 0.0))):
            return None
        batches.append((layout.members, CostMoves(piece, plan.region)))
    found = worst_together(
        batches, transport.budget, transport.norm, rewriter.problem, solved.optimizer_for, control
    )
    moves = np.zeros(rewriter.sites.data.shape)
    for (members, _), own in zip(batches, found, strict=True):
        moves[members] = own
    return moves


def _by_gain(solved: SolvedCounterpart, transport: Transport, control: Control) -> Floats:
    """One sample takes the budget; or, where the support stops it, those that gain fastest do."""
    rewriter, farthest = solved.rewriter, solved.moves_in(0, control)
    after, before = (solved.losses_after(moves, control) for moves in (farthest, 0 * farthest))
    gains = solved.optimum.weights * (after - before)
    alone = farthest * (np.arange(len(gains)) == gains.argmax())[:, None]
    lengths = np.linalg.norm(farthest, transport.norm, axis=1)
    if solved.counterpart.exact or not lengths.any():
        return alone
    lengths = np.where(lengths > 0, lengths, transport.budget)
    caps = lengths / transport.budget
    shares = fill_in_order((gains / lengths)[None], caps[None])[0] / caps

    def value_after(moves: Floats) -> float:
        losses = solved.losses_after(moves, control)
        return worst_weights(losses, rewriter.problem.probabilities, rewriter.measure).value

    return max(alone, farthest * shares[:, None], key=value_after)


def _along_residuals(solved: SolvedCounterpart, limits: ColumnLimits) -> Floats:
    """Every feature moves along one unit vector u, that maximises sum of p (r + reach u)^2."""
    from scipy.optimize import brentq

    rewriter = solved.rewriter
    squares, members = rewriter.squares, rewriter.layouts[0].members
    assert squares is not None
    decision = solved.counterpart.decision(solved.x)
    steps = np.zeros(len(limits.limits))
    for move, slope in squares.slopes.items():
        steps[move] = limits.limits[move] * np.sign(slope.at(decision).constant)
    reach = sum(steps[move] * slope.at(decision).constant for move, slope in squares.slopes.items())
    weights = solved.optimum.weights[members]
    pull = weights * squares.residual.at(decision).constant

    def direction(excess: float) -> Floats:
        return pull / (excess + reach * (weights.max() - weights))

    unit: Floats = np.zeros(len(members))
    most = float(np.linalg.norm(pull))
    if most > 0:
        least = 1e-12 * most
        if np.linalg.norm(direction(least)) > 1:
            least = brentq(lambda e: np.linalg.norm(direction(e)) - 1, least, 2 * most, xtol=least)
        unit = direction(least)
    # Any length that is left goes to the heaviest sample.
    k = weights.argmax()
    unit[k] = np.copysign(np.sqrt(max(1 - unit @ unit + unit[k] ** 2, 0)), unit[k])
    moves = np.zeros(rewriter.sites.data.shape)
    moves[members] = np.outer(unit, steps)
    return np.clip(moves, limits.room.lower, limits.room.upper)
