"""Operators that only say which element goes where."""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from torch.fx import Node

from graphlathe.backends.native.code.values import BOOL, I64, Value
from graphlathe.backends.native.lowering.pointwise import scalar
from graphlathe.backends.native.lowering.state import TYPES, State, lowers
from graphlathe.backends.native.tensors.expressions import (
    Expression,
    apply,
    cast,
    number,
    position,
    within,
)
from graphlathe.backends.native.tensors.indices import Index, larger, smaller
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import axes_of, dtype, operand


@lowers("clone contiguous alias detach lift_fresh_copy")
def _same(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    return x


@lowers("reshape view _unsafe_view unsqueeze squeeze flatten")
def _reshape(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    if TYPES[dtype(node)] != x.type:
        raise Decline("it reads the bits as another type")
    return x.reshaped(state.shape(node))


@lowers("permute")
def _permute(state: State, node: Node, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.permuted(axes_of(order, len(order)) if order else ())


@lowers("expand")
def _expand(state: State, node: Node, x: Tensor, *settings: Any) -> Tensor:
    return (state.stored(x) if x.sample.loads() else x).broadcast(state.shape(node))


def _from_the_front(index: Index, size: Index) -> Index:
    if isinstance(index, int):
        return index + size if index < 0 else index
    return index - smaller(larger(index, -1), 0) * size


def _slice_start(start: Index | None, size: Index) -> Index:
    return smaller(larger(_from_the_front(start or 0, size), 0), size)


@lowers("slice")
def _slice(
    state: State, node: Node, x: Tensor, axis: int, start: Any, end: Any, step: Index
) -> Tensor:
    first = _slice_start(start, x.shape[axis])
    return x.moved(axis % len(x.shape), state.shape(node), lambda at: first + at * step)


@lowers("select")
def _select(state: State, node: Node, x: Tensor, axis: int, index: Index) -> Tensor:
    axis, index = axis % len(x.shape), _from_the_front(index, x.shape[axis])
    return x.view(state.shape(node), lambda at: [*at[:axis], index, *at[axis:]])


@lowers("flip")
def _flip(state: State, node: Node, x: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = axes_of(axes, len(x.shape)) if axes else ()
    return x.view(
        x.shape, lambda at: [x.shape[a] - 1 - i if a in flipped else i for a, i in enumerate(at)]
    )


def _rolled(size: Index, shift: Index, at: Index) -> Index:
    return (at + -shift % size) % size


@lowers("roll")
def _roll(
    state: State, node: Node, x: Tensor, shifts: Sequence[Index], axes: Sequence[int]
) -> Tensor:
    rolled = x if axes else x.reshaped([x.count])
    for shift, axis in zip(shifts, axes or [0], strict=True):
        size = rolled.shape[axis] or 1
        rolled = rolled.moved(axis % len(rolled.shape), rolled.shape, partial(_rolled, size, shift))
    return rolled.reshaped(x.shape)


@lowers("repeat")
def _repeat(state: State, node: Node, x: Tensor, counts: Any) -> Tensor:
    x, extra = state.stored(x), len(counts) - len(x.shape)
    return x.view(
        state.shape(node),
        lambda at: [i % (n or 1) for i, n in zip(at[extra:], x.shape, strict=True)],
    )


@lowers("unfold")
def _unfold(state: State, node: Node, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= max(len(x.shape), 1)
    return state.stored(x).view(
        state.shape(node),
        lambda at: [i * step + at[-1] if a == axis else i for a, i in enumerate(at[:-1])],
    )


def padded(x: Tensor, before: Indices, shape: Indices, fill: Any = 0) -> Tensor:
    def element(at: Indices) -> Expression:
        inner = [index - offset for index, offset in zip(at, before, strict=True)]
        found = x[inner]
        for index, size, new in zip(inner, x.shape, zip(before, shape, strict=True), strict=True):
            found = found if new == (0, size) else within(index, size, found, scalar(fill, x.type))
        return found

    return Tensor(shape, x.type, element)


@lowers("constant_pad_nd")
def _constant_pad(state: State, node: Node, x: Tensor, sides: Indices, fill: Any) -> Tensor:
    before = [*[0] * (len(x.shape) - len(sides) // 2), *sides[-2::-2]]
    x = state.stored(x) if x.sample.reduces else x
    whole = padded(x, before, state.shape(node), fill)
    if fill == 0:
        state.margins[whole] = x, before
    return whole


@lowers("pad")
def _pad(state: State, node: Node, x: Tensor, sides: Indices, mode: str, fill: Any) -> Tensor:
    x, shape = state.stored(x), state.shape(node)

    def source(at: Index, size: Index) -> Index:
        if mode == "reflect":
            distance = larger(at, -at)
            return smaller(distance, 2 * (size - 1) - distance)
        return at % size if mode == "circular" else smaller(larger(at, 0), size - 1)

    for back, before in enumerate(sides[::2], start=1):
        axis = len(shape) - back
        new = [*x.shape[:axis], *shape[axis:]]
        x = x.moved(axis, new, lambda at, by=before, size=x.shape[axis]: source(at - by, size))  # type: ignore[misc]
    return x


def joined(parts: Sequence[Tensor], axis: int, shape: Indices) -> Tensor:
    """A concatenation that chooses its part as it is read."""
    starts = [0, *accumulate(part.shape[axis] for part in parts)]

    def element(at: Indices) -> Expression:
        found = None
        for part, start in reversed(list(zip(parts, starts, strict=False))):
            own = part[[*at[:axis], at[axis] - start, *at[axis + 1 :]]]
            found = own if found is None else within(at[axis] - start, part.shape[axis], own, found)
        assert found is not None
        return found

    return Tensor(shape, parts[0].type, element)


@lowers("slice_scatter")
def _slice_scatter(
    state: State, node: Node, x: Tensor, new: Tensor, axis: int, start: Any, end: Any, step: int
) -> Tensor:
    axis, first = axis % len(x.shape), _slice_start(start, x.shape[axis])
    x, new = state.stored(x), state.stored(new)

    def element(at: Indices) -> Expression:
        index = at[axis] - first
        own = cast(new[[*at[:axis], index // step, *at[axis + 1 :]]], x.type)
        return within(index % step, 1, within(index // step, new.shape[axis], own, x[at]), x[at])

    return Tensor(x.shape, x.type, element)


@lowers("select_scatter")
def _select_scatter(
    state: State, node: Node, x: Tensor, new: Tensor, axis: int, index: Index
) -> Tensor:
    axis, index = axis % len(x.shape), _from_the_front(index, x.shape[axis])
    new, before = state.stored(new), operand(node)
    # A result that a loop fills entry by entry is copied once, not at each turn.
    alone = before is not operand(node, 1) and len(before.users) == 1
    whole = state.filled.pop(before) if alone and before in state.filled else state.copied(x)
    inside = smaller(larger(index, 0), x.shape[axis] - 1)
    entry = [1 if at == axis else size for at, size in enumerate(x.shape)]
    state.compute(new.cast(x.type).reshaped(entry), whole.part(axis, inside, entry))
    state.filled[node] = whole
    return whole.tensor


@lowers("tril triu")
def _triangle(state: State, node: Node, x: Tensor, diagonal: Index) -> Tensor:
    test = operator.le if "tril" in str(node.target) else operator.ge

    def element(at: Indices) -> Expression:
        kept = apply(test, BOOL, position(at[-1] - at[-2], I64), scalar(diagonal, I64))
        return apply(Value.choose, x.type, kept, x[at], number(0, x.type))

    return Tensor(x.shape, x.type, element)
