"""The cases that have a speed target of their own, or a published value."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import pyomo_dro as dro
from benchmarks import peers, routes
from benchmarks.comparison import Case
from benchmarks.instances import Farmer, Logistic, Newsvendor, Portfolio, Smps
from benchmarks.routes import solved, worst_case_under
from benchmarks.timing import Answer, Side

RHO = 3.84
CHI_SQUARE, KL = dro.ChiSquare(rho=RHO), dro.KL(rho=RHO)
BALLS = {"chi2": CHI_SQUARE, "kl": KL, "el": dro.EmpiricalLikelihood(rho=RHO)}
# Upper estimates by Linderoth, Shapiro and Wright; LandS over all of its scenarios.
PUBLISHED = {"lands3": 225.6294, "20term": 254_311.55, "ssn": 9.913, "storm": 15_498_739}


def against_both(name: str, instance: Any, ball: Any, target: float) -> Case:
    rivals = [peers.conic(ball), peers.pyomo_dual(ball)]
    return Case(name, instance, solved(ball), rivals, target, worst_case_under(ball))


def against_clarabel(name: str, n: int, target: float) -> Case:
    case = against_both(f"{name}-{n}", partial(Smps, name, n), CHI_SQUARE, target)
    return replace(case, peers=case.peers[:1])


def _building(instance: Newsvendor) -> Answer:
    routes.written_out(instance)
    return Answer()


# The model exists already: neither side's time includes building it.
_WRITTEN_OUT = Case(
    "written-out-3000",
    partial(Newsvendor, 3000),
    Side(
        "dro.solve",
        lambda m: routes.answer_of(dro.solve(m, KL, progress=False)),
        routes.written_out,
    ),
    [
        Side(
            "plain Pyomo and HiGHS",
            partial(routes.plainly_solved, solver="highs"),
            routes.written_out,
            baseline=True,
        )
    ],
    target=5,
)
_REWRITE = Case(
    "written-out-rewrite-3000",
    partial(Newsvendor, 3000),
    replace(routes.transformed("divergence", KL, None, lambda m: m), setup=routes.written_out),
    [Side("building the model", _building, baseline=True)],
)

TARGETS = {
    "divergence": [
        *(
            against_both(f"{name}-{n}-{short}", partial(kind, n), ball, target)
            for name, kind, n, target in (
                ("newsvendor", Newsvendor, 10_000, 100),
                ("portfolio", Portfolio, 100_000, 100),
                ("farmer", Farmer, 10_000, 20),
            )
            for short, ball in BALLS.items()
        ),
        against_both("logistic-100000-kl", partial(Logistic, 100_000), KL, 20),
        against_both(
            "interior-portfolio-10000",
            partial(Portfolio, 10_000, 200, interior=True),
            dro.ChiSquare(radius=0.1),
            100,
        ),
        _WRITTEN_OUT,
        _REWRITE,
    ],
    "perturbation": [
        Case(
            "newsvendor-10000-box",
            partial(Newsvendor, 10_000),
            solved(None, dro.Box(2.0)),
            [replace(solved(), name="the unperturbed solve", baseline=True)],
            target=1 / 3,
            judge=routes.worst_among([-2.0]),
        ),
        Case(
            "farmer-200-box",
            partial(Farmer, 200),
            solved(None, dro.Box(0.1)),
            [peers.rsome(lambda move: [move <= 0.1, move >= -0.1])],
            target=50,
            judge=routes.worst_among([-0.1]),
        ),
    ],
    "recourse": [
        against_clarabel("lands3", 10_000, 20),
        against_clarabel("storm", 200, 15),
        against_clarabel("ssn", 200, 5),
        against_clarabel("20term", 200, 5),
        Case(
            "sslp-kl",
            partial(Smps, "sslp_5_25_50"),
            solved(KL),
            [peers.extensive_form(baseline=True)],
        ),
    ],
    "published": [
        *(
            Case(name, partial(Smps, name), solved(), [peers.extensive_form()], known=value)
            for name, value in (("pgp2", 447.32436), ("baa99", -238.7783), ("sslp_5_25_50", -121.6))
        ),
        *(
            Case(
                f"{name}-{n}-interval",
                partial(Smps, name, n),
                routes.interval(f"(published: {PUBLISHED[name]})"),
            )
            for name, n in (("lands3", 1000), ("20term", 30), ("ssn", 30), ("storm", 30))
        ),
    ],
    "scale": [
        Case(
            "import",
            lambda: None,
            routes.importing("pyomo.environ, pyomo_dro"),
            [routes.importing("pyomo.environ", baseline=True)],
            target=0.75,
        ),
        Case(
            "newsvendor-100000",
            partial(Newsvendor, 100_000),
            solved(KL),
            judge=worst_case_under(KL),
        ),
        Case(
            "newsvendor-1000000",
            partial(Newsvendor, 1_000_000),
            solved(KL),
            judge=worst_case_under(KL),
            memory_mb=2000,
            tenth="newsvendor-100000",
        ),
        Case("lands3-1000000", partial(Smps, "lands3"), solved(), known=PUBLISHED["lands3"]),
        Case(
            "storm-1000-dask",
            partial(Smps, "storm", 1000),
            routes.on_workers(2, CHI_SQUARE),
            [routes.on_workers(1, CHI_SQUARE)],
            target=1.6,
        ),
    ],
    "large": [against_clarabel("ssn", 1000, 10), against_clarabel("20term", 1000, 10)],
}
