"""The commands of `pyomo-dro`. Each one's docstring is its help.

A new command is one function here: `Job.call` gives a public call the model and its flags.
"""

from __future__ import annotations

import shlex
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from pyomo.core import Objective, TransformationFactory

import pyomo_dro as dro
from pyomo_dro.cli.job import ROWS, Job
from pyomo_dro.cli.set_flags import BASES, NONE
from pyomo_dro.cli.starter import write_starter
from pyomo_dro.cli.tables import NamedValues
from pyomo_dro.control import Control
from pyomo_dro.display import paragraph
from pyomo_dro.errors import DROError, OptionError
from pyomo_dro.reports.counterpart import SUFFIXES, write_counterpart
from pyomo_dro.reports.output import TABLE_SUFFIXES
from pyomo_dro.reports.page import BASELINE_SECONDS, PAGE_SUFFIXES, price_of_robustness, write_page
from pyomo_dro.scenarios.multistage.describe import is_multistage
from pyomo_dro.whole_files import checked_target

PATIENCE = 2.0  # seconds, after which a command says what it is waiting for
CUT_SHORT = ("time_limit", "interrupted")
TUNING = "--sizes --vary --folds --criterion --worst --block-length --jobs --time-order"


@dataclass(frozen=True)
class Command:
    run: Callable[[Job], None]
    flags: list[str]  # of `COMMAND_FLAGS`
    suffixes: tuple[str, ...] = TABLE_SUFFIXES  # that --output may have
    output: str | None = None  # its default
    solves: bool = True  # and so takes the `SOLVING_FLAGS`


COMMANDS: list[Command] = []


def command(flags: str = "", **settings: Any) -> Callable[[Callable[[Job], None]], Any]:
    def register(run: Callable[[Job], None]) -> Callable[[Job], None]:
        COMMANDS.append(Command(run, flags.split(), **settings))
        return run

    return register


def run(options: Namespace, out: TextIO) -> str:
    """Carry out the command, and return the status of its robust solve, if it has one."""
    job = Job(options, out)
    if job.given("output"):
        job.target()  # before the work, not after it
    # A builder or a sampler runs again later, so its errors can come from any call.
    with job.source.pointing_at_lines() if job.given("model") else nullcontext():
        options.command.run(job)
    return job.status


@command(solves=False)
def init(job: Job) -> None:
    """write a starter model and its data"""
    paths = write_starter(job.options.folder)
    job.wrote(paths, f" Next: pyomo-dro solve {shlex.quote(str(paths[0]))}")


@command("--given --start --no-interval --block-length --iterations --policy --jobs")
def solve(job: Job) -> None:
    """find the robust decision, its value and the confidence interval"""
    sets, start = job.sets(), time.monotonic()
    solution = _solved(job, sets)
    job.show(solution, solution.decision)
    if is_multistage(job.model):
        job.options.no_interval = True
    if len(solution.decision) > ROWS and not job.given("json", "output"):
        job.tell("--output decision.csv writes the whole decision.")
    if not job.given("json", "no_interval", "given") and job.status not in CUT_SHORT:
        if time.monotonic() - start > PATIENCE:
            job.tell("The interval takes several more solves. --no-interval leaves it out.")
        found = _attempt("confidence interval", partial(job.call, dro.confidence_interval))
        for part in [found, *price_of_robustness([solution, found])]:
            job.print("\n" + (paragraph(part) if isinstance(part, str) else part.summary(ROWS)))


@command("--side --block-length")
def interval(job: Job) -> None:
    """find a confidence interval for the true optimal value"""
    job.show(job.call(dro.confidence_interval, divergence=_ball_of_interval(job)))


@command("--test --decision --worst --block-length --iterations")
def evaluate(job: Job) -> None:
    """score a decision, on held-out samples or on the model's own"""
    job.show(job.call(dro.evaluate, samples=job.held_out, decision=_decision(job)))


