"""Says what makes a program infeasible."""

from __future__ import annotations

import numpy as np

from pyomo_dro.arrays import Bools, Ints
from pyomo_dro.engine.extensive import ExtensiveForm
from pyomo_dro.engine.program import Program

_SECONDS = 5.0  # for each test; one that runs out counts as feasible


def why_infeasible(program: Program, among: Bools, suspects: Ints | None) -> str:
    suspects = np.flatnonzero(among) if suspects is None else suspects.astype(int)

    def are_feasible(scenarios: Ints) -> bool:
        kept = np.zeros(program.size, bool)
        kept[scenarios] = True
        return ExtensiveForm(program.subset(kept)).is_feasible(_SECONDS)

    if not are_feasible(suspects[:0]):
        return (
            "The first-stage constraints and bounds contradict each other, whatever the scenario. "
            "Relax them."
        )
    feasible, infeasible = 0, 1
    while are_feasible(suspects[:infeasible]):
        if infeasible >= len(suspects):
            return _across_scenarios(program)
        feasible, infeasible = infeasible, min(2 * infeasible, len(suspects))
    while infeasible - feasible > 1:
        middle = (feasible + infeasible) // 2
        feasible, infeasible = (
            (middle, infeasible) if are_feasible(suspects[:middle]) else (feasible, middle)
        )
    name = program.label(suspects[feasible])
    fix = "Correct its data, or give the recourse a penalised slack."
    if not are_feasible(suspects[feasible:infeasible]):
        return f"Scenario {name} is infeasible for every decision. {fix}"
    return f"No decision that suits the other scenarios is feasible in scenario {name}. {fix}"


def _across_scenarios(program: Program) -> str:
    names = ", ".join(f"'{name}'" for name in program.expectation_names)
    if names:
        return (
            f"Every scenario is feasible, but no decision meets the expectation {names} as well. "
            "Loosen it, or use a smaller divergence."
        )
    if len(program.ties.limits.lower):
        return "Every scenario is feasible, but not with the constraints in nominal=. Relax them."
    return "No decision is feasible and keeps every function within its domain. Relax the model."
