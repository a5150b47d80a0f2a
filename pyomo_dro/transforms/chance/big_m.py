"""How far a side of a chance constraint can fail, at some optimum. Nothing is guessed.

The side is taken at its highest over ranges of the variables, which come from three arguments:

- Bounds propagate through the rows that always hold (Savelsbergh, 1994).
- Recourse that only costs, such as a shortage, is no higher than some row needs it to be. Of two
  such variables with opposite columns, such as a shortage and a surplus, one is at its lower bound.
- Each sample that meets the constraint bounds the first stage. Those that fail have a probability
  of at most alpha, so the alpha quantile of these bounds always holds (Luedtke, 2014).
"""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, positions_by_group
from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.curvature import Prover
from pyomo_dro.expressions.forms import Symbol, table_of
from pyomo_dro.expressions.private import given_bounds
from pyomo_dro.expressions.reading import FormReader
from pyomo_dro.expressions.relations import excesses_of
from pyomo_dro.expressions.walker import Value, bounds_of, domain_of, free_variables, leaves_in
from pyomo_dro.expressions.writing import Substitution
from pyomo_dro.quantiles import quantile
from pyomo_dro.ranges import product_range, rest_of_row, row_sums
from pyomo_dro.scenarios.first_stage_bounds import columns_of_decisions, decision_bounds
from pyomo_dro.scenarios.problem import Expression, Problem, Template, columns_of, data_of
from pyomo_dro.sets.perturbation_regions import Region
from pyomo_dro.transforms.chance.sides import (
    ChanceRows,
    SideArrays,
)

_MOST_PASSES = 200  # a chain of periods needs one for each, and any pass gives valid bounds
_SETTLED = 1e-3  # a relative change in the bounds that no longer repays a pass


def at_member(template: Template, member: int) -> Substitution:
    """Writes expressions with one sample's numbers."""
    return Substitution(data_of(template, member))


class BigM:
    """`alphas` has each constraint's risk, and `region` the moves that the Ms must allow for."""

    def __init__(
        self, rows: ChanceRows, weights: Floats, alphas: dict[int, float], region: Region | None
    ) -> None:
        problem = self.problem = rows.problem
        lower, upper, _ = decision_bounds(problem)
        shared = Template(np.zeros(1, int), [], [], 0.0, [])
        stated = [excess for row in problem.rows for excess in excesses_of(row)]
        first = _Ranges(problem, shared, stated, [], None).within(lower, upper)
        lower, upper = (side[0] for side in first)
        self.ranges = []
        for t, template in enumerate(problem.templates):
            hard = [excess for row in rows.hard[t] for excess in excesses_of(row)]
            sides = [[*chance.sides[t].values()] for chance in rows.chances]
            self.ranges.append(_Ranges(problem, template, hard, sides, region))
        for c, alpha in alphas.items():
            implied = np.empty((2, problem.size, len(lower)))
            for ranges in self.ranges:
                low, high = ranges.within(lower, upper, enforced=c)
                implied[:, ranges.template.members] = low[:, : len(lower)], high[:, : len(lower)]
            lower = np.maximum(lower, quantile(implied[0], weights, alpha))
            upper = np.minimum(upper, -quantile(-implied[1], weights, alpha))
        self.boxes = [ranges.within(lower, upper) for ranges in self.ranges]

    def highest(self, t: int, c: int, side: int, name: str, sign: int = 1) -> Floats:
        """Of `sign` times one side of constraint c, in each member of template t."""
        ranges = self.ranges[t]
        arrays, row = ranges.arrays, ranges.starts[c] + side
        terms = arrays.terms_of(row)
        end = int(sign > 0)
        extremes = sign * ranges.term_ranges(*self.boxes[t])[end][:, terms]
        for member, term in np.argwhere(extremes == np.inf)[:1]:
            variable = [*self.problem.decisions, *ranges.template.variables][
                arrays.col[terms][term]
            ]
            is_upper = sign * ranges.coefs[end][member, terms][term] > 0
            side_name = "an upper" if is_upper else "a lower"
            raise _missing(name, f"Give '{variable.name}' {side_name} bound")
        highest = extremes.sum(axis=1) + sign * ranges.constants[end][:, row]
        if row in arrays.nonlinear:
            highest += self._nonlinear_highest(t, arrays.nonlinear[row], name, sign)
        return highest

    def _nonlinear_highest(
        self, t: int, terms: list[tuple[Value, Expression]], name: str, sign: int
    ) -> Value:
        template, (lower, upper) = self.ranges[t].template, self.boxes[t]
        first = len(self.problem.decisions)
        column_of = self.ranges[t].arrays.column_of | {
            id(variable): first + k for k, variable in enumerate(template.variables)
        }
        variables = free_variables(expr for _, expr in terms)
        symbols = {
            id(v): Symbol("", lower[:, column_of[id(v)]], upper[:, column_of[id(v)]])
            for v in variables
        }
        form = FormReader(columns_of(template), symbols).weighted_sum(terms)
        if np.all((highest := Prover().interval(form.scaled(sign))[1]) < np.inf):
            return highest
        for variable, symbol in zip(variables, symbols.values(), strict=True):
            if not np.isfinite([symbol.lower, symbol.upper]).all():
                raise _missing(name, f"Give '{variable.name}' a lower and an upper bound")
        raise _missing(name, "Put its nonlinear terms in a variable with bounds")


