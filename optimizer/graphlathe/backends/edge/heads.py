"""Writes attention as products of rank 3, and projects straight into its heads.

x W, reshaped and transposed into heads, equals x times a stack of one matrix for each head. It also
equals W x', whose rows fall into heads as they lie. A product reads its second operand transposed
for free, so that form serves for keys and values.
"""

import math

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Edge
from graphlathe.ir.graph import MOST_GROWTH, Decline, Graph
from graphlathe.ir.nodes import arguments, aten, dtype, is_static, op, rank, shape
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import stored
from graphlathe.rewriting.projections import (
    REARRANGE,
    Projection,
    additive_mask,
    hidden_keys_are_harmless,
    projection_of,
    rows_that_see,
    scale_of,
)

RULES = Rules()
_ATTENTION = aten.scaled_dot_product_attention.default
_HEADS_FIRST = (1, 0, 2, 3)
# A product's columns are computed this many at a time. Stacks of 8 made a UNet 13% slower.
_COLUMNS = 16
_MOST_WASTE = 1.06


@RULES.add(Edge.SPLIT_HEADS, _ATTENTION)
def split_heads(graph: Graph, node: Node, context: Context) -> Node | None:
    given = arguments(node)
    query, key, values = operands = [given[name] for name in ("query", "key", "value")]
    if any(rank(x) != 4 for x in operands) or shape(key)[:2] != shape(values)[:2]:
        return None
    batch, heads, length, _ = shape(query)
    groups = shape(key)[1]
    if shape(key)[0] != batch or shape(node)[:2] != [batch, heads]:
        return None
    if given["dropout_p"]:
        raise Decline("the attention is random")
    if not is_static([heads, groups, shape(query)[3]]):
        raise Decline("the number or the size of its heads is dynamic")
    found = [projection_of(graph, x) for x in operands]
    found = [each if each and _is_only_split(graph, each) else None for each in found]
    stacked = _stacks(context, query) and (batch == 1 or (all(found) and groups == heads))
    order = _HEADS_FIRST if stacked else (0, 1, 2, 3)
    # Half precision is summed in float32, as the operator does.
    narrow, scale = dtype(node).itemsize < 4, scale_of(node)
    folded = scale if found[0] and not narrow else 1

    def rows(x: Node, projection: Projection | None, factor: float, wanted: bool) -> Node:
        """With one row for each position, unless `wanted` is false and the other form is free."""
        count, (positions, width) = batch * groups, shape(x)[2:]
        if projection and stacked:
            made = _by_stack(graph, projection, factor)
        elif projection and not wanted and batch == 1 and _fills_columns(positions):
            made = _by_columns(graph, projection, context)
            return _swapped(graph, _widened(graph, graph.reshape(made, [count, width, positions])))
        else:
            made = graph.permute(projection.emit(graph, factor) if projection else x, order)
        sizes = [count, shape(x)[1] // groups * positions, width]
        return _widened(graph, graph.reshape(made, sizes))

    asking = rows(query, found[0], folded, wanted=True)
    if folded != scale:
        asking = graph.call(aten.mul.Tensor, asking, scale)
    keys = _swapped(graph, rows(key, found[1], 1, wanted=False))
    scores = graph.call(aten.bmm.default, asking, keys)
    square = [*([batch, heads, length, shape(key)[2]][axis] for axis in order)]
    masked, seeing = _masked(graph, node, graph.reshape(scores, square), order)
    weights = graph.call(aten.softmax.int, graph.reshape(masked, shape(scores)), -1)
    result = graph.call(aten.bmm.default, weights, rows(values, found[2], 1, wanted=False))
    result = graph.reshape(result, [*square[:3], shape(node)[3]])
    if seeing:
        result = graph.call(aten.mul.Tensor, result, seeing)
    if narrow:
        result = graph.call(aten._to_copy.default, result, dtype=dtype(node))
    return graph.permute(result, order)


@RULES.add(Edge.SPLIT_HEADS, aten.permute.default, aten.select.int, aten.slice.Tensor)
def heads_for_others(graph: Graph, node: Node, context: Context) -> Node | None:
    """Heads that a rotation, a norm or another kind of attention reads."""
    readers = {op(reader) for reader in node.users}
    if rank(node) != 4 or _ATTENTION in readers or readers <= {*REARRANGE}:
        return None
    if shape(node)[0] != 1 or 1 in shape(node)[1:3] or not _stacks(context, node):
        return None
    projection = projection_of(graph, node)
    if projection is None or not _is_only_split(graph, projection):
        return None
    return graph.reshape(_by_stack(graph, projection, 1), shape(node))


def _is_only_split(graph: Graph, projection: Projection) -> bool:
    """Whether its layer goes once all its heads have been replaced."""
    return all(projection_of(graph, end) for end in projection.ends())


def _stacks(context: Context, heads: Node) -> bool:
    assert context.traits.converter
    width = shape(heads)[3]
    wide = context.forces(Edge.SPLIT_HEADS) or (isinstance(width, int) and width >= _COLUMNS)
    return wide and context.traits.converter.broadcasts_products


def _fills_columns(count: object) -> bool:
    return isinstance(count, int) and -(-count // _COLUMNS) * _COLUMNS <= _MOST_WASTE * count


def _swapped(graph: Graph, x: Node) -> Node:
    return graph.permute(x, (0, 2, 1))


def _widened(graph: Graph, x: Node) -> Node:
    narrow = dtype(x).itemsize < 4
    return graph.call(aten._to_copy.default, x, dtype=torch.float32) if narrow else x


def _by_stack(graph: Graph, projection: Projection, scale: float) -> Node:
    """The heads times `scale`, as [heads, batch x length, width]."""
    layer, like = projection.layer, projection.heads
    batch, heads, length, width = shape(like)
    stack = (layer.matrix * scale).reshape(heads, width, -1).transpose(1, 2)
    with graph.owned_by(projection.source):
        rows = graph.reshape(layer.x, [1, batch * length, layer.inputs])
        made = graph.call(aten.matmul.default, rows, stored(graph, stack, like, "weight"))
        if layer.bias is None:
            return made
        bias = stored(graph, (layer.offset * scale).reshape(heads, 1, width), like, "bias")
        return graph.call(aten.add.Tensor, made, bias)


def _by_columns(graph: Graph, projection: Projection, context: Context) -> Node:
    """The heads of one sample, each as [width, length]."""
    assert context.traits.converter
    layer, like = projection.layer, projection.heads
    # LiteRT would turn one matrix back into a linear layer and a transpose.
    count = shape(like)[1] if context.traits.converter.broadcasts_products else 1
    with graph.owned_by(projection.source):
        columns = _swapped(graph, graph.reshape(layer.x, [1, shape(like)[2], layer.inputs]))
        weight = stored(graph, layer.weight.unflatten(0, (count, -1)), like, "weight")
        made = graph.call(aten.matmul.default if count > 1 else aten.bmm.default, weight, columns)
        if layer.bias is None:
            return made
        bias = stored(graph, layer.offset.view(count, -1, 1), like, "bias")
        return graph.call(aten.add.Tensor, made, bias)


def _masked(
    graph: Graph, attention: Node, scores: Node, order: tuple[int, ...]
) -> tuple[Node, Node | None]:
    """The scores, and a factor that zeroes the rows that see no key, where softmax gives NaN."""
    given = arguments(attention)
    if given["is_causal"]:
        sizes = shape(scores)[2:]
        if not is_static(sizes) or 4 * math.prod(sizes) > MOST_GROWTH:
            raise Decline("its causal mask would be dynamic, or too large to store")
        hidden = torch.ones(sizes, dtype=torch.bool).triu(1)
        if not hidden_keys_are_harmless(given["key"], given["value"]):
            hiding = graph.constant(hidden, "mask")
            return graph.call(aten.masked_fill.Scalar, scores, hiding, -math.inf), None
        added = torch.zeros(sizes, dtype=dtype(scores)).masked_fill(hidden, -math.inf)
        return graph.call(aten.add.Tensor, scores, graph.constant(added, "mask")), None
    if (mask := additive_mask(graph, attention)) is None:
        return scores, None
    mask = graph.permute(_widened(graph, mask), order)
    if seeing := rows_that_see(graph, mask):
        blind = graph.fold(aten.logical_not.default, seeing)
        mask = graph.fold(aten.masked_fill.Scalar, mask, blind, 0)
        seeing = graph.call(aten._to_copy.default, seeing, dtype=dtype(scores))
    return graph.call(aten.add.Tensor, scores, mask), seeing
