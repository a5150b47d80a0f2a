"""Disjunctions as big-M rows that are right at every value of the data.

A row g(x, d) <= 0 of a disjunct with the binary z becomes g(x, d) <= M(d) (1 - z), where M(d) is
the highest value of g over the variables' bounds (Raman and Grossmann, 1994). Pyomo's own
transformations compute M, and the hull's bounds, at the Params' present values. So where those
Params are data, their rows are set aside and the disjunctions are read again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from pyomo.common.numeric_types import native_types
from pyomo.core import base
from pyomo.core.expr.numeric_expr import NPV_MaxExpression
from pyomo.repn import generate_standard_repn

from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.curvature import Prover
from pyomo_dro.expressions.private import given_bounds, pyomo_note
from pyomo_dro.expressions.reading import FormReader
from pyomo_dro.expressions.walker import domain_of, evaluate, leaves_in
from pyomo_dro.scenarios.contents import (
    REFORMULATION,
    Contents,
    blocks_around,
    is_reformulated,
    refuse_if_active,
)
from pyomo_dro.scenarios.problem import Expression, Row, Variable

_REWRITABLE = tuple(f"{REFORMULATION}{name}_" for name in ("bigm", "hull", "binary_multiplication"))


def with_disjunctions(contents: Contents, data: set[int], live: bool) -> Contents:
    """The contents, with rows for the disjunctions. `data` has the uncertain Params' ids."""
    if not contents.disjuncts:
        return contents
    disjunctions = [item for item in contents.disjunctions if item.active]
    if disjunctions and live:
        raise ModelError(
            f"'{disjunctions[0].name}' is a Disjunction, which a counterpart cannot hold. Apply "
            "TransformationFactory('gdp.bigm') first, or call dro.solve."
        )
    blocks = [block for block in contents.added if block.local_name.startswith(REFORMULATION)]
    if blocks and data and _have_data(contents.disjuncts, data):
        for block in blocks:
            if not block.local_name.startswith(_REWRITABLE):
                raise ModelError(
                    f"The transformation that wrote '{block.name}' used the present values of the "
                    "uncertain Params. Use gdp.bigm or gdp.hull, or leave the Disjunctions as they "
                    "are."
                )
        disjunctions = list(filter(_counts, contents.disjunctions))
        kept = [row for row in contents.rows if not is_reformulated(row)]
        idle = [variable for variable in contents.variables if is_reformulated(variable)]
        contents = replace(contents, rows=kept, idle=idle)
    writer = _BigMWriter(data)
    rows = [row for disjunction in disjunctions for row in writer.rows_of(disjunction, [])]
    for disjunct in contents.disjuncts:
        if disjunct.active and id(disjunct) not in writer.written:
            raise ModelError(
                f"Disjunct '{disjunct.name}' is in no active Disjunction. Put it in one, or "
                "deactivate it."
            )
    return replace(contents, rows=contents.rows + rows)


def holds_data(expr: Expression, data: set[int]) -> bool:
    """Whether an uncertain Param is in the expression, or in the bounds of its variables."""
    leaves = list(leaves_in([expr]))
    bounds = [x for leaf in leaves if leaf.is_variable_type() for x in given_bounds(leaf)]
    return not data.isdisjoint(map(id, [*leaves, *leaves_in(bounds)]))


def _have_data(disjuncts: list[Any], data: set[int]) -> bool:
    rows = (row for each in disjuncts for row in each.component_data_objects(base.Constraint))
    return any(holds_data(row.expr, data) for row in rows)


def _counts(disjunction: Any) -> bool:
    return bool(disjunction.active or disjunction.algebraic_constraint is not None)


