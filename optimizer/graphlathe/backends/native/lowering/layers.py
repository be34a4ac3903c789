"""Linear layers, matrix products and attention."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code.values import BOOL, F32, Value
from graphlathe.backends.native.kernels.attention import Attention, attention
from graphlathe.backends.native.kernels.product import Product, product
from graphlathe.backends.native.kernels.step import Sink, Step
from graphlathe.backends.native.lowering import choices
from graphlathe.backends.native.lowering.codes import CODES
from graphlathe.backends.native.lowering.gaps import gap_after
from graphlathe.backends.native.lowering.integers import can_multiply, integer_layer
from graphlathe.backends.native.lowering.pointwise import mapped
from graphlathe.backends.native.lowering.reductions import combined, reduced
from graphlathe.backends.native.lowering.state import Pending, State, lowers
from graphlathe.backends.native.tensors.expressions import SUM
from graphlathe.backends.native.tensors.indices import Index, tuned, unflattened
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.delicacy import magnifier_of
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import dtype, operand

_FEW_ROWS, _MANY_ROWS, _DEEP = 2, 64, 32


def choose(state: State, node: Node, shape: choices.Shape, *more: object) -> tuple[str, Any]:
    if dtype(node) != torch.float32:
        raise Decline("it multiplies integers")
    shape = replace(shape, regroups=shape.regroups and not magnifier_of(node))
    site = repr((shape, *more))
    return site, state.choose(site, choices.options(shape, state.isa, torch.get_num_threads()))


def biased(state: State, pending: Pending, bias: Tensor | None) -> Pending:
    if bias is None:
        return pending
    ones = [1] * (len(pending.shape) - 1 - pending.axis)
    spread = state.stored(bias).reshaped([*bias.shape, *ones]).broadcast(pending.shape)
    return pending.then(lambda code, at, result: result + code.evaluate(spread[at]))


@lowers("linear")
def _linear(state: State, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if len(weight.shape) != 2:
        raise Decline("its weight is no matrix")
    if (
        can_multiply(state, x, codes := CODES.get(operand(node, 1)), bias)
        and codes
        and x.count != 0
    ):
        return integer_layer(state, node, x, codes, bias)
    held = state.value_of(weight)
    matrix = weight.permuted((1, 0)) if held is None else state.constant(held.t())
    sums = _matmul(state, node, x, matrix)
    if isinstance(sums, Tensor):
        return sums if bias is None else combined(operator.add, sums, state.stored(bias))
    return biased(state, sums, bias)


@lowers("matmul")
def _matmul(state: State, node: Node, x: Tensor, y: Tensor) -> Any:
    shape, held = state.shape(node), state.value_of(y)
    if 0 in (*x.shape, *y.shape):
        raise Decline("it is empty")
    if len(y.shape) == 1:
        terms = mapped(state, x.shape, operator.mul, x.type, (state.stored(x), x.type), (y, x.type))
        return reduced(SUM, terms, [len(x.shape) - 1]).reshaped(shape)
    depth, columns = y.shape[-2:]
    few = len(x.shape) > 1 and x.shape[-2] in range(_FEW_ROWS + 1) and x.type == F32
    if few and held is None and y.is_stored and y.runs_along(-2) and tuned(depth) >= _DEEP:
        # Turning `y` for the product kernel would take longer than these sums.
        each = [*shape, depth]
        left = state.stored(x, -1).view([*x.shape[:-1], 1, depth], lambda at: [*at[:-2], at[-1]])
        right = y.view([*y.shape[:-2], 1, columns, depth], lambda at: [*at[:-3], at[-1], at[-2]])
        terms = combined(operator.mul, left.broadcast(each), right)
        return state.stored(reduced(SUM, terms, [len(shape)]).reshaped(shape))
    # One matrix for all of the batch makes that more rows.
    cut = 0 if all(size == 1 for size in y.shape[:-2]) else len(shape) - min(len(x.shape), 2)
    batch, rows = shape[:cut], shape[cut:-1]
    count, height = math.prod(batch), math.prod(rows)
    fixed = held is not None and math.prod(y.shape[:-2]) == count
    fits = (
        x.runs_along(-1)
        and 2 * tuned(depth) >= state.isa.lanes
        and x.count == count * height * depth
    )
    known = choices.Shape(
        tuned(count),
        tuned(height),
        tuned(depth),
        tuned(columns),
        x.is_stored,
        fixed and fits,
        fixed=fixed,
    )
    site, tiling = choose(state, node, known)
    x = x if tiling.packs else state.stored(x)
    x = x.broadcast([*batch, *rows, depth])
    spec = Product(
        count,
        height,
        (depth,),
        columns,
        lambda g, m, k: x[[*unflattened(g, batch), *unflattened(m, rows), *k]],
    )
    if fixed:
        spec = replace(spec, weights=lambda: held.reshape(-1, *held.shape[-2:]))  # type: ignore[union-attr]
    else:
        y = state.stored(y, -1)
        if (
            tuned(height) >= _MANY_ROWS
            and tuned(depth) >= _MANY_ROWS
            and y.strides[-2] == columns
            and (gap := gap_after(columns))
        ):
            y = state.copied(y, gap).tensor
        y = y.broadcast([*batch, depth, columns]) if batch else y.reshaped([depth, columns])
        spec = replace(spec, right=lambda g, k, n: y[[*unflattened(g, batch), *k, n]])
    return state.pending(
        node,
        range(len(shape)),
        site,
        lambda sink: product(spec, tiling, sink),
        lambda g, m, n: [*unflattened(g, batch), *unflattened(m, rows), n],
    )


def _hidden_unless(seen: Value) -> Value:
    return seen.choose(seen.code.value(0, F32), -math.inf)


@lowers("scaled_dot_product_attention")
def _attention(state: State, node: Node, *given: Any) -> Pending:
    query, key, values, mask, dropout, causal, scale, _ = given
    shape = state.shape(node)
    (*batch, count, _), length, depth = shape, key.shape[-2], query.shape[-1]
    if dropout or (scale is None and not isinstance(depth, int)) or 0 in (*shape, *key.shape):
        raise Decline("it is random or empty, or its scale is dynamic")
    shared = batch[-1] // key.shape[-3] if len(key.shape) > 2 and batch else 1
    if shared != 1 and key.shape[-3] != values.shape[-3]:
        raise Decline("its keys and values have other heads")
    # With a single query, the heads that share their keys take its place in the lanes.
    folded = count == 1 and shared != 1 and not causal
    outer = [*batch[:-1], key.shape[-3]] if folded else batch
    heads, rows = math.prod(outer), shared if folded else count

    def by_query(x: Tensor, last: Index) -> Tensor:
        return x.broadcast([*batch, count, last]).reshaped([heads, rows, last])

    def by_key(x: Tensor) -> Tensor:
        x = state.stored(x)
        if shared != 1 and not folded:
            x = x.moved(
                len(x.shape) - 3,
                [*x.shape[:-3], batch[-1], *x.shape[-2:]],
                lambda head: head // shared,
            )
        return x.broadcast([*outer, *x.shape[-2:]]).reshaped([heads, *x.shape[-2:]])

    if mask is not None:
        varies = len(mask.shape) > 1 and mask.shape[-2] != 1 and mask.strides[-2] < math.inf
        held = state.value_of(mask)
        if varies and held is not None and mask.type == F32 and not folded and all(held.stride()):
            mask = state.in_blocks(held)
        elif varies:
            mask = state.stored(mask, -2)
        if mask.type == BOOL:
            mask = mapped(state, mask.shape, _hidden_unless, F32, (mask, BOOL))
        mask = by_query(state.stored(mask) if mask.sample.reduces else mask, length)
    query = query if query.runs_along(-1) and not query.sample.reduces else state.stored(query, -1)
    spec = Attention(
        by_query(query, depth),
        by_key(key),
        by_key(values),
        mask,
        depth**-0.5 if scale is None else scale,
        causal,
    )

    def build(sink: Sink) -> Step:
        def own(head: Index, query: Index, feature: Index) -> Indices:
            return [
                *unflattened(head * shared + query if folded else head, batch),
                0 if folded else query,
                feature,
            ]

        return attention(spec, state.isa, sink.at(own))

    # Heads are nearly always merged next.
    order = (0, 2, 1, 3) if len(shape) == 4 else range(len(shape))
    return Pending(shape, order, build)
