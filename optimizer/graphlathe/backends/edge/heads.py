"""Projects straight into attention heads.

x W, reshaped and transposed into heads, equals x times a stack of one matrix per head. That leaves
the heads ahead of the batch, so the attention is written for that order, with rank-3 products,
whose second operand converters read transposed for free. Only the transpose after it remains.
"""

from torch.fx import Node

from graphlathe.catalog.rules import Edge
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, dtype, is_static, rank, shape
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import stored
from graphlathe.rewriting.projections import (
    Projection,
    additive_mask,
    projection_of,
    rows_that_see,
    scale_of,
)

RULES = Rules()
_HEADS_FIRST = (1, 0, 2, 3)
# Heads of 8 made a UNet 13% slower under LiteRT; heads of 32 and more gained.
_NARROWEST = 16


@RULES.add(Edge.SPLIT_HEADS, aten.scaled_dot_product_attention.default)
def split_heads(graph: Graph, node: Node, context: Context) -> Node | None:
    given = arguments(node)
    operands = [given[name] for name in ("query", "key", "value")]
    if any(rank(x) != 4 or shape(x)[:2] != shape(node)[:2] for x in operands):
        return None
    batch, heads, length, _ = shape(node)
    projections = [projection_of(graph, x) for x in operands]
    if not (any(projections) if batch == 1 else all(projections)):
        return None
    if given["is_causal"] or given["dropout_p"]:
        raise Decline("the attention is causal or random")
    if not is_static(shape(operands[0])[-1:]) or dtype(node).itemsize < 4:
        raise Decline("the head size is dynamic, or half precision needs the operator's wider sums")
    if shape(operands[0])[-1] < _NARROWEST and not context.forces(Edge.SPLIT_HEADS):
        raise Decline("products as narrow as these heads cost more than their transposes")
    query, key, values = (
        graph.reshape(_heads(graph, x, found, factor), [heads * batch, *shape(x)[2:]])
        for x, found, factor in zip(operands, projections, (scale_of(node), 1, 1), strict=True)
    )
    scores = graph.call(aten.matmul.default, query, graph.permute(key, (0, 2, 1)))
    mask = additive_mask(graph, node)
    softmax = aten._safe_softmax.default if rows_that_see(graph, mask) else aten.softmax.int
    if mask:
        mask = graph.permute(mask, _HEADS_FIRST)
        square = graph.reshape(scores, [heads, batch, *shape(scores)[1:]])
        scores = graph.reshape(graph.call(aten.add.Tensor, square, mask), shape(scores))
    result = graph.call(aten.matmul.default, graph.call(softmax, scores, -1), values)
    return graph.permute(
        graph.reshape(result, [heads, batch, length, shape(node)[3]]), _HEADS_FIRST
    )


def _heads(graph: Graph, x: Node, projection: Projection | None, scale: float) -> Node:
    """`x` times `scale`, with its heads first."""
    if projection is None:
        moved = graph.permute(x, _HEADS_FIRST)
        return moved if scale == 1 else graph.call(aten.mul.Tensor, moved, scale)
    source, layer = projection.source, projection.layer
    batch, heads, length, width = shape(x)
    stack = (layer.matrix * scale).reshape(heads, width, -1).transpose(1, 2)
    with graph.owned_by(source):
        rows = graph.reshape(layer.x, [1, batch * length, layer.inputs])
        made = graph.call(aten.matmul.default, rows, stored(graph, stack, x, "weight"))
        if layer.bias is None:
            return made
        bias = stored(graph, (layer.offset * scale).reshape(heads, 1, width), x, "bias")
        return graph.call(aten.add.Tensor, made, bias)
