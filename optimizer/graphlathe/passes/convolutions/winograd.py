"""Winograd's minimal filtering along the last axis: under half of a convolution's multiplications.

m results of a k-tap filter are A' [(G w) * (B' x)], with one product for each of m + k - 1 points.
B' and A' become matrix products on channels-last rows. The products at the points are one grouped
convolution over the other axes, so no step needs a transpose. Transforming a second axis as well
would save more multiplications, but its transposes and larger weights cost more than those do.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Convolutions
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.marks import Flag
from graphlathe.ir.nodes import aten, dtype, is_static, shape, value
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, Trial
from graphlathe.rewriting.layers import Layer, activation_after, layer_of, stored

RULES = Rules()
_AT_POINTS = Flag("at points")
# Each further point nearly doubles the rounding error. With ten it is some 20 times the direct one.
_MOST_POINTS = 10
# A transform spans whole rows up to this width. Wider ones are cut into blocks.
_WIDEST_SPAN = 64
# In multiply-adds: writing an element, reading a weight from memory, and starting three operators.
_ELEMENT, _WEIGHT, _OPERATORS = 50, 15, 3_000_000
# Shares of the direct cost below which it is worth timing, and taken without timing.
_PROMISING, _SAFE = 0.92, 0.8


@dataclass(frozen=True)
class _Tiling:
    """Each block of results holds `step` interleaved tiles, where `step` is the dilation."""

    width: int
    results: int
    taps: int
    step: int
    tile: int

    @property
    def points(self) -> int:
        return self.tile + self.taps - 1

    @property
    def blocks(self) -> int:
        return -(-self.results // (self.tile * self.step))

    @property
    def tiles(self) -> int:
        return self.blocks * self.step

    @property
    def crops(self) -> bool:
        return self.tiles * self.tile != self.results


@RULES.add(Convolutions.WINOGRAD, aten.convolution.default, regroups=True)
def winograd(graph: Graph, node: Node, context: Context) -> Trial | None:
    layer = layer_of(node)
    if layer is None or layer.transposed or layer.stride[-1] != 1 or node in _AT_POINTS:
        return None
    taps, widths = layer.kernel[-1], [shape(layer.x)[-1], shape(node)[-1]]
    if not 1 < taps < _MOST_POINTS or layer.weight.shape[1] == 1 or context.traits.own_kernels:
        return None
    if not is_static(widths):
        raise Decline("the width is dynamic")
    if dtype(node).itemsize < 4 or context.options.precision != "original":
        raise Decline("its transforms need at least float32")
    if context.traits.on_gpu and context.traits.eager:
        raise Decline("PyTorch convolves in TF32 there, and its transforms would magnify that")
    tilings = [
        _Tiling(widths[0], widths[1], taps, layer.dilation[-1], tile)
        for tile in range(2, _MOST_POINTS - taps + 2)
    ]
    best = min(tilings, key=partial(_share_of_cost, graph, node, layer))
    share = _share_of_cost(graph, node, layer, best)
    if share > _PROMISING and not context.forces(Convolutions.WINOGRAD):
        return None
    activation = activation_after(node)

    def transformed() -> dict[Node, Node]:
        return {activation or node: _convolve(graph, node, layer, best, activation)}

    name = f"F({best.tile}, {taps})"
    # The other runtimes pay for leaving their own layouts, or repack the weights at each call.
    expected = name if share < _SAFE and context.traits.products_on_images else None
    return Trial([node, activation] if activation else [node], {name: transformed}, expected, True)


def _share_of_cost(graph: Graph, node: Node, layer: Layer, tiling: _Tiling) -> float:
    rows_in, rows_out = (
        graph.elements(layer.x) / tiling.width,
        graph.elements(node) / tiling.results,
    )
    depth, products = layer.weight[0].numel() / tiling.taps, tiling.tiles * tiling.points
    into = max(tiling.width, _ELEMENT) if tiling.width <= _WIDEST_SPAN else 2 * _ELEMENT
    back = min(max(products, _ELEMENT), 2 * _ELEMENT) if tiling.crops else _ELEMENT
    weights = _WEIGHT * layer.weight.numel()
    cost = products * (rows_in * into + rows_out * depth) + rows_out * tiling.results * back
    cost += weights * tiling.points / tiling.taps + _OPERATORS
    return cost / (rows_out * tiling.results * depth * tiling.taps + weights)


@cache
def _matrices(tile: int, taps: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A, G and B', from evaluating and interpolating polynomials (Toom-Cook, transposed).

    Points at even angles around the projective line, infinity among them, keep the rounding small.
    """
    points = tile + taps - 1
    angles = torch.arange(points, dtype=torch.float64)[:, None] * math.pi / points

    def evaluation(terms: int) -> torch.Tensor:
        powers = torch.arange(terms)
        values = angles.sin() ** powers * angles.cos() ** powers.flip(0)
        # What should be zero would otherwise round to a subnormal, and those are slow.
        return values.where(values.abs() > 1e-12, 0)

    return evaluation(tile), evaluation(taps), torch.linalg.inv(evaluation(points)).t()


