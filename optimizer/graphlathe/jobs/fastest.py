"""Whichever format runs this program fastest on this machine."""

import time
from collections.abc import Callable
from dataclasses import replace

from graphlathe.backends import loading
from graphlathe.catalog.runtimes import AOTI, PLAIN, SPLIT, TORCH
from graphlathe.errors import InvalidOptions
from graphlathe.jobs import race
from graphlathe.jobs.entries import Entry
from graphlathe.jobs.job import Delivery, Optimization
from graphlathe.jobs.plain import deliver_plain
from graphlathe.jobs.splitting.deliver import deliver_split
from graphlathe.report import Candidate
from graphlathe.support.wording import root_cause

# The floor is the time of the products at the machine's peak, which the others stay well above.
_OUT_OF_REACH = 1.08


def deliver_fastest(job: Optimization) -> Delivery:
    racing, upload = job.entrants(), race.the_upload(job)
    field, plain = [upload], [upload]
    if leaders := [runtime for runtime in racing if runtime.leads]:
        field += race.first_heat(job, leaders, plain)
        racing, plain = [runtime for runtime in racing if not runtime.leads], []
        if reason := _why_none_can_win(job, field[-1]):
            return race.finish(job, field + [race.left_out(each, reason) for each in racing])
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


def _why_none_can_win(job: Optimization, leader: Entry) -> str | None:
    """Only for one size in float32, and unless the user has named the runtimes."""
    asked = job.options
    if asked.runtimes or asked.workloads or asked.precision != "original":
        return None
    if (found := race.breakdown_of(leader)) is None or found.fallbacks:
        return None
    spent, floor = sum(k.ms for k in found.kernels), sum(k.floor_ms for k in found.kernels)
    if not floor or spent > _OUT_OF_REACH * floor:
        return None
    return f"not built, since {leader.candidate.runtime} takes {spent / floor:.2f}x the floor"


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
