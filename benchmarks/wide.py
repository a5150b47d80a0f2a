"""Every feature through every interface, at a tiny size, a usual one, and ten times that.

The target is that no peer that starts from a Pyomo model is faster. Solvers on bare matrices, and
RSOME, are timed beside them as others.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.contrib.solver.solvers.highs import Highs

import pyomo_dro as dro
from benchmarks import peers, routes
from benchmarks.builders import JOINED_BY_HAND
from benchmarks.comparison import Case
from benchmarks.instances import Instance, Logistic, Network, Newsvendor, Portfolio, Smps
from benchmarks.routes import solved, transformed, worst_among, worst_case_under
from benchmarks.targets import CHI_SQUARE, KL, RHO
from benchmarks.timing import Answer, Side
from models import cvar, facility_location, lasso, mean_cvar, service_level

CAP = 10.0
TINY = 20
VECTORISED, COPIED = 2000, 100  # usual sizes, for routes that do not copy a scenario, and that do
EPS, ITEMS = 2.0, 3
RADII = [0.0, 0.01, 0.03, 0.1, 0.3]


def sized(
    name: str, kind: Callable[[int], Any], usual: int, ours: Side, *rivals: Side, judge: Any = None
) -> Iterator[Case]:
    in_pyomo = [side for side in rivals if side.from_pyomo]
    others = [side for side in rivals if not side.from_pyomo]
    for n in sorted({min(TINY, usual), usual, 10 * usual}):
        tenth = f"{name}-{usual}" if n > usual >= VECTORISED else None
        case = Case(f"{name}-{n}", partial(kind, n), ours, in_pyomo, judge=judge, others=others)
        yield replace(case, cap=CAP, tenth=tenth)


class Example(Instance):
    """A model file with its own synthetic data."""

    def __init__(self, module: Any, n: int) -> None:
        self.build, self.data = module.build, module.synthetic(n)

    def model(self) -> Any:
        return self.build(self.data)


def _log_utility(instance: Portfolio) -> Any:
    m = instance.model()
    m.gain.expr = pyo.log(1 + m.gain.expr)
    return m


def _quadratic_recourse(instance: Network) -> Any:
    m = instance.model()
    m.cost.expr += sum(short**2 for short in m.short.values())
    return m


def _whole_orders(instance: Newsvendor) -> Any:
    m = instance.model()
    m.order.domain = pyo.NonNegativeIntegers
    return m


def _depots_to_open(instance: Network) -> Any:
    m = instance.model()
    m.open = pyo.Var(m.stock.index_set(), within=pyo.Binary)
    m.if_open = pyo.Constraint(m.stock.index_set(), rule=lambda m, i: m.stock[i] <= 200 * m.open[i])
    m.cost.expr += 60 * sum(m.open.values())
    dro.declare_samples(m, samples={"demand": instance.data}, first_stage=[m.stock, m.open])
    return m


def _frontier(instance: Any) -> Answer:
    dro.frontier(instance.model(), dro.ChiSquare(), sizes=RADII, progress=False)
    return Answer()


def _at_each_radius(average: Side, robust: Callable[[Any], Side]) -> Side:
    sides = [average, *(robust(dro.ChiSquare(radius=radius)) for radius in RADII[1:])]

    def run(instance: Any) -> Answer:
        for side in sides:
            side.run(instance)
        return Answer()

    return replace(sides[-1], name=f"{sides[-1].name} at each radius", run=run, baseline=True)


def _evaluation(instance: Network) -> Answer:
    model = instance.model()
    model.stock.set_values(dict.fromkeys(model.stock, 30.0))
    return Answer(dro.evaluate(model).mean)


def _evaluation_by_highs(instance: Network) -> Answer:
    return Answer(instance.losses(np.full(instance.depots, 30.0)).mean())


def _evaluation_in_pyomo(instance: Network) -> Answer:
    """One persistent solver, which is told that only Params change."""
    model, solver, costs = instance.model(), Highs(), []
    model.stock.fix(30.0)
    solver.config.load_solutions = False
    for check in solver.config.auto_updates:
        solver.config.auto_updates[check] = check == "update_parameters"
    for sample in instance.data.to_numpy().tolist():
        model.demand.store_values(dict(enumerate(sample)))
        costs.append(solver.solve(model).incumbent_objective)
    return Answer(float(np.mean(costs)))


def _declarations() -> Iterator[Case]:
    judge = worst_case_under(CHI_SQUARE)
    for name, kind, usual, build in (
        ("samples", partial(Newsvendor, items=5), VECTORISED, routes.declared),
        ("scenarios", partial(Newsvendor, items=5), COPIED, routes.written_out),
        ("builder", partial(Newsvendor, items=5), COPIED, routes.from_builder),
        ("mpisppy", partial(Newsvendor, items=5), COPIED, routes.from_mpisppy),
        ("smps", partial(Smps, "baa99"), VECTORISED, routes.declared),
    ):
        rivals = [peers.conic(CHI_SQUARE), peers.pyomo_dual(CHI_SQUARE)]
        if build in (routes.from_builder, routes.from_mpisppy):
            rivals.append(JOINED_BY_HAND)
        else:
            rivals.append(peers.pyomo_extensive_form(baseline=True))
        yield from sized(name, kind, usual, solved(CHI_SQUARE, build=build), *rivals, judge=judge)


def _divergences() -> Iterator[Case]:
    for name, ball, rival in (
        ("average", None, peers.extensive_form),
        ("chi2", CHI_SQUARE, peers.conic),
        ("kl", KL, peers.conic),
        ("el", dro.EmpiricalLikelihood(rho=RHO), peers.conic),
        ("hellinger", dro.Hellinger(rho=RHO), peers.pyomo_dual),
        ("neyman", dro.Neyman(rho=RHO), peers.pyomo_dual),
        ("cressie-read", dro.CressieRead(3, rho=RHO), peers.pyomo_dual),
        ("total-variation", dro.TotalVariation(radius=0.1), peers.extensive_form),
        ("cvar", dro.CVaR(tail=0.1), peers.extensive_form),
    ):
        in_pyomo = {peers.conic: peers.pyomo_dual, peers.extensive_form: peers.pyomo_extensive_form}
        rivals = [rival(ball), *([in_pyomo[rival](ball)] if rival in in_pyomo else [])]
        judge = worst_case_under(ball)
        yield from sized(f"network-{name}", Network, VECTORISED, solved(ball), *rivals, judge=judge)


def _sets() -> Iterator[Case]:
    from rsome import norm

    kind, box = partial(Newsvendor, items=ITEMS), dro.Box(EPS)
    drops = -EPS * np.array(list(itertools.product((0, 1), repeat=ITEMS)))
    for name, chosen, most in (
        ("box", box, ITEMS),
        ("ball-1", dro.Ball(EPS, norm=1), 1),
        ("budgeted", dro.Budgeted(EPS, 2), 2),
    ):
        rival = peers.rsome(lambda z, most=most: [abs(z) <= EPS, norm(z, 1) <= most * EPS])
        judge = worst_among(drops[np.count_nonzero(drops, axis=1) <= most])
        vertices = peers.pyomo_vertices(drops[np.count_nonzero(drops, axis=1) == most])
        yield from sized(name, kind, VECTORISED, solved(None, chosen), rival, vertices, judge=judge)
    simplex = np.vstack([np.eye(ITEMS), -np.ones(ITEMS)])
    for name, chosen in (
        ("ball-2", dro.Ball(EPS)),
        ("polytope", dro.Polytope(simplex, np.ones(ITEMS + 1))),
        ("nested", dro.Nested([box, dro.Box(2 * EPS)], [0.8, 1.0])),
        ("shrunk", dro.Shrunk(box, 0.5)),
        ("total-budget", dro.TotalBudget(5.0, norm=1)),
        ("wasserstein", dro.Wasserstein(0.5)),
    ):
        rival = transformed("perturbation", chosen, "highs")
        yield from sized(name, kind, VECTORISED, solved(None, chosen), rival)
    rival = replace(peers.pyomo_dual(KL), setup=_with_lowest_demand)
    yield from sized("box-and-kl", kind, VECTORISED, solved(KL, box), rival)
    budget = dro.ColumnBudget(1.0)
    rival = transformed("perturbation", budget, "dro.ipopt")
    yield from sized("column-budget", partial(Example, lasso), COPIED, solved(None, budget), rival)


def _with_lowest_demand(instance: Newsvendor) -> Newsvendor:
    lowered = copy.copy(instance)
    lowered.data = instance.data - EPS
    return lowered.with_scale()


def _models() -> Iterator[Case]:
    """Where no peer is written by hand, the transformation with a plain solver stands in."""
    rivals = peers.conic(KL), peers.pyomo_dual(KL)
    kind = partial(Logistic, features=5)
    yield from sized("logistic", kind, VECTORISED, solved(KL), *rivals, judge=worst_case_under(KL))
    for name, kind, usual, build in (
        ("cvar", partial(Example, cvar), VECTORISED, routes.declared),
        ("mean-cvar", partial(Example, mean_cvar), VECTORISED, routes.declared),
        ("service-level", partial(Example, service_level), VECTORISED, routes.declared),
        ("log-utility", partial(Portfolio, assets=5), VECTORISED, _log_utility),
        ("quadratic-recourse", Network, TINY, _quadratic_recourse),
    ):
        rival = transformed("divergence", KL, "dro.ipopt", build)
        yield from sized(name, kind, usual, solved(KL, build=build), rival)
    kind, judge = partial(Newsvendor, items=200), worst_case_under(CHI_SQUARE)
    rivals = peers.conic(CHI_SQUARE), peers.pyomo_dual(CHI_SQUARE)
    yield from sized("many-items", kind, COPIED, solved(CHI_SQUARE), *rivals, judge=judge)
    tail = dro.CVaR(tail=0.5)
    for name, kind, build in (
        ("whole-orders", partial(Newsvendor, items=10), _whole_orders),
        ("depots-to-open", Network, _depots_to_open),
    ):
        rival = transformed("divergence", tail, "highs", build)
        yield from sized(name, kind, VECTORISED, solved(tail, build=build), rival)
    rival = transformed("divergence", tail, "highs")
    yield from sized(
        "integer-recourse", partial(Example, facility_location), 10, solved(tail), rival
    )


def _interfaces() -> Iterator[Case]:
    kind, judge, box = partial(Newsvendor, items=ITEMS), worst_case_under(KL), dro.Box(EPS)
    dual = peers.pyomo_dual(KL)
    rival = peers.rsome(lambda z: [abs(z) <= EPS])
    yield from sized("rewrite-divergence", kind, COPIED, transformed("divergence", KL, None))
    yield from sized("rewrite-perturbation", kind, COPIED, transformed("perturbation", box, None))
    yield from sized(
        "divergence-and-ipopt",
        kind,
        COPIED,
        transformed("divergence", KL, "dro.ipopt"),
        dual,
        judge=judge,
    )
    yield from sized(
        "perturbation-and-highs",
        kind,
        COPIED,
        transformed("perturbation", box, "highs"),
        rival,
        peers.pyomo_vertices([[-EPS] * ITEMS]),
        judge=worst_among([-EPS]),
    )
    yield from sized("named-solver", kind, COPIED, solved(KL, solver="highs"), dual, judge=judge)
    yield from sized("interval", kind, VECTORISED, routes.interval())
    rivals = (
        _at_each_radius(peers.extensive_form(), peers.conic),
        _at_each_radius(peers.pyomo_extensive_form(), peers.pyomo_dual),
    )
    yield from sized("frontier", kind, VECTORISED, Side("dro.frontier", _frontier), *rivals)
    rivals = (
        Side("HiGHS on each sample", _evaluation_by_highs, from_pyomo=False),
        Side("Pyomo and HiGHS on each sample", _evaluation_in_pyomo),
    )
    yield from sized("evaluate", Network, VECTORISED, Side("dro.evaluate", _evaluation), *rivals)
    yield from sized("command-line", kind, VECTORISED, routes.command_line())


WIDE = {
    "wide": [
        replace(case, name=f"wide-{case.name}", tenth=case.tenth and f"wide-{case.tenth}")
        for cases in (_declarations, _divergences, _sets, _models, _interfaces)
        for case in cases()
    ]
}
