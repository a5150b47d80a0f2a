"""Independent jobs on joblib, here or on a Dask cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pyomo_dro.engine.oracles.cluster import checked_client
from pyomo_dro.errors import OptionError
from pyomo_dro.options import check_jobs
from pyomo_dro.solvers.progress import QUIET_SECONDS, is_watched

if TYPE_CHECKING:
    from distributed import Client

T = TypeVar("T")


def run_jobs(
    function: Callable[[Any], T],
    jobs: Sequence[Any],
    n_jobs: int | None,
    client: Client | None,
    label: str,
    progress: bool | None,
) -> list[T]:
    """The results in order. With neither `n_jobs` nor `client`, joblib's own settings apply."""
    import joblib

    if n_jobs is not None:
        check_jobs(n_jobs)
    backend: Any = contextlib.nullcontext()
    if client is not None:
        checked_client(client)
        _check_travels(function)
        backend, n_jobs = joblib.parallel_config(backend="dask", client=client), -1
    # A job carries the time that is left when it is sent, so none may wait in a queue.
    with backend, joblib.Parallel(n_jobs, return_as="generator", pre_dispatch="n_jobs") as parallel:
        results = parallel(joblib.delayed(function)(job) for job in jobs)
        return list(counted(results, len(jobs), label, progress))


def _check_travels(function: Any) -> None:
    """On Dask, joblib waits for ever for a job that could not be sent."""
    from distributed.protocol import pickle

    try:
        pickle.dumps(function)
    except Exception as error:
        raise OptionError(
            f"The model, sampler or solver cannot be sent to the cluster: {error}. Name the solver "
            "by a string, keep open files and locks out of the model, or leave client= out."
        ) from error


def counted(items: Iterable[T], total: int, label: str, progress: bool | None) -> Iterable[T]:
    """With a progress bar if asked for; by default, on a terminal or in a notebook."""
    if not (is_watched() if progress is None else progress):
        return items
    from tqdm import tqdm

    return tqdm(items, label, total, leave=bool(progress), delay=0 if progress else QUIET_SECONDS)
