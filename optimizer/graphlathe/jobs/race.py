"""Races runtimes, each on our graph and on the upload, and delivers the fastest that is right.

A first heat has each runtime at its usual settings. What the tuning budget allows then goes to
other settings and other forms of our graph, for the runtimes that are still in contention.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

import torch

from graphlathe.backends.protocol import backend_of
from graphlathe.catalog.runtimes import TORCH
from graphlathe.errors import Unsupported, VerificationFailed
from graphlathe.jobs import entries
from graphlathe.jobs.entries import Entry, Recipe, describe
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.optimized import optimize_graph, unchanged
from graphlathe.jobs.sealing import seal
from graphlathe.jobs.variants import variants
from graphlathe.report import Candidate
from graphlathe.timing import standings
from graphlathe.timing.measure import latency
from graphlathe.timing.turns import take_turns

log = logging.getLogger("graphlathe")

# Who gets further builds, as a multiple of the leader's time.
_IN_CONTENTION = 1.3
_SECONDS = 1.5
_TIE_BREAK_SECONDS = 6


def deliver_winner(job: Optimization) -> Delivery:
    field = first_heat(job)
    return finish(job, field + second_heat(job, field, job.tuner.seconds_left))


def first_heat(job: Optimization, plain: Sequence[Entry] = ()) -> list[Entry]:
    """`plain` entries are finished .pt2 results. The upload in PyTorch always comes first."""
    upload = Candidate(runtime=TORCH.name, graph="uploaded", max_error=0, build_seconds=0)
    field, recipes = [Entry(upload, job.checker.upload_module()), *plain], []
    for runtime in job.entrants():
        if runtime is TORCH:
            continue
        try:
            runtime.require(job.device)
            recipes += [Recipe(runtime, None)] * runtime.races_the_upload
            optimized = optimize_graph(job.quiet(), runtime)
            settings = backend_of(runtime).first_settings(job.tuner.seconds_left)
            recipes.append(Recipe(runtime, optimized, settings=settings))
        except (Unsupported, VerificationFailed) as error:
            field.append(
                Entry(Candidate(runtime=runtime.name, graph="optimized", failure=str(error)))
            )
    job.progress("compile", 0.5)
    return field + entries.build(job, recipes, [entry for entry in field if entry.run])


def second_heat(job: Optimization, field: Sequence[Entry], budget: float) -> list[Entry]:
    ours = [entry for entry in field if entry.run and entry.recipe and entry.recipe.optimized]
    if not ours or budget <= 0:
        return []
    job.progress("race", 0.7)
    running = [entry for entry in field[1:] if entry.run]
    _time(job, running, seconds=_SECONDS / 3, least=3)
    times = standings.behind(_samples(running))
    leaders: dict[str, Entry] = {}
    for multiple, entry in sorted(zip(times, running, strict=True), key=itemgetter(0)):
        if entry in ours and multiple <= _IN_CONTENTION:
            leaders.setdefault(entry.candidate.runtime, entry)
    return entries.build(job, list(_affordable(job, list(leaders.values()), budget)))


def finish(job: Optimization, field: Sequence[Entry]) -> Delivery:
    """Time the field, and deliver its winner."""
    eligible = [
        entry
        for entry in field
        if (entry.manifest or entry.finished)
        and not (job.options.requests_a_rewrite and entry.candidate.graph == "uploaded")
    ]
    if not eligible:
        raise _no_result(field)
    job.progress("measure", 0.85)
    _time(job, [entry for entry in field if entry.run], _SECONDS, least=5)
    winner = _break_ties(job, eligible)
    winner.candidate.delivered = True
    log.info("the fastest is %s", describe(winner.candidate))
    for entry in field:
        entry.run = entry.reload = None
        entry.fresh = entry.fresh if entry is winner else None
    delivery = winner.finished or _bundle(job, winner)
    return replace(delivery, candidates=[entry.candidate for entry in field])


def _break_ties(job: Optimization, rivals: list[Entry]) -> Entry:
    deadline = time.perf_counter() + _TIE_BREAK_SECONDS
    while True:
        rivals = [rivals[index] for index in standings.contenders(_samples(rivals))]
        if len(rivals) == 1 or time.perf_counter() > deadline:
            break
        # Where its memory falls changes a runtime's speed, and users will load it anew.
        for entry in rivals:
            entry.run = entry.reload() if entry.reload else entry.run
        _time(job, rivals, _SECONDS / 3, least=4, extend=True)
    # A result that has grown must be clearly faster for it.
    return min(
        rivals, key=lambda entry: bool(entry.optimized and entry.optimized.grown_by(job.upload))
    )


def _affordable(job: Optimization, leaders: list[Entry], budget: float) -> Iterator[Recipe]:
    """Each leader's variants in turn, until their expected build times use up the budget."""
    deadline = time.perf_counter() + budget
    queue = [(entry, variants(job.quiet(), entry.recipe)) for entry in leaders if entry.recipe]
    while queue and time.perf_counter() < deadline:
        entry, remaining = queue.pop(0)
        if recipe := next(remaining, None):
            yield recipe
            deadline -= entry.candidate.build_seconds or 0
            queue.append((entry, remaining))


def _time(
    job: Optimization, field: Sequence[Entry], seconds: float, least: int, extend: bool = False
) -> None:
    calls = [job.bind(entry.run, entry.changes) for entry in field if entry.run]
    for entry, samples in zip(field, take_turns(calls, job.device, seconds, least), strict=True):
        earlier = entry.candidate.latency if extend else None
        entry.candidate.latency = latency([*(earlier.samples_ms if earlier else ()), *samples])


def _samples(field: Sequence[Entry]) -> list[list[float]]:
    return [timed.samples_ms for entry in field if (timed := entry.candidate.latency)]


def _bundle(job: Optimization, winner: Entry) -> Delivery:
    assert winner.recipe and winner.folder and winner.manifest
    optimized = winner.recipe.optimized or replace(unchanged(job, "it ran fastest"), notes=[])
    delivery = seal(
        job,
        optimized,
        winner.folder,
        winner.manifest,
        winner.fresh,
        winner.recipe.exact_at_infinity,
    )
    inputs = torch.load(entries.inputs_of(winner.folder), weights_only=True)
    delivery.breakdown = backend_of(winner.recipe.runtime).breakdown(winner.folder, inputs)
    delivery.notes.append(f"The fastest candidate was {describe(winner.candidate)}.")
    if (asked := job.options.precision) not in ("original", winner.manifest.details["precision"]):
        delivery.notes.append(f"No {asked} candidate was both faster and within the budget.")
    return delivery


def _no_result(field: Sequence[Entry]) -> Exception:
    failed = [entry for entry in field if entry.candidate.failure]
    lines = [f"- {describe(entry.candidate)}: {entry.candidate.failure}" for entry in failed]
    kind = VerificationFailed if any(entry.mismatch for entry in failed) else Unsupported
    return kind("\n".join(["No candidate could be built and checked. Try format 'pt2'.", *lines]))
