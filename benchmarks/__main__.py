"""Time pyomo_dro beside its peers, from the data to the answer, and print a Markdown table."""

from __future__ import annotations

import argparse
import dataclasses
import fnmatch
import importlib
import json
import os
import pkgutil
import platform
import sys
import time

from benchmarks import timing
from benchmarks.backtests import BACKTESTS
from benchmarks.builders import BUILDERS
from benchmarks.chance import CHANCE
from benchmarks.comparison import Case, PeerResult, Result, compare, fastest_of
from benchmarks.continuous import CONTINUOUS
from benchmarks.instances import MissingDataError
from benchmarks.mean_cvar import MEAN_CVAR
from benchmarks.perturbed import PERTURBED
from benchmarks.planning import PLANNING
from benchmarks.stops import STOPS
from benchmarks.targets import TARGETS
from benchmarks.wide import WIDE

GROUPS = CHANCE | PLANNING | CONTINUOUS | PERTURBED | STOPS | TARGETS | WIDE | MEAN_CVAR | BACKTESTS
GROUPS |= BUILDERS
STUDIES = (
    "multistage",
    "chance_study",
    "coverage_study",
    "coverage_cost",
    "coverage_decisions",
    "coverage_search",
    "coverage_smps",
)
COLUMNS = (
    *("Case", "Seconds", "Peak MB", "Answer", "Peers", "Ratio", "Target"),
    *("Ratio to others", "Growth", "Verdict"),
)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"These print their own tables, as python -m benchmarks.NAME: {', '.join(STUDIES)}.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        help=f"cases, patterns such as 'farmer*', or groups: {', '.join(GROUPS)}",
    )
    parser.add_argument("--list", action="store_true", help="name the cases, and run none")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each case")
    parser.add_argument("--ours-only", action="store_true", help="run no peers")
    parser.add_argument("--cap", type=float, default=60, help="most seconds for a peer (60)")
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, on a busy machine")
    options = parser.parse_args(arguments)
    timing.clock = timing.cpu_seconds if options.cpu else time.perf_counter
    cases = {}
    for name in options.names or GROUPS:
        matches = _matching(name)
        if not matches:
            parser.error(f"no case or group matches {name!r}; --list names them")
        cases.update((case.name, case) for case in matches)
    if options.list:
        print("\n".join(cases))
        return 0

    _import_everything()
    if not options.json:
        print(
            f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n"
        )
        print(_line(COLUMNS), _line(["---"] * len(COLUMNS)), sep="\n", flush=True)
    results: dict[str, Result] = {}
    for name, case in cases.items():
        try:
            result = results[name] = compare(case, results, options.cap, options.ours_only)
        except MissingDataError as error:
            print(f"Skipped {name}: {error}", file=sys.stderr)
            continue
        print(json.dumps(dataclasses.asdict(result)) if options.json else _row(result), flush=True)
    return int(any(result.misses for result in results.values()))


def _matching(name: str) -> list[Case]:
    everything = (case for group in GROUPS.values() for case in group)
    return GROUPS.get(name) or [case for case in everything if fnmatch.fnmatch(case.name, name)]


def _import_everything() -> None:
    """So that no side is timed while it imports."""
    package = importlib.import_module("pyomo_dro")
    own = [module.name for module in pkgutil.walk_packages(package.__path__, "pyomo_dro.")]
    for name in [*own, "scipy.optimize", "scipy.special", "scipy.stats", "casadi", "rsome.dro"]:
        if not name.endswith("__main__"):
            importlib.import_module(name)
    sys.modules["casadi"].load_nlpsol("ipopt")


def _row(result: Result) -> str:
    answer = ["" if result.value is None else f"{result.value:.8g}", result.note]
    verdict = "missed: " + "; ".join(result.misses) if result.misses else result.undecided or "ok"
    return _line(
        [
            result.name,
            f"{result.seconds:.3g}",
            f"{result.peak_mb:.0f}",
            " ".join(filter(None, answer)),
            "; ".join(map(_peer, result.peers + result.others)),
            _ratio(result.peers, result),
            "" if result.target is None else _times(result.target),
            _ratio(result.others, result),
            ""
            if result.growth is None
            else "time {}, memory {}".format(*map(_times, result.growth)),
            verdict,
        ]
    )


def _ratio(peers: list[PeerResult], ours: Result) -> str:
    if (peer := fastest_of(peers)) is None:
        return ""
    return "≥ " * (peer.state == "capped") + _times(peer.seconds / ours.seconds)


def _times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 10 else 2}f}x"


def _peer(peer: PeerResult) -> str:
    if peer.state == "failed":
        return f"{peer.name} failed ({peer.error[:60]})"
    text = f"{peer.name} {'> ' * (peer.state == 'capped')}{peer.seconds:.3g} s"
    if peer.true_value is not None:
        text += f" ({peer.true_value:.8g}{', wrong' * (peer.state == 'wrong')})"
    return text


def _line(cells: list[str] | tuple[str, ...]) -> str:
    return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"


if __name__ == "__main__":
    sys.exit(main())
