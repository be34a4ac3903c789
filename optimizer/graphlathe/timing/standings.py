"""Ranks rivals by their times in the same rounds, since the machine's speed drifts between them."""

import statistics
from collections.abc import Sequence

from graphlathe.timing.measure import paired

# A rival that can be no further ahead than this is not worth more timing.
_TIE = 0.99


def behind(samples: Sequence[Sequence[float]]) -> list[float]:
    """Each rival's time as a multiple of the leader's."""
    pace = [statistics.geometric_mean(times) for times in zip(*samples, strict=True)]
    relative = [paired(own, pace).speedup for own in samples]
    return [time / min(relative) for time in relative]


def contenders(samples: Sequence[Sequence[float]]) -> list[int]:
    """The leader, then the rivals that may yet prove faster."""
    leader, *rest = sorted(range(len(samples)), key=behind(samples).__getitem__)
    return [leader, *(i for i in rest if paired(samples[i], samples[leader]).interval[0] < _TIE)]
