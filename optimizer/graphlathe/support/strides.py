"""The order of a tensor's axes in memory."""

from collections.abc import Sequence

from torch import Tensor

from graphlathe.support.torch_private import typical_sizes

# Axes, from the slowest to the fastest.
Order = tuple[int, ...]


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def channels_last(count: int) -> Order:
    return (0, *range(2, count), 1)


def arrange(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """The tensor, dense in memory with its axes in this order. It is copied only if need be."""
    permuted = tensor.permute(tuple(order))
    dense = permuted.contiguous()
    return tensor if dense is permuted else dense.permute(inverse(order))


def axis_order(tensor: Tensor) -> Order:
    """Of the orders that fit the strides, a usual one if there is one."""
    sizes, strides = typical_sizes(tensor)
    moving = sorted((a for a, size in enumerate(sizes) if size > 1), key=lambda a: -strides[a])
    for usual in (tuple(range(len(sizes))), channels_last(len(sizes))):
        if [axis for axis in usual if axis in moving] == moving:
            return usual
    return (*(axis for axis in range(len(sizes)) if axis not in moving), *moving)


def memory_order(tensor: Tensor) -> Order | None:
    """None if the tensor has gaps or repeats."""
    (sizes, strides), order, expected = typical_sizes(tensor), axis_order(tensor), 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != expected and 0 not in sizes:
            return None
        expected *= sizes[axis]
    return order


def is_dense(tensor: Tensor) -> bool:
    return memory_order(tensor) is not None


def span(tensor: Tensor) -> int:
    """How many elements of memory lie from its first to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0
