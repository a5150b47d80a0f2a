"""Runs a case: our side, then each peer, and a verdict."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.timing import Answer, Side, Timing, timed

AGREEMENT = 1e-5  # a peer this close to our value is right; every side is asked for 1e-6
PAST_TARGET = 1.25  # a peer is stopped this far beyond the target ratio
LEAST_CAP = 0.5
JUDGE_CAP = 300.0
MOST_GROWTH = 12.0


@dataclass
class Case:
    name: str
    instance: Callable[[], Any]
    ours: Side
    peers: Sequence[Side] = ()
    target: float = 1.0  # the least ratio of the fastest right peer's time to ours
    # The true worst case of a decision. Without it, each side's own value is taken on trust.
    judge: Callable[[Any, Any], float] | None = None
    known: float | None = None  # a published value, to the digits given
    cap: float = 90.0  # seconds for our side
    memory_mb: float | None = None
    tenth: str | None = None  # the same case with a tenth of the samples
    others: Sequence[Side] = ()  # timed and shown like peers, but the target is not against them


@dataclass
class PeerResult:
    name: str
    seconds: float
    state: str  # right, wrong, baseline, capped or failed
    value: float | None = None
    true_value: float | None = None
    peak_mb: float = 0.0
    error: str = ""


@dataclass
class Result:
    name: str
    seconds: float
    peak_mb: float
    added_mb: float
    value: float | None
    note: str
    true_value: float | None = None
    peers: list[PeerResult] = field(default_factory=list)
    others: list[PeerResult] = field(default_factory=list)
    ratio: float | None = None
    at_least: bool = False  # the fastest peer that may be right was capped
    target: float | None = None
    growth: tuple[float, float] | None = None  # of time and memory, over a tenth of the samples
    misses: list[str] = field(default_factory=list)
    undecided: str = ""


def compare(case: Case, earlier: dict[str, Result], longest: float, ours_only: bool) -> Result:
    """`longest` is the most seconds that a peer gets."""
    instance = case.instance()
    ours = timed(case.ours, instance, case.cap)
    answer = ours.answer
    result = Result(case.name, ours.seconds, ours.peak_mb, ours.added_mb, answer.value, answer.note)
    if ours.error or ours.capped:
        result.misses.append(ours.error or f"not done in {case.cap:g} s")
        return result
    if case.peers and not ours_only:
        result.peers = _race(case, case.peers, instance, result, longest)
        _hold_to_target(case, result)
    if not ours_only:
        result.others = _race(case, case.others, instance, result, longest)
    finished = any(peer.state in ("right", "wrong") for peer in result.peers + result.others)
    if case.judge is not None and (finished or instance.quick_to_judge):
        result.true_value = _judged(case, instance, answer)
    _check(case, answer, result, earlier.get(case.tenth or ""))
    return result


def _race(
    case: Case, sides: Sequence[Side], instance: Any, result: Result, longest: float
) -> list[PeerResult]:
    peers = []
    cap = min(max(PAST_TARGET * max(case.target, 2) * result.seconds, LEAST_CAP), longest)
    for side in sides:
        peer = _peer(case, instance, side, timed(side, instance, cap), result)
        peers.append(peer)
        if peer.state in ("right", "baseline"):  # a slower peer cannot change the ratio
            cap = min(cap, max(peer.seconds, LEAST_CAP))
    return peers


def fastest_of(peers: list[PeerResult]) -> PeerResult | None:
    """Of those that may be right."""
    rivals = [peer for peer in peers if peer.state not in ("wrong", "failed")]
    return min(rivals, key=lambda peer: (peer.seconds, peer.state == "capped"), default=None)


def _hold_to_target(case: Case, result: Result) -> None:
    result.target = case.target
    if (fastest := fastest_of(result.peers)) is None:
        result.undecided = "no peer is right"
        return
    result.ratio, result.at_least = fastest.seconds / result.seconds, fastest.state == "capped"
    if result.ratio < case.target:
        if result.at_least:
            result.undecided = "raise --cap"
        else:
            result.misses.append("time")


def _peer(case: Case, instance: Any, side: Side, timing: Timing, ours: Result) -> PeerResult:
    value = timing.answer.value
    peer = PeerResult(side.name, timing.seconds, "", value, None, timing.peak_mb, timing.error)
    if timing.error or timing.capped or side.baseline:
        peer.state = "failed" if timing.error else "capped" if timing.capped else "baseline"
        return peer
    peer.true_value = value if case.judge is None else _judged(case, instance, timing.answer)
    peer.state = "right" if _agree(peer.true_value, ours.value) else "wrong"
    if peer.state == "wrong" and case.judge and instance.sense * (peer.true_value - ours.value) < 0:
        ours.misses.append(f"{side.name} found a better decision")
    return peer


def _judged(case: Case, instance: Any, answer: Answer) -> float:
    judge = Side("judge", lambda given: Answer(case.judge(given, answer.decision)))
    value = timed(judge, instance, JUDGE_CAP, repeats=1).answer.value
    return math.nan if value is None else value


def _check(case: Case, answer: Answer, result: Result, tenth: Result | None) -> None:
    if answer.status != "optimal":
        result.misses.append(f"status {answer.status}")
    if result.true_value is not None and not _agree(result.true_value, answer.value):
        result.misses.append(f"the decision's true value is {result.true_value:.8g}")
    if case.known is not None and not math.isclose(answer.value, case.known, rel_tol=2e-6):
        result.misses.append(f"the known value is {case.known}")
    if case.memory_mb is not None and result.peak_mb > case.memory_mb:
        result.misses.append("memory")
    if tenth is not None and tenth.added_mb > 0:
        result.growth = result.seconds / tenth.seconds, result.added_mb / tenth.added_mb
        if max(result.growth) > MOST_GROWTH:
            result.misses.append("growth")


def _agree(value: float | None, other: float | None) -> bool:
    return value is not None and other is not None and math.isclose(value, other, rel_tol=AGREEMENT)
