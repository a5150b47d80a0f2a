"""Names and indices: how they are taken apart, matched to what a user types, and listed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any


def plain_label(label: object) -> str:
    """A label as people retype it: letter case, spaces and quotes do not count."""
    text = ",".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return "".join(text.replace("'", "").split()).casefold()


def index_parts(index: Any) -> tuple[Any, ...]:
    """A Pyomo index as a tuple, which is empty for a scalar component."""
    return () if index is None else index if isinstance(index, tuple) else (index,)


def index_from(parts: Sequence[Any]) -> Any:
    """Pyomo writes an index of one part without its tuple."""
    return parts[0] if len(parts) == 1 else tuple(parts)


def label_starts(
    indices: Sequence[tuple[Any, ...]], labels: Sequence[tuple[Any, ...] | None]
) -> Iterator[int]:
    """The places at which every index holds its scenario's label. None is an unknown label."""
    known = [(index, label) for index, label in zip(indices, labels, strict=True) if label]
    for start in range(min(map(len, indices))):
        if all(index[start : start + len(label)] == label for index, label in known):
            yield start


def first_few(names: Sequence[str], most: int) -> str:
    """For a message: "a, b and 3 more"."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
