"""The transformations and solvers, as Pyomo's factories know them.

Every `pyomo` command imports this file, so the code that does the work loads on first use.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Any, NoReturn, Self

from pyomo.common.collections import Bunch
from pyomo.common.config import ConfigDict, ConfigValue
from pyomo.core.base.transformation import Transformation, TransformationFactory
from pyomo.opt.base.solvers import OptSolver, SolverFactory

from pyomo_dro.errors import OptionError, SolverError

# Pyomo's scripts pass these to every solver, and none changes an answer.
_PYOMO_KEYWORDS = {
    "file_determinism",
    "keepfiles",
    "report_timing",
    "solver_io",
    "symbolic_solver_labels",
    "timelimit",  # also passed on its own
    "validate",
    "warmstart",
}


def _one_option(name: str, description: str) -> Any:
    config = ConfigDict()
    config.declare(name, ConfigValue(description=description))
    return config


def _refuse_unknown(owner: str, given: Any, known: Any) -> None:
    for name in given:
        if name == "given" and name not in known:
            raise OptionError(
                f"'{owner}' cannot weight the samples by their features. Call dro.solve with "
                "given=, or declare the samples with that solution's probabilities."
            )
        if name not in known:
            raise OptionError(f"'{owner}' has no option '{name}'. It takes: {', '.join(known)}.")


def _as_mapping(options: Any) -> dict[str, Any]:
    from pyomo_dro.expressions.private import options_from_text

    return dict(options_from_text(options) if isinstance(options, str) else options or {})


class _SetTransformation(Transformation):
    """The counterpart goes on the block `model.dro`, and what it replaces is deactivated."""

    def __init__(self, **options: Any) -> None:
        """A set given here is used unless `apply_to` or `create_using` is given another."""
        super().__init__()
        [kind] = self.CONFIG
        _refuse_unknown(f"dro.{kind}", options, self.CONFIG)
        self._options = options

    def _apply_to(self, model: Any, **options: Any) -> None:
        from pyomo_dro.solvers.transform import apply_set

        [kind] = self.CONFIG
        _refuse_unknown(f"dro.{kind}", options, self.CONFIG)
        apply_set(model, kind, (self._options | options).get(kind))


@TransformationFactory.register("dro.divergence", doc="Worst case over a divergence ball.")
class DivergenceTransformation(_SetTransformation):
    """Replace the objective, and each declared expectation, by its worst case over a ball."""

    CONFIG = _one_option("divergence", "The ball; dro.KL() at 95% confidence if left out.")


@TransformationFactory.register("dro.perturbation", doc="Worst case over moves of each sample.")
class PerturbationTransformation(_SetTransformation):
    """Replace each scenario by its worst case over a set of moves of its data."""

    CONFIG = _one_option("perturbation", "The set of moves; dro.Box() if left out.")


class _Solver(ABC):
    """What Pyomo's scripts expect of a solver."""

    name: str
    _time_option: str

    def __init__(self, options: Any = None, **keywords: Any) -> None:
        """Other keywords are options too, as they are in `solve`."""
        self.options = Bunch()
        self.set_options(options)
        self.set_options(keywords)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def available(self, exception_flag: bool = True) -> bool:
        return True

    def license_is_valid(self) -> bool:
        return True

    def warm_start_capable(self) -> bool:
        return False

    def set_options(self, options: Any) -> None:
        """From a mapping, or from text such as "tol=1e-8 max_iter=100"."""
        for name, setting in _as_mapping(options).items():
            self.options[name] = setting

    def solve(
        self,
        model: Any,
        *,
        tee: bool = False,
        load_solutions: bool = True,
        timelimit: float | None = None,
        **keywords: Any,
    ) -> Any:
        """Other keywords, like the entries of `options`, override the solver's own options."""
        given = dict(self.options)
        for name in ("options", "options_string", "solver_options"):
            given |= _as_mapping(keywords.pop(name, None))
        given |= keywords
        options = {name: value for name, value in given.items() if name not in _PYOMO_KEYWORDS}
        if timelimit := timelimit or given.get("timelimit"):
            options[self._time_option] = float(timelimit)
        return self._solve(model, options, tee, load_solutions)

    def version(self) -> tuple[int, ...] | None:
        """As for Pyomo's solvers: a tuple of numbers, or None if it is not known."""
        found = re.search(r"\d+(\.\d+)+", self._version_text())
        return tuple(map(int, found[0].split("."))) if found else None

    @abstractmethod
    def _version_text(self) -> str: ...

    @abstractmethod
    def _solve(self, model: Any, options: dict[str, Any], tee: bool, load: bool) -> Any: ...


@SolverFactory.register("dro.ipopt", doc="Ipopt: an executable if there is one, else CasADi's.")
class IpoptSolver(_Solver):
    """Ipopt, wherever it is installed. It refuses integer variables."""

    name = "dro.ipopt"
    _time_option = "max_wall_time"
    config_block = OptSolver.config_block  # the options of the `pyomo solve` command

    def __init__(self, executable: str | None = None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._executable = executable

    def available(self, exception_flag: bool = True) -> bool:
        from pyomo_dro.backends import ipopt

        found = ipopt.available(self._executable)
        if exception_flag and not found:
            raise SolverError(ipopt.MISSING)
        return found

    def _version_text(self) -> str:
        from pyomo_dro.backends import ipopt

        return ipopt.version_text(self._executable)

    def _solve(self, model: Any, options: dict[str, Any], tee: bool, load: bool) -> Any:
        from pyomo_dro.backends import ipopt

        return ipopt.solve(
            model, options, executable=self._executable, tee=tee, load_solutions=load
        )


@SolverFactory.register("dro", doc="Solve a declared model against a divergence or a perturbation.")
class RobustSolver(_Solver):
    """`dro.solve` as a Pyomo solver. The last `Solution` is kept in `solution`."""

    name = "dro"
    _time_option = "time_limit"
    solution: Any = None

    def _version_text(self) -> str:
        from importlib import metadata

        try:
            return metadata.version("pyomo-dro")
        except metadata.PackageNotFoundError:  # run from a checkout
            return ""

    def config_block(self, init: bool = False) -> NoReturn:
        # That command would report the model's own objective, which is not the robust value.
        raise OptionError(
            "'pyomo solve' cannot report a robust value from the solver 'dro'. Run 'pyomo-dro "
            "solve', or pass --transform dro.divergence --solver dro.ipopt."
        )

    def _solve(self, model: Any, options: dict[str, Any], tee: bool, load: bool) -> Any:
        from pyomo_dro.solvers.as_pyomo_solver import OPTIONS, solve_to_results

        _refuse_unknown(self.name, options, OPTIONS)
        if tee:
            options.setdefault("tee", True)
        self.solution = None
        results, self.solution = solve_to_results(model, options, load)
        return results
