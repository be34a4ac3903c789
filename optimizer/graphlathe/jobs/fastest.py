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


def deliver_fastest(job: Optimization) -> Delivery:
    def early(stage: str, fraction: float) -> None:
        job.progress(stage, 0.1 + 0.4 * fraction)

    racing, plain = job.entrants(), []
    if TORCH in racing:
        # The plain .pt2 seldom wins, so most of the budget is kept for the others.
        kept = job.options.tuning_seconds * 2 / 3 * (len(racing) > 1)
        job.tuner.seconds_left -= kept
        plain.append(_finished(TORCH.name, deliver_plain, replace(job, progress=early)))
        job.tuner.seconds_left = kept + max(job.tuner.seconds_left, 0)
    field = race.first_heat(job, plain)
    field += race.second_heat(job, field, job.tuner.seconds_left)
    if AOTI in racing and not any(
        entry.run for entry in field if entry.candidate.runtime == AOTI.name
    ):
        # What cannot be compiled whole may still be compiled in groups.
        options = job.options.model_copy(update={"format": SPLIT, "accelerator": "fuser"})
        field.append(_finished("fuser", deliver_split, replace(job.quiet(), options=options)))
    return race.finish(job, field)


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
