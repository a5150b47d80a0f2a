"""Checks that an objective or a constraint is a first-stage part plus an expectation."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import numpy as np
from pyomo.core.expr import numeric_expr as nodes
from pyomo.repn import generate_standard_repn

from pyomo_dro.arrays import Bools, Floats, Ints
from pyomo_dro.errors import ModelError
from pyomo_dro.expressions.walker import (
    Walker,
    compute_node,
    free_variables,
    is_constant,
    name_of_operation,
)
from pyomo_dro.scenarios.problem import Expression, ScenarioTerms, Variable

ROUNDING = 2e-6  # probabilities are typed to six digits or so
_ASKED = 20  # atoms asked for a sign, each at the cost of a pass over all terms


class WeightedSum:
    """Row `whole`, less the probability-weighted rows that follow it, one for each scenario.

    An atom is a variable or a nonlinear term; the nonlinear ones are numbered after the variables.
    The whole is taken times `sign`.
    """

    def __init__(
        self,
        terms: ScenarioTerms,
        position_of_term: Ints,
        variables: list[Variable],
        whole: int,
        probabilities: Floats,
        sign: int = 1,
    ) -> None:
        read, size = terms.read, len(probabilities)
        start, stop = np.searchsorted(read.row_of_term, [whole, whole + size + 1])
        self.variables, self.probabilities = variables, probabilities
        self.nonlinear: list[tuple[float, Expression]] = []
        numbers: dict[Hashable, int] = {}
        extra, factoriser = [], _Factoriser()
        for row in read.nonlinear.keys() & range(whole, whole + size + 1):
            for coef, expr in read.nonlinear[row]:
                factor, key = factoriser.walk(expr)
                if key not in numbers:
                    numbers[key] = len(variables) + len(numbers)
                    self.nonlinear.append((factor, expr))
                extra.append((row, numbers[key], coef * factor))
        rows, atoms, coefs = np.array(sorted(extra), float).reshape(-1, 3).T
        self.scenario = np.concatenate([read.row_of_term[start:stop], rows]).astype(int) - whole - 1
        self.atom = np.concatenate([position_of_term[start:stop], atoms]).astype(int)
        self.coef = np.concatenate([terms.coefs[start:stop], coefs])
        self.coef[self.scenario < 0] *= sign

        count = len(variables) + len(numbers)
        in_parts = self.scenario >= 0
        weighted = np.where(in_parts, self.coef * probabilities[self.scenario], 0.0)
        self.written = np.bincount(self.atom, np.where(in_parts, 0.0, self.coef), count)
        self.expected = np.bincount(self.atom, weighted, count)
        rest = self.written - self.expected
        self.spread = np.bincount(self.atom, np.abs(weighted), count)
        self.rest = np.where(np.abs(rest) <= 1e-12 * self.spread, 0.0, rest)
        self.mismatched = np.abs(rest) > ROUNDING * self.spread
        constants = np.array(read.constants[whole : whole + size + 1], float)
        self.written_constant, self.constants = sign * float(constants[0]), constants[1:]
        self.expected_constant = float(probabilities @ self.constants)
        self.constant_is_confirmed = False  # by the Params in it, which say more than its value

    @property
    def has_own_cost(self) -> Bools:
        return self.mismatched[: len(self.variables)]

    @cached_property
    def differs(self) -> Bools:
        """By atom: whether its coefficient is not the same in every scenario."""
        size, count = len(self.probabilities), len(self.rest)
        in_parts = self.scenario >= 0
        pairs, pair = np.unique((self.atom * size + self.scenario)[in_parts], return_inverse=True)
        atom, coef = pairs // size, np.bincount(pair, self.coef[in_parts])
        mean = np.bincount(atom, coef, count) / size  # a scenario without the atom has 0
        return np.bincount(atom, ~np.isclose(coef, mean[atom], 1e-9, 0), count) > 0

    def in_scenario(self, is_recourse: Bools) -> Bools:
        return np.concatenate([is_recourse, self._nonlinear_in_scenario(is_recourse)])

    @property
    def lacking(self) -> Bools:
        """By atom: whether the parts have it, and the whole does not."""
        return (self.expected != 0) & (self.written == 0)

    def sign_shown(self, atoms: Bools) -> int:
        """The sign with which the whole holds these atoms of the parts; 0 if they do not tell."""
        signs = map(self._sign_of, np.flatnonzero(atoms & (self.spread > 0))[:_ASKED].tolist())
        return next(filter(None, signs), 0)

    def _sign_of(self, atom: int) -> int:
        written, coefs, weights = self._coefficients(atom)
        mean = self.expected[atom : atom + 1]
        # The parts may be there one by one, or averaged, or be all that there is.
        for wanted, among in ((weights * coefs, written), (mean, written), (mean, [sum(written)])):
            signs = [sign for sign in (1, -1) if _all_among(sign * wanted, np.array(among))]
            if signs:
                return sum(signs)
        return 0

    def first_stage_part(self, is_recourse: Bools, subject: str, parts: str) -> Expression:
        """The part that belongs to no scenario. `subject` and `parts` name the two in an error."""
        in_scenario = self.in_scenario(is_recourse)
        for atom in np.flatnonzero(self.mismatched & in_scenario)[:1]:
            self._refuse(int(atom), subject, parts)
        shared = np.flatnonzero(self.mismatched & (self.spread > 0))
        for atom in shared.tolist():
            if self._is_misweighted(atom) or self._is_reversed(atom):
                self._refuse(atom, subject, parts)
        self._check_not_a_multiple(subject, parts)
        return self._rest_on(~in_scenario) + (self.written_constant - self.expected_constant)

    def live_first_stage_part(
        self, is_recourse: Bools, whole: Expression, parts: list[Expression]
    ) -> Expression:
        """The same, with the Params of its linear terms still symbolic."""
        weighted = (-q * part for q, part in zip(self.probabilities.tolist(), parts, strict=True))
        rest = generate_standard_repn(
            sum(weighted, whole + 0), compute_values=False, quadratic=False
        )
        first = {id(self.variables[k]) for k in np.flatnonzero(~is_recourse)}
        pairs = zip(rest.linear_coefs, rest.linear_vars, strict=True)
        linear = sum(coef * var for coef, var in pairs if id(var) in first)
        nonlinear = np.append(np.zeros_like(is_recourse), ~self._nonlinear_in_scenario(is_recourse))
        return rest.constant + linear + self._rest_on(nonlinear)

    def _rest_on(self, atoms: Bools) -> Expression:
        kept = np.flatnonzero((self.rest != 0) & atoms).tolist()
        pairs = zip(self.rest[kept].tolist(), map(self._atom, kept), strict=True)
        return sum(coef / factor * expr for coef, (factor, expr) in pairs)

    def _atom(self, atom: int) -> tuple[float, Expression]:
        count = len(self.variables)
        return (1.0, self.variables[atom]) if atom < count else self.nonlinear[atom - count]

    def _nonlinear_in_scenario(self, is_recourse: Bools) -> Bools:
        if not self.nonlinear:
            return np.zeros(0, bool)
        recourse = {id(self.variables[k]) for k in np.flatnonzero(is_recourse)}
        uses = np.bincount(self.atom[self.scenario >= 0], minlength=len(self.rest))
        only_one = (uses[len(self.variables) :] == 1) & (len(self.probabilities) > 1)
        return only_one | [
            any(id(var) in recourse for var in free_variables([expr])) for _, expr in self.nonlinear
        ]

    def _coefficients(self, atom: int) -> tuple[Floats, Floats, Floats]:
        """The atom's coefficients in the whole, those in the parts, and the latter's weights."""
        here = (self.atom == atom) & (self.coef != 0)
        written = self.coef[here & (self.scenario < 0)]
        here &= (self.scenario >= 0) & (self.probabilities[self.scenario] > 0)
        return written, self.coef[here], self.probabilities[self.scenario[here]]

    def _is_reversed(self, atom: int) -> bool:
        is_opposite = np.isclose(self.written[atom], -self.expected[atom], ROUNDING, 0)
        return bool(is_opposite and self.differs[atom] and self._sign_of(atom) < 0)

    def _is_misweighted(self, atom: int) -> bool:
        """Any remainder on a first-stage variable could pass for its cost, so compare the terms."""
        written, coefs, weights = self._coefficients(atom)
        if not 3 <= len(coefs) <= len(written) or np.ptp(coefs) == 0:
            return False
        slack = ROUNDING * np.abs(coefs).max()
        if len(coefs) == len(written) and np.ptp(written / weights - coefs) <= slack:
            return False
        return not _all_among(weights * coefs, written)

    def _check_not_a_multiple(self, subject: str, parts: str) -> None:
        size, used = len(self.probabilities), np.flatnonzero(self.expected)
        if len(used) > 1:
            ratios = self.written[used] / self.expected[used]
        elif len(used) == 0 and self.expected_constant != 0 and not self.constant_is_confirmed:
            ratios = np.array([self.written_constant / self.expected_constant])
        else:
            return
        for factor in {size, -1} - {1}:
            if np.allclose(ratios, factor, rtol=ROUNDING, atol=0):
                raise ModelError(self._message(factor, subject, parts, ""))

    def _refuse(self, atom: int, subject: str, parts: str) -> None:
        factor, expr = self._atom(atom)
        written, expected = self.written[atom] / factor, self.expected[atom] / factor
        term = f"'{free_variables([expr])[0].name}'"
        term = term if atom < len(self.variables) else f"a nonlinear term in {term}"
        detail = (
            f": {term} has the coefficient {written:.9g} there, but {expected:.9g} in the "
            f"weighted {parts}"
        )
        ratio = written / expected if expected else np.nan
        raise ModelError(self._message(ratio, subject, parts, detail))

    def _message(self, ratio: float, subject: str, parts: str, detail: str) -> str:
        size = len(self.probabilities)
        if size > 1 and np.isclose(ratio, size):
            fix = (
                f"It is off by a factor of n = {size}: it sums the {parts} without dividing by n. "
                f"Divide the sum by {size}, or multiply the {parts} by {size}."
            )
        elif size > 1 and np.isclose(ratio * size, 1):
            fix = f"It is off by a factor of n = {size}: the {parts} are {size} times too large."
        elif np.isclose(ratio, -1):
            fix = f"The sign is reversed: give the {parts} with the sign that they have there."
        else:
            fix = (
                f"Give the {parts} without their probabilities, pass the same probabilities= that "
                "it uses, and list any first-stage variable of this kind in first_stage=."
            )
        claim = f"{subject} is not a first-stage part plus the probability-weighted {parts}"
        return f"{claim}{detail}. {fix}"


def _all_among(wanted: Any, numbers: Floats) -> bool:
    ordered, room = np.sort(numbers), ROUNDING * np.abs(wanted)
    return bool((ordered.searchsorted(wanted - room) < ordered.searchsorted(wanted + room)).all())


class _Factoriser(Walker):
    """Gives (factor, key) with expr = factor * (what the key stands for): p*y*y matches y*y."""

    def leaf(self, leaf: Any) -> Any:
        return super().leaf(leaf) if is_constant(leaf) else (1.0, (id(leaf),))

    def operation(self, expr: Expression) -> Any:
        args = [self.walk(arg) for arg in expr.args]
        if tuple not in map(type, args):
            return compute_node(expr, args)
        pairs = [arg if type(arg) is tuple else (arg, ()) for arg in args]
        (left, left_key), (right, right_key) = pairs[0], pairs[-1]
        if isinstance(expr, nodes.NegationExpression):
            return -left, left_key
        if isinstance(expr, nodes.ProductExpression | nodes.DivisionExpression) and left * right:
            if isinstance(expr, nodes.DivisionExpression):
                right, right_key = 1 / right, (("over", right_key),) if right_key else ()
            return left * right, tuple(sorted(left_key + right_key, key=hash))
        return 1.0, ((name_of_operation(expr), *pairs),)
