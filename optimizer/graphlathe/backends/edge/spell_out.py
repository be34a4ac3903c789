"""Writes channels-first operators in ones that take any layout."""

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Edge
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, dtype, is_static, op, operand, rank, shape
from graphlathe.rewriting import decompositions
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.decompositions import ADAPTIVE_POOLS, normalized, per_channel
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import stored
from graphlathe.support.strides import inverse

RULES = Rules()
_LONGEST_PLAIN_MEAN = 4096


@RULES.add(Edge.SPELL_OUT, aten.group_norm.default)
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
        if groups == 1:
            return graph.reshape(means, [batch, *[1] * (rank(x) - 1)])
        # An expand, in a form that delegates take.
        ones = stored(graph, torch.ones(grouped[2], 1), x, "ones")
        return graph.reshape(graph.call(aten.linear.default, means, ones, None), shape(moment))

    return _normalized(graph, given, over_groups)


@RULES.add(Edge.SPELL_OUT, operator.getitem)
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
    weight, bias = (per_channel(graph, given[name], x) for name in ("weight", "bias"))
    if is_static(shape(x)[2:]) and math.prod(shape(x)[2:]) <= _LONGEST_PLAIN_MEAN:
        return normalized(graph, x, mean, given["eps"], weight, bias)
    # Runtimes add up a long mean carelessly. What is left of it after centring is taken off too.
    centred = graph.call(aten.sub.Tensor, x, mean(x))
    rest, squares = mean(centred), mean(graph.call(aten.mul.Tensor, centred, centred))
    variance = graph.call(aten.sub.Tensor, squares, graph.call(aten.mul.Tensor, rest, rest))
    variance = graph.call(aten.add.Tensor, graph.call(aten.abs.default, variance), given["eps"])
    scale = graph.call(aten.rsqrt.default, variance)
    scale = graph.call(aten.mul.Tensor, scale, weight) if weight else scale
    shift = graph.call(aten.mul.Tensor, rest, scale)
    shift = graph.call(aten.sub.Tensor, shift, bias) if bias else shift
    return graph.call(aten.sub.Tensor, graph.call(aten.mul.Tensor, centred, scale), shift)


@RULES.add(Edge.SPELL_OUT, aten.prelu.default)
def prelu(graph: Graph, node: Node, context: Context) -> Node | None:
    x = operand(node)
    if rank(x) < 3:
        return None
    sloped = graph.call(aten.mul.Tensor, x, per_channel(graph, operand(node, 1), x))
    return graph.call(aten.where.self, graph.call(aten.gt.Scalar, x, 0), x, sloped)


@RULES.add(Edge.SPELL_OUT, aten.pixel_shuffle.default, aten.pixel_unshuffle.default)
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


@RULES.add(Edge.SPELL_OUT, *ADAPTIVE_POOLS)
def global_pool(graph: Graph, node: Node, context: Context) -> Node | None:
    """Converters make a channels-first mean of it, whatever wraps it."""
    return decompositions.global_pool(graph, node, *node.args)
