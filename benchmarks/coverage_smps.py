"""Intervals from one sample of each classic SMPS problem, beside the known optimal values.

python -m benchmarks.coverage_smps [PROBLEM ...]
"""

import sys

import pyomo_dro as dro
from benchmarks.coverage_problems import outside

# The sample size, and the known value: exact for LandS, and otherwise Linderoth, Shapiro and
# Wright's upper estimate.
PROBLEMS = {
    "lands3": (10_000, 225.6294),
    "20term": (100, 254_311.55),
    "ssn": (100, 9.913),
    "storm": (100, 15_498_739),
}


def main():
    print("| Instance | n | Sample optimum | Interval | [l_n, u_n] | Known value |")
    print("|---|--:|--:|---|---|--:|")
    for name in sys.argv[1:] or PROBLEMS:
        n, known = PROBLEMS[name]
        [core] = outside(f"smps/{name}").glob("*.cor")
        ci = dro.confidence_interval(dro.read_smps(core, samples=n, seed=0))
        digits = 2 if known < 1000 else 0
        figures = ci.saa, ci.lower, ci.upper, ci.l_n, ci.u_n, known
        cells = [f"{figure:,.{digits}f}" for figure in figures]
        print("| {} | {:,} | {} | [{}, {}] | [{}, {}] | {} |".format(name, n, *cells), flush=True)


if __name__ == "__main__":
    main()
