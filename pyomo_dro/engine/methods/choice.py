"""Which method to run, and why. The order of the methods depends on the program's structure.

The thresholds are break-even points between two methods on the benchmarks.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pyomo_dro.engine.methods.extensive import MOST_NONZEROS
from pyomo_dro.engine.oracles.outputs import Oracles
from pyomo_dro.engine.program import Program

_SMALL_LP = 3000  # nonzeros that HiGHS solves in the time of Benders' first few rounds
_NONZEROS_PER_DECISION = 250  # Benders needs about one more round for each decision
_ROBUST_NONZEROS_PER_DECISION = 750  # skewed losses take many weightings, and each is an LP solve
_NONZEROS_PER_INTEGER_MODEL_DECISION = 1000  # and more where it also has a tree to search
_SMALL_MILP = 20_000  # nonzeros from which a master with a strong lower bound is quicker
# Between these nonzeros and `_SMALL_MILP`, and up to this many decisions, the tree beat the
# extensive form on 24 of 30 planning models, often tenfold.
_TINY_MILP, _NARROW = 1000, 32
_TRIAL_ROUNDS = 40  # all but one of those wins took under 35 integer points
_FEW_SCENARIOS = 10  # decomposing fewer saves nothing
_FEW_INTEGER_SCENARIOS = 4
_MOST_ENUMERATED = 16  # binary decisions: with integer recourse, cuts exclude them one at a time
_WIDE, _WIDE_NONZEROS = 500, 3e6  # decisions from which a bundle is slower than such an LP
_MANY_DECISIONS = 50  # from which a cut for each part repays its larger master
# From this many decisions, and this many in a part, the working set beats single cuts.
_MANY_FOR_A_BUNDLE, _WIDE_PART = 14, 3
_MOST_DENSE, _MOST_PIECE_NONZEROS = 400, 2e7  # decisions in a Hessian, and numbers written out
_MOST_DENSE_ROWS, _MOST_DENSE_NUMBERS = 150, 5e7  # of a scenario, and in all: about 400 MB
_NONZEROS_IN_A_SECOND, _LP_GROWTH = 1e5, 1.5  # of an extensive form under a divergence
_NONLINEAR_NONZEROS_IN_A_SECOND = 3e3  # in Ipopt, with its solves to scale and to prove a bound
_LEAST_SECONDS = 0.5  # no one minds this wait, and small solves stay repeatable
_LARGE_PART = 100  # nonzeros, from which a part has too many bases for bunching
_SPLITTING = 3  # times as many parts make up for the rows that are left out
_MOST_BATCHES = 20  # each has its own parts
_SCENARIOS_PER_DECISION = 200  # a multi-cut master grows with the scenarios


class Method(enum.StrEnum):
    EXTENSIVE_FORM = "extensive form"
    BENDERS = "Benders"
    MULTI_CUT = "multi-cut Benders"
    BY_PART = "disaggregated Benders"
    BY_KINK = "working set"
    INTERIOR_POINT = "interior point"
    BRANCH_AND_CUT = "branch-and-Benders-cut"


DECOMPOSITIONS = [method for method in Method if method is not Method.EXTENSIVE_FORM]


class Choice(NamedTuple):
    method: Method
    reason: str


def choose_method(
    oracles: Oracles, is_robust: bool, tried: Collection[Method] = ()
) -> Choice | None:
    """The best method that has not been tried, if any applies."""
    choices = (each for each in _ranked(oracles, is_robust) if each.method not in tried)
    return next((each for each in choices if applies(each.method, oracles)), None)


def seconds_to_beat(method: Method, oracles: Oracles, tried: Collection[Method]) -> float:
    """About how long the extensive form would take, where it could take over from this method.

    Other methods hide their bound until late, so their progress cannot be measured.
    """
    program, is_measured = oracles.program, method in (Method.BENDERS, Method.BY_KINK)
    if not is_measured or Method.EXTENSIVE_FORM in tried or program.nonzeros > MOST_NONZEROS:
        return math.inf
    if program.is_quadratic:  # the caller has a nonlinear solver to fall back on
        return 1 + program.nonzeros / _NONLINEAR_NONZEROS_IN_A_SECOND
    if not program.is_linear:
        return math.inf
    return max((program.nonzeros / _NONZEROS_IN_A_SECOND) ** _LP_GROWTH, _LEAST_SECONDS)


class LowerBound(enum.StrEnum):
    PARTS = "a cut for each part of the loss"
    UNCOUPLED_PARTS = "a cut for each part, without the rows that couple the parts"
    GROUP_MEANS = "a copy of the recourse for each of a few groups of scenarios"


def lower_bounds(oracles: Oracles) -> Iterator[tuple[LowerBound, str]]:
    """What an integer master can be given before its tree is searched, the best first."""
    program = oracles.program
    is_plain = program.is_linear and not program.sides and len(program.batches) <= _MOST_BATCHES
    traits = oracles.convex.traits()
    has_large_parts = program.nonzeros > _LARGE_PART * program.size * traits.part_count
    if is_plain and (traits.is_costly or has_large_parts):
        if oracles.uncoupled.convex.traits().part_count >= _SPLITTING * traits.part_count:
            yield LowerBound.UNCOUPLED_PARTS, "those rows hold no data and no decision"
        if program.has_fixed_recourse:
            yield LowerBound.GROUP_MEANS, "a pass is costly, and the loss is convex in the data"
    yield LowerBound.PARTS, "nothing stronger applies"


def applies(method: Method, oracles: Oracles) -> bool:
    program = oracles.program
    if method is Method.EXTENSIVE_FORM:
        return program.is_linear
    if program.is_tied or (program.terms_hold_recourse and not program.is_linear):
        return False
    if program.has_integer_recourse:
        return method is Method.BRANCH_AND_CUT and not program.sides
    if program.integer.any():
        return method is Method.BRANCH_AND_CUT
    if method is Method.BENDERS:
        return True
    if method is Method.INTERIOR_POINT:
        return _suits_interior_point(program)
    is_plain = program.is_linear and program.dimension > 0 and not program.sides
    if is_plain and method is Method.BY_KINK:
        traits = oracles.convex.traits()
        width = max(
            program.dimension, traits.most_pieces * traits.part_count / len(program.batches)
        )
        is_small = max(program.nonzeros, width * program.size) <= _MOST_PIECE_NONZEROS
        return is_small and traits.most_pieces > 1 and program.dimension <= _MOST_DENSE
    return is_plain and method is not Method.BRANCH_AND_CUT


def suits_multi_cut(oracles: Oracles) -> bool:
    """If a pass is costly."""
    program = oracles.program
    is_few = program.size <= _SCENARIOS_PER_DECISION * program.dimension
    return is_few and applies(Method.MULTI_CUT, oracles)


def _suits_interior_point(program: Program) -> bool:
    one, batches = program.dimension, program.batches
    if not (program.has_quadratic_recourse and one) or len(program.expectations.lower):
        return False
    for batch in batches:
        row, col, source, _ = batch.entries
        if not 0 < batch.row_count <= _MOST_DENSE_ROWS:
            return False
        if source[(row < batch.row_count) & (col > one)].any():
            return False
    numbers = sum(
        b.size * (b.row_count * (b.row_count + 2 * one) + 16 * len(b.integer)) for b in batches
    )
    is_small = one + len(program.rows.limits.lower) <= 2 * _MOST_DENSE
    return is_small and numbers <= _MOST_DENSE_NUMBERS and len(batches) <= _MOST_BATCHES


def _ranked(oracles: Oracles, is_robust: bool) -> Iterator[Choice]:
    program = oracles.program
    if (reason := _why_extensive(oracles, is_robust)) and not _tries_tree(oracles):
        yield Choice(Method.EXTENSIVE_FORM, reason)
    yield Choice(Method.BRANCH_AND_CUT, "there are integer variables, and many scenarios")
    if applies(Method.INTERIOR_POINT, oracles) and oracles.convex.traits().has_quadratic_programs:
        yield Choice(Method.INTERIOR_POINT, "each scenario is a small quadratic program")
    if applies(Method.MULTI_CUT, oracles):
        if suits_multi_cut(oracles) and oracles.convex.traits().is_costly:
            yield Choice(Method.MULTI_CUT, "each scenario needs an LP solve, so every pass counts")
            if program.size < program.dimension and program.nonzeros < _WIDE_NONZEROS / 3:
                yield Choice(Method.EXTENSIVE_FORM, "there are fewer scenarios than decisions")
        if _has_many_parts(oracles):
            yield Choice(Method.BY_PART, "the loss is a sum of about a part for each decision")
        if _has_wide_parts(oracles):
            yield Choice(Method.BY_KINK, "the loss is a sum of maxima in many decisions")
    yield Choice(Method.BENDERS, "a pass over the scenarios is cheap beside writing them out")
    yield Choice(Method.BY_KINK, "the loss is a sum of maxima")
    if program.nonzeros <= MOST_NONZEROS or not any(applies(m, oracles) for m in DECOMPOSITIONS):
        yield Choice(Method.EXTENSIVE_FORM, "no decomposition solves this model")


def is_enumerable(program: Program) -> bool:
    return bool(program.is_binary.all()) and program.dimension <= _MOST_ENUMERATED


def most_tree_rounds(oracles: Oracles) -> float:
    """After which a small extensive form takes over."""
    return _TRIAL_ROUNDS if _why_extensive(oracles, True) and _tries_tree(oracles) else math.inf


def _tries_tree(oracles: Oracles) -> bool:
    """Whether a small integer model is still likely to be quicker by decomposition."""
    program = oracles.program
    can_close = program.integer.all() if program.has_integer_recourse else program.integer.any()
    return bool(
        can_close
        and _TINY_MILP < program.nonzeros < _SMALL_MILP
        and program.dimension <= _NARROW
        and program.size >= _FEW_SCENARIOS
        and not (program.sides or program.is_tied)
        and any(len(batch.integer) for batch in program.batches)
        and next(lower_bounds(oracles))[0] is not LowerBound.UNCOUPLED_PARTS
    )


def _why_extensive(oracles: Oracles, is_robust: bool) -> str | None:
    program = oracles.program
    dimension, nonzeros = program.dimension, program.nonzeros
    if not program.is_linear:
        return None
    if program.has_integer_recourse:
        if not is_enumerable(program) and nonzeros < _SMALL_MILP:
            return "the recourse is integer, under more than a few binary decisions"
        is_small = program.size < _FEW_INTEGER_SCENARIOS
    elif not any(len(batch.integer) for batch in program.batches):
        is_small = not is_robust and nonzeros < _SMALL_LP
    elif program.integer.any():
        is_large = nonzeros > _SMALL_MILP and program.size >= _FEW_SCENARIOS
        if is_large and next(lower_bounds(oracles))[0] is not LowerBound.PARTS:
            return None
        is_small = nonzeros < _NONZEROS_PER_INTEGER_MODEL_DECISION * dimension
    else:
        most = _SMALL_LP + _NONZEROS_PER_DECISION * dimension
        most_if_robust = _ROBUST_NONZEROS_PER_DECISION * max(dimension, 1)
        if is_robust and most_if_robust <= nonzeros < most:
            most = most if oracles.convex.traits().is_costly else most_if_robust
        is_small = nonzeros < most or program.size < _FEW_SCENARIOS
    if is_small and nonzeros <= MOST_NONZEROS:
        return f"it has only {nonzeros:,} nonzeros"
    if dimension > _WIDE and nonzeros < _WIDE_NONZEROS and not _has_many_parts(oracles):
        return f"{dimension:,} decisions would need too many cuts"
    return None


def _has_wide_parts(oracles: Oracles) -> bool:
    dimension, batches = oracles.program.dimension, len(oracles.program.batches)
    parts = oracles.convex.traits().part_count / batches - 1
    return dimension >= max(_MANY_FOR_A_BUNDLE, _WIDE_PART * parts)


def _has_many_parts(oracles: Oracles) -> bool:
    return oracles.program.dimension >= _MANY_DECISIONS and has_part_for_each_decision(oracles)


def has_part_for_each_decision(oracles: Oracles) -> bool:
    program = oracles.program
    if not applies(Method.BY_PART, oracles) or len(program.batches) > _MOST_BATCHES:
        return False
    return 2 * oracles.convex.traits().part_count >= program.dimension * len(program.batches)
