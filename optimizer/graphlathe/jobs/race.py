"""Races runtimes, each on our graph and on the upload, and delivers the fastest that is right.

A first heat has each runtime at its usual settings. What the tuning budget allows then goes to
other settings and other forms of our graph, for the runtimes that are still in contention.
"""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

from graphlathe.backends.protocol import backend_of
from graphlathe.catalog.runtimes import TORCH, Runtime
from graphlathe.errors import Unsupported, VerificationFailed
from graphlathe.ir.functional import stored_size
from graphlathe.jobs import entries
from graphlathe.jobs.entries import Entry, Recipe, describe
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.optimized import optimize_graph, unchanged
from graphlathe.jobs.sealing import seal
from graphlathe.jobs.variants import variants
from graphlathe.report import Candidate
from graphlathe.timing import standings
from graphlathe.timing.measure import latency

log = logging.getLogger("graphlathe")

# Who gets further builds, as a multiple of the leader's time.
_IN_CONTENTION = 1.3
SECONDS = 1.5
_TIE_BREAK_SECONDS = 6
_RUNNERS_UP = 2


def deliver_winner(job: Optimization) -> Delivery:
    upload = the_upload(job)
    field = [upload, *first_heat(job, job.entrants(), [upload])]
    return finish(job, field + second_heat(job, field, job.tuner.seconds_left))


def the_upload(job: Optimization) -> Entry:
    """In PyTorch. It stands first in every field."""
    upload = Candidate(runtime=TORCH.name, graph="uploaded", max_error=0, build_seconds=0)
    return Entry(upload, job.checker.upload_module())


def first_heat(
    job: Optimization, runtimes: Sequence[Runtime], plain: Sequence[Entry]
) -> list[Entry]:
    """The `plain` entries, which PyTorch runs, have their memory measured meanwhile."""
    out, recipes = [], []
    for runtime in runtimes:
        try:
            runtime.require(job.device)
            recipes += [] if runtime.leads else [Recipe(runtime, None)]
            optimized = optimize_graph(job.quiet(), runtime)
            settings = backend_of(runtime).first_settings(job.tuner.seconds_left)
            recipes.append(Recipe(runtime, optimized, settings=settings))
        except (Unsupported, VerificationFailed) as error:
            out.append(left_out(runtime, str(error)))
    job.progress("compile", 0.5)
    built = entries.build(job, recipes, [entry for entry in plain if entry.run])
    # Native code has its precision compiled in, so one that misses the budget leaves no other.
    again = [
        replace(entry.recipe, label="float32", exact=True)
        for entry in built
        if entry.mismatch and entry.recipe and entry.recipe.runtime.leads
        if job.options.precision == "bf16"
    ]
    return out + built + entries.build(job, again)


def lead_over(job: Optimization, leader: Entry, others: Sequence[Entry]) -> float:
    """The time of the fastest of the others, as a multiple of the leader's."""
    _time(job, [leader, *others], SECONDS / 2, least=5)
    own, *theirs = standings.behind(_samples([leader, *others]))
    return min(theirs) / own


def left_out(runtime: Runtime, reason: str) -> Entry:
    return Entry(Candidate(runtime=runtime.name, graph="optimized", failure=reason))


def second_heat(job: Optimization, field: Sequence[Entry], budget: float) -> list[Entry]:
    ours = [e for e in field if e.run and e.recipe and e.optimized and not e.recipe.runtime.leads]
    if not ours or budget <= 0:
        return []
    job.progress("race", 0.7)
    running = [entry for entry in field[1:] if entry.run]
    _time(job, running, seconds=SECONDS / 3, least=3)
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
        raise no_result(field)
    job.progress("measure", 0.85)
    time_field(job, [entry for entry in field if entry.run])
    winner = _break_ties(job, eligible)
    for entry in field:
        entry.run = entry.fresh = None  # Their threads and memory would disturb the last timing.
    winner, delivery = _first_that_never_loses(job, winner, eligible)
    winner.candidate.delivered = True
    log.info("the fastest is %s", describe(winner.candidate))
    return replace(delivery, candidates=[entry.candidate for entry in field])


