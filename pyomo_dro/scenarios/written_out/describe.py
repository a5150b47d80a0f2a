"""Describes a model that writes out every scenario."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pyomo.core.base import Param

from pyomo_dro.arrays import Bools, Ints, positions_by_group
from pyomo_dro.errors import DataError, ModelError
from pyomo_dro.expressions.linear import ids_of, read_rows
from pyomo_dro.expressions.private import is_fixed
from pyomo_dro.expressions.relations import body_and_limits
from pyomo_dro.scenarios.contents import Contents
from pyomo_dro.scenarios.data.probabilities import read_probabilities, sample_size_of
from pyomo_dro.scenarios.declaration import Scenarios
from pyomo_dro.scenarios.declare import entries
from pyomo_dro.scenarios.first_stage_bounds import with_bounds_of_copies
from pyomo_dro.scenarios.problem import (
    Expression,
    Model,
    Problem,
    Row,
    ScenarioTerms,
    Template,
    Variable,
)
from pyomo_dro.scenarios.written_out.defined_means import (
    with_defining_sides,
    with_means_substituted,
)
from pyomo_dro.scenarios.written_out.expectations import expectation_of
from pyomo_dro.scenarios.written_out.nonanticipativity import merge_copies
from pyomo_dro.scenarios.written_out.ownership import SHARED, Ownership, group_range
from pyomo_dro.scenarios.written_out.weighted_sum import WeightedSum


def describe_scenarios(
    model: Model, contents: Contents, declaration: Scenarios, live: bool
) -> Problem:
    """Find each variable's scenario, check the weighted sums against that, and place the rows."""
    labels = pd.Index(declaration.labels, tupleize_cols=False)
    probabilities = read_probabilities(model, declaration.probabilities, labels)
    rows, variables, size = contents.rows, contents.variables, len(labels)
    wholes = [contents.goal]
    wholes += [body_and_limits(row, live=False)[0] for row, _ in contents.expectations]
    parts = [declaration.outcomes] + [terms or [] for _, terms in contents.expectations]

    terms = _read_terms(rows, wholes, parts)
    read, stated, outputs = terms.read, terms.scenario_of_row, terms.output_of_row
    _check_finite(terms, contents, labels)
    position = contents.locate_used(read.variables, terms.ids)
    sums = [
        partial(WeightedSum, terms, position, variables, len(rows) + k * (size + 1), probabilities)
        for k in range(len(parts))
    ]
    total = sums[0]()

    listed = _mask(contents.locate(ids_of(entries(declaration.first_stage or []))), len(variables))
    in_part = ((outputs < 0) | (stated >= 0))[read.row_of_term]
    incidence = read.row_of_term[in_part], position[in_part]
    ownership = Ownership(contents, declaration, incidence, stated, listed, total.has_own_cost)
    is_nominal = np.zeros(len(stated), bool)
    if declaration.nominal:
        is_nominal[: len(rows)] = np.isin(ids_of(rows), ids_of(entries(declaration.nominal)))
    first, owner = ownership.row_range()
    is_tie, is_recourse = first != owner, ownership.of_variable >= 0
    # If the objective lacks the outcomes, or they are empty, a Var may hold their mean.
    is_short = total.mismatched[: len(variables)] & is_recourse
    is_elsewhere = bool(total.lacking.any() or is_short.any() or not total.spread.any())
    is_mean = is_tie if is_elsewhere else is_tie & ~is_nominal
    if total.lacking.any() and not is_tie.any():  # with no recourse, a mean is a first-stage row
        is_mean = _mask(read.row_of_term[total.lacking[position]], len(stated)) & (owner < 0)
    if is_elsewhere and size == 1:  # the mean of one scenario ties nothing, and looks like its own
        means = np.unique(read.row_of_term[total.has_own_cost[position]])
        if simpler := with_means_substituted(contents, terms, position, total.has_own_cost, means):
            return describe_scenarios(model, simpler, declaration, live)
    if is_mean[: len(rows)].any():
        is_free = ~is_recourse & (is_elsewhere | ~total.has_own_cost)
        is_free[position[((owner >= 0) & ~is_tie)[read.row_of_term]]] = False
        means = np.flatnonzero(is_mean)
        if simpler := with_means_substituted(contents, terms, position, is_free, means):
            return describe_scenarios(model, simpler, declaration, live)
    for row in np.flatnonzero(is_tie & ~is_nominal)[:1].tolist():
        _refuse_tie(
            row, contents, ownership, labels, read.lowers[row] == read.uppers[row], is_elsewhere
        )

    cost = total.first_stage_part(is_recourse, f"Objective '{contents.objective.name}'", "outcomes")
    live = live and _has_live_numbers(model, variables)
    if live:
        cost = total.live_first_stage_part(is_recourse, wholes[0], parts[0])
    expectations = [
        expectation_of(row, part, weigh, is_recourse, live)
        for (row, _), part, weigh in zip(contents.expectations, parts[1:], sums[1:], strict=True)
    ]
    expectations = with_defining_sides(expectations, contents, terms, position)

    of_copy = ownership.of_copy[incidence[1]]
    first_copy, last_copy = group_range(incidence[0], of_copy, len(stated))
    # An equality between two copies of one scenario is that scenario's own row, and links nothing.
    is_own = (first_copy == last_copy) & (np.bincount(incidence[0], of_copy >= 0, len(stated)) > 1)
    is_link, original = merge_copies(
        contents, terms, position, ownership.of_copy >= 0, (owner < 0) & (outputs < 0) & ~is_own
    )
    unplaced = np.flatnonzero(((owner < 0) & ~is_link & (first_copy == last_copy))[: len(rows)])
    owner[unplaced] = ownership.of_rows_by_index([rows[k] for k in unplaced])
    owner[is_tie] = SHARED
    terms.scenario_of_row = owner

    is_used = _mask(position, len(variables))
    is_first = ~is_recourse & is_used
    is_first[[k for k in np.flatnonzero(listed & ~is_used) if not variables[k].fixed]] = True
    is_first[contents.locate(ids_of([item.variable for item in contents.definitions]))] = False
    is_copy = original != np.arange(len(variables))
    rows_of = positions_by_group(owner[: len(rows)], size)
    variables_of = positions_by_group(np.where(is_used, ownership.of_variable, SHARED), size)
    problem = Problem(
        model=model,
        objective=contents.objective,
        sense=contents.sense,
        decisions=_pick(
            variables, (is_first & ~is_copy) | _mask(original[is_copy], len(variables))
        ),
        cost=cost,
        rows=_pick(rows, ((owner < 0) & ~is_tie & ~is_link)[: len(rows)]),
        templates=[
            Template(
                members=np.array([s]),
                variables=[variables[k] for k in variables_of[s].tolist()],
                rows=[rows[k] for k in rows_of[s].tolist()],
                outcome=parts[0][s],
                terms=[part[s] for part in parts[1:]],
            )
            for s in range(size)
        ],
        labels=labels,
        probabilities=probabilities / probabilities.sum(),
        sample_size=sample_size_of(probabilities, declaration.sample_size),
        expectations=expectations,
        nominal=_pick(rows, is_tie[: len(rows)]),
        copies=[(variables[k], variables[original[k]]) for k in np.flatnonzero(is_copy).tolist()],
        links=_pick(rows, is_link[: len(rows)]),
        written_out=True,
        definitions=contents.definitions,
        idle=contents.idle,
    )
    problem.terms_read = terms
    return with_bounds_of_copies(problem, _copies_by_scenario(variables, original, ownership))


