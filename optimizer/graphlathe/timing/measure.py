"""Paired, interleaved timing. Drift in the machine's speed then hits every side alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Literal

import torch

from graphlathe.report import Latency, Timing
from graphlathe.support.collector import collector_paused

# Two builds of one program differ by about this much, through where their memory falls.
NOISE = 0.03
_SHORTEST_SAMPLE = 2e-4


def interleave(
    calls: Sequence[Callable[[], object]],
    device: str = "cpu",
    seconds: float = 1.5,
    rounds: tuple[int, int] = (7, 200),
    warmup: int = 2,
    before_each: Callable[[int], object] | None = None,
) -> list[list[float]]:
    """Milliseconds per call, for each of `calls`, over the least to the most `rounds`.

    `before_each` runs untimed, with the index of the call that comes next.
    """
    clock = _cuda_seconds if device == "cuda" else _cpu_seconds
    samples: list[list[float]] = [[] for _ in calls]
    with torch.no_grad(), collector_paused():
        quickest = min((clock(call, 1) for call in calls for _ in range(warmup)), default=1)
        repeats = 1 if before_each else math.ceil(_SHORTEST_SAMPLE / max(quickest, 1e-6))
        deadline = time.perf_counter() + seconds
        for turn in range(rounds[1]):
            if turn >= rounds[0] and time.perf_counter() > deadline:
                break
            order = list(enumerate(calls))
            for index, call in reversed(order) if turn % 2 and len(calls) > 2 else order:
                if before_each:
                    before_each(index)
                samples[index].append(1e3 * clock(call, repeats) / repeats)
    return samples


def latency(samples: Sequence[float]) -> Latency:
    p90 = sorted(samples)[math.ceil(0.9 * len(samples)) - 1]
    return Latency(median_ms=statistics.median(samples), p90_ms=p90, samples_ms=list(samples))


def paired(before: Sequence[float], after: Sequence[float]) -> Timing:
    """The median ratio, with the interval that the sign test gives; it assumes no distribution."""
    ratios = sorted(old / new for old, new in zip(before, after, strict=True))
    count = len(ratios)
    outside, tail = 0, 2.0**-count
    while (tail := tail + math.comb(count, outside + 1) / 2**count) <= 0.025:
        outside += 1
    low, high = ratios[outside], ratios[-1 - outside]
    verdict: Literal["faster", "no gain", "slower"] = (
        "faster" if low > 1 + NOISE else "slower" if high < 1 - NOISE else "no gain"
    )
    return Timing(
        before=latency(before),
        after=latency(after),
        speedup=statistics.median(ratios),
        interval=(low, high),
        verdict=verdict,
    )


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
