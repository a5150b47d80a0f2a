"""Runs any Pyomo solver on a model, and reports how it ended in one vocabulary."""

from __future__ import annotations

import math
import re
import shutil
import subprocess
import textwrap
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

from pyomo_dro.backends.conventions import Options, conventions_of
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import DROError, OptionError, SolverError
from pyomo_dro.expressions.private import solution_file, solver_log
from pyomo_dro.expressions.walker import evaluate
from pyomo_dro.scenarios.problem import Model

# "unbounded" includes "infeasible or unbounded". Some solvers report that as "infeasible".
Ending: TypeAlias = Literal["solved", "infeasible", "unbounded", "time_limit", "failed"]

_ENDINGS: dict[Any, Ending] = {
    TerminationCondition.optimal: "solved",
    TerminationCondition.locallyOptimal: "solved",
    TerminationCondition.globallyOptimal: "solved",
    TerminationCondition.infeasible: "infeasible",
    TerminationCondition.unbounded: "unbounded",
    TerminationCondition.infeasibleOrUnbounded: "unbounded",
    TerminationCondition.maxTimeLimit: "time_limit",
}
LONGEST_QUOTE = 200  # characters of a solver's error, which may print a whole expression
# The settings that a call through the legacy interface overwrites for good.
_OVERWRITTEN = ("load_solutions", "raise_exception_on_nonoptimal_result", "time_limit", "tee")

# Pyomo's interfaces redirect the whole process's output while a solver runs.
_ONE_AT_A_TIME = threading.RLock()


class Answer(NamedTuple):
    ending: Ending
    loaded: bool = False  # the model's variables hold the solver's point
    bound: float = -math.inf  # on the objective from below; a local one without convexity
    message: str = ""
    value: float = math.inf  # of the objective at that point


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
        self.conventions = conventions_of(self.name)
        self.family = self.conventions.family

    @property
    def available(self) -> bool:
        with _ONE_AT_A_TIME:
            return self.solver is not None and bool(self.solver.available(exception_flag=False))

    @property
    def is_interior(self) -> bool:
        return bool(self.conventions.complementarity)

    def no_answer(self, reason: str) -> NoAnswerError:
        return NoAnswerError(
            f"Solver '{self.name}' stopped without an answer ({reason}). Give the variables bounds "
            "and starting values at which every function is defined and smooth, or choose another "
            "solver with solver=."
        )

    def run(
        self,
        model: Model,
        control: Control,
        slack: float,
        *,
        integers: bool,
        convex: bool,
        exact_integers: bool,
        exact_bounds: bool,
    ) -> Answer:
        """Minimise the model's objective. `slack` is the complementarity that each row may have."""
        known = self.conventions
        common = dict.fromkeys(known.gap[:1], control.tol / 4)
        if known.stops_at_gap:  # at an optimum of zero, a relative gap never closes
            common[known.absolute_gap[0]] = control.tol / 10
        if self.is_interior:
            common[known.complementarity] = max(slack, 1e-12)
        if integers and exact_integers:
            common |= known.exact_integers
        attempts = list(known.attempts)
        if exact_bounds and known.exact_bounds:
            attempts.insert(0, {**attempts[0], **known.exact_bounds})
        for number, attempt in enumerate(attempts):
            if number:
                logger.info("%s found no optimum, and is run again with %s", self.name, attempt)
            options = self._under_the_users({**common, **attempt})
            with _ONE_AT_A_TIME:
                if control.seconds_left == 0:
                    return Answer("time_limit")
                answer = self.attempt(model, options, control)
            if answer.ending in ("solved", "time_limit"):
                break
        if answer.ending == "failed" and control.seconds_left == 0:
            answer = answer._replace(ending="time_limit")
        return answer._replace(bound=self._bound(answer, options, integers, convex))

    def _under_the_users(self, options: Options) -> dict[str, Any]:
        own = dict(getattr(self.solver, "options", {}))
        taken = {name.lower() for name in own}
        if taken & {name.lower() for name in self.conventions.gap}:
            taken.add(self.conventions.gap[0].lower())
        return {name: value for name, value in options.items() if name.lower() not in taken} | own

    def _bound(self, answer: Answer, options: Options, integers: bool, convex: bool) -> float:
        known, is_solved = self.conventions, answer.ending == "solved"
        if not (integers or known.stops_at_gap or (known.is_global and not convex)):
            return answer.value if is_solved else -math.inf
        is_reported = known.reports_bound in ("always", "with integers" if integers else "")
        if is_reported and answer.bound > -math.inf:
            return answer.bound if is_solved or answer.ending == "time_limit" else -math.inf
        if not (is_solved and known.gap):
            return -math.inf
        # All that is known is that the solver met the gaps that it was given.
        given = {name.lower(): value for name, value in options.items()}
        relative, absolute = (
            max((float(given.get(name.lower(), 0)) for name in names), default=0.0)
            for names in (known.gap, known.absolute_gap)
        )
        return answer.value - max(relative * abs(answer.value), absolute)

    def attempt(self, model: Model, options: dict[str, Any], control: Control) -> Answer:
        solver, seconds, limit = self.solver, control.seconds_left, {}
        if math.isfinite(seconds):
            seconds = max(seconds, 1e-3)
            limit["timelimit"] = seconds if hasattr(solver, "config") else math.ceil(seconds)
            if name := self.conventions.seconds:
                ours = seconds if self.is_interior else limit["timelimit"]
                options = options | {name: min(ours, float(options.get(name, math.inf)))}
        try:
            with _tidy(solver):
                if hasattr(solver, "set_instance"):  # afresh: HiGHS times an instance's whole life
                    solver.set_instance(model)
                results = solver.solve(model, load_solutions=False, options=options, **limit)
                if _caught_ctrl_c(solver, results):
                    control.interrupted.set()
                return _loaded(model, results, solver)
        except subprocess.TimeoutExpired:
            return Answer("time_limit")
        except DROError:
            raise
        except Exception as error:
            if undefined := re.search(r"can't evaluate .*", solver_log(solver)):
                return Answer("failed", message=undefined[0])  # Ipopt exits; another start may do
            quote = textwrap.shorten(str(error), LONGEST_QUOTE)
            raise SolverError(
                f"Solver '{self.name}' failed ({type(error).__name__}: {quote}). Check that it "
                "runs and takes this kind of model, or choose another with solver=."
            ) from error


