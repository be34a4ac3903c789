"""Times runtimes side by side, where each has a thread pool of its own.

A pool spins for a while after a call. In plainly interleaved timing it would take the cores from
the next runtime, whose own threads would still be asleep. So each turn waits for the process to go
quiet, wakes its runtime with untimed calls, and only then takes its sample.
"""

import math
import time
from collections.abc import Callable, Sequence

from graphlathe.timing.measure import Samples, clock, interleave

_WAKING_MS = 10
_MOST_WAKING_CALLS = 10
# The kernel counts the time of other threads once a tick, which may be 10 ms.
_GLANCE = 0.011
# Intel's OpenMP spins for 0.2 s. Anything busy for longer is the caller's own work.
_LONGEST_WAIT = 0.25


def take_turns(
    calls: Sequence[Callable[[], object]],
    device: str,
    seconds: float,
    least: int = 7,
    is_open: Callable[[list[Samples]], bool] = lambda samples: False,
) -> list[Samples]:
    """Milliseconds per call, for each of `calls`, one sample a round."""

    def wake(index: int, own: list[float]) -> None:
        waking = min(_MOST_WAKING_CALLS, math.ceil(_WAKING_MS / own[-1])) if own else 2
        wait_for_quiet()
        clock(calls[index], device, waking)

    if device != "cpu":
        return interleave(calls, device, seconds, (least, 200), is_open=is_open)
    return interleave(calls, device, seconds, (least, 200), 0, wake, is_open)


def wait_for_quiet() -> None:
    """Return once no thread of this process is using a core."""
    deadline = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - before < _GLANCE / 4:
            return
