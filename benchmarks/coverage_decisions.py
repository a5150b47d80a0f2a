"""How far the robust decision lies from the true optimum as the sample grows (DGN, section 5).

python -m benchmarks.coverage_decisions
"""

import numpy as np

import pyomo_dro as dro
from benchmarks.coverage_problems import PROBLEMS
from pyomo_dro.scenarios.describe import describe

SIZES = (100, 1000, 10_000, 100_000)
REPLICATIONS = 10


def relative_error(case, n, replication):
    samples = case.sampler(np.random.default_rng([2, n, replication]), n)
    dro.declare_samples(case.model, samples, first_stage=describe(case.model).decisions)
    found = dro.solve(case.model, dro.EmpiricalLikelihood()).decision
    errors = [found[name] - value for name, value in case.decision.items()]
    return np.linalg.norm(errors) / np.linalg.norm(list(case.decision.values()))


def main():
    print("| problem |", " | ".join(f"n = {n:,}" for n in SIZES), "|")
    print("|---|" + "--:|" * len(SIZES))
    for name in ("portfolio", "newsvendor", "cvar_normal", "cvar_t3", "cvar_t5"):
        case = PROBLEMS[name]()
        errors = [[relative_error(case, n, k) for k in range(REPLICATIONS)] for n in SIZES]
        print(f"| {name} |", " | ".join(f"{mean:.4f}" for mean in np.mean(errors, axis=1)), "|")


if __name__ == "__main__":
    main()
