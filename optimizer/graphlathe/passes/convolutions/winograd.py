"""Winograd's minimal filtering: a 3x3 convolution with a quarter of the multiplications.

Y = A' [(G g G') * (B' d B)] A for each tile d. The tiling, the zero padding and the cropping are
all written into B and A, which then span the image, so every step is one matrix product.
"""

from functools import cache, partial

import torch
from torch.fx import Node

from graphlathe.graph import Decline, Graph
from graphlathe.layers import Layer, layer_of, stored, with_activation
from graphlathe.nodes import aten, dtype, is_static, shape
from graphlathe.rewrite import Context, Rules, Trial

RULES = Rules()
# Where the polynomials are sampled, besides infinity, for each tile size. Pairs of reciprocals
# near one keep the rounding several times smaller than the usual 1 and 2 do.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
# The share of the direct multiplications above which it is not worth timing.
_PROMISING = 0.6


@RULES.add("winograd", aten.convolution.default)
def winograd(graph: Graph, node: Node, context: Context) -> Trial | None:
    layer = layer_of(node)
    if layer is None or layer.kernel != (3, 3) or not layer.plain:
        return None
    if set(layer.stride + layer.dilation) != {1}:
        return None
    if not is_static(shape(node)[2:]):
        raise Decline("the image size is dynamic")
    if dtype(node).itemsize < 4 or context.options.precision != "original":
        raise Decline("its transforms need at least float32")
    shares = {tile: _share_of_work(layer, shape(node)[2:], tile) for tile in _POINTS}
    tiles = sorted(shares, key=shares.__getitem__)
    if not context.forces("winograd") or max(layer.inputs, layer.outputs) >= 32:
        tiles = [tile for tile in tiles if shares[tile] < _PROMISING]
    if not tiles:
        return None
    nodes, finish = with_activation(graph, node)

    def version(tile: int) -> dict[Node, Node]:
        return finish(_convolve(graph, layer, shape(node), tile))

    return Trial(nodes, {f"F({t}x{t}, 3x3)": partial(version, t) for t in tiles}, dense=True)


def _share_of_work(layer: Layer, sizes: list[int], tile: int) -> float:
    height, width = sizes
    rows, columns = (-(-size // tile) * (tile + 2) for size in sizes)
    transforms = (height * width * columns + height * rows * columns) * (
        layer.inputs + layer.outputs
    )
    pairs = layer.inputs * layer.outputs
    return (rows * columns * pairs + transforms) / (9 * height * width * pairs)


@cache
def _matrices(tile: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A', G and B', from evaluating and interpolating polynomials (Toom-Cook, transposed)."""

    def evaluation(terms: int) -> torch.Tensor:
        points = torch.tensor(_POINTS[tile], dtype=torch.float64)
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([torch.linalg.vander(points, N=terms), at_infinity])

    return evaluation(tile).t(), evaluation(3), torch.linalg.inv(evaluation(tile + 2)).t()


def _spanning(matrix: torch.Tensor, tile: int, tiles: int, skip: int, size: int) -> torch.Tensor:
    """`matrix` once for each tile, as (point, tile) by position along the image."""
    whole = matrix.new_zeros(len(matrix), tiles, tiles * tile + 2 + skip)
    for index in range(tiles):
        whole[:, index, index * tile : index * tile + matrix.shape[1]] = matrix
    return whole.flatten(0, 1)[:, skip : skip + size]


def _convolve(graph: Graph, layer: Layer, result: list[int], tile: int) -> Node:
    gather, kernel, spread = _matrices(tile)
    (batch, inputs, height, width), (_, outputs, *sizes) = shape(layer.x), result
    points, (rows, columns) = tile + 2, (-(-size // tile) for size in sizes)

    def times(matrix: torch.Tensor, x: Node) -> Node:
        return graph.call(aten.matmul.default, stored(graph, matrix, layer.x, "transform"), x)

    x = graph.permute(layer.x, (0, 2, 3, 1))
    x = times(_spanning(spread, tile, columns, layer.padding[1], width), x)
    x = graph.permute(graph.reshape(x, [batch, height, points, columns * inputs]), (2, 1, 0, 3))
    x = graph.reshape(x, [points, height, batch * columns * inputs])
    x = times(_spanning(spread, tile, rows, layer.padding[0], height), x)
    x = graph.reshape(x, [points * points, rows * batch * columns, inputs])

    kernel = kernel.to(layer.weight.device)
    weight = torch.einsum("ah,bw,oihw->baio", kernel, kernel, layer.weight.double()).flatten(0, 1)
    y = graph.call(aten.matmul.default, x, stored(graph, weight, layer.x, "weight"))

    y = graph.reshape(y, [points, points * rows, batch * columns * outputs])
    y = times(_spanning(gather.t(), tile, rows, 0, sizes[0]).t(), y)
    y = graph.permute(graph.reshape(y, [points, sizes[0], batch, columns * outputs]), (2, 1, 0, 3))
    y = graph.reshape(y, [batch, sizes[0], points * columns, outputs])
    y = times(_spanning(gather.t(), tile, columns, 0, sizes[1]).t(), y)
    if layer.bias is not None:
        y = graph.call(aten.add.Tensor, y, stored(graph, layer.bias, layer.x, "bias"))
    return graph.permute(y, (0, 3, 1, 2))
