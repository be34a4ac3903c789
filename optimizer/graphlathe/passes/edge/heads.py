"""Projects straight into attention heads.

x W, reshaped and transposed into heads, equals x times a stack of one matrix per head. That leaves
the heads ahead of the batch, so the attention is written for that order, with rank-3 products,
whose second operand converters read transposed for free. Only the transpose after it remains.
"""

import math
from typing import Any

import torch
from torch.fx import Node

from graphlathe.chains import LONGEST_CHAIN, VIEWS
from graphlathe.graph import Decline, Graph
from graphlathe.layers import Layer, layer_of, stored
from graphlathe.nodes import arguments, aten, dtype, is_static, known, op, operand, rank, shape
from graphlathe.rewrite import Context, Rules

RULES = Rules()
_HEADS_FIRST = (1, 0, 2, 3)
# Heads of 8 made a UNet 13% slower under LiteRT; heads of 32 and more gained.
_NARROWEST = 16
_PICKS = (aten.select.int, aten.slice.Tensor)


@RULES.add("split-heads", aten.scaled_dot_product_attention.default)
def split_heads(graph: Graph, node: Node, context: Context) -> Node | None:
    given = arguments(node)
    operands, mask = [given[name] for name in ("query", "key", "value")], given["attn_mask"]
    if any(rank(x) != 4 or shape(x)[:2] != shape(node)[:2] for x in operands):
        return None
    batch, heads, length, _ = shape(node)
    projections = [_projection(graph, x) for x in operands]
    if not (any(projections) if batch == 1 else all(projections)):
        return None
    if given["is_causal"] or given["dropout_p"]:
        raise Decline("the attention is causal or random")
    if not is_static(shape(operands[0])[-1:]) or dtype(node).itemsize < 4:
        raise Decline("the head size is dynamic, or half precision needs the operator's wider sums")
    if shape(operands[0])[-1] < _NARROWEST and not context.forces("split-heads"):
        raise Decline("products as narrow as these heads cost more than their transposes")
    scale = 1 / math.sqrt(shape(operands[0])[-1]) if given["scale"] is None else given["scale"]
    query, key, values = (
        graph.reshape(_heads(graph, x, found, factor), [heads * batch, *shape(x)[2:]])
        for x, found, factor in zip(operands, projections, (scale, 1, 1), strict=True)
    )
    scores = graph.call(aten.matmul.default, query, graph.permute(key, (0, 2, 1)))
    softmax: Any = aten.softmax.int
    if mask:
        if dtype(mask) == torch.bool:
            levels = (
                graph.constant(torch.tensor(level, dtype=dtype(node))) for level in (0.0, -math.inf)
            )
            mask = graph.fold(aten.where.self, mask, *levels)
        held = known(mask)
        if held is None or held.isneginf().all(-1).any():
            softmax = aten._safe_softmax.default
        mask = graph.permute(
            graph.reshape(mask, [1] * (4 - rank(mask)) + shape(mask)), _HEADS_FIRST
        )
        square = graph.reshape(scores, [heads, batch, *shape(scores)[1:]])
        scores = graph.reshape(graph.call(aten.add.Tensor, square, mask), shape(scores))
    result = graph.call(aten.matmul.default, graph.call(softmax, scores, -1), values)
    return graph.permute(
        graph.reshape(result, [heads, batch, length, shape(node)[3]]), _HEADS_FIRST
    )


def _projection(graph: Graph, x: Node) -> tuple[Node, Layer] | None:
    """The linear layer behind `x`, cut down to the features of `x`, head after head."""
    views: list[Node] = []
    source = x
    while op(source) in (*VIEWS, *_PICKS) and len(views) < LONGEST_CHAIN:
        views.insert(0, source)
        source = operand(source)
    layer = layer_of(source)
    if layer is None or layer.kernel or not is_static(shape(x)[1::2]):
        return None
    if any(
        graph.tuned(size) < 2
        for v in (source, *views)
        for size in shape(v)
        if not is_static([size])
    ):
        return None
    # Follow the number of each element through the views.
    places = torch.arange(graph.elements(source)).reshape([*map(graph.tuned, shape(source))])
    for view in views:
        if op(view) is aten.reshape.default:
            places = places.reshape([*map(graph.tuned, shape(view))])
        elif len(view.all_input_nodes) == 1:
            places = op(view)(places, *view.args[1:], **view.kwargs)
        else:
            return None
    if not places.numel() or places[:, 0, :, 0].numel() * layer.outputs != graph.elements(source):
        return None
    features = places[:1, :, :1] % layer.outputs
    rows = torch.arange(places[:, 0, :, 0].numel()).reshape(len(places), 1, -1, 1)
    if not torch.equal(places, rows * layer.outputs + features):
        return None
    return source, layer.rows(features.flatten())


def _heads(graph: Graph, x: Node, projection: tuple[Node, Layer] | None, scale: float) -> Node:
    """`x` times `scale`, with its heads first."""
    if projection is None:
        moved = graph.permute(x, _HEADS_FIRST)
        return moved if scale == 1 else graph.call(aten.mul.Tensor, moved, scale)
    source, layer = projection
    batch, heads, length, width = shape(x)
    stack = (layer.matrix * scale).reshape(heads, width, -1).transpose(1, 2)
    with graph.owned_by(source):
        rows = graph.reshape(layer.x, [1, batch * length, layer.inputs])
        made = graph.call(aten.matmul.default, rows, stored(graph, stack, x, "weight"))
        if layer.bias is None:
            return made
        bias = stored(graph, (layer.offset * scale).reshape(heads, 1, width), x, "bias")
        return graph.call(aten.add.Tensor, made, bias)
