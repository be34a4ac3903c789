"""Finds the linear layers behind attention's heads."""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch.fx import Node

from graphlathe.ir.families import Family
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    dtype,
    family,
    is_static,
    is_tensor,
    known,
    op,
    operand,
    rank,
    shape,
    value,
)
from graphlathe.rewriting.chains import LONGEST_CHAIN, VIEWS
from graphlathe.rewriting.layers import Layer, layer_of

REARRANGE = (*VIEWS, aten.select.int, aten.slice.Tensor)
_ROW_BY_ROW = (
    aten.linear.default,
    aten.mul.Tensor,
    aten.add.Tensor,
    aten.neg.default,
    aten.cat.default,
)
_FARTHEST = 32


@dataclass
class Projection:
    """`layer` is the one at `source`, cut down to the features of `heads`, head after head."""

    heads: Node
    source: Node
    layer: Layer

    @property
    def fused(self) -> bool:
        """Whether the source makes other features too."""
        return self.layer.outputs < shape(self.source)[-1]

    def only_feeds(self, attention: Node) -> bool:
        pending = [self.source]
        while pending:
            readers = [reader for reader in pending.pop().users if reader is not attention]
            if any(op(reader) not in REARRANGE for reader in readers):
                return False
            pending += readers
        return True

    def ends(self) -> list[Node]:
        """The source and its views, where something other than a view reads them."""
        views = [self.source]
        for view in views:
            views += [reader for reader in view.users if op(reader) in REARRANGE]
        return [view for view in views if any(op(x) not in REARRANGE for x in view.users)]

    def emit(self, graph: Graph, scale: float = 1) -> Node:
        """The heads times `scale`, from a layer of their own."""
        batch, heads, length, width = shape(self.heads)
        factors = None if scale == 1 else torch.full_like(self.layer.offset, scale)
        with graph.owned_by(self.source):
            made = self.layer.then(factors, None).emit(graph)
        return graph.permute(graph.reshape(made, [batch, length, heads, width]), (0, 2, 1, 3))


def projection_of(graph: Graph, x: Node) -> Projection | None:
    views: list[Node] = []
    source = x
    while op(source) in REARRANGE and len(views) < LONGEST_CHAIN:
        views.insert(0, source)
        source = operand(source)
    layer = layer_of(source)
    if layer is None or layer.kernel or rank(x) != 4 or not is_static(shape(x)[1::2]):
        return None
    dynamic = (size for v in (source, *views) for size in shape(v) if not is_static([size]))
    if any(graph.general(size) < 2 for size in dynamic):
        return None
    # Follow the number of each element through the views.
    sizes = [*map(graph.general, shape(source))]
    places = torch.arange(math.prod(sizes)).reshape(sizes)
    for view in views:
        if op(view) is aten.reshape.default:
            places = places.reshape([*map(graph.general, shape(view))])
        elif len(view.all_input_nodes) == 1:
            places = op(view)(places, *view.args[1:], **view.kwargs)
        else:
            return None
    if not places.numel() or places[:, 0, :, 0].numel() * layer.outputs != math.prod(sizes):
        return None
    # A slice that keeps every row at the tuned sizes may drop some at others.
    if shape(x)[0] * shape(x)[2] != math.prod(shape(source)[:-1]):
        return None
    features = places[:1, :, :1] % layer.outputs
    rows = torch.arange(places[:, 0, :, 0].numel()).reshape(len(places), 1, -1, 1)
    if not torch.equal(places, rows * layer.outputs + features):
        return None
    return Projection(x, source, layer.rows(features.flatten()))


def scale_of(attention: Node) -> float:
    scale = arguments(attention)["scale"]
    return shape(operand(attention))[-1] ** -0.5 if scale is None else scale


def additive_mask(graph: Graph, attention: Node) -> Node | None:
    """The floats to add to the scores, with rank 4."""
    mask = arguments(attention)["attn_mask"]
    if mask and dtype(mask) == torch.bool:
        levels = torch.tensor([0, -math.inf], dtype=dtype(attention), device=value(mask).device)
        mask = graph.fold(aten.where.self, mask, *map(graph.constant, levels))
    return mask and graph.reshape(mask, [1] * (4 - rank(mask)) + shape(mask))


def rows_that_see(graph: Graph, mask: Node | None) -> Node | None:
    """Which rows of an additive mask leave a key, or None if all do.

    The operator gives zeros for the other rows, where a softmax gives NaN.
    """
    if mask is None or ((held := known(mask)) is not None and not held.isneginf().all(-1).any()):
        return None
    # Not by the row's maximum, which OpenVINO never lets be minus infinity.
    return graph.fold(aten.any.dim, graph.fold(aten.ne.Scalar, mask, -math.inf), -1, True)


def hidden_keys_are_harmless(keys: Node, values: Node) -> bool:
    """A norm's result cannot overflow, and a NaN in it reaches every query through the values."""
    return bool(norms := _norms_behind(keys)) and norms == _norms_behind(values)


def _norms_behind(x: Node) -> set[Node] | None:
    """The norms that `x` is made from row by row, or None if it has another source."""
    pending, norms = [x], set()
    for node in islice(pending, _FARTHEST):
        if family(node) is Family.ROW_NORM:
            norms.add(node)
        elif family(node) is Family.VIEW or op(node) in _ROW_BY_ROW:
            sources = (y for y in node.all_input_nodes if is_tensor(y) and known(y) is None)
            pending += [y for y in sources if y not in pending]
        else:
            return None
    return norms if len(pending) <= _FARTHEST else None
