"""Runs any Pyomo solver on a model, and reports how it ended in one vocabulary."""

from __future__ import annotations

import math
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import pyomo.environ as pyo
from pyomo.common.tempfiles import TempfileManager
from pyomo.contrib.appsi import base as appsi
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.opt import SolverStatus, TerminationCondition

from pyomo_dro.engine.optimizer import Effort
from pyomo_dro.errors import DROError, OptionError, SolverError
from pyomo_dro.scenarios.problem import Model

Ending: TypeAlias = Literal[
    "solved", "infeasible", "unbounded", "infeasible or unbounded", "time_limit", "failed"
]

_ENDINGS: dict[Any, Ending] = {
    TerminationCondition.optimal: "solved",
    TerminationCondition.locallyOptimal: "solved",
    TerminationCondition.globallyOptimal: "solved",
    TerminationCondition.infeasible: "infeasible",
    TerminationCondition.unbounded: "unbounded",
    TerminationCondition.infeasibleOrUnbounded: "infeasible or unbounded",
    TerminationCondition.maxTimeLimit: "time_limit",
}
# Each solver's name for the relative gap at which it stops branching.
_GAP_OPTIONS = {
    "highs": "mip_rel_gap",
    "gurobi": "MIPGap",
    "cbc": "ratioGap",
    "glpk": "mipgap",
    "scip": "limits/gap",
    "baron": "EpsR",
}
_GLOBAL = ("baron", "couenne", "gurobi", "maingo", "scip")  # their bounds hold without convexity
_FAMILIES = ("ipopt", *_GAP_OPTIONS, *_GLOBAL)
# The settings that a call through the legacy interface overwrites for good.
_OVERWRITTEN = ("load_solutions", "raise_exception_on_nonoptimal_result", "time_limit", "tee")

# Pyomo's interfaces redirect the whole process's output while a solver runs.
_ONE_AT_A_TIME = threading.RLock()


class Answer(NamedTuple):
    ending: Ending
    loaded: bool = False  # the model's variables hold the solver's point
    bound: float | None = None  # on the objective from below, as the solver reports it
    message: str = ""


class NoAnswerError(SolverError):
    """The solver ran, and did not converge."""


class Driver:
    def __init__(self, solver: Any) -> None:
        """`solver` is a name for `SolverFactory`, or an object of any of Pyomo's interfaces."""
        if isinstance(solver, str):
            self.name = solver
            known = solver.partition(":")[0] in pyo.SolverFactory or shutil.which(solver)
            self.solver: Any = pyo.SolverFactory(solver) if known else None
        elif callable(getattr(solver, "solve", None)) and not isinstance(solver, type):
            name = getattr(solver, "name", None)
            self.name = name if isinstance(name, str) else type(solver).__name__
            self.solver = _with_legacy_interface(solver)
        else:
            raise OptionError(
                f"solver must be a Pyomo solver's name or object, such as 'highs', not {solver!r}."
            )
        if self.name == "dro":
            raise OptionError("solver='dro' is dro.solve itself. Leave solver= out.")
        self.family = next((family for family in _FAMILIES if family in self.name.lower()), "")

    @property
    def available(self) -> bool:
        with _ONE_AT_A_TIME:
            return self.solver is not None and bool(self.solver.available(exception_flag=False))

    @property
    def is_global(self) -> bool:
        return self.family in _GLOBAL

    def no_answer(self, reason: str) -> NoAnswerError:
        return NoAnswerError(
            f"Solver '{self.name}' stopped without an answer ({reason}). Give the variables bounds "
            "and starting values at which every function is defined and smooth, or choose another "
            "solver with solver=."
        )

    def run(self, model: Model, effort: Effort, slack: float) -> Answer:
        """Minimise the model's objective. `slack` is the complementarity that each row may have."""
        answer = Answer("time_limit")
        for options in self._attempts(effort.tol, slack):
            with _ONE_AT_A_TIME:
                if effort.seconds_left == 0:
                    return Answer("time_limit")
                answer = self._attempt(model, options, effort.seconds_left)
            if answer.ending in ("solved", "time_limit"):
                break
        if answer.ending == "failed" and effort.seconds_left == 0:
            return answer._replace(ending="time_limit")
        return answer

    def _attempts(self, tol: float, slack: float) -> list[dict[str, Any]]:
        if self.family == "ipopt":
            exact = {"tol": 1e-9, "compl_inf_tol": max(slack, 1e-12), "dual_inf_tol": 1e-5}
            return [
                exact | {"bound_relax_factor": 1e-11, "acceptable_iter": 0, "max_iter": 500},
                exact | {"tol": 1e-8, "mu_strategy": "adaptive", "acceptable_tol": 1e-7},
            ]
        options = {_GAP_OPTIONS[self.family]: tol / 4} if self.family in _GAP_OPTIONS else {}
        if self.family == "highs":
            # With no regularisation, quadratic programs are exact, but a few cannot be solved.
            return [options | {"qp_regularization_value": size} for size in (0.0, 1e-9)]
        return [options]

    def _attempt(self, model: Model, options: dict[str, Any], seconds: float) -> Answer:
        solver = self.solver
        options = options | dict(getattr(solver, "options", {}))  # the user's own come first
        limit = {}
        if math.isfinite(seconds):
            limit["timelimit"] = (
                max(seconds, 1e-3) if hasattr(solver, "config") else math.ceil(seconds)
            )
            if self.family == "ipopt":
                options["max_cpu_time"] = max(seconds, 1e-3)
        try:
            with _tidy(solver):
                if hasattr(solver, "set_instance"):  # afresh: HiGHS times an instance's whole life
                    solver.set_instance(model)
                results = solver.solve(model, load_solutions=False, options=options, **limit)
                return _loaded(model, results, solver)
        except subprocess.TimeoutExpired:
            return Answer("time_limit")
        except DROError:
            raise
        except Exception as error:
            raise SolverError(
                f"Solver '{self.name}' failed ({type(error).__name__}: {error}). Check that it "
                "runs and takes this kind of model, or choose another with solver=."
            ) from error


