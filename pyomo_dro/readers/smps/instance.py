"""An SMPS problem as arrays, and its scenarios, listed or drawn."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyomo_dro.arrays import Floats
from pyomo_dro.errors import DataError, LimitError, OptionError
from pyomo_dro.options import whole_number
from pyomo_dro.readers.smps.core import Core, read_core
from pyomo_dro.readers.smps.entries import Entry
from pyomo_dro.readers.smps.stages import Stages, read_stages
from pyomo_dro.readers.smps.stoch import Continuous, Discrete, read_factors

MAX_SCENARIOS = 10_000_000
MAX_VALUES = 200_000_000  # scenarios times random entries: 1.6 GB

FilePath = str | os.PathLike[str]
_SUFFIXES = {
    "core": (".cor", ".core", ".mps"),
    "time": (".tim", ".time"),
    "stoch": (".sto", ".stoch", ".stoc"),
}


class ScenarioTable(NamedTuple):
    values: Floats  # scenarios x `Instance.entries`
    probabilities: Floats | None  # None: equally likely
    labels: list[str] | None


@dataclass
class Instance:
    core: Core
    stages: Stages
    factors: list[Discrete | Continuous]  # independent of each other
    stoch_file: Path

    @property
    def entries(self) -> list[Entry]:
        return [entry for factor in self.factors for entry in factor.entries]

    def sample(self, count: int, seed: int | np.random.Generator | None = 0) -> ScenarioTable:
        rng = self.generator(count, seed)
        self._check_size(int(count))
        return ScenarioTable(np.hstack([f.draw(rng, count) for f in self.factors]), None, None)

    def generator(self, count: int, seed: int | np.random.Generator | None) -> np.random.Generator:
        """For drawing `count` samples."""
        whole_number(count, "samples", 1)
        try:
            return np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise OptionError(f"seed must be a whole number from 0, not {seed!r}.") from None

    def enumerate(self) -> ScenarioTable:
        """Every scenario; the last factor varies fastest."""
        factors = []
        for factor in self.factors:
            if isinstance(factor, Continuous):
                raise OptionError(
                    f"In {self.stoch_file}, {factor.entries[0]} has a continuous distribution, so "
                    "the scenarios cannot be listed. Draw some, as in samples=1000."
                )
            factors.append(factor)
        count = math.prod(len(factor.values) for factor in factors)
        self._check_size(count)
        values, probabilities = np.empty((count, len(self.entries))), np.ones(1)
        start = 0
        for factor in factors:
            outcomes, width = factor.values.shape
            grid = values.reshape(len(probabilities), outcomes, -1, values.shape[1])
            grid[..., start : start + width] = factor.values[:, None, :]
            probabilities = np.outer(probabilities, factor.probabilities).ravel()
            start += width
        equal = probabilities.min() == probabilities.max()
        labels = factors[0].labels if len(factors) == 1 else None
        return ScenarioTable(values, None if equal else probabilities, labels or None)

    def _check_size(self, count: int) -> None:
        width = len(self.entries)
        if count > MAX_SCENARIOS or count * width > MAX_VALUES:
            size = f"{count:,}" if count < 10**12 else f"about 1e{math.log10(count):.0f}"
            raise LimitError(
                f"{self.stoch_file} would give {size} scenarios of {width:,} random entries. The "
                f"limits are {MAX_SCENARIOS:,} scenarios and {MAX_VALUES:,} values in all. Draw "
                "fewer, as in samples=1000."
            )


def read_instance(
    path: FilePath, time: FilePath | None = None, stoch: FilePath | None = None
) -> Instance:
    """Read the core file at `path`, and the time and stoch files of the same name beside it."""
    for given in (path, time or "", stoch or ""):
        if not isinstance(given, str | os.PathLike):
            raise OptionError(
                f"Expected the path of an SMPS file, not {type(given).__name__}. Pass the core "
                "file, and time= and stoch= if the other two have different names."
            )
    core_file = _find(Path(path), "core")
    core = read_core(core_file)
    stages = read_stages(Path(time or _find(core_file, "time")), core)
    stoch_file = Path(stoch or _find(core_file, "stoch"))
    return Instance(core, stages, read_factors(stoch_file, core, stages), stoch_file)


def _find(path: Path, kind: str) -> Path:
    """The file of this kind, given any of the three files, their stem, or their folder."""
    others = [s for name, suffixes in _SUFFIXES.items() if name != kind for s in suffixes]
    if kind == "core" and path.is_file() and path.suffix.lower() not in others:
        return path
    folder = path if path.is_dir() else path.parent
    stems = {path.name, path.stem} if path.is_file() else {path.name}
    found = sorted(
        file
        for file in folder.glob("*")
        if file.suffix.lower() in _SUFFIXES[kind] and (folder == path or file.stem in stems)
    )
    if len(found) != 1:
        named = ", ".join(file.name for file in found) or "none"
        raise DataError(
            f"Expected one {kind} file ({', '.join(_SUFFIXES[kind])}) for {path}, but found "
            f"{named}. Pass its path{'' if kind == 'core' else f' as {kind}='}."
        )
    return found[0]
