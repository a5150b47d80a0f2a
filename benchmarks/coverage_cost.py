"""What an interval and a 20-point frontier cost, in robust solves of the same model.

python -m benchmarks.coverage_cost
"""

import time
from functools import partial

import pyomo_dro as dro
from models import cvar, farmer, newsvendor, portfolio

N = 10_000
MODELS = {
    "newsvendor, 20 items": lambda: newsvendor.build(newsvendor.synthetic(N, 20)),
    "portfolio, 20 assets": lambda: portfolio.build(portfolio.synthetic(N, 20)),
    "farmer": lambda: farmer.build(farmer.synthetic(N)),
    "CVaR": lambda: cvar.build(cvar.synthetic(N)),
}


def seconds(call):
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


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
    main()
