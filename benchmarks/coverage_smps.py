"""Intervals from one sample of each classic SMPS problem, beside the known optimal values.

python -m benchmarks.coverage_smps [PROBLEM ...]
"""

import sys

import pyomo_dro as dro
from benchmarks.coverage_problems import outside

# The sample size, and the known value: exact for LandS, and otherwise Linderoth, Shapiro and
# Wright's upper estimate.
PROBLEMS = {
    "lands3": (1000, 225.6294),
    "20term": (200, 254_311.55),
    "ssn": (200, 9.913),
    "storm": (200, 15_498_739),
}


def main():
    print("| problem | n | known value | default interval | [l_n, u_n] | sample optimum |")
    print("|---|--:|--:|---|---|--:|")
    for name in sys.argv[1:] or PROBLEMS:
        n, known = PROBLEMS[name]
        [core] = outside(f"smps/{name}").glob("*.cor")
        ci = dro.confidence_interval(dro.read_smps(core, samples=n, seed=0))
        digits = 2 if known < 1000 else 0
        figures = known, ci.lower, ci.upper, ci.l_n, ci.u_n, ci.saa
        cells = [f"{figure:,.{digits}f}" for figure in figures]
        print("| {} | {:,} | {} | {} to {} | {} to {} | {} |".format(name, n, *cells), flush=True)


if __name__ == "__main__":
    main()
