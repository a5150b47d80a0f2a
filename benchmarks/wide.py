"""Every feature through every interface, at a tiny size, a usual one, and ten times that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyomo.environ as pyo

import pyomo_dro as dro
from benchmarks import peers, routes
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
    for n in sorted({min(TINY, usual), usual, 10 * usual}):
        tenth = f"{name}-{usual}" if n > usual >= VECTORISED else None
        yield Case(f"{name}-{n}", partial(kind, n), ours, rivals, judge=judge, cap=CAP, tenth=tenth)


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


def _conic_frontier(instance: Any) -> Answer:
    peers.extensive_form().run(instance)
    for radius in RADII[1:]:
        peers.conic(dro.ChiSquare(radius=radius)).run(instance)
    return Answer()


def _evaluation(instance: Network) -> Answer:
    model = instance.model()
    model.stock.set_values(dict.fromkeys(model.stock, 30.0))
    return Answer(dro.evaluate(model).mean)


def _evaluation_by_highs(instance: Network) -> Answer:
    return Answer(instance.losses(np.full(instance.depots, 30.0)).mean())


def _declarations() -> Iterator[Case]:
    rival, judge = peers.conic(CHI_SQUARE), worst_case_under(CHI_SQUARE)
    for name, kind, usual, build in (
        ("samples", partial(Newsvendor, items=5), VECTORISED, routes.declared),
        ("scenarios", partial(Newsvendor, items=5), COPIED, routes.written_out),
        ("builder", partial(Newsvendor, items=5), COPIED, routes.from_builder),
        ("mpisppy", partial(Newsvendor, items=5), COPIED, routes.from_mpisppy),
        ("smps", partial(Smps, "baa99"), VECTORISED, routes.declared),
    ):
        yield from sized(name, kind, usual, solved(CHI_SQUARE, build=build), rival, judge=judge)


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
        rivals = [rival(ball), *([peers.pyomo_dual(ball)] if rival is peers.conic else [])]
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
        yield from sized(name, kind, VECTORISED, solved(None, chosen), rival, judge=judge)
    simplex = np.vstack([np.eye(ITEMS), -np.ones(ITEMS)])
    for name, chosen, usual in (
        ("ball-2", dro.Ball(EPS), VECTORISED),
        ("polytope", dro.Polytope(simplex, np.ones(ITEMS + 1)), VECTORISED),
        ("nested", dro.Nested([box, dro.Box(2 * EPS)], [0.8, 1.0]), VECTORISED),
        ("shrunk", dro.Shrunk(box, 0.5), VECTORISED),
        ("total-budget", dro.TotalBudget(5.0, norm=1), VECTORISED),
        ("wasserstein", dro.Wasserstein(0.5), VECTORISED),
    ):
        yield from sized(name, kind, usual, solved(None, chosen))
    yield from sized("box-and-kl", kind, VECTORISED, solved(KL, box))
    yield from sized(
        "column-budget", partial(Example, lasso), COPIED, solved(None, dro.ColumnBudget(1.0))
    )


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
    kind, rival = partial(Newsvendor, items=200), peers.conic(CHI_SQUARE)
    judge = worst_case_under(CHI_SQUARE)
    yield from sized("many-items", kind, COPIED, solved(CHI_SQUARE), rival, judge=judge)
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
        judge=worst_among([-EPS]),
    )
    yield from sized("named-solver", kind, COPIED, solved(KL, solver="highs"), dual, judge=judge)
    yield from sized("interval", kind, VECTORISED, routes.interval())
    rival = Side("Clarabel at each radius", _conic_frontier, peers.WITH_SCALE, baseline=True)
    yield from sized("frontier", kind, VECTORISED, Side("dro.frontier", _frontier), rival)
    rival = Side("HiGHS on each sample", _evaluation_by_highs)
    yield from sized("evaluate", Network, VECTORISED, Side("dro.evaluate", _evaluation), rival)
    yield from sized("command-line", kind, VECTORISED, routes.command_line())


WIDE = {
    "wide": [
        replace(case, name=f"wide-{case.name}", tenth=case.tenth and f"wide-{case.tenth}")
        for cases in (_declarations, _divergences, _sets, _models, _interfaces)
        for case in cases()
    ]
}
