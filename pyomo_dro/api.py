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

__all__ = [
    "DROError",
    "DataError",
    "InfeasibleError",
    "LimitError",
    "ModelError",
    "OptionError",
    "SolverError",
    "TimeLimitError",
    "UnboundedError",
    "UnsupportedError",
]
