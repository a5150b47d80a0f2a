"""Compiles convex nonlinear terms in the first-stage variables into a vectorised loss."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from pyomo_dro.arrays import Ints
from pyomo_dro.engine import smooth as nodes
from pyomo_dro.engine.smooth import Node, SmoothLoss
from pyomo_dro.scenarios.atoms import (
    Atom,
    Form,
    is_zero,
    quadratic_matrix,
    rows_of,
    simplified,
    stacked,
)
from pyomo_dro.scenarios.convexity import FormReader, NoRuleError
from pyomo_dro.scenarios.curvature import CONVEX
from pyomo_dro.scenarios.problem import Expression
from pyomo_dro.scenarios.values import Columns, Value

NonlinearTerms: TypeAlias = Sequence[tuple[Value, Expression]]

_CURVES: dict[str, Callable[[Node], Node]] = {
    "exp": nodes.Exp,
    "log": nodes.Log,
    "abs": nodes.Abs,
    "entropy": nodes.Entropy,
    "norm": nodes.Norm,
}


def smooth_part(
    terms: NonlinearTerms, column_of: Mapping[int, int], columns: Columns, size: int
) -> SmoothLoss | None:
    """The sum of coefficient x expression in each of `size` samples, if it is proven convex.

    `column_of` maps the id of each first-stage variable to its place in the decision. The answer
    is None as well if the terms hold any other variable.
    """
    reader = _reader(column_of, columns)
    try:
        form = reader.assembled(0.0, (), (), terms)
    except NoRuleError:
        return None
    return _compiled([(slice(None), form)], reader, column_of, size)


def stacked_smooth_part(
    terms_by_scenario: Sequence[NonlinearTerms], column_of: Mapping[int, int]
) -> SmoothLoss | None:
    """The same for scenarios that are written out. Those of like shape are evaluated together."""
    reader = _reader(column_of, {})
    try:
        forms = [reader.assembled(0.0, (), (), terms) for terms in terms_by_scenario]
    except NoRuleError:
        return None
    groups: dict[Hashable, list[int]] = {}
    for scenario, form in enumerate(forms):
        groups.setdefault(form.pattern(), []).append(scenario)
    parts: list[tuple[Ints | slice, Form]] = [
        (np.array(group) if len(groups) > 1 else slice(None), stacked([forms[i] for i in group]))
        for group in groups.values()
    ]
    return _compiled(parts, reader, column_of, len(forms))


def _reader(column_of: Mapping[int, int], columns: Columns) -> FormReader:
    return FormReader(columns, lambda variable: column_of.get(id(variable), -1))


def _compiled(
    parts: list[tuple[Ints | slice, Form]],
    reader: FormReader,
    column_of: Mapping[int, int],
    size: int,
) -> SmoothLoss | None:
    if -1 in reader.variables:
        return None
    parts = [(samples, simplified(form)) for samples, form in parts]
    if not all(reader.prover.bends(form, CONVEX) for _, form in parts):
        return None
    dimension = max(column_of.values(), default=-1) + 1
    return SmoothLoss([(samples, _node(form)) for samples, form in parts], size, dimension)


def _node(form: Form) -> Node:
    atoms = form.atoms
    terms: list[tuple[Value, Node]] = []
    # A covariance matrix arrives as one term for each entry.
    quadratic = [term for term in atoms if term[1].quadratic]
    if any(atom.kind == "product" for _, atom in quadratic):
        found = quadratic_matrix(quadratic, Form())
        if found is not None:
            terms.append((1.0, nodes.Quadratic(np.array(found[0], dtype=int), found[1])))
            atoms = [term for term in atoms if not term[1].quadratic]
    terms += [(factor, _atom_node(atom)) for factor, atom in atoms]
    if form.linear or not is_zero(form.constant) or not terms:
        keys = sorted(form.linear)
        matrix = rows_of([form.linear[key] for key in keys])
        terms.append(
            (1.0, nodes.Affine(np.array(keys, dtype=int), matrix, rows_of([form.constant])[0]))
        )
    if len(terms) == 1 and np.all(terms[0][0] == 1):
        return terms[0][1]
    return nodes.Sum([rows_of([factor])[0] for factor, _ in terms], [node for _, node in terms])


def _atom_node(atom: Atom) -> Node:
    if atom.kind == "logsumexp" and len(atom.args) == 2:
        level, other = atom.args
        if not level.linear and not level.atoms and is_zero(level.constant):
            return nodes.Softplus(_node(other))
    args = [_node(arg) for arg in atom.args]
    if atom.kind == "logsumexp":
        return nodes.LogSumExp(args)
    if atom.kind == "product":
        return nodes.Product(args)
    if atom.kind == "ratio":
        return nodes.Product([args[0], nodes.Power(args[1], -1.0)])
    if atom.kind == "power":
        return nodes.Power(args[0], atom.exponent)
    return _CURVES[atom.kind](args[0])