def _loaded(model: Model, results: Any, solver: Any) -> Answer:
    condition = results.solver.termination_condition
    ending = _ENDINGS.get(condition, "failed")
    message = str(results.solver.message if isinstance(results.solver.message, str) else condition)
    loaded = ending in ("solved", "time_limit", "failed") and len(results.solution) > 0
    if loaded:
        results.solver.status = SolverStatus.ok  # the caller judges the point; Pyomo would warn
        default = getattr(solver, "default_variable_value", lambda: None)()
        model.solutions.load_from(results, default_variable_value=default)
    elif ending == "solved":
        ending, message = "failed", "it returned no solution"
    bound = results.problem.lower_bound
    known = isinstance(bound, int | float) and abs(bound) < 1e20
    return Answer(ending, loaded, float(bound) if known else None, message)


@contextmanager
def _tidy(solver: Any) -> Iterator[None]:
    """Leave no files, and the solver's settings as they were, however the solve ends."""
    wrapped = isinstance(solver, LegacySolverWrapper)
    settings = {name: solver.config[name] for name in _OVERWRITTEN} if wrapped else {}
    options = dict(solver.options) if wrapped else {}
    interface = isinstance(solver, appsi.LegacySolverInterface)
    kept = {"config": solver.config, "options": solver.options} if interface else {}
    mine = TempfileManager.push()
    try:
        yield
    finally:
        while TempfileManager.pop() is not mine:  # a solver that fails leaves its own on top
            pass
        if solution_file := vars(solver).get("_soln_file"):  # Pyomo keeps one that it cannot read
            Path(solution_file).unlink(missing_ok=True)
        if wrapped:
            for name in set(solver.options) - set(options):
                del solver.options[name]
            for name, value in settings.items():
                solver.config[name] = value
        for name, value in kept.items():
            setattr(solver, name, value)


def _with_legacy_interface(solver: Any) -> Any:
    """A twin with the same settings, for a solver of Pyomo's two newer interfaces."""
    kind = type(solver)
    if isinstance(solver, SolverBase) and not isinstance(solver, LegacySolverWrapper):
        twin = type(kind.__name__, (LegacySolverWrapper, kind), {})()
        twin.config.set_value(solver.config.value())
        return twin
    if isinstance(solver, appsi.Solver) and not isinstance(solver, appsi.LegacySolverInterface):
        twin = type(kind.__name__, (appsi.LegacySolverInterface, kind), {})()
        vars(twin).update(vars(solver))
        return twin
    return solver
