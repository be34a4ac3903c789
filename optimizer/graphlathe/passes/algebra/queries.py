"""With few queries, applies attention's key and value layers to the queries' side instead."""

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, dtype, is_static, op, operand, rank, shape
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


@RULES.add(Algebra.FEW_QUERIES, aten.scaled_dot_product_attention.default, regroups=True)
def few_queries(graph: Graph, node: Node, context: Context) -> Node | None:
    """q (K x + b) = (q K) x + q b, and the weighted sum of V x + c is V (that of x) + c.

    The term q b is the same for every key, so the softmax drops it.
    """
    given = arguments(node)
    query, key = given["query"], given["key"]
    if rank(node) != 4 or rank(key) != 4 or not is_static(shape(query)[1:]):
        return None
    (batch, heads, count, width), length = shape(query), shape(key)[2]
    # The multiply-adds for each input feature, after and before, must fall by half.
    tuned = graph.tuned(length)
    if 2 * count * (width + tuned) > tuned * width:
        return None
    keys, values = (projection_of(graph, given[name]) for name in ("key", "value"))
    if not keys or not values or any(shape(p.heads)[:2] != [batch, heads] for p in (keys, values)):
        return None
    if not keys.only_feeds(node) or not values.only_feeds(node):
        raise Decline("the keys or values have another reader")
    if given["is_causal"] or given["dropout_p"] or dtype(node).itemsize < 4:
        raise Decline("the attention is causal, random or in half precision")

    def rows(projection: Projection) -> Node:
        return graph.reshape(projection.layer.x, [batch, 1, length, projection.layer.inputs])

    def by_head(x: Node, stack: torch.Tensor) -> Node:
        """With the heads first, the batch shares each head's matrix instead of copying it."""
        x = graph.reshape(graph.move_axis(x, 1, 0), [heads, batch * count, shape(x)[3]])
        made = graph.call(aten.matmul.default, x, stored(graph, stack, x, "weight"))
        return graph.move_axis(graph.reshape(made, [heads, batch, count, stack.shape[2]]), 0, 1)

    mask = additive_mask(graph, node)
    wide = by_head(_on_its_own(graph, query), keys.layer.weight.unflatten(0, (heads, -1)))
    # The heads now share their keys and values, so they are just more queries.
    mixed = graph.again(
        node,
        query=graph.reshape(wide, [batch, 1, heads * count, keys.layer.inputs]),
        key=rows(keys),
        value=rows(values),
        attn_mask=mask and _by_query(graph, mask, heads, count),
        scale=scale_of(node),
    )
    mixed = graph.reshape(mixed, [batch, heads, count, values.layer.inputs])
    result = by_head(mixed, values.layer.weight.unflatten(0, (heads, -1)).mT)
    if values.layer.bias is None:
        return result
    bias = stored(graph, values.layer.offset.reshape(heads, 1, -1), node, "bias")
    if seeing := rows_that_see(graph, mask):
        bias = graph.call(aten.mul.Tensor, bias, seeing)
    return graph.call(aten.add.Tensor, result, bias)


def _on_its_own(graph: Graph, query: Node) -> Node:
    """A layer that made the keys too would still compute them for the query's sake."""
    sliced = op(query) is aten.slice.Tensor and arguments(query)["dim"] == 2
    projection = projection_of(graph, operand(query) if sliced else query)
    if projection is None or not projection.fused:
        return query
    return graph.again(query, self=projection.emit(graph)) if sliced else projection.emit(graph)


def _by_query(graph: Graph, mask: Node, heads: int, count: int) -> Node:
    batch, *rows, length = shape(mask)
    if rows == [1, 1]:
        return mask
    whole = graph.call(aten.expand.default, mask, [-1, heads, count, -1])
    return graph.reshape(whole, [batch, 1, heads * count, length])
