"""Solves a changed problem under the sets of an earlier solve. The model keeps its values."""

from __future__ import annotations

from functools import partial

from pyomo_dro.control import Control
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.divergences import Divergence
from pyomo_dro.sets.perturbations import Perturbation
from pyomo_dro.solvers.call import SolverChoice
from pyomo_dro.solvers.choose import optimizer_for
from pyomo_dro.solvers.solution import Solution, solution_of


def resolve(
    problem: Problem,
    ball: Divergence | None,
    perturbation: Perturbation | None,
    solver: SolverChoice,
    control: Control,
) -> Solution:
    choose = partial(optimizer_for, solver=solver)
    if perturbation is None:
        optimum = choose(problem).minimise(ball, problem.probabilities, control)
        return solution_of(problem, optimum, ball)
    from pyomo_dro.solvers.perturbed.chance import solve_moved

    return solve_moved(problem, perturbation, ball, control, choose, load=False)
