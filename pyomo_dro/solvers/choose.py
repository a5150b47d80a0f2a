"""Picks the `Optimizer` for a problem."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyomo.common.gc_manager import PauseGC

from pyomo_dro.arrays import Floats, positions_by_group
from pyomo_dro.control import Control, logger
from pyomo_dro.engine.engine import Engine
from pyomo_dro.engine.interfaces import Optimizer, Optimum
from pyomo_dro.engine.oracles.shards import Shards
from pyomo_dro.errors import UnsupportedError
from pyomo_dro.scenarios.problem import Problem
from pyomo_dro.sets.ball import RiskMeasure
from pyomo_dro.sets.risk import Risk, measure_of
from pyomo_dro.solvers.compiler.program import Compiled, NotLinear, compile_problem
from pyomo_dro.solvers.fallback import WithFallback
from pyomo_dro.solvers.risk import ThresholdHidden, ThresholdShown


class CompiledEngine(Engine):
    """The engine, with the objective's own `risk`, and its recourse sorted back into templates."""

    def __init__(
        self, compiled: Compiled, risk: Risk | None, shards: Callable[..., Shards]
    ) -> None:
        super().__init__(compiled.program, shards)
        self.templates_of, self.risk = compiled.templates_of, risk

    def minimise(self, risk: RiskMeasure | None, *args: Any, **options: Any) -> Optimum:
        return super().minimise(measure_of(self.risk, risk), *args, **options)

    def recourse(self, optimum: Optimum, control: Control) -> list[Floats]:
        count = 1 + max(int(templates.max()) for templates in self.templates_of)
        pieces: list[list[Floats]] = [[] for _ in range(count)]
        for templates, values in zip(
            self.templates_of, super().recourse(optimum, control), strict=True
        ):
            present, group = np.unique(templates, return_inverse=True)
            for k, rows in zip(present, positions_by_group(group, len(present)), strict=True):
                pieces[k].append(values[rows])
        return [parts[0] if len(parts) == 1 else np.vstack(parts) for parts in pieces]


def optimizer_for(problem: Problem, solver: Any = None, client: Any = None) -> Optimizer:
    """The engine where it applies, and otherwise a Pyomo solver."""
    if problem.chances:
        from pyomo_dro.solvers.chance.optimizer import ChanceOptimizer

        return ChanceOptimizer(problem, partial(optimizer_for, solver=solver, client=client))
    if problem.risk is not None and problem.expectations:  # the engine would take their CVaR too
        return ThresholdHidden(
            problem, problem.risk, partial(optimizer_for, solver=solver, client=client)
        )
    implicit = problem if problem.expectations else problem.implicit or problem
    engine = None if solver is not None else _engine_for(implicit, client)
    if engine is not None:
        is_linear = engine.program.is_linear
        kind = "linear" if is_linear else "convex"
        logger.info("using the built-in engine: the model is %s", kind)
        found: Optimizer = engine
        if implicit.risk is not None and implicit is not problem:
            found = ThresholdShown(engine, implicit, implicit.risk)
        return found if is_linear else WithFallback(found, partial(_external, problem, None))
    if client is not None:
        raise UnsupportedError(
            "client= needs a model that the built-in engine solves: linear constraints, a "
            "linear or separable convex recourse cost, and no solver=. Leave client= out."
        )
    reason = "the engine does not take this model" if solver is None else "solver= was given"
    logger.info("using a Pyomo solver on a written-out copy: %s", reason)
    return _external(problem, solver)


def _external(problem: Problem, solver: Any) -> Optimizer:
    from pyomo_dro.solvers.external.optimizer import ExternalOptimizer

    if problem.risk is not None:
        return ThresholdHidden(problem, problem.risk, partial(_external, solver=solver))
    return ExternalOptimizer(problem, solver, partial(_engine_for, problem, None))


def _engine_for(problem: Problem, client: Any) -> Engine | None:
    try:
        with PauseGC():
            compiled = compile_problem(problem)
    except NotLinear:
        return None
    if client is None:
        engine = CompiledEngine(compiled, problem.risk, Shards)
    else:
        from pyomo_dro.engine.oracles.cluster import ClusterShards, checked_client

        shards = partial(ClusterShards, checked_client(client))
        engine = CompiledEngine(compiled, problem.risk, shards)
    return engine if engine.can_solve else None
