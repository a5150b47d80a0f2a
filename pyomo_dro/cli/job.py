"""What the commands share: the model, its data and its sets, as the flags name them."""

from __future__ import annotations

import inspect
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO, TypeVar

import pandas as pd

from pyomo_dro.cli.loading import Source
from pyomo_dro.cli.set_flags import NONE, sets_from, value_of
from pyomo_dro.display import Result
from pyomo_dro.errors import DataError, OptionError
from pyomo_dro.options import number_within
from pyomo_dro.readers.features import read_features
from pyomo_dro.readers.tables.columns import column_named
from pyomo_dro.readers.tables.read import PROBABILITY, read_samples
from pyomo_dro.reports.output import checked_target, json_text, save
from pyomo_dro.reports.page import PAGE_SUFFIXES, write_page
from pyomo_dro.scenarios.chance import declare_chance
from pyomo_dro.scenarios.declaration import record_of
from pyomo_dro.scenarios.describe import describe
from pyomo_dro.scenarios.features import aligned, declare_features
from pyomo_dro.scenarios.multistage.describe import describe_horizon, is_multistage
from pyomo_dro.scenarios.problem import Model
from pyomo_dro.scenarios.risk import declare_risk
from pyomo_dro.solvers.multistage.solve import Training

ROWS = 40  # a terminal has room for more than a notebook's summary
READING = tuple(inspect.signature(read_samples).parameters)[1:]  # each has its flag
# The flag behind a keyword, where they differ.
KEYWORDS = {
    "tail": "worst",
    "n_jobs": "jobs",
    "probabilities": "probability_column",
    "sides": "side",
}
# These flags hold a text, a count or a file's name, where a call takes the thing itself.
NOT_PASSED_ON = ("divergence", "perturbation", "samples", "decision")

Answer = TypeVar("Answer")


def _flag_of(keyword: str) -> str:
    return "--" + KEYWORDS.get(keyword, keyword).replace("_", "-")


@contextmanager
def _naming_flags(flags: dict[str, str]) -> Iterator[None]:
    """An error that opens with one of these keywords names its flag instead."""
    try:
        yield
    except OptionError as error:
        keyword, must, rest = str(error).partition(" must ")
        if keyword in flags:
            error.args = (flags[keyword] + must + rest,)
        raise


