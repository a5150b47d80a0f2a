"""Ipopt from wherever it is installed: an executable, or the library inside CasADi.

Both read the same NL file, with the same options.
"""

from __future__ import annotations

import io
import math
import os
import re
import shutil
import subprocess
import tempfile
import textwrap
import time
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pyomo.common import Executable
from pyomo.common.errors import InfeasibleConstraintException, PyomoException
from pyomo.core import (
    ConcreteModel,
    Constraint,
    Expr_if,
    Objective,
    SOSConstraint,
    Suffix,
    Var,
    inequality,
)
from pyomo.opt import ReaderFactory, TerminationCondition
from pyomo.repn.plugins.nl_writer import NLWriter

from pyomo_dro.arrays import Floats
from pyomo_dro.backends.results import attach_solution, new_results, unsolved
from pyomo_dro.control import Control, logger
from pyomo_dro.errors import ModelError, OptionError, SolverError, UnsupportedError
from pyomo_dro.expressions.private import given_bounds, set_given_bounds
from pyomo_dro.expressions.walker import degree_of, evaluate, free_variables
from pyomo_dro.expressions.writing import as_bound
from pyomo_dro.scenarios.declaration import record_of

NAME = "dro.ipopt"
MISSING = (
    "Ipopt was not found. Get it in one of three ways: put an 'ipopt' executable on the PATH "
    "(conda install -c conda-forge ipopt); run 'pip install idaes-pse' and then "
    "'idaes get-extensions'; or run 'pip install casadi' (the extra [ipopt]), which has one."
)

# Small errors in each of many scenarios add up, so the tolerances are tighter than Ipopt's.
_ACCURATE: dict[str, Any] = {
    "tol": 1e-9,
    "acceptable_tol": 1e-7,
    "bound_relax_factor": 1e-10,
    "honor_original_bounds": "yes",
}

# Ipopt's own scaling only ever shrinks an objective, and some of its tolerances ignore that
# scaling. These make the result the same in any units.
_UNIT_FREE = {
    "nlp_scaling_obj_target_gradient": 100.0,
    "nlp_scaling_min_value": 1e-20,
    "dual_inf_tol": 1e20,
    "compl_inf_tol": 1e20,
}

# Each is tried once, in turn, after one of its endings. Scenarios often repeat an equality, which
# makes the steps singular; and a constraint that is tight throughout the ball leaves no interior.
_BREAKDOWNS = (TerminationCondition.internalSolverError, TerminationCondition.error)
_NO_INTERIOR = (*_BREAKDOWNS, TerminationCondition.infeasible, TerminationCondition.maxIterations)
_REMEDIES: tuple[tuple[Any, dict[str, Any]], ...] = (
    (_BREAKDOWNS, {"dependency_detector": "mumps", "dependency_detection_with_rhs": "yes"}),
    (_BREAKDOWNS, {"mumps_scaling": 0, "mumps_permuting_scaling": 0, "mu_strategy": "adaptive"}),
    (_NO_INTERIOR, {"bound_relax_factor": 1e-8, "tol": 1e-8}),
)

_TIME_OPTIONS = ("max_wall_time", "max_cpu_time")  # restarts and remedies share these limits
_STEEP = 1e3  # a function this much larger at the start costs three of the tolerance's nine digits
_RESTARTS = 40  # each gains about nine of a float's 308 powers of ten

_CASADI_CONDITIONS = {
    "Solve_Succeeded": TerminationCondition.optimal,
    "Solved_To_Acceptable_Level": TerminationCondition.optimal,
    "Feasible_Point_Found": TerminationCondition.optimal,
    "Infeasible_Problem_Detected": TerminationCondition.infeasible,
    "Diverging_Iterates": TerminationCondition.unbounded,
    "Maximum_Iterations_Exceeded": TerminationCondition.maxIterations,
    "Maximum_CpuTime_Exceeded": TerminationCondition.maxTimeLimit,
    "Maximum_WallTime_Exceeded": TerminationCondition.maxTimeLimit,
}


class _IpoptOutput(NamedTuple):
    condition: Any
    message: str
    values: list[float]  # in the NL file's order
    duals: list[float]  # with Pyomo's signs


def find_executable() -> str | None:
    """The one that Pyomo finds, else the one that `idaes get-extensions` installs."""
    if found := Executable("ipopt").path():
        return str(found)
    if "IDAES_DATA" in os.environ:
        home = os.environ["IDAES_DATA"]
    elif os.name == "nt":
        home = os.path.expandvars(r"%LOCALAPPDATA%\idaes")
    else:
        home = os.path.expanduser("~/.idaes")
    return shutil.which("ipopt", path=os.path.join(home, "bin"))


