"""Whichever format runs this program fastest on this machine."""

import time
from collections.abc import Callable
from dataclasses import replace

from graphlathe import runtimes
from graphlathe.errors import GraphlatheError
from graphlathe.job import Delivery, Job
from graphlathe.report import Candidate
from graphlathe.runtimes import pt2, race, split
from graphlathe.runtimes.entries import Entry


def build(job: Job) -> Delivery:
    def early(stage: str, fraction: float) -> None:
        job.progress(stage, 0.1 + 0.4 * fraction)

    # The plain .pt2 seldom wins, so most of the budget is kept for the others.
    kept = job.options.tuning_seconds * 2 / 3
    job.tuner.seconds_left -= kept
    plain = _finished("torch", pt2.build, replace(job, progress=early))
    job.tuner.seconds_left = kept + max(job.tuner.seconds_left, 0)
    field = race.first_heat(job, ["aoti", "onnx"], [plain])
    field += race.second_heat(job, field, job.tuner.seconds_left)
    if not any(entry.run for entry in field if entry.candidate.runtime == "aoti"):
        # What cannot be compiled whole may still be compiled in groups.
        options = job.options.model_copy(update={"format": "split", "accelerator": "fuser"})
        field.append(_finished("fuser", split.build, replace(job.quiet(), options=options)))
    return race.finish(job, field)


def _finished(runtime: str, build: Callable[[Job], Delivery], job: Job) -> Entry:
    entry, start = Entry(Candidate(runtime=runtime, graph="optimized")), time.perf_counter()
    try:
        delivery = build(job)
    except GraphlatheError as error:
        entry.candidate.failure = str(error)
        return entry
    assert delivery.path and delivery.verification
    entry.candidate.build_seconds = time.perf_counter() - start
    entry.candidate.max_error = delivery.verification.max_error
    is_plain = delivery.format == "pt2"
    entry.run = delivery.optimized.module() if is_plain else runtimes.load(delivery.path)
    entry.changes, entry.finished = delivery.optimized.interface, delivery
    return entry