def _missing(name: str, fix: str) -> ModelError:
    return ModelError(
        f"Nothing in the model limits how far the chance constraint '{name}' can fail, so it has "
        f"no big M. {fix}, or pass method='cvar' to dro.declare_chance."
    )


class _Ranges:
    """One template's rows. Each number is a pair: its lowest and highest over the moves."""

    def __init__(
        self,
        problem: Problem,
        template: Template,
        hard: list[Expression],
        sides: list[list[Expression]],
        region: Region | None,
    ) -> None:
        self.template, size = template, len(template.members)
        lowers, uppers, integers = bounds_of(template.variables, columns_of(template))
        if region is not None:  # a bound that moves counts as a row
            params = {id(column.param) for column in template.columns}
            for k, variable in enumerate(template.variables):
                for end, (bound, own) in enumerate(
                    zip(given_bounds(variable), (lowers, uppers), strict=True)
                ):
                    if not params.isdisjoint(map(id, leaves_in([bound]))):
                        own[k] = domain_of(variable)[end]
                        hard = [*hard, variable - bound if end else bound - variable]
        self.bounds = [np.zeros((size, 1)) + table_of(own) for own in (lowers, uppers)]
        self.starts = np.cumsum([len(hard), *map(len, sides)])
        outputs = [problem.sense * template.outcome, *template.terms]
        exprs = [*hard, *(side for own in sides for side in own), *outputs]
        arrays = self.arrays = SideArrays(columns_of_decisions(problem), template, exprs)
        self.coefs: list[Floats] = [np.broadcast_to(arrays.coefs, (size, len(arrays.row)))] * 2
        self.constants: list[Floats] = [arrays.constants] * 2
        if region is not None:
            self._widen(region.of_samples(template.members), problem.chances[0].name)
        self.is_linear = ~np.isin(arrays.row, list(arrays.nonlinear))
        self.is_hard = arrays.row < len(hard)
        self.is_known = (self.coefs[0] == self.coefs[1]).all(axis=0)
        self.integer = np.concatenate([np.zeros(arrays.first_count, bool), integers]).astype(bool)
        tied = {id(leaf) for leaf in leaves_in(row.expr for row in problem.nominal)}
        is_free = np.array([id(v) not in tied for v in template.variables], bool)
        self._find_costly(np.concatenate([np.zeros(arrays.first_count, bool), is_free]))

    def _widen(self, region: Region, name: str) -> None:
        moving = region.can_move
        low, high = (side.T[:, :, None] for side in (region.lower, region.upper))
        pairs = zip(self.arrays.slopes(moving, name), (self.coefs, self.constants), strict=True)
        for slopes, numbers in pairs:
            changes = product_range((slopes, slopes), (low, high))
            if slopes.any():
                numbers[:] = [numbers[0] + change.sum(axis=0) for change in changes]

    def _find_costly(self, is_free: Bools) -> None:
        """The recourse that may fall at no loss: alone (`falls`), or together with a `mate`."""
        arrays, outcome = self.arrays, self.starts[-1]
        blocked = ~self.is_linear | (arrays.row > outcome) | (self.is_hard & ~self.is_known)
        is_free[arrays.col[blocked]] = False
        self.falls = is_free.copy()
        self.falls[arrays.col[~self.is_hard & (self.coefs[0] < 0).any(axis=0)]] = False
        self.mate = np.full(len(arrays.row), -1)
        waiting: dict[tuple[bytes, bytes], tuple[Ints, Ints]] = {}
        terms_of = positions_by_group(arrays.col, arrays.width)
        for column in np.flatnonzero(is_free & ~self.integer):
            own = terms_of[column]
            hard, soft = own[self.is_hard[own]], own[~self.is_hard[own]]
            rows, coefs = arrays.row[hard].tobytes(), self.coefs[0][:, hard]
            other = waiting.pop((rows, (0.0 - coefs).tobytes()), None)
            if other is None:
                waiting[rows, (coefs + 0.0).tobytes()] = hard, soft
                continue
            both = np.concatenate([soft, other[1]])
            if (row_sums(self.coefs[0][:, both], arrays.row[both], outcome + 1) >= 0).all():
                self.mate[hard], self.mate[other[0]] = other[0], hard

    def term_ranges(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        low, high = self.coefs
        return product_range((low, high), (lower[:, self.arrays.col], upper[:, self.arrays.col]))

    def within(
        self, low: Floats, high: Floats, enforced: int | None = None
    ) -> tuple[Floats, Floats]:
        """The variables' ranges in each member, given the first stage's."""
        arrays, size = self.arrays, len(self.template.members)
        lower, upper = (
            np.hstack([np.broadcast_to(first, (size, len(first))), own])
            for first, own in zip((low, high), self.bounds, strict=True)
        )
        floor, coefs = lower.copy(), self.coefs[0]
        binds = self.is_hard.copy()
        if enforced is not None:
            binds |= (self.starts[enforced] <= arrays.row) & (
                arrays.row < self.starts[enforced + 1]
            )
        binds &= self.is_linear & self.is_known
        for _ in range(_MOST_PASSES):
            before = np.array([lower, upper])
            least, most = self.term_ranges(lower, upper)
            with np.errstate(all="ignore"):
                limit = -self._rest(least, 0) / coefs
                paired = -self._rest(least, 0, floor) / coefs
                needed = -self._rest(most, 1, floor) / coefs + self.integer[arrays.col]
            paired = np.maximum(paired, floor[:, arrays.col])
            limit = np.where(self.is_hard & (coefs > 0), np.fmin(limit, paired), limit)
            np.fmin.at(upper.T, arrays.col, np.where(binds & (coefs > 0), limit, np.inf).T)
            np.fmax.at(lower.T, arrays.col, np.where(binds & (coefs < 0), limit, -np.inf).T)
            ceiling = np.where(self.falls & np.isfinite(floor), floor + self.integer, np.inf)
            np.maximum.at(
                ceiling.T, arrays.col, np.where(self.is_hard & (coefs < 0), needed, -np.inf).T
            )
            upper = np.fmin(upper, ceiling)
            # Crossed ranges mean that the sample cannot meet the rows. They would cross ever more.
            crossed = (lower > upper).any(axis=1)
            if enforced is None:
                lower[crossed], upper[crossed] = (
                    np.minimum(lower, upper)[crossed],
                    np.maximum(lower, upper)[crossed],
                )
            if np.isclose([lower, upper], before, _SETTLED, 0)[:, ~crossed].all():
                break
        return lower, upper

    def _rest(self, terms: Floats, end: int, floor: Floats | None = None) -> Floats:
        """For each term, one end of the rest of its row. With `floor`, its mate rests on that."""
        arrays = self.arrays
        whole = terms, arrays.row, self.constants[end], (-np.inf, np.inf)[end]
        if floor is None:
            return rest_of_row(*whole)
        has_floor = np.isfinite(floor.min(axis=0))[arrays.col]
        mate = np.where(has_floor & has_floor[self.mate], self.mate, -1)
        rest, mates = rest_of_row(*whole, mate), mate[mate >= 0]
        rest[:, mate >= 0] += self.coefs[0][:, mates] * floor[:, arrays.col[mates]]
        return rest
