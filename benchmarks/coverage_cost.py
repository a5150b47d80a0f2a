"""What an interval and a 20-point frontier cost, in robust solves of the same model.

python -m benchmarks.coverage_cost [--planning [MODEL ...]]
"""

import sys
import time
from functools import partial

import pyomo_dro as dro
from benchmarks.instances import Network, Smps
from benchmarks.planning import Planning
from benchmarks.wide import _quadratic_recourse
from models import cvar, farmer, newsvendor, portfolio

N = 10_000
MODELS = {
    "newsvendor, 20 items": lambda: newsvendor.build(newsvendor.synthetic(N, 20)),
    "portfolio, 20 assets": lambda: portfolio.build(portfolio.synthetic(N, 20)),
    "farmer": lambda: farmer.build(farmer.synthetic(N)),
    "CVaR": lambda: cvar.build(cvar.synthetic(N)),
}


def planning_model(name, *sizes):
    return lambda: Planning(name, *sizes).model()


# Each with the gap that it is solved to.
PLANNING = {
    "chain(50)": (planning_model("chain", 50), 1e-6),
    "order_rule(600)": (planning_model("order_rule", 600), 1e-6),
    "order_rule(6000)": (planning_model("order_rule", 6000), 1e-6),
    "quadratic(2000)": (lambda: _quadratic_recourse(Network(2000)), 1e-6),
    "20term(200)": (lambda: Smps("20term", 200).model(), 1e-6),
    "depots(100,10,30)": (planning_model("depots", 100, 10, 30), 1e-4),
    "depots(200)": (planning_model("depots", 200), 1e-4),
    "depots(1000)": (planning_model("depots", 1000), 1e-4),
    "depots(200,30,60)": (planning_model("depots", 200, 30, 60), 1e-3),
    "commitment(50)": (planning_model("commitment", 50), 3e-3),
    "commitment(200)": (planning_model("commitment", 200), 5e-3),
    "commitment(200,24)": (planning_model("commitment", 200, 24), 1e-2),
}


def seconds(call, runs=3):
    """The least CPU time of some runs."""
    times = []
    for _ in range(runs):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def planning(names):
    dro.confidence_interval(farmer.build(farmer.synthetic(50)))  # so that no import is timed
    print("| model | solve under KL, s | interval, solves |")
    print("|---|--:|--:|")
    for name in names or PLANNING:
        build, tol = PLANNING[name]
        model = build()
        solve = seconds(partial(dro.solve, model.clone(), dro.KL(), tol=tol, progress=False), 1)
        interval = seconds(partial(dro.confidence_interval, model, tol=tol), 1)
        print(f"| {name} | {solve:.2f} | {interval / solve:.1f} |", flush=True)


def main():
    print("| model | robust solve, ms | interval, solves | frontier, solves |")
    print("|---|--:|--:|--:|")
    for name, build in MODELS.items():
        model, ball = build(), dro.EmpiricalLikelihood()
        solve = seconds(partial(dro.solve, model, ball))
        interval = seconds(partial(dro.confidence_interval, model))
        frontier = seconds(partial(dro.frontier, model, ball))
        print(f"| {name} | {1000 * solve:.0f} | {interval / solve:.1f} | {frontier / solve:.1f} |")


if __name__ == "__main__":
    planning(sys.argv[2:]) if "--planning" in sys.argv else main()
