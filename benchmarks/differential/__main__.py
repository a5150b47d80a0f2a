"""python -m benchmarks.differential --models 5000"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter

from benchmarks.differential.checks import run


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the package with an independent oracle.")
    parser.add_argument("--models", type=int, default=200, help="how many random models")
    parser.add_argument("--seed", type=int, default=0, help="the first model's seed")
    arguments = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)
    verdicts: Counter[str] = Counter()
    checks: Counter[str] = Counter()
    faulty = 0
    for seed in range(arguments.seed, arguments.seed + arguments.models):
        report = run(seed)
        verdicts[report.verdict] += 1
        checks.update(report.checks)
        faulty += bool(report.faults)
        for fault in report.faults:
            print(f"seed {seed}, {fault}", flush=True)
    for title, counts in (("Models", verdicts), ("Checks", checks)):
        print(f"{title}:", ", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(f"{faulty} of {arguments.models} models show a fault.")
    return int(faulty > 0)


if __name__ == "__main__":
    sys.exit(main())
