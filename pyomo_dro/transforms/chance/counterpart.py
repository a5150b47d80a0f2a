"""A problem with chance constraints, as a plain one.

Over a divergence ball, a constraint fails with a probability of at most alpha if and only if it
fails in a share alpha' of the samples, where alpha' is the largest share that the ball cannot
raise above alpha (Jiang and Guan, 2016). A binary z_s lets sample s fail, and E z <= alpha'.

A separable side b(x) + c_s <= 0 needs no big M. With c_1 >= c_2 >= ... and c_k the alpha' quantile,

    b(x) + c_1 - sum_(s < k) (c_s - c_(s+1)) w_s <= 0,    w_s <= z_s,    w_(s+1) <= w_s

(Luedtke, Ahmed and Nemhauser, 2010). Any other side g <= 0 becomes g <= M z_s. Under a set for each
sample, a sample counts only if it meets the constraint after every move.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from pyomo.core import Any as AnyIndex
from pyomo.core import Binary, Block, Reals, Var, quicksum
from scipy.optimize import brentq

from pyomo_dro.arrays import Bools, Floats
from pyomo_dro.errors import InfeasibleError, LimitError
from pyomo_dro.expressions.private import put_copy
from pyomo_dro.expressions.writing import Substitution
from pyomo_dro.labels import index_from
from pyomo_dro.quantiles import ROUNDING, are_equal, quantile, upper_tail
from pyomo_dro.scenarios.problem import Expectation, Expression, Problem, Row, Template, Variable
from pyomo_dro.sets.ball import Divergence, highest_probability
from pyomo_dro.sets.perturbation_base import RegionMixture
from pyomo_dro.sets.perturbation_regions import Region
from pyomo_dro.transforms.bulk_components import ComponentCopies
from pyomo_dro.transforms.chance.big_m import BigM, at_member
from pyomo_dro.transforms.chance.sides import ChanceRows, SideKey

Levels: TypeAlias = Mapping[int, Mapping[SideKey, float]]  # by constraint, then by side

MOST_ROWS = 200_000  # with a binary in them; far fewer are already beyond a proof


def sample_risk(alpha: float, divergence: Divergence | None) -> float:
    """The largest share of the samples that the sized ball cannot raise above alpha."""

    def excess(share: float) -> float:
        assert divergence is not None
        return highest_probability(divergence, share) - alpha

    if divergence is None or alpha <= ROUNDING or excess(alpha) <= 0:
        return alpha
    return 0.0 if excess(ROUNDING) > 0 else float(brentq(excess, ROUNDING, alpha, xtol=1e-13))


class ChanceCounterpart:
    """`write` gives the plain problem, whose decisions begin with the original ones.

    A constraint in `levels` has separable sides, each of which must hold with that constant.
    """

    def __init__(
        self,
        rows: ChanceRows,
        probabilities: Floats,
        divergence: Divergence | None = None,
        moves: RegionMixture | None = None,
        levels: Levels | None = None,
    ) -> None:
        self.rows, self.problem, self.q = rows, rows.problem, probabilities
        self.moves, self.levels = moves, levels or {}
        self.alphas = [sample_risk(1 - x.probability, divergence) for x in self.problem.chances]
        self.approximations: list[str] = []  # why the counterpart is safe, and not exact
        self.block = Block(concrete=True, name="chance")
        self.block.chance = Block(concrete=True)
        self.decisions, self.first_rows = list(self.problem.decisions), list(self.problem.rows)
        self.templates = [
            replace(
                template, rows=list(hard), variables=[*template.variables], terms=[*template.terms]
            )
            for template, hard in zip(self.problem.templates, rows.hard, strict=True)
        ]
        self.expectations = list(self.problem.expectations)
        self.own_rows: dict[int, list[Row]] = {}  # by sample: the rows that hold its binaries
        self.fails: list[dict[int, int]] = [{} for _ in rows.chances]  # each sample's column

    def write(self) -> Problem:
        for c, chance in enumerate(self.problem.chances):
            if c in self.levels:
                for key, side in self.rows.chances[c].separable.items():
                    if key in self.levels[c]:
                        self.require(c, side.body + self.levels[c][key])
            else:
                self.write_chance(c, chance.method == "cvar" and chance.probability < 1)
        templates = self._one_by_one() if self.own_rows else self.templates
        return replace(
            self.problem,
            decisions=self.decisions,
            rows=self.first_rows,
            templates=templates,
            expectations=self.expectations,
            chances=(),
            written_out=False,
        )

    def enforced(self, x: Floats) -> Bools:
        """Constraints x samples: where a solution of the counterpart must meet recourse rows."""
        kept = np.zeros((len(self.fails), self.problem.size), bool)
        for c, chance in enumerate(self.problem.chances):
            if self.rows.chances[c].has_recourse and (
                chance.method != "cvar" or chance.probability == 1
            ):
                kept[c] = True
                kept[c, list(self.fails[c])] = x[list(self.fails[c].values())] < 0.5
        return kept

    def variable(
        self, name: str, key: Any, bounds: Any = (0, None), domain: Any = Reals
    ) -> Variable:
        if self.block.chance.component(name) is None:
            self.block.chance.add_component(name, Var(AnyIndex, dense=False))
        variable = self.block.chance.component(name)[key]
        variable.domain, variable.bounds = domain, bounds
        return variable

    def decision(
        self, name: str, key: Any, bounds: Any = (0, None), domain: Any = Reals
    ) -> Variable:
        self.decisions.append(self.variable(name, key, bounds, domain))
        return self.decisions[-1]

    def fail(self, c: int, sample: int) -> Variable:
        if sample not in self.fails[c]:
            self.fails[c][sample] = len(self.decisions)
            self.decision("fails", (c, sample), (0, 1), Binary)
        return self.decisions[self.fails[c][sample]]

    def require(self, c: int, excess: Expression) -> None:
        name = self.problem.chances[c].name
        if not isinstance(excess, int | float):
            self.first_rows.append(Row(name, excess <= 0))
        elif excess > ROUNDING:
            raise InfeasibleError(
                f"The chance constraint '{name}' fails too often, whatever the decision."
            )

    def write_chance(self, c: int, by_cvar: bool) -> None:
        if by_cvar:
            return self._write_cvar(c)
        chance, weights = self.rows.chances[c], self.q
        constants = {key: self._worst_constants(c, key) for key in chance.separable}
        separable = {  # a row that few samples have is not bounded by a quantile
            key: found
            for key, found in constants.items()
            if found is not None and quantile(found[0], weights, self.alphas[c]) > -math.inf
        }
        others = [key for key in chance.places if key not in separable]
        if self.moves is not None and len(self.moves.shares) > 1:
            if others:
                self.approximations.append(f"'{chance.name}' must hold throughout the largest set")
            else:  # each set's part of a sample may fail on its own
                weights = np.kron(self.moves.shares, self.q)
        for number, (key, found) in enumerate(separable.items()):
            own = found.ravel() if len(weights) > len(self.q) else found[-1]
            self._write_separable(c, number, chance.separable[key].body, own, weights)
        if others:
            self._write_big_m(c, set(others))
        self.limit_failures(c, weights)

    def limit_failures(self, c: int, weights: Floats) -> None:
        samples, alpha = list(self.fails[c]), self.alphas[c]
        unit = weights.max()
        if are_equal(weights[weights > 0]):
            most: float = math.floor((alpha + ROUNDING) / unit)
        else:
            unit = max(alpha, ROUNDING) / 1e3  # so that the solver's tolerance lets nothing through
            most = (alpha + ROUNDING) / unit
        shares = (weights[samples] / unit).tolist()
        pairs = zip(shares, samples, strict=True)
        self.require(c, quicksum(share * self.fail(c, s) for share, s in pairs if share) - most)

    def check_size(self, c: int, count: int) -> None:
        if count + len(self.first_rows) - len(self.problem.rows) > MOST_ROWS:
            raise LimitError(
                f"The exact form of the chance constraint '{self.problem.chances[c].name}' needs "
                f"over {MOST_ROWS:,} rows. Pass method='cvar' to dro.declare_chance."
            )

    @cached_property
    def moving(self) -> Bools:
        assert self.moves is not None
        return self.moves.regions[-1].can_move

    @cached_property
    def slopes(self) -> dict[int, tuple[Floats, Floats]]:
        """By the id of each `SideArrays`."""
        chances = self.rows.chances
        return {id(a): a.slopes(self.moving, x.name) for x in chances for a in x.arrays}

    def _worst_constants(self, c: int, key: SideKey) -> Floats | None:
        """A separable side's constants, for each set; None if moves change its coefficients."""
        chance = self.rows.chances[c]
        constants = chance.separable[key].constants
        if self.moves is None:
            return constants[None]
        slopes = np.zeros((self.problem.size, len(self.moving)))
        for arrays, side in chance.places[key]:
            of_coefs, of_constants = self.slopes[id(arrays)]
            if of_coefs[..., arrays.terms_of(side)].any():
                return None
            slopes[arrays.template.members] = of_constants[..., side].T
        return np.array(
            [constants + (slopes * r.argmax(slopes)).sum(axis=1) for r in self.moves.regions]
        )

    def _write_separable(
        self, c: int, number: int, body: Expression, constants: Floats, weights: Floats
    ) -> None:
        highest, above, steps = upper_tail(constants, weights, self.alphas[c])
        self.check_size(c, 2 * len(above))
        passed = [self.decision("passed", (c, number, k), (0, 1)) for k in range(len(above))]
        for k, sample in enumerate(above.tolist()):
            self.require(c, passed[k] - self.fail(c, sample))
            if k:
                self.require(c, passed[k] - passed[k - 1])
        relief = quicksum(step * w for step, w in zip(steps.tolist(), passed, strict=True) if step)
        self.require(c, body + highest - relief)

    @cached_property
    def big_m(self) -> BigM:
        region: Region | None = None if self.moves is None else self.moves.regions[-1]
        # A constraint with levels of its own may fail in any share of the samples.
        alphas = {c: alpha for c, alpha in enumerate(self.alphas) if c not in self.levels}
        return BigM(self.rows, self.q, alphas, region)

    def _write_big_m(self, c: int, keys: set[SideKey]) -> None:
        chance = self.rows.chances[c]
        self.check_size(c, len(keys) * self.problem.size)
        in_scenario = chance.has_recourse or self.moves is not None
        for t, (template, sides) in enumerate(chance.by_template()):
            may_fail = self.q[template.members] <= self.alphas[c] + ROUNDING
            for side, (key, excess) in enumerate(sides.items()):
                if key not in keys:
                    continue
                limits = self.big_m.highest(t, c, side, chance.name) if may_fail.any() else None
                for member, sample in enumerate(template.members.tolist()):
                    relaxed = excess
                    if limits is not None and may_fail[member] and limits[member] > 0:
                        relaxed = excess - float(limits[member]) * self.fail(c, sample)
                    if in_scenario:
                        self.own_rows.setdefault(sample, []).append(Row(key[0], relaxed <= 0))
                    else:
                        self.require(c, at_member(template, member).walk(relaxed))

    def _write_cvar(self, c: int) -> None:
        """t + E (max_j g_j / scale_j - t)+ / alpha <= 0 (Nemirovski and Shapiro, 2006)."""
        chance, alpha = self.rows.chances[c], 1 - self.problem.chances[c].probability
        self.approximations.append(f"'{chance.name}' is replaced by its CVaR approximation")
        spreads = {key: chance.spread(key) for key in chance.places}
        usual = max(spreads.values(), default=0.0) or 1.0
        threshold = self.decision("threshold", c, (None, 0))
        for t, (template, sides) in enumerate(zip(self.templates, chance.sides, strict=True)):
            beyond = self.variable("beyond", (c, t))
            template.variables.append(beyond)
            template.terms.append(beyond / alpha)
            for key, excess in sides.items():
                scaled = usual / (spreads[key] or usual) * excess
                template.rows.append(Row(key[0], scaled - threshold - beyond <= 0))
        source = Row(chance.name, threshold <= 0)
        self.expectations.append(Expectation(source, threshold, -math.inf, 0.0))

    def _one_by_one(self) -> list[Template]:
        """A template for each sample, since each has binaries of its own."""
        copies = ComponentCopies(self.block, "recourse", Var)
        found = []
        for template in self.templates:
            for member, sample in enumerate(template.members.tolist()):
                copier, variables = Substitution(), template.variables
                if len(template.members) > 1:
                    places = (copies.place(variable, (sample,)) for variable in variables)
                    variables = [
                        put_copy(component, index_from((sample, *index)), variable)
                        for variable, (component, index) in zip(variables, places, strict=True)
                    ]
                    copier.known.update(zip(map(id, template.variables), variables, strict=True))
                rows = [*template.rows, *self.own_rows.get(sample, [])]
                found.append(
                    replace(
                        template,
                        members=np.array([sample]),
                        data=template.data[member : member + 1],
                        variables=variables,
                        rows=[Row(row.name, copier.walk(row.expr)) for row in rows],
                        outcome=copier.walk(template.outcome),
                        terms=[copier.walk(term) for term in template.terms],
                    )
                )
        return found
