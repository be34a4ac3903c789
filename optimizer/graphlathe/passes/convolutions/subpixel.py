"""Depth-to-space: convolve at the low resolution, then shuffle the channels into pixels."""

import math
from dataclasses import replace
from itertools import product

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Convolutions
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, op, operand, shape, sole_reader
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, Trial
from graphlathe.rewriting.layers import Layer, layer_of
from graphlathe.rewriting.space_depth import shuffled_kernel, unshuffle

RULES = Rules()
_NEAREST = (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)


@RULES.add(Convolutions.SUBPIXEL_CONV, aten.convolution.default)
def subpixel(graph: Graph, node: Node, context: Context) -> Trial | None:
    layer = layer_of(node)
    if layer is None:
        return None
    upsampled = not layer.transposed and op(layer.x) in _NEAREST and sole_reader(layer.x)
    if not upsampled and not (layer.transposed and max(layer.stride) > 1):
        return None
    if layer.groups != 1 or set(layer.dilation) != {1}:
        raise Decline("the convolution is grouped or dilated")
    spread = _as_transposed(layer) if upsampled else layer
    if min(_unused(spread)) < 0:
        raise Decline("the output padding reaches past the kernel")
    versions = {"low resolution": lambda: _low_resolution(graph, spread)}
    # It more than halves the multiplications, but a converter pays a transpose for it.
    # Others' kernels for a transposed convolution skip the zeros by themselves, and ours do not.
    pays = context.traits.own_kernels or (upsampled and not context.traits.converter)
    expected = "low resolution" if pays else None
    return Trial([layer.x, node] if upsampled else [node], versions, expected, dense=True)


def _as_transposed(layer: Layer) -> Layer:
    """Nearest upsampling by r is a transposed convolution with r ones, and the two compose."""
    x, factors = operand(layer.x), arguments(layer.x)["scale_factors"]
    if factors is None:
        factors = [big / small for big, small in zip(shape(layer.x)[2:], shape(x)[2:], strict=True)]
    if any(not getattr(f, "is_number", True) or isinstance(f, Node) or f % 1 for f in factors):
        raise Decline("the upsampling is not by a whole number")
    stride = tuple(map(int, factors))
    padding = tuple(k - 1 - p for k, p in zip(layer.kernel, layer.padding, strict=True))
    if set(layer.stride) != {1} or min(padding) < 0 or max(stride) == 1:
        raise Decline("the convolution is strided, or padded past its kernel")
    flipped = layer.weight.double().transpose(0, 1).flip(list(range(2, 2 + len(stride))))
    sizes = [k + r - 1 for k, r in zip(layer.kernel, stride, strict=True)]
    weight = flipped.new_zeros(*flipped.shape[:2], *sizes)
    for corner in product(*map(range, stride)):
        window = [slice(at, at + k) for at, k in zip(corner, layer.kernel, strict=True)]
        weight[(slice(None), slice(None), *window)] += flipped
    return replace(layer, x=x, weight=weight, stride=stride, padding=padding, transposed=True)


def _unused(layer: Layer) -> list[int]:
    """How far whole blocks of pixels run past the end of the result, on each axis."""
    geometry = zip(layer.kernel, layer.stride, layer.padding, layer.output_padding, strict=True)
    return [-k % s + p - extra for k, s, p, extra in geometry]


def _low_resolution(graph: Graph, layer: Layer) -> Node:
    """Pixel s * j + a of a transposed convolution is the sum of x[j - m] * w[s * m + a]."""
    phases = shuffled_kernel(layer.weight, layer.stride).transpose(0, 1)
    taps = phases.shape[2:]
    bias = None if layer.bias is None else layer.offset.repeat(math.prod(layer.stride))
    margins = list(zip(layer.padding, _unused(layer), layer.stride, taps, strict=True))
    skipped = [min(start // s, end // s, count - 1) for start, end, s, count in margins]
    padding = tuple(count - 1 - skip for count, skip in zip(taps, skipped, strict=True))
    weight = torch.flip(phases, list(range(2, phases.dim())))
    low = Layer(layer.x, weight, bias, (1,) * len(taps), padding, layer.dilation)
    result = unshuffle(graph, low.emit(graph), layer.stride)
    for axis, ((start, end, s, _), skip) in enumerate(zip(margins, skipped, strict=True), start=2):
        if (start, end) != (skip * s, skip * s):
            bounds = start - skip * s, skip * s - end or None
            result = graph.call(aten.slice.Tensor, result, axis, *bounds)
    return result
