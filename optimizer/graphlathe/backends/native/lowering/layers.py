"""Linear layers, matrix products, convolutions and attention."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code.values import BOOL, F32, Value
from graphlathe.backends.native.kernels.attention import Attention, attention
from graphlathe.backends.native.kernels.product import Product, Tiling, product
from graphlathe.backends.native.kernels.step import Sink, Step
from graphlathe.backends.native.kernels.winograd import Convolution, Filtering, winograd
from graphlathe.backends.native.lowering import choices
from graphlathe.backends.native.lowering.codes import CODES
from graphlathe.backends.native.lowering.images import as_plane, in_plane, slides, sliding, windows
from graphlathe.backends.native.lowering.integers import can_multiply, integer_layer
from graphlathe.backends.native.lowering.pointwise import mapped
from graphlathe.backends.native.lowering.reductions import combined, reduced
from graphlathe.backends.native.lowering.state import Pending, State, lowers
from graphlathe.backends.native.lowering.views import padded
from graphlathe.backends.native.tensors.expressions import SUM, number, within
from graphlathe.backends.native.tensors.indices import Index, tuned, unflattened
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.delicacy import magnifier_of
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import dtype, operand
from graphlathe.support.strides import channels_last


def _choose(state: State, node: Node, shape: choices.Shape, *more: object) -> tuple[str, Any]:
    if dtype(node) != torch.float32:
        raise Decline("it multiplies integers")
    shape = replace(shape, regroups=shape.regroups and not magnifier_of(node))
    site = repr((shape, *more))
    return site, state.choose(site, choices.options(shape, state.isa, torch.get_num_threads()))


def _biased(state: State, pending: Pending, bias: Tensor | None) -> Pending:
    if bias is None:
        return pending
    ones = [1] * (len(pending.shape) - 1 - pending.axis)
    spread = state.stored(bias).reshaped([*bias.shape, *ones]).broadcast(pending.shape)
    return pending.then(lambda code, at, result: result + code.evaluate(spread[at]))


@lowers("linear")
def _linear(state: State, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Pending:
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
    return _biased(state, _matmul(state, node, x, matrix), bias)


@lowers("matmul")
def _matmul(state: State, node: Node, x: Tensor, y: Tensor) -> Any:
    shape, held = state.shape(node), state.value_of(y)
    if 0 in (*x.shape, *y.shape):
        raise Decline("it is empty")
    if len(y.shape) == 1:
        terms = mapped(state, x.shape, operator.mul, x.type, (state.stored(x), x.type), (y, x.type))
        return reduced(SUM, terms, [len(x.shape) - 1]).reshaped(shape)
    depth, columns = y.shape[-2:]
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
        tuned(count), tuned(height), tuned(depth), tuned(columns), x.is_stored, fixed and fits
    )
    site, tiling = _choose(state, node, known)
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
        y = y.broadcast([*batch, depth, columns]) if batch else y.reshaped([depth, columns])
        spec = replace(spec, right=lambda g, k, n: y[[*unflattened(g, batch), *k, n]])
    return state.pending(
        node,
        range(len(shape)),
        site,
        lambda sink: product(spec, tiling, sink),
        lambda g, m, n: [*unflattened(g, batch), *unflattened(m, rows), n],
    )


@lowers("convolution")
def _convolution(
    state: State, node: Node, x: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Any:
    stride, padding, dilation, transposed, _, groups = settings
    shape, held = state.shape(node), state.value_of(weight)
    if held is None or not all(
        isinstance(n, int) for n in (*stride, *padding, *dilation, x.shape[1])
    ):
        raise Decline("its weight or its geometry is dynamic")
    if 0 in (*x.shape, *shape) or x.type != F32:
        raise Decline("it is empty, or of integers")
    taps = list(held.shape[2:])
    if transposed:
        x = _spread(state.stored(x, 1), stride)
        held = (
            held.unflatten(0, (groups, -1))
            .transpose(1, 2)
            .flatten(0, 1)
            .flip([*range(2, held.dim())])
        )
        padding = [d * (k - 1) - p for k, p, d in zip(taps, padding, dilation, strict=True)]
        stride = [1] * len(taps)
    geometry = taps, stride, padding, dilation
    if groups == x.shape[1] and groups > 1:
        return _depthwise(state, x, held, bias, shape, geometry)
    if not transposed and (codes := CODES.get(operand(node, 1))):
        wide, count = _wider_groups(codes[0], groups, state.isa.lanes)
        if can_multiply(state, x, (wide, codes[1]), bias, count):
            return integer_layer(state, node, x, (wide, codes[1]), bias, count, geometry)
    held, groups = _wider_groups(held, groups, state.isa.lanes)
    return _biased(state, _grouped(state, node, x, held, groups, geometry), bias)


def _spread(x: Tensor, stride: Sequence[int]) -> Tensor:
    """With zeros between its pixels, so that a plain convolution is the transposed one."""

    def element(at: Indices) -> Any:
        found = x[[*at[:2], *(index // step for index, step in zip(at[2:], stride, strict=True))]]
        for index, step in zip(at[2:], stride, strict=True):
            found = within(index % step, 1, found, number(0))
        return found

    spread = Tensor(
        [*x.shape[:2], *((n - 1) * step + 1 for n, step in zip(x.shape[2:], stride, strict=True))],
        F32,
        element,
    )
    spread.strides = x.strides
    return spread


def _wider_groups(weight: torch.Tensor, groups: int, lanes: int) -> tuple[torch.Tensor, int]:
    """Narrow groups are joined, with zeros between them, until they fill a vector."""
    outputs, inputs = len(weight) // groups, weight.shape[1]
    joined = max(
        count
        for count in range(1, groups + 1)
        if groups % count == 0 and (count == 1 or count * outputs <= lanes)
    )
    if joined == 1:
        return weight, groups
    blocks = weight.unflatten(0, (-1, joined, outputs))
    wide = weight.new_zeros(len(blocks), joined, outputs, joined, inputs, *weight.shape[2:])
    wide.diagonal(dim1=1, dim2=3).copy_(blocks.movedim(1, -1))
    return wide.flatten(3, 4).flatten(0, 2), groups // joined


def _depthwise(
    state: State, x: Tensor, held: torch.Tensor, bias: Any, shape: Indices, geometry: Any
) -> Any:
    if (copies := len(held) // tuned(x.shape[1])) > 1:
        x = state.stored(x).moved(
            1, [shape[0], shape[1], *x.shape[2:]], lambda channel: channel // copies
        )
    if slides(state, x):
        planar = held.reshape(len(held), *in_plane(geometry[0], 1)).permute(1, 2, 0)
        return _biased(state, sliding(state, x, shape, geometry, weights=lambda: planar), bias)
    pixels = windows(state.stored(x, 1), shape, geometry)
    ones = [1] * len(geometry[0])
    factors = state.constant(
        held.reshape(len(held), *ones, *geometry[0]), [*range(1, 2 * len(ones) + 1), 0]
    )
    sums = reduced(
        SUM, combined(operator.mul, pixels, factors), range(len(shape), len(pixels.shape))
    ).reshaped(shape)
    return (
        sums
        if bias is None
        else combined(operator.add, sums, state.stored(bias).reshaped([shape[1], *ones]))
    )


def _grouped(
    state: State, node: Node, x: Tensor, held: torch.Tensor, groups: int, geometry: Any
) -> Pending:
    taps, stride, padding, dilation = geometry
    shape, (outputs, inputs) = state.shape(node), (len(held) // groups, held.shape[1])
    pixels, order = [shape[0], *shape[2:]], channels_last(len(shape))
    if inputs >= state.isa.lanes and not x.runs_along(1) and math.prod(taps) > math.prod(stride):
        x = state.stored(x, 1)
    by_channel = x.runs_along(1) and inputs > 1
    inside = not any(padding) and all(
        (isinstance(reach := size - (new - 1) * s - d * (k - 1), int) and reach > 0) or k == 1
        for size, new, k, s, d in zip(x.shape[2:], shape[2:], taps, stride, dilation, strict=True)
    )
    filters = (
        len(taps) < 3
        and set(stride) == {1}
        and max(taps) > 1
        and by_channel
        and inputs >= state.isa.lanes
    )
    plane = in_plane(taps, 1), in_plane([*map(tuned, shape[2:])], 1), in_plane(dilation, 1)
    run = inputs if by_channel else taps[-1] * (dilation[-1] == 1 and x.runs_along(-1))
    known = choices.Shape(
        groups,
        tuned(math.prod(pixels)),
        inputs * math.prod(taps),
        outputs,
        stored=x.is_stored and inside,
        packable=2 * run >= state.isa.lanes,
        run=run,
        plane=plane if filters else None,
    )
    site, option = _choose(state, node, known, stride)
    weights = held.unflatten(0, (groups, outputs))
    if isinstance(option, Filtering):
        image = as_plane(state.stored(x, 1))
        image = image.reshaped([*image.shape[:3], groups, inputs])
        planar = weights.reshape(groups, outputs, inputs, *plane[0]).permute(0, 3, 4, 2, 1)
        layer = Convolution(
            image,
            lambda: planar,
            outputs,
            plane[0],
            in_plane(padding, 0),
            plane[2],
            in_plane(shape[2:], 1),
        )
        return state.pending(
            node,
            order,
            site,
            lambda sink: winograd(layer, option, sink),
            lambda n, y, x, g, c: [n, g * outputs + c, *[y, x][2 - len(taps) :]],
        )
    source = _source(state, x, shape, geometry, option, inside, by_channel)

    def left(group: Index, row: Index, at: Indices) -> Any:
        channel, *tap = [at[-1], *at[:-1]] if by_channel else at
        batch, *pixel = unflattened(row, pixels)
        return source[[batch, group * inputs + channel, *pixel, *tap]]

    depth = (*taps, inputs) if by_channel else (inputs, *taps)
    matrix = weights.movedim(2, -1) if by_channel else weights
    spec = Product(groups, math.prod(pixels), depth, outputs, left, lambda: matrix.flatten(2).mT)

    def own(group: Index, row: Index, column: Index) -> Indices:
        batch, *pixel = unflattened(row, pixels)
        return [batch, group * outputs + column, *pixel]

    return state.pending(node, order, site, lambda sink: product(spec, option, sink), own)


def _source(
    state: State,
    x: Tensor,
    shape: Indices,
    geometry: Any,
    tiling: Tiling,
    inside: bool,
    by_channel: bool,
) -> Tensor:
    """The windows, as `windows` gives them, from wherever this tiling reads them best."""
    taps, stride, padding, dilation = geometry
    if tiling.packs and (
        math.prod(taps) > math.prod(stride) or (x.sample.reduces and not by_channel)
    ):
        x = state.stored(x)
    if tiling.packs and not inside:
        return windows(x, shape, geometry)
    if not inside:
        reach = [
            (n - 1) * s + d * (k - 1) + 1
            for n, k, s, d in zip(shape[2:], taps, stride, dilation, strict=True)
        ]
        x = padded(
            state.stored(x) if x.sample.reduces else x, [0, 0, *padding], [*x.shape[:2], *reach]
        )
    x = x if tiling.packs else state.stored(x)

    def source(at: Indices) -> Indices:
        steps = zip(at[2 : len(shape)], at[len(shape) :], stride, dilation, strict=True)
        return [*at[:2], *(result * s + tap * d for result, tap, s, d in steps)]

    return x.view([*x.shape[:2], *shape[2:], *taps], source)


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
        mask = state.stored(mask, -2) if varies else mask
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
