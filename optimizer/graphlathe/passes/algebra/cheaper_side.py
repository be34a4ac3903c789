"""Merges linear maps, and moves per-position ones to where there are fewer positions."""

import math
from dataclasses import replace
from functools import reduce

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    axes_of,
    dtype,
    op,
    operand,
    rank,
    shape,
    sole_reader,
)
from graphlathe.rewriting.chains import Upstream
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import LAYERS, Layer, layer_of

RULES = Rules()
# Writing and reading one element takes about as long as this many multiply-adds.
_ELEMENT = 50
# Each mixes positions with weights that sum to one, alike in every channel.
_RESIZES = (
    aten.upsample_nearest1d.vec,
    aten.upsample_nearest2d.vec,
    aten.upsample_nearest3d.vec,
    aten.upsample_linear1d.vec,
    aten.upsample_bilinear2d.vec,
    aten.upsample_bicubic2d.vec,
    aten.upsample_trilinear3d.vec,
)
_AVERAGES = (
    aten.avg_pool1d.default,
    aten.avg_pool2d.default,
    aten.avg_pool3d.default,
    aten.adaptive_avg_pool1d.default,
    aten.adaptive_avg_pool2d.default,
    aten.adaptive_avg_pool3d.default,
    aten._adaptive_avg_pool2d.default,
)


@RULES.add(Algebra.MERGE_LINEAR, *LAYERS, regroups=True)
def merge_linear(graph: Graph, node: Node, context: Context) -> Node | None:
    """B (A x + a) + b = (B A) x + (B a + b), where one of the two is per position."""
    if (second := layer_of(node)) is None or not second.plain:
        return None
    chain = Upstream.of(graph, second.x, second.axis)
    first = layer_of(chain.source) if sole_reader(chain.source) else None
    if first is None or not first.plain or first.axis != chain.axis:
        return None
    if not second.pointwise and not first.pointwise:
        return None
    if not _merging_pays(first, second):
        raise Decline("the merged layer would be more work than the two")
    if second.pointwise:
        weight = (second.matrix @ first.matrix).unflatten(1, first.weight.shape[1:])
        bias = second.after(None, first.offset).bias
        merged = replace(first, weight=weight, bias=bias, tied=second.tied)
        return chain.replay(graph, merged.emit(graph))
    shifted = second if first.bias is None else second.after(None, first.offset)
    weight = torch.einsum("om...,mi->oi...", second.weight.double(), first.matrix)
    return replace(shifted, x=chain.replay(graph, first.x), weight=weight).emit(graph)


def _merging_pays(first: Layer, second: Layer) -> bool:
    taps = math.prod(first.kernel + second.kernel)
    return first.inputs * second.outputs * taps <= first.weight.numel() + second.weight.numel()


@RULES.add(Algebra.CHEAPER_SIDE, *LAYERS, regroups=True)
def before_resize(graph: Graph, node: Node, context: Context) -> Node | None:
    if (layer := layer_of(node)) is None or not layer.pointwise:
        return None
    chain = Upstream.of(graph, layer.x, layer.axis)
    if chain.axis != 1 or _resize_saving(graph, chain.source, layer) <= 0:
        return None
    resize = chain.source
    early = _at_axis_one(layer, operand(resize)).emit(graph)
    with graph.owned_by(resize):
        return chain.replay(graph, graph.again(resize, input=early))


