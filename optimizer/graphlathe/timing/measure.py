"""Paired, interleaved timing. Drift in the machine's speed then hits every side alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from graphlathe.report import Latency, Timing, Verdict
from graphlathe.support.collector import collector_paused
from graphlathe.support.hardware import seconds_without_a_core

# Two builds of one program differ by about this much, through where their memory falls.
NOISE = 0.03
# On shared cores, the side with more barriers between its threads loses up to this much.
_DISTURBED_NOISE = 0.5
_SHORTEST_SAMPLE = 2e-4
# The share of a sample for which our threads may have waited for a core.
_LONGEST_WAIT = 0.1
# How many times its budget a timing may take.
_PATIENCE = 4


class Samples(list[float]):
    """Milliseconds per call. They are `disturbed` if too few were taken on free cores."""

    disturbed = False


class Rewound(partial[Any]):
    """A call that changes its own state, and `rewind`, which puts that back untimed."""

    rewind: Callable[[], object]


def interleave(
    calls: Sequence[Callable[[], object]],
    device: str = "cpu",
    seconds: float = 1.5,
    rounds: tuple[int, int] = (7, 200),
    warmup: int = 2,
    before_each: Callable[[int, list[float]], object] | None = None,
    is_open: Callable[[list[Samples]], bool] = lambda samples: False,
) -> list[Samples]:
    """Samples of each of `calls`, over the least to the most `rounds`.

    `before_each` runs untimed, with the index of the next call and its samples so far. A round in
    which other work took our cores is dropped. Timing runs over `seconds` to replace those, and
    while the answer `is_open`.
    """
    every, clean = ([Samples() for _ in calls] for _ in range(2))
    with torch.no_grad(), collector_paused():
        quickest = min((clock(call, device) for call in calls for _ in range(warmup)), default=1)
        repeats = 1 if before_each else math.ceil(_SHORTEST_SAMPLE / max(quickest, 1e-6))
        start = time.perf_counter()
        for turn in range(_PATIENCE * rounds[1]):
            spent, enough = time.perf_counter() - start, len(clean[0]) >= rounds[0]
            due = spent > seconds or len(clean[0]) >= rounds[1]
            overdue = spent > _PATIENCE * seconds and turn >= 2 * rounds[0]
            if overdue or (due and enough and not is_open(clean)):
                break
            order, free = list(enumerate(calls)), True
            for index, call in reversed(order) if turn % 2 and len(calls) > 2 else order:
                if before_each:
                    before_each(index, every[index])
                waited = seconds_without_a_core()
                took = clock(call, device, repeats)
                free &= seconds_without_a_core() - waited < _LONGEST_WAIT * took
                every[index].append(1e3 * took / repeats)
            for kept, own in zip(clean, every, strict=True) if free else ():
                kept.append(own[-1])
    # Calls that slip between another program's turns on the cores are no fair sample.
    if len(clean[0]) >= max(rounds[0], len(every[0]) / 3):
        return clean
    for own in every:
        own.disturbed = True
    return every


def clock(call: Callable[[], object], device: str, repeats: int = 1) -> float:
    """The seconds that so many calls take."""
    once = _cuda_seconds if device.startswith("cuda") else _cpu_seconds
    if not isinstance(call, Rewound):
        return once(call, repeats)
    return sum((call.rewind(), once(call, 1))[1] for _ in range(repeats))


def latency(samples: Sequence[float]) -> Latency:
    p90 = sorted(samples)[math.ceil(0.9 * len(samples)) - 1]
    return Latency(median_ms=statistics.median(samples), p90_ms=p90, samples_ms=list(samples))


def paired(before: Sequence[float], after: Sequence[float]) -> Timing:
    """The median ratio, with the interval that the sign test gives; it assumes no distribution."""
    ratios = sorted(old / new for old, new in zip(before, after, strict=True))
    count = len(ratios)
    outside, ways, tail = 0, count, 1 + count
    while 40 * tail <= 2**count:
        outside += 1
        ways = ways * (count - outside) // (outside + 1)
        tail += ways
    low, high = ratios[outside], ratios[-1 - outside]
    disturbed = any(getattr(side, "disturbed", False) for side in (before, after))
    return Timing(
        before=latency(before),
        after=latency(after),
        speedup=statistics.median(ratios),
        interval=(low, high),
        verdict=_verdict(low, high, disturbed),
        disturbed=disturbed,
    )


def is_unclear(samples: Sequence[Sequence[float]]) -> bool:
    return paired(*samples).verdict == "unclear"


def _verdict(low: float, high: float, disturbed: bool) -> Verdict:
    margin = _DISTURBED_NOISE if disturbed else NOISE
    if low > 1 + margin or high < 1 / (1 + margin):
        return "faster" if low > 1 else "slower"
    close = not disturbed and low > 1 - 2 * NOISE and high < 1 + 2 * NOISE
    return "no gain" if close else "unclear"


def _cpu_seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return time.perf_counter() - start


def _cuda_seconds(call: Callable[[], object], repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
