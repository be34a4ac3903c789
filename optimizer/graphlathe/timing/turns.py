"""Times runtimes side by side, where each has a thread pool of its own.

A pool spins for a while after a call. In plainly interleaved timing it would take the cores from
the next runtime, whose own threads would still be asleep. So each turn waits for the process to go
quiet, wakes its runtime with untimed calls, and only then takes its sample.
"""

import math
import time
from collections.abc import Callable, Sequence

from graphlathe.timing.measure import interleave

_WAKING_MS = 10
_MOST_WAKING_CALLS = 10
# The kernel counts the time of other threads once a tick, which may be 10 ms.
_GLANCE = 0.011
# Intel's OpenMP spins for 0.2 s. Anything busy for longer is the caller's own work.
_LONGEST_WAIT = 0.25


def take_turns(
    calls: Sequence[Callable[[], object]], device: str, seconds: float, least: int = 7
) -> list[list[float]]:
    """Milliseconds per call, for each of `calls`, one sample a round."""
    if device == "cuda":
        return interleave(calls, device, seconds, rounds=(least, 200))
    samples: list[list[float]] = [[] for _ in calls]
    order, deadline = list(zip(calls, samples, strict=True)), time.perf_counter() + seconds
    for turn in range(200):
        if turn >= least and time.perf_counter() > deadline:
            break
        for call, own in order[::-1] if turn % 2 else order:
            waking = min(_MOST_WAKING_CALLS, math.ceil(_WAKING_MS / own[-1])) if own else 2
            wait_for_quiet()
            own += interleave([call], device, 0, rounds=(1, 1), warmup=waking)[0]
    return samples


def wait_for_quiet() -> None:
    """Return once no thread of this process is using a core."""
    deadline = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - before < _GLANCE / 4:
            return
