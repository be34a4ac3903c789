"""Inputs that ordinary samples never are: zeros, constant rows, far or huge values, and ties."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from graphlathe.checking.inputs import holds_boxes, is_additive_mask, table_rows

_LARGEST_INTEGER = 2**31 - 1


def _rows(x: Tensor) -> Tensor:
    return x[..., :1].expand_as(x) if x.dim() else x


def _ties(x: Tensor) -> Tensor:
    spread = x.float().std(correction=0).clamp(min=1e-30)
    return (x / spread).round().clamp(-2, 2) if x.numel() > 1 else x.round()


# A lower precision is not expected to hold on the last two.
MILD: list[Callable[[Tensor], Tensor]] = [torch.zeros_like, _rows, _ties]
HARSH: list[Callable[[Tensor], Tensor]] = [lambda x: x + 1000, lambda x: x * 1000]


def floats(change: Callable[[Tensor], Tensor], node: Node, x: Tensor) -> Tensor:
    if not x.is_floating_point() or not x.numel() or holds_boxes(node) or is_additive_mask(x):
        return x
    changed = change(x).to(x.dtype)
    return changed if changed.isfinite().all() else x


def large_integers(node: Node, x: Tensor) -> Tensor:
    """Positions and masks stay as they are."""
    if x.is_floating_point() or x.is_complex() or table_rows(node) or ((x == 0) | (x == 1)).all():
        return x
    ends = torch.iinfo(x.dtype)
    low, high = max(ends.min, -_LARGEST_INTEGER), min(ends.max, _LARGEST_INTEGER)
    return torch.randint(low, high + 1, x.shape, generator=torch.Generator().manual_seed(0))
