"""Ranks rivals by their times in the same rounds, since the machine's speed drifts between them."""

import statistics
from collections.abc import Sequence

from graphlathe.timing.measure import NOISE, paired

# A rival that can be no further ahead than this is not worth more timing.
_TIE = 0.99


def behind(samples: Sequence[Sequence[float]]) -> list[float]:
    """Each rival's time as a multiple of the leader's."""
    pace = [statistics.geometric_mean(times) for times in zip(*samples, strict=True)]
    relative = [paired(own, pace).speedup for own in samples]
    return [time / min(relative) for time in relative]


def clear_winner(samples: Sequence[Sequence[float]]) -> int | None:
    """The rival that clearly beats the first, or the first if clearly none does."""
    gains = [paired(samples[0], own) for own in samples]
    best = max(range(len(gains)), key=lambda index: gains[index].speedup)
    if gains[best].speedup > 1 + NOISE and gains[best].interval[0] > 1:
        return best
    return 0 if all(gain.interval[1] < 1 + 2 * NOISE for gain in gains) else None


def contenders(samples: Sequence[Sequence[float]]) -> list[int]:
    """The leader, then the rivals that may yet prove faster."""
    leader, *rest = sorted(range(len(samples)), key=behind(samples).__getitem__)
    return [leader, *(i for i in rest if paired(samples[i], samples[leader]).interval[0] < _TIE)]
