"""Quantizing and dequantizing, and layers whose inputs and weights are both in 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code.values import F32, I32, U8, Type, Value
from graphlathe.backends.native.kernels.dots import Dots, to_codes
from graphlathe.backends.native.kernels.product import Product, Tiling, product
from graphlathe.backends.native.kernels.rows import quantize_rows
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.lowering.state import TYPES, Codes, Pending, State, lowers
from graphlathe.backends.native.lowering.views import padded
from graphlathe.backends.native.tensors.expressions import Expression, apply, number
from graphlathe.backends.native.tensors.indices import Index, tuned, unflattened
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import dtype
from graphlathe.quantizing import lanes
from graphlathe.quantizing.calibrating import DEEPEST
from graphlathe.support.strides import channels_last


def _quantized(x: Value, inverse: Value, zero: int, low: int, high: int, kind: Type) -> Value:
    return to_codes(x, inverse, zero, low, high).to(kind)


def _dequantized(codes: Value, scale: Value, zero: int) -> Value:
    return (codes.to(F32) - zero if zero else codes.to(F32)) * scale


@lowers("quantize_per_tensor")
def _quantize(state: State, node: Node, x: Tensor, scale: Any, zero: Any, *rest: Any) -> Tensor:
    kind = TYPES[dtype(node)]
    if not isinstance(scale, float) or x.type != F32 or kind.bits != 8:
        raise Decline("its grid is not fixed, or not of 8 bits")
    given = number(1 / scale), zero, *rest[:2], kind
    return Tensor(x.shape, kind, lambda at: apply(_quantized, kind, x[at], *given))


@lowers("dequantize_per_tensor")
def _dequantize(state: State, node: Node, x: Tensor, scale: Any, zero: Any, *rest: Any) -> Tensor:
    if not isinstance(scale, float) or x.type.bits != 8:
        raise Decline("its grid is not fixed, or not of 8 bits")
    if len(node.users) > 1 and all(buffer.home != "pending" for buffer, _ in x.sample.loads()):
        x = state.stored(x)
    result = Tensor(x.shape, F32, lambda at: apply(_dequantized, F32, x[at], number(scale), zero))
    if x.type == U8:
        state.codes[result] = Codes(x, scale, zero)
    return result


def _dequantized_row(codes: Value, scale: Value, zero: Value) -> Value:
    return (codes.to(F32) - zero) * scale


@lowers("rounded_by_rows")
def _rounded_by_rows(state: State, node: Node, x: Tensor) -> Tensor:
    *rows, depth = x.shape
    count, whole = math.prod(rows), tuned(depth) + -tuned(depth) % lanes.WORD
    x = x if x.runs_along(-1) else state.stored(x, -1)
    codes = state.allocate([count, whole], U8, range(2))
    grids = state.allocate([count, 2], F32, range(2))
    state.add(quantize_rows(x.reshaped([count, depth]), codes, grids, state.isa.lanes))
    stored, both = codes.tensor.reshaped([*rows, whole]), grids.tensor.reshaped([*rows, 2])
    result = Tensor(
        x.shape,
        F32,
        lambda at: apply(_dequantized_row, F32, stored[at], *(both[[*at[:-1], n]] for n in (0, 1))),
    )
    state.codes[result] = Codes(stored, 1, 0, both)
    return result


def _joined(*codes: Value) -> Value:
    return reduce(or_, (code.to(I32) << 8 * byte for byte, code in enumerate(codes)))


def _words(state: State, codes: Tensor, axis: int) -> Tensor:
    """Stored with four of its channels in each element."""
    channels = tuned(codes.shape[axis])
    shape = [-(-channels // lanes.WORD) if at == axis else n for at, n in enumerate(codes.shape)]

    def channel(at: Indices, byte: int) -> Indices:
        return [*at[:axis], at[axis] * lanes.WORD + byte, *at[axis + 1 :]]

    if channels % lanes.WORD == 0:
        stored = state.stored(codes, axis)
        probe = Tensor(shape, U8, lambda at: stored[channel(at, 0)]).sample
        if probe.kind == "load" and probe.parts[1] % lanes.WORD == 0:

            def word(at: Indices) -> Expression:
                buffer, offset = stored[channel(at, 0)].parts
                return Expression("load", I32, buffer, offset // lanes.WORD)

            return Tensor(shape, I32, word)
    source = state.stored(codes) if codes.sample.reduces else codes
    filled = [n * lanes.WORD if at == axis else n for at, n in enumerate(shape)]
    whole = padded(source, [0] * len(shape), filled)
    joined = Tensor(
        shape, I32, lambda at: apply(_joined, I32, *(whole[channel(at, n)] for n in range(4)))
    )
    return state.stored(joined, axis)


def can_multiply(state: State, x: Tensor, codes: Any, bias: Tensor | None, groups: int = 1) -> bool:
    if x not in state.codes or codes is None or (bias and state.value_of(bias) is None):
        return False
    aligned = groups == 1 or codes[0].shape[1] % lanes.WORD == 0
    by_rows = state.codes[x].grids is not None
    return aligned and codes[0][0].numel() <= DEEPEST and not (by_rows and codes[0].dim() > 2)


def integer_layer(
    state: State,
    node: Node,
    x: Tensor,
    weights: tuple[torch.Tensor, torch.Tensor],
    bias: Tensor | None,
    groups: int = 1,
    geometry: Sequence[Sequence[int]] = ((), (), (), ()),
) -> Pending:
    """A linear layer, or a convolution of this `geometry`: taps, stride, padding and dilation."""
    codes, given, shape = weights[0], state.codes[x], state.shape(node)
    taps, stride, padding, dilation = geometry
    pixels = [shape[0], *shape[2:]] if taps else shape[:-1]
    words = _words(state, given.codes, 1 if taps else len(shape) - 1)
    if any(padding):
        reach = [n + 2 * margin for n, margin in zip(words.shape[2:], padding, strict=True)]
        fill = int.from_bytes([given.zero] * 4, signed=True)
        words = state.stored(padded(words, [0, 0, *padding], [*words.shape[:2], *reach], fill), 1)
    runs, outputs = lanes.in_runs(codes), len(codes) // groups
    dots, each = Dots.of(state.isa, runs), -(-codes.shape[1] // lanes.WORD)
    joined = bool(taps) and lanes.joins_taps(codes.shape[1])
    depth = (*taps[: len(taps) - joined], runs.shape[2])
    # The product would take the last axis that moves for the run.
    dots = replace(dots, span=1) if depth[-1] == 1 else dots

    def left(group: Index, row: Index, at: Indices) -> Expression:
        *tap, word = [*at[:-1], at[-1] // each, at[-1] % each] if joined else at
        place = unflattened(row, pixels)
        if not taps:
            return words[[*place, word]]
        steps = zip(place[1:], tap, stride, dilation, strict=True)
        return words[[place[0], group * each + word, *(p * s + t * d for p, t, s, d in steps)]]

    def matrix() -> torch.Tensor:
        return runs.contiguous().view(torch.int32).reshape(groups, outputs, -1).mT

    spec = Product(groups, math.prod(pixels), depth, outputs, left, matrix, sums=dots)
    # Threads divide whichever operand is larger.
    by_columns = outputs > tuned(spec.rows) and torch.get_num_threads() > 1
    orders = (by_columns, not by_columns)[: 1 + (torch.get_num_threads() > 1)]
    options = [
        Tiling(tile, False, order) for tile in dots.tiles(state.isa, outputs) for order in orders
    ]
    site = repr((dots, groups, tuned(spec.rows), depth, outputs, tuple(stride)))
    tiling = state.choose(site, options)

    def own(group: Index, row: Index, column: Index) -> Indices:
        place, channel = unflattened(row, pixels), group * outputs + column
        return [place[0], channel, *place[1:]] if taps else [*place, channel]

    order = channels_last(len(shape)) if taps else range(len(shape))
    sums = state.pending(node, order, site, lambda sink: product(spec, tiling, sink), own)
    return sums.then(_rescaling(state, given, weights, state.value_of(bias), dots.shift, sums.axis))


def _rescaling(
    state: State,
    given: Codes,
    weights: tuple[torch.Tensor, torch.Tensor],
    bias: torch.Tensor | None,
    shift: int,
    axis: int,
) -> Any:
    """From the sums of codes to the layer's results. A zero point takes off each column's sum."""
    columns, scales = weights[0].flatten(1).sum(1).double(), weights[1] * given.scale
    offsets = torch.zeros_like(scales) + (0 if bias is None else bias)
    if given.grids is None:
        offsets -= (given.zero - shift) * columns * scales
    scale, offset, column = (state.constant(x.float()) for x in (scales, offsets, -columns))

    def rescaled(code: Writer, at: Indices, total: Value) -> Value:
        if given.grids is not None:
            size, zero = (code.evaluate(given.grids[[*at[:-1], n]]) for n in (0, 1))
            zero = zero - shift if shift else zero
            total = zero.times_plus(code.evaluate(column[[at[axis]]]), total) * size
        return total.times_plus(*(code.evaluate(x[[at[axis]]]) for x in (scale, offset)))

    return rescaled