def _read_terms(
    rows: list[Row], wholes: list[Expression], parts: list[list[Expression]]
) -> ScenarioTerms:
    """The constraints, and then each whole expression followed by its part in each scenario."""
    size, no_output = len(parts[0]), np.full(len(rows), SHARED)
    pairs = zip(wholes, parts, strict=True)
    read = read_rows(rows, (expr for whole, part in pairs for expr in (whole, *part)))
    stated = np.concatenate([no_output, np.tile(np.arange(-1, size), len(parts))])
    outputs = np.concatenate([no_output, np.repeat(np.arange(len(parts)), size + 1)])
    return ScenarioTerms(read, ids_of(read.variables), np.array(read.coefs, float), stated, outputs)


def _copies_by_scenario(
    variables: list[Variable], original: Ints, ownership: Ownership
) -> Iterable[dict[int, Variable]]:
    """For each decision that has copies, the copy of each scenario."""
    groups: dict[int, dict[int, Variable]] = defaultdict(dict)
    copies = np.flatnonzero(ownership.of_copy >= 0)
    for k, kept, s in np.array([copies, original[copies], ownership.of_copy[copies]]).T.tolist():
        groups[kept][s] = variables[k]
    return groups.values()


def _has_live_numbers(model: Model, variables: list[Any]) -> bool:
    return any(param.mutable for param in model.component_objects(Param)) or any(
        map(is_fixed, variables)
    )


