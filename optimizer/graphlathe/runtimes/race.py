"""Races runtimes, each on our graph and on the upload, and delivers the fastest that is right.

A first heat has each runtime at its usual settings. What the tuning budget allows then goes to
other settings and other forms of our graph, for the runtimes that are still in contention.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from operator import itemgetter

from graphlathe import bundle, runtimes
from graphlathe.errors import Unsupported, VerificationFailed
from graphlathe.job import Delivery, Job
from graphlathe.measure import latency, paired
from graphlathe.optimized import optimize_graph, unchanged
from graphlathe.report import Candidate
from graphlathe.rewrite import Runtime
from graphlathe.runtimes import entries, standings
from graphlathe.runtimes.entries import Compiled, Entry, Plan, describe
from graphlathe.runtimes.refusals import with_refusals
from graphlathe.runtimes.turns import take_turns
from graphlathe.runtimes.variants import variants

log = logging.getLogger("graphlathe")

# Who gets further builds, as a multiple of the leader's time.
_IN_CONTENTION = 1.3
_SECONDS = 1.5
_TIE_BREAK_SECONDS = 6
_RUNTIMES: dict[Compiled, list[Runtime]] = {"aoti": ["aoti"], "onnx": ["onnxruntime", "openvino"]}


def deliver_fastest(job: Job, formats: Sequence[Compiled]) -> Delivery:
    field = first_heat(job, formats)
    return finish(job, field + second_heat(job, field, job.tuner.seconds_left))


def first_heat(job: Job, formats: Sequence[Compiled], plain: Sequence[Entry] = ()) -> list[Entry]:
    """`plain` entries are finished .pt2 results. The upload in PyTorch always comes first."""
    upload = Entry(
        Candidate(runtime="torch", graph="uploaded", max_error=0, build_seconds=0),
        job.checker.upload_module(),
    )
    field, plans = [upload, *plain], []
    for name in formats:
        entrants = [
            found for found in _RUNTIMES[name] if (found, job.device) != ("openvino", "cuda")
        ]
        for runtime in entrants:
            installed = all(map(find_spec, (runtime, "onnxscript")))
            try:
                plans.append(Plan([runtime], optimize_graph(job.quiet(), runtime, timed=installed)))
            except VerificationFailed as error:
                failed = Candidate(runtime=runtime, graph="optimized", failure=str(error))
                field.append(Entry(failed))
        plans.append(Plan(entrants, None))
    job.progress("compile", 0.5)
    return field + entries.build(job, plans, [entry for entry in field if entry.run])


def second_heat(job: Job, field: Sequence[Entry], budget: float) -> list[Entry]:
    ours = [entry for entry in field if entry.run and entry.plan and entry.plan.optimized]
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


def finish(job: Job, field: Sequence[Entry]) -> Delivery:
    """Time the field, and deliver its winner."""
    options = job.options
    requested = options.enable or options.channels_last or options.shuffle_inputs
    eligible = [
        entry
        for entry in field
        if (entry.manifest or entry.finished)
        and not (requested and entry.candidate.graph == "uploaded")
    ]
    if not eligible:
        raise _no_result(field)
    job.progress("measure", 0.85)
    _time(job, [entry for entry in field if entry.run], _SECONDS, least=5)
    winner = _break_ties(job, eligible)
    winner.candidate.delivered = True
    log.info("the fastest is %s", describe(winner.candidate))
    for entry in field:
        entry.run, entry.fresh = None, entry.fresh if entry is winner else None
    delivery = winner.finished or _bundle(job, winner)
    return replace(delivery, candidates=[entry.candidate for entry in field])


def _break_ties(job: Job, rivals: list[Entry]) -> Entry:
    deadline = time.perf_counter() + _TIE_BREAK_SECONDS
    while True:
        rivals = [rivals[index] for index in standings.contenders(_samples(rivals))]
        if len(rivals) == 1 or time.perf_counter() > deadline:
            return rivals[0]
        _time(job, rivals, _SECONDS / 3, least=4, extend=True)


def _affordable(job: Job, leaders: list[Entry], budget: float) -> Iterator[Plan]:
    """Each leader's variants in turn, until their expected build times use up the budget."""
    deadline = time.perf_counter() + budget
    queue = [(entry, variants(job.quiet(), entry.plan)) for entry in leaders if entry.plan]
    while queue and time.perf_counter() < deadline:
        entry, remaining = queue.pop(0)
        if plan := next(remaining, None):
            yield plan
            deadline -= entry.candidate.build_seconds or 0
            queue.append((entry, remaining))


def _time(
    job: Job, field: Sequence[Entry], seconds: float, least: int, extend: bool = False
) -> None:
    calls = [job.bind(entry.run, entry.changes) for entry in field if entry.run]
    for entry, samples in zip(field, take_turns(calls, job.device, seconds, least), strict=True):
        earlier = entry.candidate.latency if extend else None
        entry.candidate.latency = latency([*(earlier.samples_ms if earlier else ()), *samples])


def _samples(field: Sequence[Entry]) -> list[list[float]]:
    return [timed.samples_ms for entry in field if (timed := entry.candidate.latency)]


def _bundle(job: Job, winner: Entry) -> Delivery:
    """Seal the winner, then check and time it as a user would load it."""
    assert winner.plan and winner.folder and winner.manifest and winner.fresh
    manifest = winner.manifest
    manifest.signature = with_refusals(job, manifest.signature, winner.fresh, winner.changes)
    bundle.write(winner.folder, manifest)
    loaded = runtimes.load(winner.folder)
    verification = job.checker.check(lambda: loaded, winner.changes)
    calls = [job.bind(job.checker.upload_module()), job.bind(loaded, winner.changes)]
    notes = [f"The fastest candidate was {describe(winner.candidate)}."]
    if job.options.precision not in ("original", manifest.details["precision"]):
        notes.append(f"No {job.options.precision} candidate was both faster and within the budget.")
    return Delivery(
        manifest.format,
        winner.folder,
        winner.plan.optimized or replace(unchanged(job, "it ran fastest"), notes=[]),
        paired(*take_turns(calls, job.device, _SECONDS)),
        verification,
        manifest.needs.lines(),
        notes,
    )


def _no_result(field: Sequence[Entry]) -> Exception:
    failed = [entry for entry in field if entry.candidate.failure]
    lines = [f"- {describe(entry.candidate)}: {entry.candidate.failure}" for entry in failed]
    kind = VerificationFailed if any(entry.mismatch for entry in failed) else Unsupported
    return kind("\n".join(["No candidate could be built and checked. Try format 'pt2'.", *lines]))