def _loaded(model: Model, results: Any, solver: Any) -> Answer:
    condition = results.solver.termination_condition
    ending = _ENDINGS.get(condition, "failed")
    message = str(results.solver.message if isinstance(results.solver.message, str) else condition)
    if "gap limit" in message or _is_glpk_at_its_gap(condition, solver):
        ending = "solved"
    loaded = ending in ("solved", "time_limit", "failed") and len(results.solution) > 0
    if loaded:
        results.solver.status = SolverStatus.ok  # the caller judges the point; Pyomo would warn
        default = getattr(solver, "default_variable_value", lambda: None)()
        model.solutions.load_from(results, default_variable_value=default)
    elif ending == "solved":
        ending, message = "failed", "it returned no solution"
    # SCIP's bound reaches `problem` only when its gap is zero.
    bound = getattr(results.solver, "dual_bound", results.problem.lower_bound)
    known = isinstance(bound, int | float) and abs(bound) < 1e20
    objective = next(model.component_data_objects(pyo.Objective, active=True))
    value = float(evaluate(objective.expr, {}).real) if loaded else math.inf
    return Answer(ending, loaded, float(bound) if known else -math.inf, message, value)


def _caught_ctrl_c(solver: Any, results: Any) -> bool:
    """SCIP and Gurobi take the signal for themselves when they run inside Python."""
    is_interrupted = results.solver.termination_condition == TerminationCondition.resourceInterrupt
    return is_interrupted and isinstance(solver, LegacySolverWrapper)


def _is_glpk_at_its_gap(condition: Any, solver: Any) -> bool:
    """Pyomo calls that "feasible", as it does GLPK's time limit."""
    log = solver_log(solver)
    return condition == TerminationCondition.feasible and "MIP GAP TOLERANCE REACHED" in log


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
        if path := solution_file(solver):  # Pyomo keeps one that it cannot read
            Path(path).unlink(missing_ok=True)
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
