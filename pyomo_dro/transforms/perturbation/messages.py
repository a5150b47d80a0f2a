"""Says, in the user's own names, why a counterpart is refused or is only a bound."""

from __future__ import annotations

from pyomo_dro.arrays import Ints
from pyomo_dro.errors import DROError, InfeasibleError, LimitError, UnsupportedError
from pyomo_dro.labels import first_few
from pyomo_dro.sets.perturbation_base import Perturbation
from pyomo_dro.sets.perturbation_sites import Sites
from pyomo_dro.sets.perturbations import Box
from pyomo_dro.transforms.perturbation.recourse import Approximation
from pyomo_dro.transforms.perturbation.writing import UNBOUNDED_LOSS, NoBound

WHY_INFINITE = (
    "Wasserstein can send a tiny mass any distance, and this divergence can then give it weight, "
    "so the loss needs an upper limit. Bound the data with support=, or use dro.CVaR with a tail "
    "above 0, or a set such as dro.Box."
)


def explained(approximation: Approximation, sites: Sites) -> str:
    reason, row, moves = approximation
    return f"{reason} in {_quoted(row)}, under moves of {_named(moves, sites)}" if moves else reason


def other_set(perturbation: Perturbation) -> str:
    """The advice for a set that has no safe counterpart."""
    return "a smaller set" if isinstance(perturbation, Box) else "dro.Box or a smaller set"


def refusal(failure: NoBound, perturbation: Perturbation, sites: Sites, members: Ints) -> DROError:
    row = _quoted(failure.row or "the objective")
    under = f" under moves of {_named(failure.moves, sites)}" if failure.moves else ""
    if failure.reason == UNBOUNDED_LOSS and not failure.why_inexact:
        return UnsupportedError(f"The worst case is infinite{under}. {WHY_INFINITE}")
    if failure.sample is None or failure.why_inexact:
        reason = failure.why_inexact or failure.reason
        return UnsupportedError(
            f"There is no safe counterpart of {row}{under}: {reason}. "
            f"Use {other_set(perturbation)}, add continuous slack to the row, or keep that data "
            "still with params=[...]."
        )
    return InfeasibleError(
        f"In sample {sites.labels[members[failure.sample]]}, {row} cannot hold{under}, "
        "whatever the decision. Limit the moves with the Param's domain (such as "
        "within=NonNegativeReals) or support=, or use a smaller set."
    )


def too_many_vertices(
    moves: frozenset[int], sites: Sites, most: int, can_search: bool
) -> LimitError:
    return LimitError(
        f"The moves of {_named(moves, sites)} act on one recourse together, and have more "
        f"vertices than a counterpart lists: {most} for this many samples, or fewer if the "
        "recourse is large. "
        + ("Call dro.solve, which generates them on demand, or move" if can_search else "Move")
        + " fewer Params with params=[...]."
    )


def _named(moves: frozenset[int], sites: Sites) -> str:
    return first_few([f"'{sites.names[k]}'" for k in sorted(moves)], 3)


def _quoted(row: str) -> str:
    return row if row.startswith("the ") else f"'{row}'"