def _mask(positions: Ints, count: int) -> Bools:
    mask = np.zeros(count, bool)
    mask[positions] = True
    return mask


def _pick(items: list[Any], mask: Bools) -> list[Any]:
    return [items[k] for k in np.flatnonzero(mask).tolist()]


def _check_finite(terms: ScenarioTerms, contents: Contents, labels: pd.Index) -> None:
    constants = np.array(terms.read.constants, float)
    # A constraint may have an infinite limit, which makes it hold always.
    faulty = np.isnan(constants) | (np.isinf(constants) & (terms.output_of_row >= 0))
    faulty[terms.read.row_of_term[~np.isfinite(terms.coefs)]] = True
    if not faulty.any():
        return
    in_scenario = faulty & (terms.scenario_of_row >= 0)
    row = int(faulty.argmax())
    if row < len(contents.rows):
        where = f"Constraint '{contents.rows[row].name}'"
    elif in_scenario.any():
        where = f"Scenario {labels.tolist()[terms.scenario_of_row[in_scenario.argmax()]]!r}"
    else:
        where = "The objective, or a declared expectation,"
    raise DataError(f"{where} holds a missing or infinite number. Correct the data behind it.")


def _refuse_tie(
    row: int,
    contents: Contents,
    ownership: Ownership,
    labels: pd.Index,
    is_equality: bool,
    holds_objective: bool,
) -> NoReturn:
    variables = ownership.variable[ownership.row == row]
    scenarios = ownership.of_variable[variables]
    stated = ownership.stated[row]
    if stated >= 0:
        stranger = contents.variables[variables[(scenarios >= 0) & (scenarios != stated)][0]]
        raise ModelError(
            f"The outcome or term of scenario {labels.tolist()[stated]!r} uses '{stranger.name}' "
            "from another scenario. If that is first-stage, list it in first_stage=[...]."
        )
    name = contents.rows[row].name
    expectation = f"dro.declare_expectation(model, model.{name}, term=...)"
    fix = f"If it limits an expectation, call {expectation}."
    has_shared = bool((scenarios < 0).any())
    holds_objective &= has_shared
    if holds_objective or (is_equality and has_shared):
        fix = (
            "If it sets a Var to a mean, write the sum in that Var's place, in the Objective and "
            "in other constraints, and call dro.declare_expectation on those that limit it."
        )
    if not holds_objective:
        fix += " To keep it as written, with no protection from the set, list it in nominal=[...]."
    raise ModelError(
        f"Constraint '{name}' ties {len(np.unique(scenarios[scenarios >= 0]))} scenarios together. "
        f"{fix} If its variables are first-stage, or copies of one, list them in first_stage=[...]."
    )
