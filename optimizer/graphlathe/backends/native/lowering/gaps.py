"""Decides which tensors get a gap after each row.

Rows whose length is a multiple of a large power of two all fall into a few sets of the cache. A
kernel that reads a little of many rows then runs at up to a third of its speed.
"""

import math

from torch.fx import Node

from graphlathe.backends.native.code.values import F32
from graphlathe.backends.native.tensors.indices import Index
from graphlathe.backends.native.tensors.tensor import Tensor
from graphlathe.ir.families import Family
from graphlathe.ir.nodes import aten, family, is_tensor, operand, shape, viewed

# In floats: a line of the cache, and the rows that reach only an eighth of its sets.
_LINE, _CROWDED = 16, 128
_MOST_VIEWS = 6


def gap_after(row: Index) -> int:
    return _LINE * (isinstance(row, int) and row % _CROWDED == 0)


def gap_for(node: Node, tensor: Tensor, fastest: int) -> int:
    gap = gap_after(tensor.shape[fastest]) * (tensor.type == F32)
    return gap and gap * _is_read_across_rows(node, _MOST_VIEWS)


def _is_read_across_rows(node: Node, views: int) -> bool:
    return any(
        _reads_across_rows(reader)
        or (views > 0 and _only_moves(reader) and _is_read_across_rows(reader, views - 1))
        for reader in node.users
        if is_tensor(reader)
    )


def _only_moves(node: Node) -> bool:
    return bool(viewed(node)) or node.target is aten.constant_pad_nd.default


def _reads_across_rows(node: Node) -> bool:
    if node.target is aten.convolution.default:
        return math.prod(shape(operand(node, 1))[2:]) != 1
    return family(node) is Family.POOL or node.target is aten.scaled_dot_product_attention.default
