"""Operators that read or write where other tensors say."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from graphlathe.backends.native.code.values import I64, Value
from graphlathe.backends.native.kernels.scatter import scatter
from graphlathe.backends.native.lowering.pointwise import scalar
from graphlathe.backends.native.lowering.state import State, lowers
from graphlathe.backends.native.tensors.expressions import (
    Expression,
    apply,
    cast,
)
from graphlathe.backends.native.tensors.indices import Index, Sum, given, larger, smaller
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline


def _wrapped(index: Value, size: Value) -> Value:
    return (index < 0).choose(index + size, index)


def position_in(index: Expression, size: Index, from_the_end: bool = False) -> Index:
    """A check elsewhere reports an index outside its table. Here it only must do no harm."""
    if size == 0:
        raise Decline("its table is empty")
    if index.kind == "position" and isinstance(index.parts[0], Sum) and not from_the_end:
        return smaller(larger(index.parts[0], 0), size - 1)
    index = cast(index, I64)
    return given(apply(_wrapped, I64, index, scalar(size, I64)) if from_the_end else index, size)


@lowers("embedding")
def _embedding(state: State, node: Node, table: Tensor, ids: Tensor, *settings: Any) -> Tensor:
    table, ids = state.stored(table), state.stored(ids)
    return table.view(
        state.shape(node), lambda at: [position_in(ids[at[:-1]], table.shape[0]), at[-1]]
    )


@lowers("index_select")
def _index_select(state: State, node: Node, x: Tensor, axis: int, ids: Tensor) -> Tensor:
    if not x.shape:
        raise Decline("it indexes a scalar")
    x, ids, axis = state.stored(x), state.stored(ids).reshaped([ids.count]), axis % len(x.shape)
    return x.moved(axis, state.shape(node), lambda at: position_in(ids[[at]], x.shape[axis]))


@lowers("gather")
def _gather(state: State, node: Node, x: Tensor, axis: int, ids: Tensor, *settings: Any) -> Tensor:
    if not x.shape or not ids.shape:
        raise Decline("it indexes a scalar")
    x, ids, axis = state.stored(x), state.stored(ids), axis % len(x.shape)
    return x.view(
        ids.shape, lambda at: [*at[:axis], position_in(ids[at], x.shape[axis]), *at[axis + 1 :]]
    )


@lowers("index _unsafe_index")
def _index(state: State, node: Node, x: Tensor, listed: Sequence[Tensor | None]) -> Tensor:
    ids = {axis: state.stored(index) for axis, index in enumerate(listed) if index is not None}
    if any(index.type.bits <= 8 for index in ids.values()):
        raise Decline("it selects by a mask")
    x, shape = state.stored(x), state.shape(node)
    count = len(shape) - len(x.shape) + len(ids)
    # The indices' own axes stand where they were, unless other axes lie between them.
    first = min(ids) if max(ids) - min(ids) < len(ids) else 0

    def source(at: Indices) -> Indices:
        own, others = at[first : first + count], iter([*at[:first], *at[first + count :]])
        return [
            position_in(ids[axis].broadcast(shape[first : first + count])[own], size, True)
            if axis in ids
            else next(others)
            for axis, size in enumerate(x.shape)
        ]

    return x.view(shape, source)


def overwritten(
    state: State, x: Tensor, axis: int, ids: Tensor, new: Tensor, from_the_end: bool
) -> Tensor:
    """`x` with the entries `ids` of an axis from `new`: where it lies, or else in a copy."""
    ids, new = state.stored(ids).reshaped([ids.count]), state.stored(new)
    own = state.overwrites[state.node] if state.node in state.overwrites else state.copied(x)
    state.add(scatter(new, ids, own, axis, from_the_end))
    return own.tensor


@lowers("index_copy")
def _index_copy(state: State, node: Node, x: Tensor, axis: int, ids: Tensor, new: Tensor) -> Tensor:
    if not x.shape or len(new.shape) != len(x.shape):
        raise Decline("it indexes a scalar")
    return overwritten(state, x, axis % len(x.shape), ids, new, False)


@lowers("index_put")
def _index_put(
    state: State, node: Node, x: Tensor, listed: Sequence[Tensor | None], new: Tensor, adds: bool
) -> Tensor:
    (axis, ids), *others = [(axis, index) for axis, index in enumerate(listed) if index is not None]
    if others or adds or len(ids.shape) != 1 or ids.type.bits <= 8:
        raise Decline("it writes by several indices or by a mask, or adds")
    shape = [*x.shape[:axis], ids.count, *x.shape[axis + 1 :]]
    new = new.reshaped(new.shape[-len(shape) :]) if len(new.shape) > len(shape) else new
    return overwritten(state, x, axis, ids, state.stored(new).broadcast(shape), True)
