"""Convolutions, as products, by Winograd's filtering, or as sliding windows."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from graphlathe.backends.native.code.values import F32
from graphlathe.backends.native.kernels.product import Product, Tiling, product
from graphlathe.backends.native.kernels.window import Sliding, can_slide
from graphlathe.backends.native.kernels.winograd import Convolution, Filtering, winograd
from graphlathe.backends.native.lowering import choices
from graphlathe.backends.native.lowering.codes import CODES
from graphlathe.backends.native.lowering.images import as_plane, in_plane, slides, sliding, windows
from graphlathe.backends.native.lowering.integers import can_multiply, integer_layer
from graphlathe.backends.native.lowering.layers import biased, choose
from graphlathe.backends.native.lowering.reductions import combined, reduced
from graphlathe.backends.native.lowering.state import Pending, State, lowers
from graphlathe.backends.native.lowering.views import padded
from graphlathe.backends.native.tensors.expressions import SUM, number, within
from graphlathe.backends.native.tensors.indices import Index, tuned, unflattened
from graphlathe.backends.native.tensors.tensor import Indices, Tensor
from graphlathe.ir.graph import Decline
from graphlathe.ir.nodes import operand
from graphlathe.support.strides import channels_last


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
    elif CODES.get(operand(node, 1)) is None:
        x, padding = _without_margins(state, x, taps, padding)
    geometry = taps, stride, padding, dilation
    if groups == x.shape[1] and groups > 1:
        return _depthwise(state, x, held, bias, shape, geometry)
    if not transposed and (codes := CODES.get(operand(node, 1))):
        wide, count = _wider_groups(codes[0], groups, state.isa.lanes)
        if can_multiply(state, x, (wide, codes[1]), bias, count):
            return integer_layer(state, node, x, (wide, codes[1]), bias, count, geometry)
    return biased(state, _grouped(state, node, x, held, groups, geometry), bias)


def _without_margins(
    state: State, x: Tensor, taps: Sequence[int], padding: Indices
) -> tuple[Tensor, Indices]:
    """The kernels take all that lies past the image as zeros, so the two sides may differ."""
    inner, before = state.margins.get(x, (x, [0] * len(x.shape)))
    sides = zip([1, 1, *taps], before, x.shape, inner.shape, strict=True)
    if not all(
        isinstance(side, int) and 0 <= side < limit
        for limit, ahead, whole, size in sides
        for side in (ahead, whole - size - ahead)
    ):
        return x, padding
    return inner, [own + ahead for own, ahead in zip(padding, before[2:], strict=True)]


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
        planar = held.reshape(len(held), *in_plane(geometry[0], 1)).permute(1, 2, 0)[None]
        return biased(state, sliding(state, x, shape, geometry, weights=planar), bias)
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
    state: State, node: Node, x: Tensor, narrow: torch.Tensor, narrow_groups: int, geometry: Any
) -> Pending:
    taps, stride, padding, dilation = geometry
    held, groups = _wider_groups(narrow, narrow_groups, state.isa.lanes)
    shape, (outputs, inputs) = state.shape(node), (len(held) // groups, held.shape[1])
    pixels, order = [shape[0], *shape[2:]], channels_last(len(shape))
    if inputs >= state.isa.lanes and not x.runs_along(1) and math.prod(taps) > math.prod(stride):
        x = state.stored(x, 1)
    by_channel = x.runs_along(1) and inputs > 1
    inside = not any(padding) and all(
        (isinstance(reach := size - (new - 1) * s - d * (k - 1), int) and reach > 0) or k == 1
        for size, new, k, s, d in zip(x.shape[2:], shape[2:], taps, stride, dilation, strict=True)
    )
    plane = None
    if len(taps) < 3 and max(taps) > 1:
        group = narrow.shape[1], len(narrow) // narrow_groups
        plane = choices.Plane(
            taps=in_plane(taps, 1),
            stride=in_plane(stride, 1),
            dilation=in_plane(dilation, 1),
            results=in_plane([*map(tuned, shape[2:])], 1),
            filters=by_channel and inputs >= state.isa.lanes,
            slides=group
            if isinstance(x.shape[-1], int) and can_slide(narrow_groups, *group, state.isa.lanes)
            else None,
        )
    run = inputs if by_channel else taps[-1] * (dilation[-1] == 1 and x.runs_along(-1))
    known = choices.Shape(
        groups,
        tuned(math.prod(pixels)),
        inputs * math.prod(taps),
        outputs,
        stored=x.is_stored and inside,
        packable=2 * run >= state.isa.lanes,
        run=run,
        plane=plane,
    )
    site, option = choose(state, node, known, stride)
    if isinstance(option, Sliding):
        by_tap = narrow.reshape(*narrow.shape[:2], *in_plane(taps, 1)).permute(1, 2, 3, 0)
        return sliding(state, x, shape, geometry, site, weights=by_tap, groups=narrow_groups)
    weights = held.unflatten(0, (groups, outputs))
    if isinstance(option, Filtering):
        assert plane
        image = as_plane(state.stored(x, 1))
        image = image.reshaped([*image.shape[:3], groups, inputs])
        planar = weights.reshape(groups, outputs, inputs, *plane.taps).permute(0, 3, 4, 2, 1)
        sizes = plane.stride, in_plane(padding, 0), plane.dilation, in_plane(shape[2:], 1)
        layer = Convolution(image, planar, *sizes)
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