def _resize_saving(graph: Graph, resize: Node, layer: Layer) -> int:
    if op(resize) not in _RESIZES or not sole_reader(resize):
        return 0
    channels = shape(resize)[1]
    small, large = (graph.elements(x) // channels for x in (operand(resize), resize))
    products = (large - small) * channels * layer.outputs
    return int(products + _ELEMENT * (large * channels - small * layer.outputs))


def _at_axis_one(layer: Layer, x: Node) -> Layer:
    ones = (1,) * (rank(x) - 2)
    weight = layer.weight.reshape(*layer.weight.shape[:2], *ones)
    return Layer(x, weight, layer.bias, ones, (0,) * len(ones), ones)


@RULES.add(Algebra.CHEAPER_SIDE, *_AVERAGES, aten.mean.dim, regroups=True)
def after_average(graph: Graph, node: Node, context: Context) -> Node | None:
    x, given = operand(node), arguments(node)
    layer = layer_of(x) if sole_reader(x) else None
    if layer is None or not layer.pointwise or dtype(x) != dtype(node):
        return None
    if op(node) is aten.mean.dim:
        if layer.axis in axes_of(given["dim"], rank(x)):
            return None
        given = {"keepdim": True}
    elif not layer.kernel or f"{len(layer.kernel)}d" not in op(node).__name__:
        return None
    elif layer.bias is not None and (given.get("divisor_override") or _averages_zeros(given)):
        raise Decline("the average would weaken the bias")
    else:
        given = {}
    small, large = (graph.elements(end) // layer.outputs for end in (node, x))
    products = (large - small) * layer.inputs * layer.outputs
    if products + _ELEMENT * (large * layer.outputs - small * layer.inputs) <= 0:
        return None
    averaged = graph.again(node, self=layer.x, **given)
    with graph.owned_by(x):
        return graph.reshape(replace(layer, x=averaged).emit(graph), shape(node))


def _averages_zeros(given: dict[str, object]) -> bool:
    padding = given.get("padding") or 0
    return bool(given.get("count_include_pad")) and bool(torch.tensor(padding).any())


@RULES.add(Algebra.CHEAPER_SIDE, *LAYERS, regroups=True)
def before_cat(graph: Graph, node: Node, context: Context) -> Node | None:
    """W cat(a, b) = Wa a + Wb b, for the parts that then move or merge further up."""
    layer = layer_of(node)
    if layer is None or not layer.pointwise or op(cat := layer.x) is not aten.cat.default:
        return None
    parts = operand(cat)
    if not sole_reader(cat) or arguments(cat)["dim"] % rank(cat) != layer.axis:
        return None
    if any(dtype(x) != dtype(cat) or rank(x) != rank(cat) for x in parts):
        return None
    sizes = [shape(part)[layer.axis] for part in parts]
    if len(set(parts)) < len(parts) or not all(isinstance(size, int) for size in sizes):
        return None
    weights = dict(zip(parts, layer.weight.split(sizes, 1), strict=True))
    alone = {part: replace(layer, x=part, weight=weights[part], bias=None) for part in parts}
    split = [
        part for part in parts if _saving(graph, alone[part]) > _ELEMENT * graph.elements(node)
    ]
    if not split:
        return None
    layers = [alone[part] for part in split]
    if rest := [part for part in parts if part not in split]:
        x = graph.again(cat, tensors=rest) if len(rest) > 1 else rest[0]
        layers.append(replace(alone[rest[0]], x=x, weight=torch.cat([weights[p] for p in rest], 1)))
    layers[-1] = replace(layers[-1], bias=layer.bias)
    terms = [part.emit(graph) for part in layers]
    return reduce(lambda left, right: graph.call(aten.add.Tensor, left, right), terms)


def _saving(graph: Graph, layer: Layer) -> int:
    """What a layer on one part of a concatenation would gain from the other rules here."""
    chain = Upstream.of(graph, layer.x, layer.axis)
    first = layer_of(chain.source) if sole_reader(chain.source) else None
    if first is None or not first.plain or first.axis != chain.axis:
        return _resize_saving(graph, chain.source, layer) if chain.axis == 1 else 0
    merged = first.weight.numel() // first.outputs * layer.outputs
    per_position = first.weight.numel() + layer.weight.numel() - merged + _ELEMENT * first.outputs
    return (
        per_position * graph.elements(layer.x) // layer.inputs if _merging_pays(first, layer) else 0
    )
