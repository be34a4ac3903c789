"""Lets operators broadcast by themselves, instead of reading an expanded copy."""

from typing import Any

from torch.fx import Node

from graphlathe.catalog.rules import Fusion
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    dtype,
    op,
    operand,
    rank,
    shape,
    sole_reader,
)
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import Layer

RULES = Rules()
_BROADCASTING = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.where.self),
    *(aten.maximum.default, aten.minimum.default, aten.pow.Tensor_Tensor),
    *(aten.logical_and.default, aten.logical_or.default, aten.addcmul.default),
)


@RULES.add(Fusion.EXPAND_BMM, aten.matmul.default)
def unflatten_batches(graph: Graph, node: Node, context: Context) -> Node | None:
    """A decomposed matmul flattens its batch axes for `bmm`, which hides what broadcasts."""
    sides: Any = node.args
    if rank(node) != 3 or any(op(x) is not aten.reshape.default or rank(x) != 3 for x in sides):
        return None
    left, right = map(operand, sides)
    kept = all(shape(operand(x))[-2:] == shape(x)[-2:] for x in sides)
    if not kept or shape(left)[:-2] != shape(right)[:-2]:
        return None
    return graph.reshape(graph.call(aten.matmul.default, left, right), shape(node))


@RULES.add(Fusion.EXPAND_BMM, aten.matmul.default)
def expanded_batch(graph: Graph, node: Node, context: Context) -> Node | None:
    sides: Any = node.args
    if min(map(rank, sides)) < 2 or not any(map(_is_expanded, sides)):
        return None
    left, right = bare = [_without_batch_expand(graph, x) for x in sides]
    if bare == list(sides):
        raise Decline("the expand repeats along a matrix axis")
    if all(size == 1 for size in shape(right)[:-2]):
        right = graph.reshape(right, shape(right)[-2:])  # one plain matrix product
    elif all(size == 1 for size in shape(left)[:-2]):
        left = graph.reshape(left, shape(left)[-2:])
    return _expanded(graph, graph.call(aten.matmul.default, left, right), node)


def _is_expanded(x: Node) -> bool:
    return op(operand(x) if op(x) is aten.permute.default else x) is aten.expand.default


def _without_batch_expand(graph: Graph, x: Node) -> Node:
    if not _is_expanded(x):
        return x
    permuted = op(x) is aten.permute.default
    source = operand(operand(x) if permuted else x)
    order = operand(x, 1) if permuted else range(rank(x))
    sizes = [1] * (rank(x) - rank(source)) + shape(source)
    if [sizes[axis] for axis in order][-2:] != shape(x)[-2:]:
        return x
    return graph.permute(graph.reshape(source, sizes), order)


def _expanded(graph: Graph, x: Node, like: Node) -> Node:
    x = graph.reshape(x, [1] * (rank(like) - rank(x)) + shape(x))
    if shape(x) == shape(like):
        return x
    return graph.call(aten.expand.default, x, list(map(graph.size, shape(like))))


@RULES.add(Fusion.EXPAND_ELEMENTWISE, *_BROADCASTING)
def expanded_operand(graph: Graph, node: Node, context: Context) -> Node | None:
    # A tensor of rank 0 has less say in the result's type than its expansion has.
    bare = {
        name: operand(x)
        for name, x in arguments(node).items()
        if op(x) is aten.expand.default and (rank(operand(x)) or dtype(x) == dtype(node))
    }
    if not bare or dtype(result := graph.again(node, **bare)) != dtype(node):
        return None
    return _expanded(graph, result, node)


@RULES.add(Fusion.GROUPED_ATTENTION, aten.scaled_dot_product_attention.default)
def repeated_heads(graph: Graph, node: Node, context: Context) -> Node | None:
    given = arguments(node)
    key, values = (_unrepeated(graph, given[name]) for name in ("key", "value"))
    if key is None or values is None or shape(key)[1] != shape(values)[1]:
        return None
    if rank(given["query"]) != 4 or shape(given["query"])[1] != shape(given["key"])[1]:
        return None
    return graph.again(node, key=key, value=values, enable_gqa=True)


def _unrepeated(graph: Graph, x: Node) -> Node | None:
    """`x` before each of its heads was repeated side by side."""
    if rank(x) != 4:
        return None
    if op(x) is aten.repeat_interleave.self_int and arguments(x)["dim"] in (1, -3):
        return operand(x)
    if op(x) is not aten.reshape.default or op(expand := operand(x)) is not aten.expand.default:
        return None
    source, (batch, _, length, width) = operand(expand), shape(x)
    if rank(source) != 5 or shape(source) != [batch, shape(expand)[1], 1, length, width]:
        return None
    return graph.reshape(source, [batch, shape(source)[1], length, width])


@RULES.add(Fusion.LINEAR, aten.matmul.default)
def constant_matrix(graph: Graph, node: Node, context: Context) -> Node | None:
    x, weight = operand(node), constant(operand(node, 1))
    if weight is None or weight.dim() != 2 or not weight.is_floating_point():
        return None
    return Layer(x, weight.t()).emit(graph)


@RULES.add(Fusion.LINEAR, aten.linear.default)
def unflatten_rows(graph: Graph, node: Node, context: Context) -> Node | None:
    """A decomposed linear layer flattens its rows, which hides its neighbours from it."""
    flat, reader = operand(node), sole_reader(node)
    if op(flat) is not aten.reshape.default or op(reader) is not aten.reshape.default:
        return None
    x = operand(flat)
    if rank(flat) != 2 or rank(x) < 3 or shape(x)[-1] != shape(flat)[-1]:
        return None
    return graph.reshape(graph.again(node, input=x), shape(node))