def available(executable: str | None = None) -> bool:
    if executable:
        return shutil.which(executable) is not None
    return find_executable() is not None or find_spec("casadi") is not None


def version_text(executable: str | None = None) -> str:
    """Text that names the version of the Ipopt that `solve` would run; empty if there is none."""
    try:
        if executable := executable or find_executable():
            command = [executable, "--version"]
            return subprocess.run(command, capture_output=True, text=True, check=False).stdout
        if (spec := find_spec("casadi")) and spec.origin:
            header = Path(spec.origin).with_name("include") / "coin-or" / "IpoptConfig.h"
            return header.read_text(encoding="utf-8").partition("define IPOPT_VERSION ")[2]
    except OSError:
        pass
    return ""


def solve(
    model: Any,
    options: Mapping[str, Any],
    *,
    executable: str | None = None,
    tee: bool = False,
    load_solutions: bool = True,
) -> Any:
    """Solve a continuous model. Values are loaded only if Ipopt converged."""
    if not (executable or available()):
        raise SolverError(MISSING)
    executable = executable or find_executable()
    started = time.monotonic()
    control = Control.within(min(float(options.get(name, math.inf)) for name in _TIME_OPTIONS))
    try:
        answer, written = _settled(model, options, executable, tee, control)
    except InfeasibleConstraintException as error:
        return unsolved(NAME, TerminationCondition.infeasible, str(error), load_solutions)
    if answer.condition != TerminationCondition.optimal:
        return unsolved(NAME, answer.condition, answer.message, load_solutions)
    results = new_results(NAME, answer.condition, answer.message)
    results.solver.time = time.monotonic() - started
    results.problem.number_of_variables = len(written.variables)
    results.problem.number_of_constraints = len(written.constraints)
    values = zip(written.variables, answer.values, strict=True)
    attach_solution(results, values, zip(written.constraints, answer.duals, strict=True))
    if load_solutions:
        model.model().solutions.load_from(results)
        results.solution.clear()
    return results


def _settled(
    model: Any, options: Mapping[str, Any], executable: str | None, tee: bool, control: Control
) -> tuple[_IpoptOutput, Any]:
    """Ipopt scales each function by its gradient at the start, so it stops early after a steep
    one. It then starts again from its answer."""
    answer, written = _run(model, options, executable, tee, control)
    if "dual_inf_tol" in options:  # the caller has a tolerance that no scaling affects
        return answer, written
    variables = written.variables
    starts = [variable.value for variable in variables]
    parts = [each.expr for each in written.objectives if not _is_linear(each.expr)]
    curved = bisect_left(written.constraints, True, key=lambda row: _is_linear(row.body))
    parts += [row.body for row in written.constraints[:curved]]  # an NL file has those first
    # The NL file leaves out a variable whose coefficients are all zero.
    unused = {id(v): v.value or 0.0 for v in free_variables(parts)}

    def sizes_at(values: list[float]) -> Floats:
        point: Any = unused | {id(v): x or 0.0 for v, x in zip(variables, values, strict=True)}
        return np.nan_to_num([abs(evaluate(part, point)) for part in parts], nan=np.inf)

    try:
        before = sizes_at(starts)
        for _ in range(_RESTARTS):
            if answer.condition != TerminationCondition.optimal or not (before > _STEEP).any():
                return answer, written
            after = sizes_at(answer.values)
            if not (before > _STEEP * np.maximum(after, 1.0)).any():
                return answer, written
            logger.info("Ipopt started where the model is steep, so it restarts from its answer")
            for variable, value in zip(variables, answer.values, strict=True):
                variable.set_value(value, skip_validation=True)
            before, (answer, written) = after, _run(model, options, executable, tee, control)
    finally:
        for variable, value in zip(variables, starts, strict=True):
            if variable.value is not value:
                variable.set_value(value, skip_validation=True)
    return _IpoptOutput(
        TerminationCondition.maxIterations, "Its scaling never settled.", [], []
    ), written


def _is_linear(expr: Any) -> bool:
    return degree_of([expr]) <= 1


def _run(
    model: Any, options: Mapping[str, Any], executable: str | None, tee: bool, control: Control
) -> tuple[_IpoptOutput, Any]:
    with tempfile.TemporaryDirectory(prefix="pyomo_dro_") as folder:
        path = Path(folder, "model.nl")
        written = _write(model, path)
        if not executable:
            _drop_suffixes(model, path)
        defaults = _default_options(model, written)

        def run(remedy: dict[str, Any]) -> _IpoptOutput:
            settings = {**defaults, **remedy, **options}
            for name in options.keys() & _TIME_OPTIONS:
                settings[name] = max(control.seconds_left, 1e-9)  # Ipopt refuses zero
            if executable:
                return _run_executable(executable, path, settings, tee)
            return _run_casadi(path, settings, tee, written)

        answer = run({})
        for endings, remedy in _REMEDIES:
            if answer.condition in endings and remedy.keys() - options.keys():
                logger.info("%s; Ipopt is run again with %s", answer.message, remedy)
                answer = run(remedy)
    return answer, written