def _first_that_never_loses(
    job: Optimization, winner: Entry, eligible: Sequence[Entry]
) -> tuple[Entry, Delivery]:
    """The winner, unless it is slower than the upload at another size and a runner-up is not."""
    others = (entry for entry in eligible if entry is not winner)
    ranked = sorted(others, key=lambda entry: statistics.median(_samples([entry])[0]))
    losers: list[tuple[Entry, Delivery]] = []
    for entry in (winner, *ranked[:_RUNNERS_UP]):
        delivery = entry.finished or _bundle(job, entry)
        if not delivery.slower_elsewhere:
            for loser, lost in losers:
                loser.candidate.failure = f"it is slower than the upload at {lost.slower_elsewhere}"
            return entry, delivery
        losers.append((entry, delivery))
    return losers[0]


def _break_ties(job: Optimization, rivals: list[Entry]) -> Entry:
    deadline = time.perf_counter() + _TIE_BREAK_SECONDS
    while True:
        rivals = [rivals[index] for index in standings.contenders(_samples(rivals))]
        if len(rivals) == 1 or time.perf_counter() > deadline:
            break
        # Where its memory falls changes a runtime's speed, and users will load it anew.
        for entry in rivals:
            entry.run = entry.reload() if entry.reload else entry.run
        _time(job, rivals, SECONDS / 3, least=4, extend=True)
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


def time_field(job: Optimization, field: Sequence[Entry]) -> None:
    _time(job, field, SECONDS, least=5)


def _time(
    job: Optimization, field: Sequence[Entry], seconds: float, least: int, extend: bool = False
) -> None:
    runs = [(entry.run, entry.changes) for entry in field if entry.run]
    for entry, samples in zip(field, job.time_the_mix(runs, seconds, least), strict=True):
        earlier = entry.candidate.latency if extend else None
        entry.candidate.latency = latency([*(earlier.samples_ms if earlier else ()), *samples])


def _samples(field: Sequence[Entry]) -> list[list[float]]:
    return [timed.samples_ms for entry in field if (timed := entry.candidate.latency)]


def _bundle(job: Optimization, winner: Entry) -> Delivery:
    assert winner.recipe and winner.folder and winner.manifest and winner.reload
    optimized = winner.recipe.optimized or replace(unchanged(job, "it ran fastest"), notes=[])
    others = entries.on_other_runtimes(job, winner)
    if others:
        winner.manifest.details["also_passed"] = [other.candidate.runtime for other in others]
    exact = all(x.recipe and x.recipe.fitting.exact_at_infinity for x in (winner, *others))
    freshes = [other.fresh for other in others if other.fresh]
    fresh = winner.reload().anew
    delivery = seal(job, optimized, winner.folder, winner.manifest, fresh, exact, freshes)
    delivery.breakdown = winner.breakdown
    size, before = sum(x.stat().st_size for x in winner.folder.iterdir()), stored_size(job.upload)
    if delivery.breakdown and size > 1.1 * before + 2**20:
        delivery.notes.append(
            f"The bundle holds {size / 2**20:.0f} MiB, and the upload {before / 2**20:.0f}. "
            "Weights are stored as the fastest kernels read them, which for Winograd's is larger."
        )
    delivery.notes.append(f"The fastest candidate was {describe(winner.candidate)}.")
    if (asked := job.options.precision) not in ("original", winner.manifest.details["precision"]):
        delivery.notes.append(f"No {asked} candidate was both faster and within the budget.")
    return delivery


def no_result(field: Sequence[Entry]) -> Exception:
    failed = [entry for entry in field if entry.candidate.failure]
    lines = [f"- {describe(entry.candidate)}: {entry.candidate.failure}" for entry in failed]
    kind = VerificationFailed if any(entry.mismatch for entry in failed) else Unsupported
    return kind("\n".join(["No candidate could be built and checked. Try format 'pt2'.", *lines]))
