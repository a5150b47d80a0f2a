"""Losses whose scenarios live on Dask workers. Only decisions, losses, weights and cuts travel."""

from __future__ import annotations

import math
import threading
from itertools import cycle
from typing import Any

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.batch_loss import BatchLoss
from pyomo_dro.engine.losses import Losses
from pyomo_dro.engine.program import Batch, Box, Program
from pyomo_dro.errors import OptionError, SolverError

_SHARD_BYTES = 8_000_000  # Dask asks for smaller tasks than 10 MB


class ClusterLosses(Losses):
    """Each shard is the result of a task, so Dask rebuilds it elsewhere if its worker dies."""

    def __init__(self, client: Any, program: Program, mix: Floats, **options: Any) -> None:
        self.client = client
        self.threads: dict[str, int] = client.nthreads()
        if not self.threads:
            raise SolverError("The Dask client has no workers. Call client.wait_for_workers(1).")
        self.batch_sizes = [batch.size for batch in program.batches]
        super().__init__(program, mix, **options)

    def recourse(self, x: Floats) -> list[Floats]:
        shards, whole = iter(super().recourse(x)), []
        for size in self.batch_sizes:
            parts = [next(shards)]
            while sum(part.shape[1] for part in parts) < size:
                parts.append(next(shards))
            whole.append(np.hstack(parts))
        return whole

    def _shards(self, batches: list[Batch]) -> list[Batch]:
        shards = []
        for batch in batches:
            share = len(self.threads) * batch.size / self.size
            pieces = math.ceil(max(share, batch.values.nbytes / _SHARD_BYTES))
            if batch.smooth is not None:
                shards.append(batch)
            else:
                parts = np.array_split(np.arange(batch.size), min(pieces, batch.size))
                shards += [batch.scenarios(part) for part in parts]
        return shards

    def _start(
        self, batches: list[Batch], program: Program, mix: Floats, options: dict[str, Any]
    ) -> None:
        self.shards = [
            self.client.submit(
                _Shard,
                _Recipe(batch, program.bounds, mix, options | {"threads": threads}),
                workers=[worker],
                allow_other_workers=True,
                pure=False,
            )
            for batch, (worker, threads) in zip(batches, cycle(self.threads.items()), strict=False)
        ]

    def _each(self, method: str, *shared: Any, **split: Any) -> list[Any]:
        from distributed import KilledWorker

        calls = [
            self.client.submit(
                _call, shard, method, shared, self._share(split, members), pure=False
            )
            for shard, members in zip(self.shards, self.members, strict=True)
        ]
        try:
            results = self.client.gather(calls)
        except KilledWorker as error:
            raise SolverError(
                "Dask's workers keep dying on these scenarios. Give each more memory, or add more."
            ) from error
        for result in results:
            if isinstance(result, Exception):
                raise result
        return list(results)


def checked_client(client: Any) -> Any:
    if not (hasattr(client, "submit") and hasattr(client, "nthreads")):
        raise OptionError(f"client= must be a dask.distributed.Client, not {client!r}.")
    return client


class _Recipe:
    """One opaque argument, which Dask does not search for tasks."""

    def __init__(self, batch: Batch, bounds: Box, mix: Floats, options: dict[str, Any]) -> None:
        self.batch, self.bounds, self.mix, self.options = batch, bounds, mix, options


class _Shard:
    def __init__(self, recipe: _Recipe) -> None:
        self.recipe = recipe
        self.loss = BatchLoss(recipe.batch, recipe.bounds, recipe.mix, **recipe.options)
        self.lock = threading.Lock()  # a call that Ctrl-C abandoned may still be running

    def __reduce__(self) -> tuple[Any, ...]:
        """HiGHS objects cannot travel, so a shard that moves starts afresh."""
        return _Shard, (self.recipe,)

    def __sizeof__(self) -> int:
        """Dask moves what it takes to be small."""
        return max(4 * self.recipe.batch.values.nbytes, 20_000_000)


def _call(shard: _Shard, method: str, shared: tuple[Any, ...], split: dict[str, Any]) -> Any:
    """An exception is returned: it is the caller's to handle, and no news for the worker's log."""
    with shard.lock:
        try:
            return getattr(shard.loss, method)(*shared, **split)
        except Exception as error:
            return error
