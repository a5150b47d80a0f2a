"""The worst of more vertices than can be tried: a MILP for each sample (Zeng and Zhao, 2013).

    max over vertices v of  min_y {c y : W y >= h + H v}  =  max over v and prices p of  p (h + H v)

for prices p >= 0 with p W = c. Binary variables pick the vertex, and McCormick's inequalities make
their products with the slopes p H linear.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from pyomo_dro.arrays import Floats, Ints
from pyomo_dro.backends.interface import MASTER_TOLERANCE, Termination
from pyomo_dro.control import Control
from pyomo_dro.engine.methods.branch_and_cut import BranchAndCut, IntegerPoint
from pyomo_dro.engine.methods.master import Master
from pyomo_dro.engine.methods.search import Candidate, Search, Task
from pyomo_dro.errors import SolverError
from pyomo_dro.expressions.forms import (
    Coefficient,
    Factor,
    Form,
    Relation,
    Symbol,
    is_array,
    squeezed,
    table_of,
    total,
)
from pyomo_dro.matrices import Bounds
from pyomo_dro.sets.ball import Extreme
from pyomo_dro.sets.perturbation_regions import FacetRegion, NormRegion, Region, Trends
from pyomo_dro.solvers.perturbed.linear_recourse import SamplePrograms, recourse_rows, row_of
from pyomo_dro.transforms.perturbation.elimination import bound_rows
from pyomo_dro.transforms.perturbation.parts import Piece
from pyomo_dro.transforms.perturbation.worst import slopes_of

Ranges: TypeAlias = list[tuple[Floats, Floats]]  # the least and greatest of each slope, by sample

_GAP = 1e-9  # of a sample's loss: far below any tolerance on their weighted sum
_LEAST_GAP = MASTER_TOLERANCE / 5  # twice the least that the backend is asked to close
_RESOLVED = 1e4  # times the loss: HiGHS missed the worst vertex among gains of 1e8 times it


def dual_of(piece: Piece, weight: Form, most: float = math.inf) -> tuple[Form, list[Relation]]:
    """What to maximise, and within which rows, to get `weight` times the piece's least cost.

    Each price is at most `most`. Moves may be in the costs or in the right-hand sides.
    """
    output = recourse_rows(piece)
    cost = output.lifted(piece.cost, "the objective")
    variables = Piece(cost, output.rows).recourse
    rows = [*output.rows, *bound_rows(variables)]
    prices = [Form.of(Symbol("price", -most if row.equal else 0.0, most)) for row in rows]
    parts: dict[Factor, list[Form]] = {None: [], **{v: [] for v in variables}}
    for form, price in zip([cost, *(row.form for row in rows)], [weight, *prices], strict=True):
        for (factor, moves), value in form.terms.items():
            parts[factor].append(price.times(Form({(None, moves): value})))
    return total(parts.pop(None)), [
        Relation("a cost", total(p), equal=True) for p in parts.values()
    ]


def _ranges(rows: list[Relation], forms: list[Form], control: Control) -> Ranges:
    """The least and the greatest value of each form within the rows."""
    programs = SamplePrograms(rows, forms)
    vectors = [programs.vector(form) for form in forms]
    count = max(map(len, [programs.weights, programs.sides, *vectors]))
    found, columns = np.empty((2, len(forms), count)), np.arange(len(programs.variables))
    for sample in range(count):
        program = programs.of(sample, np.zeros(len(columns)))
        for k, vector in enumerate(row_of(table, sample) for table in vectors):
            for side, sign in enumerate((1, -1)):
                program.set_cost(columns, sign * vector[:-1])
                if (ending := program.solve(control)) is Termination.STOPPED:
                    control.stop()
                value = program.value if ending is Termination.OPTIMAL else -math.inf
                found[side, k, sample] = sign * value + vector[-1]
    return list(zip(*found, strict=True))


class _VertexSelection:
    """Rows whose binary variables pick a vertex, and linear forms for its gain and its moves."""

    def __init__(self) -> None:
        self.rows: list[Relation] = []

    def require(self, form: Form, equal: bool = False) -> None:
        self.rows.append(Relation("a vertex", form, equal))

    @staticmethod
    def switch() -> Form:
        return Form.of(Symbol("switch", 0.0, 1.0, integer=True))

    def at_most_product(self, switch: Form, form: Form, low: Floats, high: Floats) -> Form:
        """A variable that is at most switch times form, for a form within these bounds."""
        product, off = Form.of(Symbol("product")), Form.of(1.0) - switch
        self.require(product - switch.scaled(squeezed(high)))
        self.require(product - form + off.scaled(squeezed(low)))
        return product

    def in_region(self, slopes: list[Form], ranges: Ranges, region: Region, trends: Trends) -> Form:
        """The gain of the vertex that is picked. Its rows hold only for slopes within `ranges`."""
        if len(region.factors) > 1:
            places = [[region.position[k] for k in factor.columns] for factor in region.factors]
            return total(
                self.in_region([slopes[k] for k in own], [ranges[k] for k in own], factor, trends)
                for factor, own in zip(region.factors, places, strict=True)
            )
        for slope, (low, high) in zip(slopes, ranges, strict=True):
            if slope.symbols:
                self.require(slope - squeezed(high + _GAP * np.abs(high)))
                self.require(-slope + squeezed(low - _GAP * np.abs(low)))
        if isinstance(region, NormRegion):
            return self.in_budget(slopes, ranges, region, trends)
        if isinstance(region, FacetRegion):
            return self.in_facets(slopes, ranges, region)
        return self.in_box(slopes, ranges, region)

    def in_box(self, slopes: list[Form], ranges: Ranges, region: Region) -> Form:
        gains = []
        for slope, ends, low, high in zip(
            slopes, ranges, region.lower.T, region.upper.T, strict=True
        ):
            product = self.at_most_product(self.switch(), slope, *ends)
            gains += [slope.scaled(squeezed(low)), product.scaled(squeezed(high - low))]
        return total(gains)

    def in_budget(
        self, slopes: list[Form], ranges: Ranges, region: NormRegion, trends: Trends
    ) -> Form:
        """Some columns go to a cap, and one more may take what is left of the budget."""
        sides = []
        for sign, caps in zip((-1, 1), region.caps, strict=True):
            for k, move in enumerate(region.columns):
                if trends.get(move, sign) == sign and caps[:, k].any():
                    unit = sign * region.scale[:, k]
                    low, high = (unit * end for end in ranges[k][::sign])
                    gain = slopes[k].scaled(squeezed(unit))
                    sides.append((k, gain, low, high, squeezed(caps[:, k])))
        top = np.maximum(table_of([side[3] for side in sides]).max(axis=1), 0)
        last = Form.of(Symbol("last", lower=0.0))  # the gain of the column that takes the rest
        gains, spent, room, partial = [last], [], [], []
        uses: dict[int, list[Form]] = {}
        whole = _is_whole([side[4] for side in sides])
        for k, gain, low, high, cap in sides:
            capped = self.switch()
            uses.setdefault(k, []).append(capped)
            spent.append(capped.scaled(cap))
            gains.append(self.at_most_product(capped, gain, low, high).scaled(cap))
            if not whole:
                partial.append(rest := self.switch())
                uses[k].append(rest)
                room.append(rest.scaled(cap))
                gains.append(self.at_most_product(capped, -last, -top, 0 * top).scaled(cap))
                self.require(last - gain - (Form.of(1.0) - rest).scaled(squeezed(top - low)))
        for switches in (*uses.values(), spent, partial):
            self.require(total(switches) - 1.0)
        self.require(last - total(partial).scaled(squeezed(top)))
        self.require(total(partial) - total(spent) - total(room))
        return total(gains)

    def in_facets(self, slopes: list[Form], ranges: Ranges, region: FacetRegion) -> Form:
        """A vertex is optimal for the slopes if only the facets that it lies on have a price."""
        normals, limits = region.facets
        moves = [Form.of(Symbol("move")) for _ in slopes]
        prices = [Form.of(Symbol("price", lower=0.0)) for _ in normals]
        steepest = table_of([np.maximum(-low, high) for low, high in ranges])
        spread = (steepest * (region.upper - region.lower)).sum(axis=1)
        for normal, limit, price in zip(normals, limits.T, prices, strict=True):
            slack = Form.of(squeezed(limit)) - total(map(Form.scaled, moves, normal.tolist()))
            widest = limit - region.argmax(-normal[None]) @ normal
            # price x slack is at most the spread of the gain; with no slack, any price is right.
            loose = widest > 1e-9 * np.abs(normal) @ (region.hull[1] - region.hull[0])
            on = self.switch()
            self.require(-slack)
            self.require(slack - (Form.of(1.0) - on).scaled(squeezed(widest * loose)))
            most = spread / np.where(loose, widest, 1)
            self.require(price.scaled(squeezed(1.0 * loose)) - on.scaled(squeezed(most)))
        for slope, entries in zip(slopes, normals.T.tolist(), strict=True):
            self.require(slope - total(map(Form.scaled, prices, entries)), equal=True)
        return total(map(Form.scaled, prices, map(squeezed, limits.T)))


def _is_whole(caps: list[Coefficient]) -> bool:
    """Whether the budget is a whole number of equal caps, so that nothing is ever left over."""
    if any(map(is_array, caps)) or max(caps) - min(caps) > 1e-14:
        return False
    return abs(1 / caps[0] - round(1 / caps[0])) < 1e-12


def _whole_optimum(
    master: Master, ceiling: float, gap: float, control: Control, feasible: bool
) -> Floats | None:
    """The best point whose switches are exactly 0 or 1, unless none is `gap` below `ceiling`.

    A solver takes 1e-8 for 0, and beside a large price that earns a gain which no vertex has, so
    the engine's tree does the search. `feasible` says that a point is known to exist.
    """
    one = np.ones(1)

    def candidate(point: Floats, value: float) -> Candidate:
        return Candidate(point, value * one, Extreme(value, one))

    def settle(search: Search, rounded: IntegerPoint) -> float:
        whole = rounded.point[master.integer]
        if not np.array_equal(whole, master.point[master.integer]):
            with master.within(master.integer, Bounds(whole, whole)):
                if master.solve(search.control) is not Termination.OPTIMAL:
                    search.control.check()
                    return math.inf
                rounded = rounded._replace(point=master.point, estimate=master.value)
        search.offer(candidate(rounded.point, rounded.estimate))
        return rounded.estimate

    # A search resolves 1e-4 of its unit, times its tolerance.
    search = Search(Task(None, one, one > 0), control.inner(_GAP), unit=1e4 * gap / _GAP)
    search.keep(known := candidate(np.empty(0), ceiling))
    master.has_objective = True
    tree = BranchAndCut(master, settle)
    tree.run(search, np.zeros(len(master.bounds.lower)))
    if not search.is_closed:
        control.check()
    if not search.is_closed or (feasible and not (len(master.point) or tree.settled)):
        raise SolverError("The search for a sample's worst move failed. Rescale the model.")
    return None if search.best is None or search.best is known else search.best.x


def prove_worst_vertex(
    piece: Piece,
    region: Region,
    trends: Trends,
    moves: Floats,
    samples: Ints,
    probe: Callable[[Floats], Floats],
    control: Control,
    seconds_each: float,
) -> Floats:
    """Replace the `moves` of these samples until no vertex has a higher loss.

    Raises `TimeLimitError` if one MILP takes more than `seconds_each`.
    """
    weight = Form.of(1.0)
    for most in (math.inf, None):
        if most is None:
            # Some move could leave the recourse infeasible, so the prices have no bound. Scale them
            # into one: a positive gain then still shows a move that is worse, or infeasible.
            costs = [np.abs(v).max() for (f, _), v in piece.cost.terms.items() if f is not None]
            weight, most = Form.of(Symbol("weight", 0.0, 1.0)), 10 * max(costs, default=1.0)
        value, rows = dual_of(piece, weight, most)
        base, by_move = slopes_of(value)
        slopes = [by_move.get(move, Form()) for move in region.columns]
        ranges = _ranges(rows, slopes, control)
        if all(np.isfinite(ends).all() for ends in ranges):
            break
    moves, losses = moves.copy(), probe(moves[:, None])[:, 0].copy()
    for window in [*_narrowed(ranges, region, losses), ranges]:
        choice = _VertexSelection()
        gain = base + choice.in_region(slopes, window, region, trends)
        programs = SamplePrograms(rows + choice.rows, [gain, weight])
        integer = np.array([variable.integer for variable in programs.variables])
        gains, weights = programs.vector(gain), programs.vector(weight)[0]
        vectors = list(map(programs.vector, slopes))
        pending = samples[np.isfinite(losses[samples])]
        while len(pending):
            directions = np.zeros(moves.shape)
            for sample in pending.tolist():
                excess = row_of(gains, sample) - losses[sample] * weights
                master = Master(programs.of(sample, excess[:-1]), 0, programs.bounds, integer)
                gap = _GAP * abs(losses[sample]) + _LEAST_GAP
                limited = control.for_at_most(seconds_each)
                point = _whole_optimum(master, excess[-1], gap, limited, window is ranges)
                if point is not None:
                    directions[sample] = [row_of(each, sample) @ [*point, 1.0] for each in vectors]
            vertices = region.argmax(directions)
            found = probe(vertices[:, None])[:, 0]
            worse = pending[found[pending] > losses[pending] + _GAP * np.abs(losses[pending])]
            moves[worse], losses[worse] = vertices[worse], found[worse]
            pending = worse[np.isfinite(found[worse])] if weight.symbols else worse[:0]
    return moves


def _narrowed(ranges: Ranges, region: Region, losses: Floats) -> Iterator[Ranges]:
    """Ever wider parts of the slopes' ranges, where those dwarf the losses.

    A huge penalty makes huge ranges, in which a solver cannot tell ordinary vertices apart.
    """
    widths = np.where(region.upper > region.lower, region.upper - region.lower, 1.0).T
    spread = table_of([(high - low) * w for (low, high), w in zip(ranges, widths, strict=True)])
    spread = spread.max(axis=1)
    reach = _RESOLVED * np.maximum(np.abs(losses), spread / _RESOLVED**4)
    while (reach < spread).any():
        window = []
        for (low, high), width in zip(ranges, widths, strict=True):
            centre, half = np.clip(0, low, high), np.minimum(reach, spread) / width
            window.append((np.maximum(low, centre - half), np.minimum(high, centre + half)))
        yield window
        reach = reach * _RESOLVED
