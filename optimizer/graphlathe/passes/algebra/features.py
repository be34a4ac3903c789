"""Absorbs reorderings of features into the weights that read or make them."""

from dataclasses import replace

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import (
    aten,
    is_elementwise,
    is_spatial,
    is_static,
    op,
    operand,
    rank,
    shape,
    sole_reader,
)
from graphlathe.ir.shapes import moves_data
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import is_image, layer_of
from graphlathe.support.strides import channels_last, inverse

RULES = Rules()
_FARTHEST = 6


@RULES.add(Algebra.PERMUTE_WEIGHTS, aten.linear.default)
def flattened_input(graph: Graph, node: Node, context: Context) -> Node | None:
    """A linear layer can read a flattened tensor in whatever order that lies in memory."""
    layer = layer_of(node)
    if layer is None or op(flat := layer.x) is not aten.reshape.default or not sole_reader(flat):
        return None
    x, kept = operand(flat), rank(flat) - 1
    if shape(x)[:kept] != shape(flat)[:kept] or not is_static(shape(x)[kept:]):
        return None
    source, order = x, tuple(range(rank(x)))
    if op(x) is aten.permute.default:
        source, order = operand(x), inverse(operand(x, 1))
    if is_image(source) and context.traits.wants_layout:
        order = tuple(order[axis] for axis in channels_last(rank(x)))
    if order[:kept] != tuple(range(kept)) or not moves_data(order, shape(x)):
        return None
    columns = layer.weight.unflatten(1, shape(x)[kept:])
    weight = columns.permute(0, *(axis - kept + 1 for axis in order[kept:])).flatten(1)
    flattened = graph.reshape(graph.permute(x, order), shape(flat))
    return replace(layer, x=flattened, weight=weight).emit(graph)


@RULES.add(Algebra.PERMUTE_WEIGHTS, aten.reshape.default)
def unflattened_output(graph: Graph, node: Node, context: Context) -> Node | None:
    """A linear layer can make an image channels-last."""
    layer = layer_of(operand(node)) if sole_reader(operand(node)) else None
    if layer is None or layer.kernel or rank(layer.x) != 2 or not _becomes_image(node):
        return None
    sizes, order = shape(node), channels_last(rank(node))
    if sizes[0] != shape(layer.x)[0] or not is_static(sizes[1:]) or not moves_data(order, sizes):
        return None
    if not context.traits.wants_layout:
        return None
    rows = torch.arange(layer.outputs).reshape(1, *sizes[1:])
    with graph.owned_by(operand(node)):
        made = layer.rows(rows.permute(order).flatten()).emit(graph)
    return graph.permute(graph.reshape(made, [sizes[axis] for axis in order]), inverse(order))


def _becomes_image(x: Node) -> bool:
    for _ in range(_FARTHEST):
        if (reader := sole_reader(x)) is None or not is_elementwise(reader):
            break
        x = reader
    return rank(x) > 2 and all(is_spatial(reader) and operand(reader) is x for reader in x.users)
