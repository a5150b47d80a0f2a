"""What a report says about a solution, in the order that the person who decides needs it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pyomo.core.base import Expression

from pyomo_dro.arrays import Floats
from pyomo_dro.control import Control
from pyomo_dro.display import Fact, label_text, margin_of, percent, percentages, rounded, span
from pyomo_dro.errors import DROError, TimeLimitError
from pyomo_dro.inference.evaluation import Performance
from pyomo_dro.inference.scoring.comparison import Comparison
from pyomo_dro.inference.scoring.reliability import reliability_notes
from pyomo_dro.reports.baseline import ROBUST, against_sample_average
from pyomo_dro.sets.mean_bounds import spread
from pyomo_dro.solvers.chance.reliability import fitted_notes
from pyomo_dro.solvers.multistage.solution import MultistageSolution
from pyomo_dro.solvers.solution import Solution, better_side, solved_model

SCENARIOS = 5  # in the table of those that matter
MOST_ENTRIES = 200  # of one Expression; a page has no room for more
UNTESTED = (
    "This decision has no held-out score here, so nothing shows whether it beats the sample "
    "average."
)


def verdict(
    solution: Solution, score: Performance | None, control: Control
) -> tuple[str, Comparison | None]:
    """One sentence on whether the decision beat the sample average on the held-out samples."""
    if solution.weighting is not None:
        return "This decision is for given features. Only a backtest shows whether they pay.", None
    if solution.divergence is None and solution.perturbation is None:
        return "This is the sample average's own decision, with no set to guard against.", None
    if score is None:
        return UNTESTED, None
    try:
        found = against_sample_average(solution, score, control)
    except TimeLimitError:
        return "The time ran out before the comparison with the sample average.", None
    except KeyboardInterrupt:
        control.interrupted.set()
        return "The comparison with the sample average was interrupted.", None
    except DROError as error:
        return f"There is no comparison with the sample average. {error}", None
    count = len(score.outcomes)
    subject = f"On {count:,} held-out sample{'s' * (count > 1)}, {ROBUST}"
    return found.verdict(ROBUST, subject), found


def outlook(solution: Solution, score: Performance | None) -> list[Fact]:
    """What to expect: from the held-out samples if there are any, since they do not flatter."""
    if score is None:
        return [
            solution.outlook(),
            "The same data chose the decision, so it flatters these figures.",
        ]
    error = margin_of(score.lower, score.upper, score.mean)
    what = "blend of mean and CVaR" if score.risk else "average"
    rows = {
        f"{what} on held-out samples": rounded(score.mean, error),
        f"{100 * score.confidence:g}% interval for that": span(score.lower, score.upper, error),
        f"mean of the worst {100 * score.tail:g}%": rounded(score.cvar, error),
    }
    if score.infeasible:
        rows = {
            "held-out samples with no recourse": percent(score.infeasible),
            f"{what} of the others": rounded(
                score.feasible_mean, score.std / len(score.outcomes) ** 0.5
            ),
        }
    return [(f"What to expect ({better_side(solution.sense)} is better)", rows)]


def breakdown(solution: Solution, score: Performance | None, control: Control) -> list[Fact]:
    """The average of each named Expression, with the best recourse."""
    try:
        names = _expression_names(solution)
        if not names:
            return []
        if control.interrupted.is_set():
            control.stop()
        tables = {"in sample": (_entries(solution, names), solution.probabilities)}
        if score is not None:
            tables["held out"] = (_entries(score, names), score.probabilities)
    except KeyboardInterrupt:
        control.interrupted.set()
        return ["This part was interrupted."]
    except DROError as error:
        return [f"There are no figures by Expression. {error}"] if solution.solved else []
    columns = {
        heading: {name: text for name, x in table.items() if (text := _average(x, q.to_numpy()))}
        for heading, (table, q) in tables.items()
    }
    shown = pd.DataFrame(columns).fillna("n/a")
    return [("", shown)] if len(shown) else []


def _expression_names(solution: Solution) -> list[str]:
    """Those without an index first, since they are the totals."""
    if not isinstance(solution, MultistageSolution):
        sizes = solved_model(solution.solved).expression_sizes()
    elif (horizon := solution.policy.horizon).leaf_labels is None and horizon.model is not None:
        sizes = {one.name: len(one) for one in horizon.model.component_objects(Expression)}
    else:
        sizes = {}
    names = [name for name, size in sizes.items() if 0 < size <= MOST_ENTRIES]
    return sorted(names, key=lambda name: sizes[name] > 1)


def _entries(result: Solution | Performance, names: Sequence[str]) -> dict[str, pd.Series]:
    entries = {}
    for name in names:
        table, shown = result.by_scenario(name), name.removeprefix("scenario.")
        if isinstance(table, pd.Series):
            entries[shown] = table
        else:
            entries |= {f"{shown}[{label_text(index)}]": own for index, own in table.items()}
    return entries


def _average(values: pd.Series, q: Floats) -> str:
    """Over the scenarios that have a recourse; empty if none has."""
    known = np.isfinite(values.to_numpy()) & (q > 0)
    if not known.any():
        return ""
    x, q = values.to_numpy()[known], q[known] / q[known].sum()
    mean = float(q @ x)
    # A first-stage cost has no sampling error, and three or four digits match the sums beside it.
    return rounded(mean, max(spread(x, q) * float(q @ q) ** 0.5, 0.01 * abs(mean)))


def caveats(solution: Solution) -> list[str]:
    """All but the one on reliability, which belongs with its table."""
    table = solution.chance_constraints
    elsewhere = [] if table is None else fitted_notes(table, ())
    return [note for note in solution.caveats() if note not in elsewhere]


def reliability(solution: Solution, score: Performance | None) -> list[Fact]:
    """Of each chance constraint: on the held-out samples, if there are any."""
    if (fitted := solution.chance_constraints) is None:
        return []
    if score is None or (held := score.chance_constraints) is None:
        return [("", percentages(fitted)), *fitted_notes(fitted, ())]
    texts = held.map(percent)
    columns = {
        "required": texts["required"],
        "held out": texts["reliability"],
        f"{100 * score.confidence:g}% interval": texts["lower"] + " to " + texts["upper"],
    }
    return [("", pd.DataFrame(columns)), *reliability_notes(held)]


def scenarios_that_matter(solution: Solution) -> list[Fact]:
    """Those to which the worst case adds the most probability, or else the worst ones."""
    table, heading = solution.drivers(), "The worst case adds the most probability to these"
    names = {"probability": "probability", "weight": "in the worst case"}
    if table.empty:
        table = solution.to_frame().query("probability > 0")
        table = table.sort_values("outcome", ascending=solution.sense != "minimise", kind="stable")
        heading, names = "These turn out worst", {"probability": "probability"}
    table = table.iloc[:SCENARIOS]
    shown = table[list(names)].map(percent).rename(columns=names)
    shown.insert(0, "outcome", [rounded(x, solution.sampling_error()) for x in table["outcome"]])
    moved = "" if solution.perturbation is None else ", once their data is moved to its worst"
    return [
        f"{heading}{moved}.",
        ("", shown.rename_axis("scenario") if shown.index.nlevels == 1 else shown),
    ]
