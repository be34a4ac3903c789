"""Moves blocks of pixels into channels and back, with the weights that go with that."""

import math
from dataclasses import replace

import torch
from torch.fx import Node

from graphlathe.interface import space_to_depth
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import aten, is_static, shape
from graphlathe.rewriting.layers import Layer
from graphlathe.support.strides import inverse

Padding = list[tuple[int, int]]


def shuffle_plan(layer: Layer, node: Node) -> Padding:
    """The zeros around the input (or, if negative, the unread rest) that make whole blocks."""
    if layer.transposed or set(layer.stride) <= {1}:
        raise Decline("it is not a strided convolution")
    if set(layer.kernel) == {1}:
        raise Decline("a 1x1 kernel reads only one pixel of each block")
    if layer.groups != 1 or set(layer.dilation) != {1}:
        raise Decline("the convolution is grouped or dilated")
    if not is_static(shape(layer.x)[1:]):
        raise Decline("the image size is dynamic")
    geometry = zip(
        shape(layer.x)[2:], shape(node)[2:], layer.kernel, layer.stride, layer.padding, strict=True
    )
    return [(p, (out - 1 + math.ceil(k / s)) * s - size - p) for size, out, k, s, p in geometry]


def shuffle(graph: Graph, x: Node, block: tuple[int, ...], padding: Padding) -> Node:
    if any(sides := [side for pair in reversed(padding) for side in pair]):
        x = graph.call(aten.constant_pad_nd.default, x, sides, 0)
    split, order, merged = space_to_depth(shape(x), block)
    return graph.reshape(graph.permute(graph.reshape(x, split), order), merged)


def unshuffle(graph: Graph, x: Node, block: tuple[int, ...]) -> Node:
    batch, channels, *spatial = shape(x)
    whole = [
        batch,
        channels // math.prod(block),
        *(n * s for n, s in zip(spatial, block, strict=True)),
    ]
    split, order, _ = space_to_depth(whole, block)
    split[2::2] = spatial
    blocks = graph.reshape(x, [split[axis] for axis in order])
    return graph.reshape(graph.permute(blocks, inverse(order)), whole)


def shuffled_kernel(weight: torch.Tensor, block: tuple[int, ...]) -> torch.Tensor:
    """The kernel, padded to whole blocks, with each block moved into its second axis."""
    sides = [n for k, s in zip(weight.shape[:1:-1], block[::-1], strict=True) for n in (0, -k % s)]
    padded = torch.nn.functional.pad(weight, sides)
    split, order, merged = space_to_depth(padded.shape, block)
    return padded.reshape(split).permute(order).reshape(merged)


def on_shuffled(layer: Layer, shuffled: Node) -> Layer:
    """The stride-1 convolution that gives, from the shuffled input, what `layer` gives."""
    count = len(layer.kernel)
    weight = shuffled_kernel(layer.weight, layer.stride)
    return replace(layer, x=shuffled, weight=weight, stride=(1,) * count, padding=(0,) * count)
