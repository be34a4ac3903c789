"""Attention in the form that OpenVINO fuses whole, with the transposes on both sides."""

from functools import partial

from torch.fx import Node

from graphlathe.catalog.rules import Openvino
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import arguments, aten, dtype, is_static, rank, shape
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, Trial
from graphlathe.rewriting.projections import additive_mask, projection_of, rows_that_see, scale_of

RULES = Rules()
# From this many features on, one wide product gains more than transposing its result costs.
_WIDE = 384


@RULES.add(Openvino.PLAIN_ATTENTION, aten.scaled_dot_product_attention.default)
def plain_attention(graph: Graph, node: Node, context: Context) -> Trial | None:
    """Torch's exporter scales the queries and the keys, and transposes the keys: three copies."""
    given = arguments(node)
    operands = [given[name] for name in ("query", "key", "value")]
    if any(rank(x) != 4 or shape(x)[:2] != shape(node)[:2] for x in operands):
        return None
    if given["is_causal"] or given["dropout_p"] or dtype(node).itemsize < 4:
        return None
    if not is_static(shape(operands[0])[-1:]):
        return None
    return Trial([node], {"plain": partial(_spell_out, graph, node, operands)}, expected="plain")


def _spell_out(graph: Graph, node: Node, operands: list[Node]) -> Node:
    query, key, values, scale = _projected_apart(graph, node, operands)
    scores = graph.call(aten.matmul.default, query, graph.move_axis(key, 2, 3))
    if scale != 1:
        scores = graph.call(aten.mul.Tensor, scores, scale)
    mask = additive_mask(graph, node)
    if seeing := rows_that_see(graph, mask):
        mask = graph.fold(aten.where.ScalarOther, seeing, mask, 0.0)
    if mask:
        scores = graph.call(aten.add.Tensor, scores, mask)
    result = graph.call(aten.matmul.default, graph.call(aten.softmax.int, scores, -1), values)
    if seeing is None:
        return result
    # Behind the transpose that merges the heads, so that the fused kernel keeps that. OpenVINO
    # crashes on a product here, if two layers share its factor.
    merged = (graph.move_axis(x, 1, 2) for x in (seeing, result))
    return graph.move_axis(graph.call(aten.where.ScalarOther, *merged, 0.0), 2, 1)


def _projected_apart(
    graph: Graph, node: Node, operands: list[Node]
) -> tuple[Node, Node, Node, float]:
    """Each operand from a layer of its own where that pays, and the scale left to apply."""
    apart = [
        found
        if (found := projection_of(graph, x))
        and found.only_feeds(node)
        and not (found.fused and found.layer.inputs >= _WIDE)
        else None
        for x in operands
    ]
    if not all(apart):
        apart = [None if found and found.fused else found for found in apart]
    query, key, values = (
        found.emit(graph, factor) if found else x
        for found, x, factor in zip(apart, operands, (scale_of(node), 1, 1), strict=True)
    )
    return query, key, values, 1 if apart[0] else scale_of(node)