@cache
def _introduce_conditions() -> None:
    """Pyomo's writer classifies each kind of condition by the first that it meets.

    If that one has no variable, it fails, and takes all later ones for constants.
    """
    model = ConcreteModel()
    x = model.x = Var(initialize=0)
    conditions = x <= 1, x == 1, inequality(0, x, 1)
    model.objective = Objective(expr=sum(Expr_if(condition, x, 0) for condition in conditions))
    NLWriter().write(model, io.StringIO())


@contextmanager
def _simple_rows_as_bounds(model: Any) -> Iterator[None]:
    """Ipopt has no presolve, and a row such as sold <= demand in each scenario costs it a third.

    Only a counterpart's own rows and variables are touched, and none if duals are asked for.
    """
    applied = record_of(model).applied
    counterpart: Any = applied and applied.block
    block = None if counterpart is None else counterpart.component("recourse_rows")
    if block is None or any(each.import_enabled() for each in model.component_objects(Suffix)):
        yield
        return
    own = set(map(id, counterpart.recourse.component_objects(Var)))
    earlier = []
    try:
        for row in list(block.component_data_objects(Constraint, active=True)):
            if (bounded := as_bound(row.expr)) and id(bounded[0].parent_component()) in own:
                earlier.append((row, bounded[0], given_bounds(bounded[0])))
                set_given_bounds(*bounded)
                row.deactivate()
        yield
    finally:
        for row, variable, bounds in reversed(earlier):
            row.activate()
            set_given_bounds(variable, *bounds)


def _write(model: Any, path: Path) -> Any:
    _introduce_conditions()
    for ordered_set in model.component_data_objects(SOSConstraint, active=True):
        raise UnsupportedError(
            f"Ipopt would ignore the SOS constraint '{ordered_set.name}'. Use a mixed-integer "
            "solver."
        )
    try:
        with path.open("w", newline="") as stream, _simple_rows_as_bounds(model):
            written = NLWriter().write(
                model,
                stream,
                linear_presolve=False,
                scale_model=False,
                export_defined_variables=False,
                skip_trivial_constraints=True,
            )
    except InfeasibleConstraintException:
        raise
    except (ValueError, PyomoException) as error:
        reason = textwrap.shorten(str(error), 300)  # Pyomo may print a whole expression
        raise ModelError(f"The model cannot be written for Ipopt. {reason}") from error
    for variable in written.variables:
        if not variable.is_continuous():
            raise UnsupportedError(
                f"Variable '{variable.name}' is integer, and Ipopt would treat it as continuous. "
                "Call dro.solve, or use a mixed-integer solver."
            )
    if len(written.objectives) > 1:
        names = " and ".join(f"'{objective.name}'" for objective in written.objectives[:2])
        raise ModelError(f"Objectives {names} are both active. Deactivate all but one.")
    if not written.variables:
        raise ModelError("The model has no free variable, so Ipopt has nothing to solve.")
    return written


def _drop_suffixes(model: Any, path: Path) -> None:
    """CasADi refuses the segments of export Suffixes, which are only hints to Ipopt."""
    if any(suffix.export_enabled() for suffix in model.component_objects(Suffix)):
        segment = re.compile(rb"^S\d+ \d+ .*\n(?:\d.*\n)*", re.MULTILINE)
        path.write_bytes(segment.sub(b"", path.read_bytes()))


def _default_options(model: Any, written: Any) -> dict[str, Any]:
    options = dict(_ACCURATE)
    applied = record_of(model).applied
    # Only these objectives surely have a gradient, at any start, that shows their units.
    if (applied and applied.divergence is not None) or any(
        degree_of([objective]) == 1 for objective in written.objectives
    ):
        options |= _UNIT_FREE
    return options


