"""Which 8-bit weights share a 16-bit sum, on CPUs that cannot add their products any wider.

A 32-bit word holds four channels. Each half of a word has a sum, which runs on over a *span* of
words. Inputs go up to 255, so a sum is safe if its positive weights total no more than 128, and its
negative ones likewise.
"""

import torch.nn.functional as F
from torch import Tensor

WORD, MOST = 4, 128


def joins_taps(channels: int) -> bool:
    """With few channels, a row of taps makes one run of words."""
    return -(-channels // WORD) < 4


def in_runs(x: Tensor) -> Tensor:
    """From [count, channels, *taps] to [count, runs, words, 4], padded with zeros."""
    words = F.pad(x.movedim(1, -1), (0, -x.shape[1] % WORD))
    length = words.shape[-1] * (words.shape[-2] if x.dim() > 2 and joins_taps(x.shape[1]) else 1)
    return words.reshape(len(x), -1, length // WORD, WORD)


def in_spans(runs: Tensor, span: int) -> Tensor:
    """As [count, spans, words, 4]. A run's last span may be shorter, and is padded."""
    return F.pad(runs, (0, 0, 0, -runs.shape[2] % span)).reshape(len(runs), -1, span, WORD)


def largest_sums(spans: Tensor) -> Tensor:
    """For each of `count`, the most that the weights of one sign add up to in one sum."""
    halves = spans.float().unflatten(-1, (2, 2))
    totals = (halves.abs().sum((2, 4)) + halves.sum((2, 4)).abs()) / 2
    return totals.flatten(1).amax(1)