@command("--name --given --start --test --decision")
def by_scenario(job: Job) -> None:
    """show a variable or an Expression in each scenario, or in each held-out sample"""
    found: dro.Solution | dro.Performance
    if job.given("decision") or job.held_out is not None:
        found = job.call(dro.evaluate, samples=job.held_out, decision=_decision(job))
    else:
        found = _solved(job, job.sets())
    name = job.options.name
    job.show(NamedValues(name, found.by_scenario(name), "By scenario"))


@command("--name --given --start")
def duals(job: Job) -> None:
    """show what one more unit of a constraint's limit is worth"""
    name = job.options.name
    job.show(NamedValues(name, _solved(job, job.sets()).duals(name), "Duals"))


@command("--decisions --test --worst --block-length")
def compare(job: Job) -> None:
    """score saved decisions against the first of them, on the same samples"""
    _refuse_sets(job, "The decisions are already solved")
    paths = job.options.decisions
    stems = [Path(path).stem for path in paths]
    named = dict(zip(stems if len(set(stems)) == len(stems) else paths, paths, strict=True))
    job.show(job.call(dro.compare, decisions=named, samples=job.held_out))


@command()
def value_of_information(job: Job) -> None:
    """find the value of the stochastic solution (VSS) and of perfect information (EVPI)"""
    _refuse_sets(job, "These values are for the scenarios as given")
    job.show(job.call(dro.value_of_information))


@command("--given --sizes --vary --test --worst")
def frontier(job: Job) -> None:
    """solve over a range of sizes, to see what robustness costs and buys"""
    found = job.call(dro.frontier, **job.varied_sets(), samples=job.held_out)
    job.status = next((one for one in found.table["status"] if one != "optimal"), "")
    job.show(found)


@command(f"{TUNING} --no-features")
def tune(job: Job) -> None:
    """choose a set's size by cross-validation"""
    job.show(job.call(dro.tune, **job.varied_sets()))


@command(
    "--window --step --growing --periods --no-features --refit "
    "--tune --sizes --vary --folds --criterion --worst",
    suffixes=TABLE_SUFFIXES + PAGE_SUFFIXES,
)
def backtest(job: Job) -> None:
    """replay history, deciding each period from the samples before it"""
    sets = job.varied_sets() if job.given("tune", "sizes") else job.sets()
    found = job.call(dro.backtest, **sets)
    job.status = found.status
    job.show(found)


@command("--n --replications --side --block-length --jobs")
def coverage(job: Job) -> None:
    """count how often the intervals hold the truth, on samples drawn from the scenarios"""
    job.options.sizes = job.options.n
    found = job.call(dro.coverage, divergence=_ball_of_interval(job))
    job.status = "time_limit" if found.unfinished else ""
    job.show(found)


@command(
    f"--test --tune {TUNING} --no-interval --no-frontier --iterations",
    suffixes=PAGE_SUFFIXES,
    output="report.html",
)
def report(job: Job) -> None:
    """write the decision, the interval and the plots to one HTML page"""
    options, start, held_out = job.options, time.monotonic(), job.held_out
    if is_multistage(job.model):
        options.no_interval = options.no_frontier = True
    tuning = job.call(dro.tune, **job.varied_sets(), use_features=False) if options.tune else None
    sets = job.sets() if tuning is None else {kind: getattr(tuning, kind) for kind in BASES}
    solution = _solved(job, sets)
    calls: dict[str, Callable[[], Any]] = {}
    if held_out is not None:
        score = partial(job.call, dro.evaluate, samples=held_out, decision=solution)
        calls["held-out score"] = score
    if job.status not in CUT_SHORT and not options.no_interval:
        calls["confidence interval"] = partial(job.call, dro.confidence_interval)
        calls["profile"] = partial(job.call, dro.profile)
    if job.status not in CUT_SHORT and not options.no_frontier:
        varied = job.varied_sets() if tuning else sets | {"perturbation": solution.perturbation}
        calls["frontier"] = partial(job.call, dro.frontier, **varied, samples=held_out)
    parts: list[Any] = [solution]
    with Control().stoppable() as stop:
        for name, call in calls.items():
            if time.monotonic() - start > PATIENCE:
                job.tell(f"Working out the {name}. Ctrl-C writes the page without it.")
            parts.append(_attempt(name, call))
    job.status = stop.reason or job.status
    parts += [f"No {name}: interrupted." for name in list(calls)[len(parts) - 1 :]]
    control = Control.within(options.time_limit or BASELINE_SECONDS)
    if job.status == "interrupted":
        control.interrupted.set()
    parts += [tuning] if tuning else []
    for remark in write_page(job.target(), parts, job.model, control=control):
        job.tell(remark)
    job.status = "interrupted" if control.interrupted.is_set() else job.status
    job.wrote([job.target()])


