"""Cuts the rows of a whole horizon into steps, and finds the state that links them.

A step is one moment of choice. Its state is what it, or a step before it, has fixed and a later
step still uses. What only passes through gets a copy there, so each step sees one step back.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Bools, Floats, Ints, connected, positions_by_group
from pyomo_dro.expressions.walker import evaluate, leaves_in
from pyomo_dro.matrices import Bounds, Entries
from pyomo_dro.scenarios.problem import Expression, Variable

CONSTANT = -1  # the column of a term with no variable
OBJECTIVE = -1  # the row of the objective's terms
_FEWEST_SUMMED = 3  # earlier steps in one row, from which their sum may be a smaller state


@dataclass
class WholeHorizon:
    """The columns are the variables, then the uncertain numbers, then any sums over the past.

    An entry's source k > 0 stands for `factors[k - 1]`, an expression in its own step's data.
    """

    names: list[str]
    step_of: Ints  # of each column
    bounds: Bounds
    integer: Bools
    stand_ins: dict[int, Variable]  # by column: what stands for an uncertain number in `factors`
    entries: Entries
    entry_steps: Ints
    factors: list[Expression]
    limits: Bounds
    row_steps: Ints
    row_names: list[str]
    parents: list[int]  # of each step
    sums: dict[int, dict[int, float]] = field(default_factory=dict)  # in the other columns


class Step(NamedTuple):
    """Its columns are the incoming state, the constant and its own. Its last row is the loss."""

    incoming: list[int]  # these three hold columns of the whole horizon
    own: list[int]  # the state that is passed on comes first
    data: list[int]
    outgoing: int
    entries: Entries
    limits: Bounds
    bounds: Bounds
    integer: Bools
    stand_ins: list[Variable]
    factors: list[Expression]

    def values(self, data: Floats) -> Floats:
        """What the entries' sources stand for, given outcomes x `data`."""
        columns = dict(zip(map(id, self.stand_ins), data.T, strict=True))
        factors = (np.broadcast_to(evaluate(f, columns), len(data)) for f in self.factors)
        return np.vstack([np.ones(len(data)), data.T, *factors])

    def data_in_factors(self) -> list[int]:
        """The positions of the data that is more than a right-hand side."""
        used = set(map(id, leaves_in(self.factors)))
        return [k for k, stand_in in enumerate(self.stand_ins) if id(stand_in) in used]


def summarise_past(whole: WholeHorizon) -> None:
    """Where later rows use the past only through a few sums, make those sums the state.

    A limit on the orders so far then needs one number, and so does stock less backlog. The steps
    must form a chain.
    """
    (row, col, source, weight), steps = whole.entries, whole.entry_steps
    home = np.where(col == CONSTANT, steps, whole.step_of[col])
    is_past = (home < steps) & (source == 0) & (row != OBJECTIVE)
    spans = np.unique(np.array([row[is_past], home[is_past]]), axis=1)[0]
    is_long = np.bincount(spans, minlength=len(whole.row_steps) + 1) >= _FEWEST_SUMMED
    is_recent = is_past & (home == steps - 1)
    is_several = np.bincount(row[is_recent], minlength=len(is_long)) > 1
    if not (summed := (is_past & is_long[row]) | (is_recent & is_several[row])).any():
        return
    last_use = np.full(len(whole.names), -1)  # by an entry that stays as it is
    others = ~summed & (col != CONSTANT)
    np.maximum.at(last_use, col[others], steps[others])
    step_of, row_steps, first_new = whole.step_of.tolist(), whole.row_steps.tolist(), len(last_use)
    past: dict[int, dict[int, float]] = defaultdict(dict)
    terms: list[tuple[int, int, float]] = []
    arrivals = positions_by_group(np.where(summed, home, len(whole.parents)), len(whole.parents))
    for step, arrived in enumerate(arrivals):
        for due in [r for r in past if row_steps[r] == step]:
            terms += [(due, c, w) for c, w in past.pop(due).items()]
        for k in arrived.tolist():
            past[int(row[k])][int(col[k])] = weight[k]
        rows = list(past)
        for group in connected([past[r] for r in rows]):
            alike: dict[tuple[tuple[int, str], ...], list[int]] = defaultdict(list)
            for r in (rows[k] for k in group):
                unit = past[r][min(past[r])]
                alike[tuple((c, f"{w / unit:.11e}") for c, w in sorted(past[r].items()))].append(r)
            columns = {c for pattern in alike for c, _ in pattern}
            if len(alike) >= sum(c >= first_new or last_use[c] <= step for c in columns):
                continue
            for members in (members for pattern, members in alike.items() if len(pattern) > 1):
                new, parts = len(step_of), past[members[0]]
                parts = {c: w / parts[min(parts)] for c, w in sorted(parts.items())}
                terms += [(len(row_steps), c, w) for c, w in (parts | {new: -1.0}).items()]
                expanded = whole.sums[new] = defaultdict[int, float](float)
                for c, w in parts.items():
                    for leaf, share in whole.sums.get(c, {c: 1.0}).items():
                        expanded[leaf] += w * share
                whole.names.append(_name_of(expanded, whole.names, whole.row_names[members[0]]))
                whole.row_names.append(whole.names[-1])
                step_of.append(step)
                row_steps.append(step)
                for r in members:
                    past[r] = {new: past[r][min(parts)]}
    added, count = Entries.fixed(*zip(*terms, strict=True)), len(step_of) - first_new
    whole.step_of, whole.row_steps = np.array(step_of), np.array(row_steps)
    whole.entries = Entries.join(whole.entries.where(~summed), added)
    whole.entry_steps = np.append(steps[~summed], whole.row_steps[added.row])
    whole.limits = Bounds.join(whole.limits, Bounds(np.zeros(count), np.zeros(count)))
    whole.bounds = Bounds.join(whole.bounds, Bounds.free(count))
    whole.integer = np.append(whole.integer, np.zeros(count, bool))


