"""The 8-bit grid that loses least on a tensor's values."""

from dataclasses import dataclass

import torch
from torch import Tensor

# A float's sign, its exponent and four bits more: 16 bins to an octave, at any magnitude.
_DROPPED, _BINS = 19, 2**13
_TRIED = torch.logspace(0, -2.5, 41, dtype=torch.float64)
# Other inputs go further than those that were seen, so clipping counts for more.
_CLIPPING = 4


@dataclass(frozen=True)
class Grid:
    scale: float
    zero: int

    def rounded(self, x: Tensor) -> Tensor:
        return (x / self.scale).round_().clamp_(-128 - self.zero, 127 - self.zero).mul_(self.scale)


class Histogram:
    def __init__(self) -> None:
        self._counts = torch.zeros(_BINS, dtype=torch.int64)

    def add(self, x: Tensor) -> None:
        bins = (x.flatten().view(torch.int32) >> _DROPPED).bitwise_and_(_BINS - 1)
        self._counts += torch.bincount(bins, minlength=_BINS)

    def grid(self) -> Grid | None:
        """None if the tensor held a NaN, an infinity, or nothing but zeros."""
        (bins,) = self._counts.nonzero(as_tuple=True)
        bins = bins[bins % (_BINS // 2) != 0]
        values = ((bins << _DROPPED) + 2 ** (_DROPPED - 1)).int().view(torch.float32).double()
        if not len(values) or not values.isfinite().all() or values.abs().max() < 1e-30:
            return None
        # The far edge of a bin is up to a 32nd past its middle.
        ends = values.min().clamp(max=0) * 1.031, values.max().clamp(min=0) * 1.031
        low, high = torch.cartesian_prod(*((end * _TRIED).unique() for end in ends)).T[..., None]
        step = (high - low) / 255
        clipped = (values - values.clamp(low, high)) ** 2 * _CLIPPING
        rounding = torch.minimum(step**2 / 12, values**2)
        best = ((clipped + rounding) @ self._counts[bins].double()).argmin()
        scale = float(step[best].float())
        return Grid(scale, min(127, round(-float(low[best]) / scale) - 128))