@command(suffixes=SUFFIXES, output="counterpart.nl", solves=False)
def export(job: Job) -> None:
    """write the robust counterpart as a .nl, .lp or .mps file"""
    target = job.target()
    write_counterpart(job.model, target=target, **job.sets())
    objective = next(job.model.component_data_objects(Objective, active=True))
    if target.suffix.lower() == ".mps" and not objective.is_minimizing():
        job.tell("An .mps file minimises, so the objective is negated.")
    job.wrote([target])


def _solved(job: Job, sets: dict[str, Any]) -> dro.Solution:
    if is_multistage(job.model):
        return _trained(job, sets)
    for flag in job.given("iterations", "policy"):
        raise OptionError(f"--{flag} is for a model with more than two stages. Leave it out.")
    solution = job.call(dro.solve, **sets)
    job.status = solution.status
    return solution


def _trained(job: Job, sets: dict[str, Any]) -> dro.Solution:
    path = job.given("policy").get("policy")
    if path is not None:
        checked_target(path, (".json",))  # before the work, not after it
    training = job.training()
    solution = job.call(dro.solve, **sets, training=training)
    assert isinstance(solution, dro.MultistageSolution)
    # SDDP usually ends with an open gap, and that is no failure.
    is_open = (solution.method, solution.status) == ("SDDP", "stalled")
    job.status = "" if is_open else solution.status
    if path is not None:
        solution.policy.save(path)
        job.tell(f"Wrote {path}.")
    return solution


def _decision(job: Job) -> Any:
    """The decision in the file of --decision, or else that of a solve."""
    sets = job.sets(NONE if job.options.decision else None)
    if job.options.decision is None:
        solution = _solved(job, sets)
        used = [repr(one) for one in (solution.divergence, solution.perturbation) if one]
        job.tell(f"Solved with {' and '.join(used) or 'no set'}: {solution.status}.")
        return solution
    if job.given("divergence", "perturbation"):
        raise OptionError("--decision is already solved, so a set does not apply. Keep one.")
    return job.options.decision


def _refuse_sets(job: Job, reason: str) -> None:
    if any(job.sets(NONE).values()):
        raise OptionError(f"{reason}, so a set does not apply. Leave it out.")


def _ball_of_interval(job: Job) -> dro.Divergence | None:
    """The divergence of l_n and u_n. A perturbation goes into the model, where intervals see it."""
    divergence, perturbation = job.sets(NONE).values()
    if perturbation is not None:
        TransformationFactory("dro.perturbation").apply_to(job.model, perturbation=perturbation)
    if divergence is not None and divergence.confidence == job.options.confidence is not None:
        divergence.confidence = None  # the interval sizes the ball itself, for its own side
    return divergence


def _attempt(name: str, step: Callable[[], Any]) -> Any:
    """A further result, or a sentence on why there is none: the decision stands without it."""
    try:
        return step()
    except DROError as error:
        return f"No {name}: {error}"