class _BigMWriter:
    def __init__(self, data: set[int]) -> None:
        self.data = data
        self.written: set[int] = set()  # the disjuncts, by id

    def rows_of(self, disjunction: Any, parents: list[Any]) -> Iterator[Row]:
        """`parents` are the disjuncts that it is nested in."""
        binaries = [disjunct.binary_indicator_var for disjunct in disjunction.disjuncts]
        chosen, off = sum(binaries), _off(parents)
        if disjunction.xor and not parents:
            yield Row(disjunction.name, chosen == 1)
        else:
            yield Row(disjunction.name, chosen + off >= 1)
            if disjunction.xor:
                yield Row(disjunction.name, chosen - len(binaries) * off <= 1)
        for disjunct in disjunction.disjuncts:
            if disjunct.active or disjunct.transformation_block is not None:
                self.written.add(id(disjunct))
                yield from self._rows_within([*parents, disjunct])

    def _rows_within(self, path: list[Any]) -> Iterator[Row]:
        disjunct = path[-1]
        transformed = pyomo_note(
            disjunct.transformation_block, "pyomo.gdp", "transformed_constraints"
        )
        for component in disjunct.component_objects(active=disjunct.active or None):
            if component.ctype is base.Constraint:
                for row in component.values():
                    counts = row.active if disjunct.active else row in transformed
                    if counts and not is_reformulated(row):
                        yield from self._relaxed(row, path)
            elif component.ctype.__name__ == "Disjunction":
                for inner in filter(_counts, component.values()):
                    yield from self.rows_of(inner, path)
            elif disjunct.active:
                refuse_if_active(component)

    def _relaxed(self, row: Any, path: list[Any]) -> Iterator[Row]:
        lower, body, upper = row.to_bounded_expression()
        for side, (sign, limit) in enumerate([(-1, lower), (1, upper)]):
            if limit is None or (limit.__class__ in native_types and math.isinf(limit)):
                continue
            excess = sign * (body - limit)
            given = _given_m(row, path[-1], side)
            big_m = self._highest(excess, row) if given is None else sign * given
            if len(path) > 1:  # several disjuncts may be off at once
                big_m = _largest([big_m, 0])
            yield Row(row.name, excess - big_m * _off(path) <= 0)

    def _highest(self, expr: Expression, row: Any) -> Expression:
        form = generate_standard_repn(expr, compute_values=False)
        terms = [(a, [x]) for a, x in zip(form.linear_coefs, form.linear_vars, strict=True)]
        terms += zip(form.quadratic_coefs, form.quadratic_vars, strict=True)
        parts = [self._highest_term(coef, variables) for coef, variables in terms]
        if form.nonlinear_expr is not None:
            highest = math.inf
            if not holds_data(form.nonlinear_expr, self.data):
                highest = float(Prover().interval(FormReader({}, {}).form(form.nonlinear_expr))[1])
            parts.append(highest if highest < math.inf else None)
        if any(part is None for part in parts):
            raise ModelError(
                f"No big M can be worked out for '{row.name}' that holds for all data. Bound its "
                "variables, or give it an M in a Suffix named BigM or in the bigM= of gdp.bigm."
            )
        return form.constant + sum(parts)

    def _highest_term(self, coef: Expression, variables: list[Variable]) -> Expression:
        """Of coef times one or two variables; None if it has no limit."""
        ranges = [_range_of(variable) for variable in variables]
        is_bounded = all(end is not None for ends in ranges for end in ends)
        is_known = coef.__class__ in native_types or not (is_bounded or holds_data(coef, self.data))
        if len(ranges) == 1 and is_known:
            number = evaluate(coef, {})
            end = ranges[0][int(number > 0)] if number else 0
            return None if end is None else coef * end
        if not is_bounded:
            return None
        return _largest([coef * math.prod(corner) for corner in product(*ranges)])


def _off(disjuncts: list[Any]) -> Expression:
    """0 where all these disjuncts are chosen, and otherwise at least 1."""
    return sum(1 - disjunct.binary_indicator_var for disjunct in disjuncts)


def _largest(values: list[Expression]) -> Expression:
    if all(value.__class__ in native_types for value in values):
        return max(values)
    return NPV_MaxExpression(tuple(values))


def _range_of(variable: Variable) -> list[Expression]:
    """The lower and upper bound; None for a missing one."""
    ends = []
    for bound, end, tighter in zip(
        given_bounds(variable), domain_of(variable), (max, min), strict=False
    ):
        if bound.__class__ in native_types:
            bound = end if bound is None else tighter(bound, end)
            bound = None if math.isinf(bound) else bound
        ends.append(bound)
    return ends


def _given_m(row: Any, disjunct: Any, side: int) -> Expression | None:
    """The user's own M for the lower (0) or upper (1) side, with Pyomo's sign."""
    if noted := pyomo_note(disjunct.transformation_block, "pyomo.gdp.plugins.bigm", "bigm_src").get(
        row
    ):
        big_m, source, _ = noted[side]
        return None if source is None else big_m
    blocks = blocks_around(row) if disjunct.active else []
    suffixes = [block.BigM for block in blocks if isinstance(block.component("BigM"), base.Suffix)]
    found = [s[key] for s in suffixes for key in (row, row.parent_component()) if key in s]
    for big_m in found + [suffix[None] for suffix in suffixes if None in suffix]:
        return (big_m if isinstance(big_m, tuple | list) else (-big_m, big_m))[side]
    return None
