"""Whichever format runs this program fastest on this machine."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from graphlathe.backends import loading
from graphlathe.catalog.runtimes import AOTI, PLAIN, SPLIT, TORCH, Runtime
from graphlathe.errors import InvalidOptions, Unsupported
from graphlathe.jobs import entries, race
from graphlathe.jobs.entries import Entry, Recipe
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.plain import deliver_plain
from graphlathe.jobs.splitting.deliver import deliver_split
from graphlathe.report import Candidate
from graphlathe.support.wording import root_cause

# The floor is the time of the products at the machine's peak, which the others stay well above.
_OUT_OF_REACH = 1.08
# AOTInductor or a graph of their own has seldom gained more than this on the ONNX runtimes.
_CLEAR_LEAD = 1.15


def deliver_fastest(job: Optimization) -> Delivery:
    racing, upload = job.entrants(), race.the_upload(job)
    field, plain = [upload], [upload]
    if leaders := [runtime for runtime in racing if runtime.leads]:
        field += race.first_heat(job, leaders, plain)
        racing, plain = [runtime for runtime in racing if not runtime.leads], []
        if _may_end_early(job, leader := field[-1]):
            scouts = [] if (reason := _at_its_floor(leader)) else _scouts(job, leader, racing)
            field += scouts
            if reason := reason or _clearly_ahead(job, leader, scouts):
                tried = {scout.candidate.runtime for scout in scouts}
                rest = [race.left_out(each, reason) for each in racing if each.name not in tried]
                return race.finish(job, field + rest)
        job.tuner.seconds_left /= 2
    if TORCH in racing:
        # The plain .pt2 seldom wins, so most of the budget is kept for the others.
        kept = job.tuner.seconds_left * 2 / 3 * (len(racing) > 1)
        job.tuner.seconds_left -= kept
        field.append(_finished(TORCH.name, deliver_plain, job.quiet()))
        plain.append(field[-1])
        job.tuner.seconds_left = kept + max(job.tuner.seconds_left, 0)
    field += race.first_heat(job, [runtime for runtime in racing if runtime is not TORCH], plain)
    field += race.second_heat(job, field, job.tuner.seconds_left)
    if AOTI in racing and not any(
        entry.run for entry in field if entry.candidate.runtime == AOTI.name
    ):
        # What cannot be compiled whole may still be compiled in groups.
        options = job.options.model_copy(update={"format": SPLIT, "accelerator": "fuser"})
        field.append(_finished("fuser", deliver_split, replace(job.quiet(), options=options)))
    return race.finish(job, field)


def _may_end_early(job: Optimization, leader: Entry) -> bool:
    """Only for one size in float32, and unless the user has named the runtimes."""
    asked = job.options
    if asked.runtimes or asked.workloads or asked.precision != "original":
        return False
    return leader.breakdown is not None and not leader.breakdown.fallbacks


def _at_its_floor(leader: Entry) -> str | None:
    assert leader.breakdown
    kernels = leader.breakdown.kernels
    spent, floor = sum(k.ms for k in kernels), sum(k.floor_ms for k in kernels)
    if not floor or spent > _OUT_OF_REACH * floor:
        return None
    return f"not built, since {leader.candidate.runtime} takes {spent / floor:.2f}x the floor"


def _scouts(job: Optimization, leader: Entry, racing: Sequence[Runtime]) -> list[Entry]:
    """The leader's graph on the runtimes that are quick to build for."""
    quick = [each for each in racing if each is not TORCH and not each.compiles_cpp]
    label, recipes = f"made for {leader.candidate.runtime}", []
    for runtime in quick:
        with suppress(Unsupported):  # The full race says why.
            runtime.require(job.device)
            recipes.append(Recipe(runtime, leader.optimized, label))
    return entries.build(job, recipes)


def _clearly_ahead(job: Optimization, leader: Entry, scouts: Sequence[Entry]) -> str | None:
    if not scouts or not all(scout.run for scout in scouts):
        return None
    if (lead := race.lead_over(job, leader, scouts)) < _CLEAR_LEAD:
        return None
    return f"not built, since {leader.candidate.runtime} is {lead:.2f}x as fast as the next"


def _finished(runtime: str, build: Callable[[Optimization], Delivery], job: Optimization) -> Entry:
    entry, start = Entry(Candidate(runtime=runtime, graph="optimized")), time.perf_counter()
    try:
        delivery = build(job)
    except (InvalidOptions, MemoryError):
        raise
    except Exception as error:  # Whatever stops this candidate, another may not meet.
        entry.candidate.failure = root_cause(error)
        return entry
    assert delivery.path and delivery.verification
    entry.candidate.build_seconds = time.perf_counter() - start
    entry.candidate.max_error = delivery.verification.max_error
    is_plain = delivery.format == PLAIN
    entry.run = delivery.optimized.module() if is_plain else loading.load(delivery.path)
    entry.changes, entry.finished = delivery.optimized.interface, delivery
    return entry
