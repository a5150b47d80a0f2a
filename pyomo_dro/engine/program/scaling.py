"""Rescales a program so that its numbers are near 1, since HiGHS's tolerances are absolute.

With a unit 2^r_i for row i and 2^c_j for column j, the entry a_ij becomes a_ij 2^(c_j - r_i). The
exponents are fitted as by Curtis and Reid (1972), who minimise the sum of squares of
log2|a_ij| + c_j - r_i. Here the fit alternates between rows and columns, and trusts an entry less
the worse it fits, so that one big M does not set a unit.

All factors are powers of two, so scaling rounds nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.engine.program.presolve import components_of
from pyomo_dro.engine.program.program import Program
from pyomo_dro.expressions.derivatives import SmoothLoss
from pyomo_dro.matrices import Bounds, Entries, Rows

_HARMLESS = 5  # a variable or row within this many doublings of the others keeps their scale
_ALIKE = 0.6  # doublings between two coefficients; a polygon has 1 beside the root of a half


@dataclass
class Units:
    """A number in the user's terms is the scaled program's number times its unit."""

    decisions: Floats
    recourse: list[Floats]  # for each batch
    outputs: Floats


def scaled(program: Program, seen: Floats | None = None) -> tuple[Program, Units]:
    """A smooth loss hides its decisions' sizes, so they keep their units until those are `seen`."""
    one, outputs = program.dimension, 1 + len(program.expectations.lower)
    first_rows = len(program.rows.limits.lower)
    # One matrix for all: a row and a column for each batch's, with the outputs shared.
    row_maps = [outputs + np.arange(first_rows)]
    col_maps = [np.arange(one + 1)]
    rows, columns = outputs + first_rows, one + 1
    for batch in program.batches:
        row_maps.append(np.append(rows + np.arange(batch.row_count), np.arange(outputs)))
        col_maps.append(np.append(np.arange(one + 1), columns + np.arange(len(batch.integer))))
        rows, columns = rows + batch.row_count, columns + len(batch.integer)
    sizes: list[Floats] = [np.ones(1)]
    sizes += [_typical(b.values[:, :: b.size // 200 + 1]) for b in program.batches]
    matrices = [program.rows.entries, *(batch.entries for batch in program.batches)]
    limits = np.hstack([program.rows.limits, *(batch.limits for batch in program.batches)])
    bounds = np.hstack([program.bounds, np.zeros((2, 1)), *(b.bounds for b in program.batches)])
    whole = Entries.join(
        *(
            Entries.fixed(row_map[row], col_map[col], _size(weight) * size[source])
            for (row, col, source, weight), row_map, col_map, size in zip(
                matrices, row_maps, col_maps, sizes, strict=True
            )
        ),
        *(Entries.fixed(outputs + np.arange(limits.shape[1]), one, _size(side)) for side in limits),
    )
    is_rigid = np.concatenate([program.integer, [True], *(b.integer for b in program.batches)])
    whole = _without_big_ms(whole, is_rigid & (bounds[0] >= 0) & (bounds[1] <= 1), one)
    given = np.ones(columns)
    if seen is not None:
        fitted = _units(whole, rows, outputs, is_rigid, one, _size(bounds))[1][:one]
        likely = np.minimum(np.minimum(fitted, np.ptp(program.bounds, axis=0)), seen.max())
        given[:one] = 2.0 ** np.floor(np.log2(np.maximum(np.maximum(likely, seen), 1.0)))
        given[is_rigid] = 1.0
        whole = whole._replace(weight=whole.weight * given[whole.col])
    is_rigid[:one] |= not program.is_linear
    row_unit, col_unit = _units(whole, rows, outputs, is_rigid, one, _size(bounds))
    col_unit *= given
    if not program.is_linear:
        row_unit[0] = 1.0

    def in_units(loss: SmoothLoss | None) -> SmoothLoss | None:
        return loss if loss is None or seen is None else loss.rescaled(col_unit[:one])

    def rescale(entries: Entries, k: int) -> Entries:
        factor = col_unit[col_maps[k][entries.col]] / row_unit[row_maps[k][entries.row]]
        return entries._replace(weight=entries.weight * factor)

    batches = [
        replace(
            batch,
            entries=rescale(batch.entries, k),
            limits=Bounds(*(batch.limits / row_unit[row_maps[k][:-outputs]])),
            bounds=Bounds(*(batch.bounds / col_unit[col_maps[k][one + 1 :]])),
            smooth=in_units(batch.smooth),
            curves=[each.in_units(col_unit[col_maps[k][one + 1 :]]) for each in batch.curves],
        )
        for k, batch in enumerate(program.batches, start=1)
    ]
    units = Units(
        col_unit[:one], [col_unit[m[one + 1 :]] for m in col_maps[1:]], row_unit[:outputs]
    )
    result = replace(
        program,
        bounds=Bounds(*(program.bounds / units.decisions)),
        rows=Rows(rescale(matrices[0], 0), Bounds(*(program.rows.limits / row_unit[row_maps[0]]))),
        batches=batches,
        expectations=Bounds(*(program.expectations / units.outputs[1:])),
        ties=_scaled_ties(program, units),
        smooth=in_units(program.smooth),
    )
    return result, units


def _size(numbers: Floats) -> Floats:
    """Magnitudes, with 0 for the error of a difference such as 0.1 + 0.2 - 0.3.

    Such an error is tiny, and only its first few binary digits are set.
    """
    sizes = np.abs(numbers)
    digits = np.frexp(np.minimum(sizes, 1.0))[0] * 2**10
    return np.where((sizes < 1e-6) & (digits == np.round(digits)), 0.0, sizes)


def _typical(table: Floats) -> Floats:
    """Each row's median nonzero size, unless that is far below its mean."""
    sizes = np.sort(_size(table), axis=1)
    middle = sizes.shape[1] - 1 - np.count_nonzero(sizes, axis=1) // 2
    return np.maximum(sizes[np.arange(len(sizes)), middle], sizes.mean(axis=1) / 2**30)


def _without_big_ms(sizes: Entries, is_binary: np.ndarray, one: int) -> Entries:
    """The constant of d - M (1 - z) holds M too, and only the rest of it shows a size."""
    row, col, _, size = sizes.where(np.isfinite(sizes.weight))
    big = np.full(row.max(initial=0) + 1, 1e-99)
    np.maximum.at(big, row, size * (is_binary[col] & (col != one)))
    rest = _size(size - big[row] * np.round(size / big[row]))
    holds_m = (col == one) & (size < 2**_HARMLESS * big[row]) & (rest < size / 2**_HARMLESS)
    return Entries.fixed(row, col, np.where(holds_m, rest, size))


def _scaled_ties(program: Program, units: Units) -> Rows:
    entries, limits = program.ties
    if not len(entries.row):
        return program.ties
    copies = (
        np.tile(unit, b.size) for unit, b in zip(units.recourse, program.batches, strict=True)
    )
    weight = entries.weight * np.concatenate([units.decisions, [1.0], *copies])[entries.col]
    used = (entries.col != program.dimension) & (weight != 0)
    sizes = _mean(entries.row[used], np.log2(np.abs(weight[used])), len(limits.lower))
    unit = 2.0 ** np.round(sizes)
    return Rows(entries._replace(weight=weight / unit[entries.row]), Bounds(*(limits / unit)))


def _mean(groups: Ints, values: Floats, count: int, weights: Floats | None = None) -> Floats:
    weights = np.ones(len(groups)) if weights is None else weights
    return np.bincount(groups, values * weights, count) / (
        np.bincount(groups, weights, count) + 1e-99
    )


def _sharing_a_unit(
    row: Ints, col: Ints, size: Floats, is_anchored: Bools, rows: int, columns: int
) -> Ints:
    """For each column, one that stands for all those that are in its unit as they are written.

    They are joined by the largest entries of rows such as y >= x, in which nothing is anchored.
    A few sweeps cannot cross a long chain of those, such as the polygon of a Euclidean norm.
    """
    top = np.full(rows, -np.inf)
    np.maximum.at(top, row, size)
    joins = (np.bincount(row, is_anchored, rows) == 0)[row] & (size > top[row] - _ALIKE)
    group = components_of(row[joins], col[joins], rows, columns)[0]
    leader = np.empty(columns, int)
    leader[group] = np.arange(columns)
    return leader[group]


def _units(
    matrix: Entries, rows: int, outputs: int, is_rigid: np.ndarray, one: int, bounds: Floats
) -> tuple[Floats, Floats]:
    """Fit log|entry| to a row's part less a column's part. Integers keep the constant's unit."""
    matrix = matrix.where(np.isfinite(matrix.weight) & (matrix.weight != 0))
    row, size = matrix.row, np.log2(matrix.weight)
    rigid, columns = is_rigid[matrix.col], len(is_rigid)
    leader = _sharing_a_unit(row, matrix.col, size, rigid | (row < outputs), rows, columns)
    leader[is_rigid] = one
    col = leader[matrix.col]
    # An output's constant says nothing about units: it can be shifted at will.
    trust = np.where((row < outputs) & (matrix.col == one), 1e-9, 1.0)
    of_col: Floats = np.zeros(columns)
    weights = trust
    # A row within one group says nothing about the group's unit, and would only slow the fit.
    some = np.zeros(rows, int)
    some[row] = col
    links = (np.bincount(row, col != some[row], rows) > 0)[row]
    for _ in range(6):
        of_row = _mean(row, size + of_col[col], rows, weights)
        of_col = _mean(col, of_row[row] - size, columns, weights * links)[leader]
        weights = trust / (1 + np.abs(size + of_col[col] - of_row[row]) / 4)

    # Limits and big-M terms say how large the variables get. Too small a unit is the safer error.
    flexible = np.bincount(row, ~rigid, rows) > 0
    of_row = _mean(row, size + of_col[col], rows, weights * ~rigid)
    is_extent = rigid & flexible[row] & (row >= outputs)
    # The limits also count alone, so that many big Ms cannot outvote them.
    extents = [(size - of_row[row])[is_extent & kept] for kept in (True, matrix.col == one)]
    with np.errstate(divide="ignore"):
        reach = (np.log2(bounds) - of_col)[:, ~is_rigid]
    reach = reach[np.isfinite(reach)]
    quartiles = [np.sort(found)[len(found) // 4] for found in (*extents, reach) if len(found)]
    free = of_col[~is_rigid]
    if len(free):
        free += min(quartiles) if quartiles else -np.median(free)
        middle = np.sort(free)[len(free) // 2]
        common = 0.0 if -1 < middle < 2 * _HARMLESS else middle
        of_col[~is_rigid] = np.round(
            common + np.where(abs(free - middle) > _HARMLESS, free - middle, 0)
        )
    of_col[is_rigid] = 0.0

    relevance = np.where(matrix.col == one, 1e-9, np.where(rigid & (row >= outputs), 1e-4, 1.0))
    of_row = _mean(row, size + of_col[matrix.col], rows, weights / trust * relevance)
    # A row with nothing in it but rounding gets the tolerance that solvers usually allow.
    of_row[outputs:][np.bincount(row, minlength=rows)[outputs:] == 0] = 10
    return 2.0 ** np.round(of_row), 2.0**of_col