class Job:
    def __init__(self, options: Namespace, out: TextIO) -> None:
        self.options, self.out = options, out
        self.status = ""  # of the robust solve, if there is one

    def given(self, *keywords: str) -> dict[str, Any]:
        """The flags that were given, so that the library's defaults hold for the others."""
        values = {name: getattr(self.options, KEYWORDS.get(name, name), None) for name in keywords}
        return {name: value for name, value in values.items() if value is not None}

    def training(self) -> Training:
        flags = self.given("iterations", "n_jobs", "seed")
        with _naming_flags({name: _flag_of(name) for name in flags}):
            return Training(**flags)

    def call(self, function: Callable[..., Answer], **arguments: Any) -> Answer:
        """A public call on the model, with each flag that is one of its keywords."""
        _, *keywords = inspect.signature(function).parameters
        flags = self.given(*(name for name in keywords if name not in NOT_PASSED_ON))
        model = self.model
        with _naming_flags({name: _flag_of(name) for name in flags if name not in arguments}):
            return function(model, **flags | arguments)

    @cached_property
    def source(self) -> Source:
        keywords = {}
        for option in self.options.option or []:
            name, equals, text = option.partition("=")
            if not equals:
                raise OptionError(f"--option takes NAME=VALUE, not {option!r}.")
            keywords[name.strip()] = value_of(text)
        return Source(self.options.model, self.options.samples, self.options.seed, keywords)

    @cached_property
    def _data(self) -> pd.DataFrame | None:
        if self.options.data is not None:
            return self._read(self.options.data)
        unused = self.given("train") if self.given("test") else self.given("train", *READING)
        if unused:
            flag = _flag_of(next(iter(unused)))
            raise OptionError(f"{flag} applies to a data file. Add --data FILE.")
        return None

    def _read(self, path: str, **settings: Any) -> pd.DataFrame:
        table = read_samples(path, **self.given(*READING) | settings)
        labels = ", ".join(repr(name) for name in table.index.names if name and name != PROBABILITY)
        self.tell(
            f"Read {len(table):,} samples of {table.shape[1]:,} columns from {path}"
            + (f", labelled by {labels}." if labels else ".")
        )
        return table

    def _read_like(self, path: str, data: pd.DataFrame | None) -> pd.DataFrame:
        """A second file, with the columns of the first in the same order."""
        if data is None:
            return self._read(path)
        if data.columns.name is None:  # only a pivot names the axis
            return self._read(path, columns=list(data.columns))
        table = self._read(path)
        try:
            names = [column_named(name, table.columns) for name in data.columns]
        except DataError as error:
            raise DataError(f"Cannot use {path}: {error}") from None
        return table[names].set_axis(data.columns, axis=1)

    @cached_property
    def model(self) -> Model:
        data, train = self._data, self.options.train
        if data is not None and train is not None:
            if not 0 < train < len(data):
                raise OptionError(
                    f"--train must be from 1 to {len(data) - 1}: the data has {len(data)} rows."
                )
            data = data.iloc[:train]
        model = self.source.weighted_model(data)
        if flags := self.given("risk_tail", "risk_weight"):
            declared = asdict(risk) if (risk := record_of(model).risk) else {}
            given = {name.removeprefix("risk_"): value for name, value in flags.items()}
            with _naming_flags({name: f"--risk-{name}" for name in given}):
                declare_risk(model, **declared | given)
        if self.options.chance_confidence is not None and not self.options.chance:
            raise OptionError("--chance-confidence applies to --chance NAME=PROBABILITY. Add that.")
        for text in self.options.chance or []:
            name, equals, level = text.rpartition("=")
            if not equals:
                raise OptionError(f"--chance takes NAME=PROBABILITY, not {text!r}.")
            declare_chance(model, name, value_of(level), confidence=self.options.chance_confidence)
        if self.options.features is None:
            return model
        features = read_features(self.options.features)
        if self._data is not None and train is not None:
            features = aligned(features, self._data.index)[:train].reset_index(drop=True)
        return declare_features(model, features)

    @cached_property
    def held_out(self) -> Any:
        """The samples of --test, or the rows that --train leaves; otherwise None."""
        data, train = self._data, self.options.train
        self.model  # noqa: B018 (its faults come first)
        if self.options.test is not None:
            return self.source.new_samples(self._read_like(self.options.test, data))
        return None if data is None or train is None else self.source.new_samples(data.iloc[train:])

    def sets(self, default: str | None = None, size: float | None = None) -> dict[str, Any]:
        """Unless the flags say otherwise, guard against the sampling error, if there is any."""
        if self.options.confidence is not None:
            number_within(self.options.confidence, "--confidence", 0.5, 1, below=True)
        model = self.model  # its file may define divergences of its own
        if default is None:
            named = self.given("divergence", "perturbation") or record_of(model).applied
            default = NONE if named or not _has_sample_size(model) else "kl"
        return sets_from(self.options, default, size)

    def varied_sets(self) -> dict[str, Any]:
        """The sets of a command that tries several --sizes."""
        sizes, default = self.options.sizes, NONE if record_of(self.model).applied else "kl"
        return self.sets(default, size=max(sizes) if sizes else None)

    def target(self) -> Path:
        """The file of --output, which must not be one of the inputs."""
        target = checked_target(self.options.output, self.options.command.suffixes)
        inputs = self.given(
            "model", "data", "test", "decision", "start", "policy", "features", "given"
        )
        compared = [("decision", path) for path in getattr(self.options, "decisions", [])]
        for flag, path in [*inputs.items(), *compared]:
            if isinstance(path, dict):  # --given NAME=VALUE
                continue
            if target.exists() and Path(path).exists() and target.samefile(path):
                raise OptionError(f"--output {target} would replace the {flag} file. Rename it.")
        return target

    def show(self, result: Result, table: Any = None) -> None:
        """Print the command's result, and write it, or `table` in its place, to --output."""
        self.print(json_text(result) if self.options.json else result.summary(ROWS))
        if self.options.output is not None:
            target = self.target()
            if (suffix := target.suffix.lower()) in PAGE_SUFFIXES:
                write_page(target, [result], self.model)
            else:
                save(result if table is None or suffix == ".json" else table, target)
            self.tell(f"Wrote {target}.")

    def wrote(self, paths: list[Path], advice: str = "") -> None:
        names = list(map(str, paths))
        text = f"Wrote {' and '.join(names)}.{advice}"
        self.print(json_text({"files": names}) if self.options.json else text)

    def print(self, text: str) -> None:
        print(text, file=self.out, flush=True)

    def tell(self, text: str) -> None:
        print(text, file=sys.stderr)


def _has_sample_size(model: Model) -> bool:
    if is_multistage(model):
        return all(s.sample_size for s in describe_horizon(model).situations if s.successors)
    return describe(model).sample_size is not None
