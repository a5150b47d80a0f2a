"""Problems in which each sample stands at several points, and counts at the worst of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd

from pyomo_dro.arrays import Floats
from pyomo_dro.engine.interfaces import Optimizer
from pyomo_dro.scenarios.problem import Problem, Template

OptimizerFor: TypeAlias = Callable[[Problem], Optimizer]


def at_points(problem: Problem, count: int, values: Sequence[Mapping[int, Floats]]) -> Problem:
    """Sample i becomes the scenarios i count to i count + count - 1.

    For each template, `values` maps some of its columns to a table of members x count.
    """
    templates = []
    for template, own in zip(problem.templates, values, strict=True):
        size = len(template.members)
        data = np.repeat(template.data.T, count, axis=1).T
        for column, table in own.items():
            data[:, column] = np.broadcast_to(table, (size, count)).ravel()
        members = (template.members[:, None] * count + np.arange(count)).ravel()
        templates.append(replace(template, members=members, data=data))
    return replace(
        problem,
        templates=templates,
        labels=pd.Index(problem.labels).repeat(count),
        probabilities=np.repeat(problem.probabilities / count, count),
    )


def without_first_stage(problem: Problem, templates: list[Template]) -> Problem:
    """Only these equally likely scenarios, each to be minimised."""
    size = sum(len(template.members) for template in templates)
    return Problem(
        problem.model,
        problem.objective,
        sense=1,
        decisions=[],
        cost=0.0,
        rows=[],
        templates=templates,
        labels=pd.RangeIndex(size),
        probabilities=np.full(size, 1 / size),
        sample_size=size,
    )
