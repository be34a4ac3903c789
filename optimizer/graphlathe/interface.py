"""Converts tensors for a result whose interface was changed on request.

>>> change = report.interface[0]
>>> result(graphlathe.interface.apply(change, image))
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from graphlathe.report import InterfaceChange


def apply(change: InterfaceChange, tensor: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """The tensor as the result takes it. Apply a tensor's changes in the report's order."""
    if change.permutation:
        return tensor.permute(change.permutation).contiguous()
    assert change.block and change.padding
    sides = [side for pair in reversed(change.padding) for side in pair]
    padded = torch.nn.functional.pad(tensor, sides, value=fill)
    split, order, merged = space_to_depth(padded.shape, change.block)
    return padded.reshape(split).permute(order).reshape(merged).contiguous()


def gather_indices(change: InterfaceChange, shape: Sequence[int]) -> torch.Tensor:
    """For each element of the new tensor, its flat index in an old one of `shape`; -1 is zero."""
    return apply(change, torch.arange(math.prod(shape)).reshape(tuple(shape)), fill=-1).flatten()


def space_to_depth(
    shape: Sequence[Any], block: Sequence[int]
) -> tuple[list[Any], list[int], list[Any]]:
    """The reshape, permute and reshape that make the channels (position in block, channel)."""
    batch, channels, *spatial = shape
    outer = [size // step for size, step in zip(spatial, block, strict=True)]
    split = [batch, channels, *(size for pair in zip(outer, block, strict=True) for size in pair)]
    order = [0, *range(3, len(split), 2), 1, *range(2, len(split), 2)]
    return split, order, [batch, channels * math.prod(block), *outer]