def _block(matrix: torch.Tensor, step: int) -> torch.Tensor:
    """`matrix`, which is points by positions, for each of the interleaved tiles of a block."""
    phases = torch.eye(step, dtype=matrix.dtype)
    return torch.einsum("ab,px->apxb", phases, matrix).flatten(2).flatten(0, 1)


def _spanning(block: torch.Tensor, tiling: _Tiling, skip: int, size: int) -> torch.Tensor:
    """`block` at each of its places along a row. What lies outside is padding, or cropped."""
    stride, reach = tiling.tile * tiling.step, block.shape[1]
    whole = block.new_zeros(tiling.blocks, len(block), tiling.blocks * stride + reach + skip)
    for index in range(tiling.blocks):
        whole[index, :, index * stride : index * stride + reach] = block
    return whole.flatten(0, 1)[:, skip : skip + size]


def _times(graph: Graph, matrix: torch.Tensor, x: Node) -> Node:
    return graph.call(aten.matmul.default, stored(graph, matrix, x, "transform"), x)


def _convolve(
    graph: Graph, node: Node, layer: Layer, tiling: _Tiling, activation: Node | None
) -> Node:
    back, kernel, into = _matrices(tiling.tile, tiling.taps)
    batch, outputs, *heights, results = shape(node)
    rows, made = batch * math.prod(heights), results
    y = _at_points(graph, layer, tiling, _into_points(graph, layer, tiling, into), kernel)
    back = _block(back, tiling.step)
    if tiling.crops and results <= _WIDEST_SPAN:
        back = _spanning(back, tiling, 0, results)
    else:
        rows, made = rows * tiling.blocks, tiling.tiles * tiling.tile
    y = _times(graph, back.t(), graph.reshape(y, [rows, len(back), outputs]))
    if layer.bias is not None:
        y = graph.call(aten.add.Tensor, y, stored(graph, layer.bias, y, "bias"))
    if activation:
        y = graph.again(activation, self=y)
    y = graph.reshape(y, [batch, *heights, made, outputs])
    return graph.move_axis(graph.slice(y, len(heights) + 1, 0, results), -1, 1)


def _into_points(graph: Graph, layer: Layer, tiling: _Tiling, into: torch.Tensor) -> Node:
    x, block, padding = (
        graph.move_axis(layer.x, 1, -1),
        _block(into, tiling.step),
        layer.padding[-1],
    )
    if tiling.width <= _WIDEST_SPAN:
        return _times(graph, _spanning(block, tiling, padding, tiling.width), x)
    starts = torch.arange(tiling.blocks)[:, None] * tiling.tile * tiling.step - padding
    places = starts + torch.arange(block.shape[1])
    inside = places.clamp(0, tiling.width - 1)
    index = graph.constant(inside.flatten().to(value(x).device), "windows")
    windows = graph.call(aten.index_select.default, x, len(layer.kernel), index)
    windows = graph.reshape(windows, [math.prod(shape(x)[:-2]), *places.shape, layer.inputs])
    return _times(graph, block * (places == inside)[:, None], windows)


def _at_points(graph: Graph, layer: Layer, tiling: _Tiling, x: Node, kernel: torch.Tensor) -> Node:
    """One group of channels for each point, channels-last in and out."""
    batch, _, *heights, _ = shape(layer.x)
    weight = torch.einsum("pk,...k->p...", kernel.to(layer.weight.device), layer.weight.double())
    weight, sizes = weight.flatten(0, 1)[..., None], [*heights, tiling.tiles]
    stride, padding, dilation = layer.stride, (*layer.padding[:-1], 0), (*layer.dilation[:-1], 1)
    if heights and stride[-2] == 1:
        # Kernels work along the last axis, so a row's few tiles are joined with the next row's.
        weight = weight.transpose(-1, -2)
        sizes[-2:] = 1, heights[-1] * tiling.tiles
        padding = (*padding[:-2], 0, padding[-2] * tiling.tiles)
        dilation = (*dilation[:-2], 1, dilation[-2] * tiling.tiles)
    x = graph.move_axis(graph.reshape(x, [batch, *sizes, tiling.points * layer.inputs]), -1, 1)
    groups = tiling.points * layer.groups
    geometry = {"padding": padding, "dilation": dilation, "groups": groups}
    y = replace(layer, x=x, weight=weight, bias=None, **geometry).emit(graph)  # type: ignore[arg-type]
    _AT_POINTS.add(y)
    return graph.move_axis(y, 1, -1)
