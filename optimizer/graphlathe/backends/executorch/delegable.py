"""Writes operators in ones that XNNPACK takes. Any other ends its delegate, and runs slowly."""

import math

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Delegate, Edge
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, axes_of, dtype, is_static, op, operand, rank, shape
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.decompositions import normalized
from graphlathe.rewriting.driver import Rules

# The first may leave a choice of layout. The others would take one away.
BEFORE_LAYOUT, RULES = Rules(), Rules()


@BEFORE_LAYOUT.add(Edge.SPELL_OUT, aten.avg_pool2d.default)
def padded_pool(graph: Graph, node: Node, context: Context) -> Node | None:
    """XNNPACK never counts the padding."""
    given = arguments(node)
    if not any(given["padding"]) or not given["count_include_pad"] or given["ceil_mode"]:
        return None
    high, wide = ([*given["padding"]] * 2)[:2]
    padded = graph.call(aten.constant_pad_nd.default, given["self"], [wide, wide, high, high], 0)
    return graph.again(node, self=padded, padding=[0, 0])


@RULES.add(Delegate.DELEGABLE, aten.layer_norm.default, aten.rms_norm.default)
def row_norm(graph: Graph, node: Node, context: Context) -> Node | None:
    given = arguments(node)
    x, count = given["input"], len(given["normalized_shape"])
    if dtype(x) != torch.float32 or not is_static(shape(x)[-count:]):
        raise Decline("it is not in float32, or the length of its rows is dynamic")
    # At rank 4, ExecuTorch would carry the order of a convolution before it into these operators.
    if rank(x) == 4 or count > 1:
        x = graph.reshape(x, [math.prod(shape(x)[:-count]), math.prod(shape(x)[-count:])])
    weight, bias = (
        part and graph.reshape(part, shape(x)[-1:]) for part in (given["weight"], given.get("bias"))
    )

    def mean(y: Node) -> Node:
        return graph.call(aten.mean.dim, y, [rank(y) - 1], True)

    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    centres = op(node) is aten.layer_norm.default
    return graph.reshape(
        normalized(graph, x, mean, eps, weight, bias, centres=centres), shape(node)
    )


@RULES.add(Delegate.DELEGABLE, aten.select.int)
def select(graph: Graph, node: Node, context: Context) -> Node | None:
    x, axis, index = (operand(node, at) for at in range(3))
    if not _is_plain(x) or not isinstance(index, int):
        return None
    index %= shape(x)[axis]
    return graph.reshape(graph.slice(x, axis % rank(x), index, index + 1), shape(node))


@RULES.add(Delegate.DELEGABLE, aten.roll.default)
def roll(graph: Graph, node: Node, context: Context) -> Node | None:
    given = arguments(node)
    if not _is_plain(x := given["self"]) or not given["dims"] or not is_static(given["shifts"]):
        return None
    for shift, axis in zip(given["shifts"], axes_of(given["dims"], rank(x)), strict=True):
        size = shape(x)[axis]
        if cut := -shift % size:
            parts = [graph.slice(x, axis, cut, size), graph.slice(x, axis, 0, cut)]
            x = graph.call(aten.cat.default, parts, axis)
    return x


@RULES.add(Delegate.DELEGABLE, aten.expand.default)
def expand(graph: Graph, node: Node, context: Context) -> Node | None:
    x = operand(node)
    if not _is_plain(node) or x.op == "get_attr":
        return None
    own = [1] * (rank(node) - rank(x)) + shape(x)
    grown = [size if old == 1 else 1 for old, size in zip(own, shape(node), strict=True)]
    return graph.call(aten.mul.Tensor, x, graph.constant(torch.ones(grown), "ones"))


def _is_plain(x: Node) -> bool:
    return dtype(x) == torch.float32 and is_static(shape(x)) and 0 not in shape(x)