def _run_executable(
    executable: str, path: Path, options: dict[str, Any], tee: bool
) -> _IpoptOutput:
    if "max_wall_time" in options and re.search(
        r"Ipopt 3\.(1[0-3]|\d)\.", version_text(executable)
    ):
        options = dict(options)  # that option is new in 3.14, and IDAES ships 3.13
        options.setdefault("max_cpu_time", options.pop("max_wall_time"))
    lines = "".join(f'{name} "{setting}"\n' for name, setting in options.items())
    # Ipopt reads this file from its working folder. A path to it would be split at any space.
    path.with_name("ipopt.opt").write_text(lines, encoding="utf-8")
    path.with_suffix(".sol").unlink(missing_ok=True)  # of an earlier attempt
    try:
        run = subprocess.run(
            [os.path.abspath(shutil.which(executable) or executable), path.name, "-AMPL"],
            cwd=path.parent,
            # Its linear solver's threads spin while they wait, so on a busy machine it crawls.
            env={"OMP_NUM_THREADS": "1", **os.environ},
            stdout=None if tee else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise SolverError(f"Could not run '{executable}': {error}.") from error
    if "too few degrees of freedom" in (run.stdout or "").lower().replace("_", " ") or (
        tee and not run.returncode and not path.with_suffix(".sol").exists()
    ):
        return _IpoptOutput(TerminationCondition.error, "Ipopt: too few degrees of freedom", [], [])
    if undefined := re.search(r"can't evaluate .*", run.stdout or ""):  # it exits at once
        return _IpoptOutput(TerminationCondition.solverFailure, f"Ipopt: {undefined[0]}", [], [])
    if run.returncode or not path.with_suffix(".sol").exists():
        log = (run.stdout or "").strip()[-600:]
        raise SolverError(f"'{executable}' stopped with code {run.returncode}.\n{log}".strip())
    read = ReaderFactory("sol")(str(path.with_suffix(".sol")), suffixes=["dual"])
    condition = read.solver.termination_condition
    message = str(read.solver.message).replace("\\x3a", ":")  # the reader escapes it for YAML
    if condition != TerminationCondition.optimal:
        if "Time" in message:
            condition = TerminationCondition.maxTimeLimit
        return _IpoptOutput(condition, message, [], [])
    solution = read.solution(0)
    values = [entry["Value"] for entry in solution.variable.values()]
    return _IpoptOutput(
        condition, message, values, [e["Dual"] for e in solution.constraint.values()]
    )


def _run_casadi(path: Path, options: dict[str, Any], tee: bool, written: Any) -> _IpoptOutput:
    import casadi

    read = casadi.NlpBuilder()
    try:
        read.import_nl(str(path))
        program = casadi.Function(
            "program",
            [casadi.vertcat(*read.x)],
            [read.f if written.objectives else casadi.MX(0), casadi.vertcat(*read.g)],
        ).expand()
    except RuntimeError as error:
        raise UnsupportedError(
            "CasADi's Ipopt cannot read this model; Expr_if and external functions are the usual "
            f"causes. Install an ipopt executable (conda install -c conda-forge ipopt). {error}"
        ) from error
    x = casadi.SX.sym("x", len(read.x))
    objective, rows = program(x)
    quiet = {} if tee else {"print_level": 0, "sb": "yes"}
    settings = {"print_time": False, "show_eval_warnings": False, "calc_lam_p": False}
    if long_rows_apart := _jacobian_with_long_rows(casadi, x, rows):
        settings["jac_g"] = long_rows_apart
    try:
        solver = casadi.nlpsol(
            "ipopt",
            "ipopt",
            {"x": x, "f": objective, "g": rows},
            {"ipopt": quiet | options, "inputs_check": False, **settings},
        )
        found = solver(x0=read.x_init, lbx=read.x_lb, ubx=read.x_ub, lbg=read.g_lb, ubg=read.g_ub)
    except RuntimeError as error:
        raise OptionError(f"Ipopt did not start. Check its options. {error}") from error
    status = solver.stats()["return_status"]
    if status in ("NonIpopt_Exception_Thrown", "User_Requested_Stop"):  # CasADi caught a Ctrl-C
        raise KeyboardInterrupt
    sense = int(written.objectives[0].sense) if written.objectives else 1
    return _IpoptOutput(
        _CASADI_CONDITIONS.get(status, TerminationCondition.internalSolverError),
        f"Ipopt: {status}",
        found["x"].nonzeros(),
        (-sense * found["lam_g"]).nonzeros(),
    )


def _jacobian_with_long_rows(casadi: Any, x: Any, rows: Any) -> Any:
    """None if no row is long.

    CasADi takes a sweep for each entry of the longest row or of the longest column, whichever is
    fewer. An expectation beside a first stage has both, so the long rows are done on their own.
    """
    lengths = np.diff(casadi.jacobian_sparsity(rows, x).T.colind())
    long, short = np.flatnonzero(lengths > 200), np.flatnonzero(lengths <= 200)
    if not (len(long) and len(short)):
        return None
    parts = casadi.vertcat(*(casadi.jacobian(rows[part.tolist()], x) for part in (short, long)))
    jacobian = parts[np.argsort(np.concatenate([short, long])).tolist(), :]
    return casadi.Function("nlp_jac_g", [x, casadi.SX.sym("p", 0)], [rows, jacobian])
