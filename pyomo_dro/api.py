"""The public names, which `pyomo_dro` loads on first use."""

from pyomo_dro.errors import (
    DataError,
    DROError,
    InfeasibleError,
    LimitError,
    ModelError,
    OptionError,
    SolverError,
    TimeLimitError,
    UnboundedError,
    UnsupportedError,
)
from pyomo_dro.scenarios.builder.recipe import from_builder
from pyomo_dro.scenarios.declare import declare_expectation, declare_samples, declare_scenarios
from pyomo_dro.scenarios.files import read_samples
from pyomo_dro.scenarios.mpisppy import from_mpisppy
from pyomo_dro.scenarios.smps.model import read_smps
from pyomo_dro.sets.divergences import (
    KL,
    ChiSquare,
    CressieRead,
    CVaR,
    Divergence,
    EmpiricalLikelihood,
    Hellinger,
    Neyman,
    TotalVariation,
)
from pyomo_dro.sets.extremes import best_case, worst_case
from pyomo_dro.solvers.solution import Solution
from pyomo_dro.solvers.solve import solve

__all__ = [
    "KL",
    "CVaR",
    "ChiSquare",
    "CressieRead",
    "DROError",
    "DataError",
    "Divergence",
    "EmpiricalLikelihood",
    "Hellinger",
    "InfeasibleError",
    "LimitError",
    "ModelError",
    "Neyman",
    "OptionError",
    "Solution",
    "SolverError",
    "TimeLimitError",
    "TotalVariation",
    "UnboundedError",
    "UnsupportedError",
    "best_case",
    "declare_expectation",
    "declare_samples",
    "declare_scenarios",
    "from_builder",
    "from_mpisppy",
    "read_samples",
    "read_smps",
    "solve",
    "worst_case",
]
