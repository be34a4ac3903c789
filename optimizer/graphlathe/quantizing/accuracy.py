"""How close a quantized program stays to the original, and how close it must."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphlathe.options import Options
from graphlathe.report import Accuracy

DEFAULT_ERROR = 0.03


@dataclass(frozen=True)
class Budget:
    error: float
    cosine: float
    agreement: float

    @classmethod
    def of(cls, options: Options) -> "Budget":
        error, cosine, agreement = options.tolerance, options.min_cosine, options.min_agreement
        if error is None:
            error = DEFAULT_ERROR if cosine is None and agreement is None else 1
        return cls(error, cosine or -1, agreement or 0)

    def allows(self, found: Accuracy, share: float = 1) -> bool:
        """With only a `share` of it to spend."""
        return (
            found.error <= share * self.error
            and 1 - found.cosine <= share**2 * (1 - self.cosine)
            and found.agreement >= self.agreement
        )


def accuracy(expected: Sequence[Sequence[Any]], actual: Sequence[Sequence[Any]]) -> Accuracy:
    """From the outputs of each call. Each measure is over all the calls, for the worst output."""
    sides = zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True)
    found = [Accuracy(error=0, cosine=1, agreement=1), *(_of_output(*pair) for pair in sides)]
    return Accuracy(
        error=max(x.error for x in found),
        cosine=min(x.cosine for x in found),
        agreement=min(x.agreement for x in found),
    )


def _of_output(expected: Sequence[Any], actual: Sequence[Any]) -> Accuracy:
    missed = size = 0.0
    cosines, agreements = [], []
    for right, got in zip(expected, actual, strict=True):
        if not isinstance(right, Tensor | int | float):
            continue
        right, got = torch.as_tensor(right), torch.as_tensor(got)
        if right.shape != got.shape:
            return Accuracy(error=1, cosine=0, agreement=0)
        if not right.numel():
            continue
        if not right.is_floating_point():
            same = (right == got).flatten().float()
            missed, size = missed + float((1 - same).sum()), size + len(same)
            cosines.append(same)
            agreements.append(same)
            continue
        # What a mask writes would make any other error look small.
        masked = ~(right.abs() < 1e9)
        kept = masked & torch.isclose(got, right, equal_nan=True)
        if not torch.equal(kept, masked) or not got[~masked].isfinite().all():
            return Accuracy(error=1, cosine=0, agreement=0)
        axis = 1 if right.dim() > 3 else -1
        agreements.append((right.argmax(axis) == got.argmax(axis)).flatten().float())
        right, got = right.masked_fill(masked, 0), got.masked_fill(masked, 0)
        missed += float(torch.linalg.vector_norm(right - got)) ** 2
        size += float(torch.linalg.vector_norm(right)) ** 2
        alike = (right == got).all(axis)
        cosines.append(F.cosine_similarity(right, got, axis).masked_fill(alike, 1).flatten())
    if not cosines:
        return Accuracy(error=0, cosine=1, agreement=1)
    return Accuracy(
        error=min(math.sqrt(missed / size), 1) if size else float(missed > 0),
        cosine=min(float(torch.cat(cosines).double().mean()), 1),
        agreement=float(torch.cat(agreements).double().mean()),
    )