def _name_of(terms: dict[int, float], names: list[str], row: str) -> str:
    if len(terms) > _FEWEST_SUMMED:
        return f"the sum so far in {row}"
    signed = (f"{w:+.12g} {names[c]}" for c, w in terms.items())
    return " ".join(f"{term[0]} {term[1:].removeprefix('1 ')}" for term in signed).removeprefix(
        "+ "
    )


def cut_into_steps(whole: WholeHorizon) -> list[Step]:
    count, home, used = len(whole.parents), whole.step_of.tolist(), whole.entries.col != CONSTANT
    states: list[set[int]] = [set() for _ in range(count)]
    uses = np.unique(np.array([whole.entries.col[used], whole.entry_steps[used]]), axis=1)
    for column, step in uses.T.tolist():
        while step != home[column] and column not in states[step := whole.parents[step]]:
            states[step].add(column)
    groups = (
        positions_by_group(steps, count)
        for steps in (whole.step_of, whole.row_steps, whole.entry_steps)
    )
    steps: list[Step] = []
    for k, (columns, rows, taken) in enumerate(zip(*groups, strict=True)):
        before = steps[whole.parents[k]] if k else None
        incoming = before.own[: before.outgoing] if before else []
        steps.append(_step(whole, incoming, sorted(states[k]), columns.tolist(), rows, taken))
    return steps


def _step(
    whole: WholeHorizon,
    incoming: list[int],
    state: list[int],
    columns: list[int],
    rows: Ints,
    taken: Ints,
) -> Step:
    data = [c for c in columns if c in whole.stand_ins]
    chosen = set(columns) - set(data)
    own, one = state + sorted(chosen - set(state)), len(incoming)
    # Each column of the whole horizon is a column here, times a source.
    place = {c: (one + 1 + k, 0) for k, c in enumerate(own)} | {CONSTANT: (one, 0)}
    place |= {c: (k, 0) for k, c in enumerate(incoming)}
    place |= {c: (one, 1 + k) for k, c in enumerate(data)}
    copies = np.array([k for k, c in enumerate(state) if c not in chosen], int)
    height, copy_rows = len(rows) + len(copies), len(rows) + np.arange(len(copies))

    row, col, factor, weight = whole.entries.where(taken)
    row = np.append(np.where(row == OBJECTIVE, height, np.searchsorted(rows, row)), copy_rows)
    wanted = [*col.tolist(), *(state[k] for k in copies)]
    col, source = np.array([place[c] for c in wanted], int).reshape(-1, 2).T
    factors = np.unique(factor[factor > 0])
    source[: len(factor)] += (factor > 0) * (1 + len(data) + np.searchsorted(factors, factor))
    entries = Entries.join(
        Entries(row, col, source, np.append(weight, np.ones(len(copies)))),
        Entries.fixed(copy_rows, one + 1 + copies, -1.0),
    )
    bounds, integer = whole.bounds.where(own), whole.integer[own]
    integer[copies] = False
    return Step(
        incoming=incoming,
        own=own,
        data=data,
        outgoing=len(state),
        entries=entries.merged(),
        limits=Bounds.join(whole.limits.where(rows), Bounds(*np.zeros((2, len(copies))))),
        bounds=bounds,
        integer=integer,
        stand_ins=[whole.stand_ins[c] for c in data],
        factors=[whole.factors[k - 1] for k in factors.tolist()],
    )
