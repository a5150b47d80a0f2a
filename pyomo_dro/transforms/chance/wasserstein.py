"""A chance constraint on the first stage, under a type-1 Wasserstein ball of radius theta.

With d_s the distance from sample s to the data at which the constraint fails, it holds throughout
the ball if and only if  alpha t - E (t - d_s)+ >= theta  for some t (Chen, Kuhn and Wiesemann,
2024). For a side g that is affine in the data, the distance is (-g)+ over the dual norm of its
slopes. A binary z_s picks the branch of that positive part, and z = 0 is the CVaR approximation.

That is linear where the slopes are numbers, and only the samples beyond the alpha quantile then
need rows (Ho-Nguyen et al., 2022). Where they depend on the decision, t is scaled by their norm,
which is exact for one side, and safe for several (Xie, 2021).
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from pyomo.core import quicksum

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.quantiles import ROUNDING, are_equal, quantile
from pyomo_dro.scenarios.problem import Expression, Variable
from pyomo_dro.sets.ball import Divergence
from pyomo_dro.sets.perturbation_base import Transport
from pyomo_dro.transforms.chance.big_m import at_member
from pyomo_dro.transforms.chance.counterpart import ChanceCounterpart, Levels
from pyomo_dro.transforms.chance.sides import ChanceRows, SideKey


class WassersteinChances(ChanceCounterpart):
    def __init__(
        self,
        rows: ChanceRows,
        probabilities: Floats,
        divergence: Divergence | None,
        ball: Transport,
        levels: Levels | None,
    ) -> None:
        super().__init__(rows, probabilities, divergence, levels=levels)
        self.ball = ball

    @cached_property
    def moving(self) -> Bools:
        return self.ball.room.can_move

    @property
    def radius(self) -> float:
        """A total budget moves no more mass than a ball of this radius."""
        return self.ball.budget * (1.0 if self.ball.splits else float(self.q.max()))

    def write_chance(self, c: int, by_cvar: bool) -> None:
        chance = self.rows.chances[c]
        if chance.has_recourse and self.moving.any():
            raise UnsupportedError(
                f"The chance constraint '{chance.name}' holds recourse, and has no form under "
                "a shared budget of moves. State it on the first stage and the data, or use a "
                "divergence or a set for each sample, such as dro.Box."
            )
        slopes = {key: self._slopes_of(c, key) for key in chance.places}
        if not (self.radius and any(own.any() for own in slopes.values())):
            return super().write_chance(c, by_cvar)
        on_constants = chance.is_separable and not any(s[:, :-1].any() for s in slopes.values())
        room = self.ball.room
        rises = np.any([(s[:, -1] > 0) | s[:, :-1].any(axis=1) for s in slopes.values()], axis=0)
        falls = np.any([(s[:, -1] < 0) | s[:, :-1].any(axis=1) for s in slopes.values()], axis=0)
        reasons = {
            "is replaced by its CVaR approximation": by_cvar,
            "holds in a Wasserstein ball around the total budget": not self.ball.splits,
            "ignores the limits on the data": np.isfinite(room.upper[:, rises]).any()
            or np.isfinite(room.lower[:, falls]).any(),
            "has several rows with moving coefficients": not on_constants and len(slopes) > 1,
        }
        self.approximations += [f"'{chance.name}' {why}" for why, so in reasons.items() if so]

        reach = self.decision("reach", c)
        shortfalls: dict[int, Variable] = {}
        write = self._write_constants if on_constants else self._write_coefficients
        norm, most = write(c, slopes, reach, shortfalls, by_cvar)
        for sample in self.fails[c]:
            self.require(c, reach - shortfalls[sample] - most * (1 - self.fail(c, sample)))
        used = quicksum(float(self.q[s]) * shortfall for s, shortfall in shortfalls.items())
        self.require(c, self.radius * norm + used - self.alphas[c] * reach)
        self.limit_failures(c, self.q)

    def _slopes_of(self, c: int, key: SideKey) -> Floats:
        """Data columns x (decisions, then the constant)."""
        chance, found = self.rows.chances[c], []
        for arrays, side in chance.places[key]:
            of_coefs, of_constants = self.slopes[id(arrays)]
            terms = arrays.terms_of(side)
            own = np.concatenate([of_coefs[..., terms], of_constants[..., [side]]], axis=2)
            found.append(np.zeros((len(own), arrays.width + 1)))
            found[-1][:, [*arrays.col[terms], -1]] = own[:, 0]
            found[-1] = found[-1][:, [*range(arrays.first_count), -1]]
            if not (
                np.allclose(own, own[:, :1], 1e-7, 0) and np.allclose(found[-1], found[0], 1e-7, 0)
            ):
                raise UnsupportedError(
                    f"The data that moves acts on '{key[0]}' differently from sample to sample, "
                    "which has no form under a shared budget. Use a set such as dro.Box."
                )
        return found[0]

    def _shortfall(self, c: int, sample: int, shortfalls: dict[int, Variable]) -> Variable:
        if sample not in shortfalls:
            shortfalls[sample] = self.decision("shortfall", (c, sample))
        return shortfalls[sample]

    def _write_constants(
        self,
        c: int,
        slopes: dict[SideKey, Floats],
        reach: Variable,
        shortfalls: dict[int, Variable],
        by_cvar: bool,
    ) -> tuple[Expression, float]:
        """Returns the norm that scales t, and a limit that the least feasible t keeps within."""
        chance, alpha, q = self.rows.chances[c], self.alphas[c], self.q
        widest = 0.0
        for number, (key, (body, constants)) in enumerate(chance.separable.items()):
            norm = float(np.linalg.norm(slopes[key][:, -1], self.ball.dual_norm))
            level = float(max(quantile(constants, q, alpha), constants[constants > -np.inf].min()))
            above = np.flatnonzero(constants > level).tolist()
            self.check_size(c, 0 if by_cvar else len(above))
            if above:
                widest = max(widest, float(np.ptp(constants)) / norm if norm else math.inf)
            spare = self.decision("spare", (c, number))  # beyond the level and the reach
            self.require(c, body + level + norm * reach + spare)
            for s in above:
                step = float(constants[s] - level) * (1 if by_cvar else 1 - self.fail(c, s))
                self.require(c, step - spare - norm * self._shortfall(c, s, shortfalls))
        # Past `widest`, every sample is theta / alpha away. Until its peak, the left-hand side
        # rises at least by the least gap between alpha and a sum of probabilities.
        most = widest + self.radius / max(alpha, ROUNDING)
        if are_equal(q):
            gap = alpha - (math.ceil(alpha / q[0] - ROUNDING) - 1) * q[0]
            most = min(most, self.radius / gap)
        elif math.isinf(most):
            most = self.radius / min(q[q > 0].min(), max(alpha, ROUNDING))
            self.approximations.append(f"'{chance.name}' has rows whose data does not move")
        return 1.0, float(most)

    def _write_coefficients(
        self,
        c: int,
        slopes: dict[SideKey, Floats],
        reach: Variable,
        shortfalls: dict[int, Variable],
        by_cvar: bool,
    ) -> tuple[Expression, float]:
        chance, norm = self.rows.chances[c], self.decision("norm", c)
        for number, own in enumerate(slopes.values()):
            self._bound_norm(c, number, own[own.any(axis=1)], norm)
        self.check_size(c, 0 if by_cvar else len(slopes) * self.problem.size)
        most = 0.0
        for t, (template, sides) in enumerate(chance.by_template()):
            for side, excess in enumerate(sides.values()):
                limits: Floats = np.zeros(len(template.members))
                if not by_cvar:
                    limits = self.big_m.highest(t, c, side, chance.name)
                    most = max(most, self.big_m.highest(t, c, side, chance.name, -1).max())
                for member, s in enumerate(template.members.tolist()):
                    relief = float(limits[member]) * self.fail(c, s) if limits[member] > 0 else 0
                    own_excess = at_member(template, member).walk(excess)
                    self.require(c, own_excess + reach - self._shortfall(c, s, shortfalls) - relief)
        return norm, float(most)

    def _bound_norm(self, c: int, number: int, slopes: Floats, norm: Variable) -> None:
        """`norm` is at least the dual norm of slopes @ (x, 1)."""
        sizes = []
        for k, row in enumerate(slopes):
            terms = (float(row[j]) * self.decisions[j] for j in np.flatnonzero(row[:-1]))
            slope = quicksum(terms) + float(row[-1])
            sizes.append(norm if self.ball.norm == 1 else self.decision("slope", (c, number, k)))
            self.require(c, slope - sizes[-1])
            self.require(c, -slope - sizes[-1])
        if self.ball.norm == 2 and len(sizes) > 1:
            self.require(c, quicksum(size**2 for size in sizes) - norm**2)
        elif self.ball.norm != 1:
            self.require(c, quicksum(sizes) - norm)
