"""Writes channels-first operators in ones that take any layout."""

import operator
from typing import Any

from torch.fx import Node

from graphlathe.graph import Decline, Graph
from graphlathe.nodes import arguments, aten, dtype, inverse, op, operand, rank, shape
from graphlathe.rewrite import Context, Rules

RULES = Rules()
# Each with its number of spatial axes.
_ADAPTIVE = {
    aten.adaptive_avg_pool1d.default: 1,
    aten.adaptive_avg_pool2d.default: 2,
    aten.adaptive_avg_pool3d.default: 3,
    aten._adaptive_avg_pool2d.default: 2,
}


@RULES.add("spell-out", aten.group_norm.default)
def group_norm(graph: Graph, node: Node, context: Context) -> Node | None:
    """A group's moments are the means of its channels' moments, so only tiny tensors regroup."""
    given = arguments(node)
    x, groups = given["input"], given["num_groups"]
    if rank(x) < 3:
        return None
    batch, channels = shape(x)[:2]

    def over_groups(tensor: Node) -> Node:
        moment = graph.call(aten.mean.dim, tensor, list(range(2, rank(x))), True)
        if groups == channels:
            return moment
        grouped = [batch, groups, channels // groups]
        means = graph.call(aten.mean.dim, graph.reshape(moment, grouped), [2], True)
        spread = graph.call(aten.expand.default, means, [-1, -1, grouped[2]])
        return graph.reshape(spread, shape(moment))

    return _normalized(graph, given, over_groups)


@RULES.add("spell-out", operator.getitem)
def batch_statistics(graph: Graph, node: Node, context: Context) -> Node | None:
    norm = operand(node)
    if op(norm) is not aten._native_batch_norm_legit.no_stats or operand(node, 1) != 0:
        return None
    axes = [0, *range(2, rank(node))]
    return _normalized(graph, arguments(norm), lambda x: graph.call(aten.mean.dim, x, axes, True))


def _normalized(graph: Graph, given: dict[str, Any], mean: Any) -> Node:
    x = given["input"]
    if dtype(x).itemsize < 4 or not isinstance(shape(x)[1], int):
        raise Decline("half precision needs the operator's wider sums, or the channels are dynamic")
    centred = graph.call(aten.sub.Tensor, x, mean(x))
    variance = mean(graph.call(aten.mul.Tensor, centred, centred))
    scale = graph.call(aten.rsqrt.default, graph.call(aten.add.Tensor, variance, given["eps"]))
    if given["weight"]:
        scale = graph.call(aten.mul.Tensor, scale, _per_channel(graph, given["weight"], x))
    result = graph.call(aten.mul.Tensor, centred, scale)
    if given["bias"]:
        result = graph.call(aten.add.Tensor, result, _per_channel(graph, given["bias"], x))
    return result


def _per_channel(graph: Graph, vector: Node, x: Node) -> Node:
    return graph.fold(aten.reshape.default, vector, [1, -1, *[1] * (rank(x) - 2)])


@RULES.add("spell-out", aten.prelu.default)
def prelu(graph: Graph, node: Node, context: Context) -> Node | None:
    x = operand(node)
    if rank(x) < 3:
        return None
    sloped = graph.call(aten.mul.Tensor, x, _per_channel(graph, operand(node, 1), x))
    return graph.call(aten.where.self, graph.call(aten.gt.Scalar, x, 0), x, sloped)


@RULES.add("spell-out", aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
def pixel_shuffle(graph: Graph, node: Node, context: Context) -> Node | None:
    x, factor = operand(node), operand(node, 1)
    if rank(x) != 4:
        return None
    spreads = op(node) is aten.pixel_shuffle.default
    batch, channels, height, width = shape(x if spreads else node)
    deep = [batch, channels // factor**2, factor, factor, height, width]
    order = (0, 1, 4, 2, 5, 3)
    split = graph.reshape(x, deep if spreads else [deep[axis] for axis in order])
    return graph.reshape(graph.permute(split, order if spreads else inverse(order)), shape(node))


@RULES.add("spell-out", *_ADAPTIVE)
def global_pool(graph: Graph, node: Node, context: Context) -> Node | None:
    """Converters make a channels-first mean of it, whatever wraps it."""
    sizes = operand(node, 1)
    if any(size != 1 for size in sizes):
        return None
    axes = list(range(rank(node) - _ADAPTIVE[op(node)], rank(node)))
    return graph.call(aten.mean.dim, operand(node), axes, True)
