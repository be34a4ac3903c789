"""Folds per-channel scales and shifts into the weights before or after them."""

import operator
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.marks import CONSTANT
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
from graphlathe.passes.algebra.affine import AFFINE, Affine, Factor, affine_of, per_channel
from graphlathe.rewriting.chains import LONGEST_CHAIN, VIEWS, Upstream, axis_across, resized
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Replacement, Rules
from graphlathe.rewriting.layers import cancels, joined_layers, layer_of, stored

RULES = Rules()
_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default, aten.group_norm.default)


@RULES.add(Algebra.BATCH_NORM, operator.getitem)
def batch_norm(graph: Graph, node: Node, context: Context) -> Node | None:
    """With fixed statistics, batch norm is x * w / sqrt(var + eps) + (b - mean * that)."""
    norm = operand(node)
    if op(norm) not in _BATCH_NORMS or operand(node, 1) != 0:
        return None
    given = arguments(norm)
    if given.get("training"):
        raise Decline("it uses the statistics of the batch")
    names = ("running_mean", "running_var", "weight", "bias")
    if any(given[name] is not None and constant(given[name]) is None for name in names):
        raise Decline("its statistics or weights are not constant")
    mean, variance, weight, bias = (
        constant(given[name]).double() if given[name] else default  # type: ignore[union-attr]
        for name, default in zip(names, (0, 1, 1, 0), strict=True)
    )
    x = given["input"]
    scale = weight / torch.sqrt(variance + given["eps"])
    affine = Affine(x, per_channel(scale, x, 1), per_channel(bias - mean * scale, x, 1))
    if folded := _into_earlier(graph, affine):
        return folded
    if dtype(x).itemsize < 4 and cancels(mean * scale, x):
        raise Decline("half precision needs the operator's wider arithmetic")
    return affine.emit(graph)


@RULES.add(Algebra.FOLD_SCALES, *AFFINE, regroups=True)
def scale_and_shift(graph: Graph, node: Node, context: Context) -> Replacement | None:
    if (affine := affine_of(node)) is None:
        return None
    if folded := _into_earlier(graph, affine):
        return folded
    if len(affine.steps()) < affine.operators:
        return affine.emit(graph)
    for axis in _candidate_axes(affine):
        if (factors := affine.along(axis)) and _all_layers(graph, node, axis):
            if affine.scale is None and affine.shift is not None and affine.is_far(affine.shift):
                raise Decline("the shift is so large that it would cancel digits in the sums")
            return _into_later(graph, node, affine.x, axis, *factors)
    return None


@RULES.add(Algebra.FOLD_SCALES, aten.relu.default, regroups=True)
def across_relu(graph: Graph, node: Node, context: Context) -> Replacement | None:
    """relu(s * x + b) = s * clamp(x, at -b / s) + b: one pass, and the next layer takes s and b."""
    affine = affine_of(operand(node)) if sole_reader(operand(node)) else None
    if affine is None or len(affine.axes()) != 1:
        return None
    (axis,) = affine.axes()
    scale, shift = affine.along(axis) or (None, None)
    if scale is None or shift is None or not _all_layers(graph, node, axis):
        return None
    x, corner = affine.x, -shift / scale
    if not corner.abs().max() < 1e4:
        return None

    def bound(side: torch.Tensor, otherwise: float) -> Node:
        limits = per_channel(corner.where(side, otherwise), x, axis)
        return graph.constant(limits.to(x.meta["val"].dtype), "corner")

    clamped = graph.call(aten.maximum.default, x, bound(scale > 0, -torch.inf))
    if (scale < 0).any():
        if not context.traits.eager:
            return None
        limits = operand(clamped, 1), bound(scale < 0, torch.inf)
        clamped = graph.call(aten.clamp.Tensor, x, *limits)
    return _into_later(graph, node, clamped, axis, scale, shift)


@RULES.add(Algebra.FOLD_SCALES, *_NORMS, regroups=True)
def norm_weights(graph: Graph, node: Node, context: Context) -> Replacement | None:
    """A norm's own weight and bias go into the layers that read it."""
    found = _norm_factors(node)
    if found is None or found[1] is None or not _all_layers(graph, node, found[0]):
        return None
    # Fused norm kernels apply their weights for free, and some are slower without them.
    apart = bool(context.traits.converter) or op(node) is aten.rms_norm.default
    apart |= context.traits.bare_norms and op(node) is aten.layer_norm.default
    if not apart and not context.forces(Algebra.FOLD_SCALES):
        return None
    axis, scale, shift = found
    bare = graph.again(node, weight=None, **({"bias": None} if shift is not None else {}))
    return _into_later(graph, node, bare, axis, scale, shift)


def _candidate_axes(affine: Affine) -> list[int]:
    count = rank(affine.x)
    return sorted(affine.axes() or {axis for axis in (1, count - 1) if 0 <= axis < count})


def _into_earlier(graph: Graph, affine: Affine) -> Node | None:
    for axis in _candidate_axes(affine):
        if (factors := affine.along(axis)) is None:
            continue
        chain = Upstream.of(graph, affine.x, axis)
        if folded := _into(graph, chain.source, chain.axis, *factors):
            return chain.replay(graph, folded)
    return None if affine.axes() else _uniformly_into_earlier(graph, affine)


def _uniformly_into_earlier(graph: Graph, affine: Affine) -> Node | None:
    """One number for all channels passes through any view."""
    views: list[Node] = []
    x = affine.x
    while op(x) in VIEWS and sole_reader(x) and len(views) < LONGEST_CHAIN:
        views.insert(0, x)
        x = operand(x)
    if (layer := layer_of(x)) is None or not (factors := replace(affine, x=x).along(layer.axis)):
        return None
    if (folded := _into(graph, x, layer.axis, *factors)) is None:
        return None
    for view in views:
        folded = graph.again(view, self=folded)
    return folded


def _into(graph: Graph, source: Node, axis: int, scale: Factor, shift: Factor) -> Node | None:
    if sole_reader(source) is None:
        return None
    if (layer := layer_of(source)) and layer.axis == axis:
        with graph.owned_by(source):
            return layer.then(scale, shift).emit(graph)
    if op(source) is aten.cat.default:
        return _into_parts(graph, source, axis, scale, shift)
    found = _norm_factors(source)
    if found is None or found[0] != axis or (shift is not None and "bias" not in arguments(source)):
        return None
    both = Affine(source, *found[1:]).then(Affine(source, scale, shift))
    factors = {"weight": both.scale, "bias": both.shift}
    changes = {name: stored(graph, f, source, name) for name, f in factors.items() if f is not None}
    with graph.owned_by(source):
        return graph.again(source, **changes)


def _into_parts(graph: Graph, cat: Node, axis: int, scale: Factor, shift: Factor) -> Node | None:
    layers = joined_layers(cat)
    if not layers or any(layer.axis != axis for layer in layers):
        return None
    sizes = [shape(part)[axis] for part in operand(cat)]
    pieces = ([None] * len(sizes) if f is None else f.split(sizes) for f in (scale, shift))
    parts = [
        _into(graph, part, axis, *own) for part, *own in zip(operand(cat), *pieces, strict=True)
    ]
    return graph.again(cat, tensors=parts)


def _norm_factors(node: Node) -> tuple[int, Factor, Factor] | None:
    """The channel axis, weight and bias of a norm."""
    if op(node) not in _NORMS:
        return None
    given = arguments(node)
    held = [given["weight"], given.get("bias")]
    if len(given.get("normalized_shape", [0])) != 1:
        return None
    if any(x is not None and constant(x) is None for x in held):
        return None
    scale, shift = (None if x is None else CONSTANT[x].double() for x in held)
    return 1 if op(node) is aten.group_norm.default else rank(node) - 1, scale, shift


def _readers(graph: Graph, node: Node, axis: int) -> Iterator[tuple[Node, int | None]]:
    for reader in node.users:
        through = op(reader) in VIEWS
        yield reader, axis_across(graph, reader, axis, downstream=True) if through else None


def _all_layers(graph: Graph, node: Node, axis: int, depth: int = LONGEST_CHAIN) -> bool:
    """Whether every reader is, behind any views, a layer whose channels are `axis`."""
    for reader, moved in _readers(graph, node, axis):
        if moved is not None and depth:
            if not _all_layers(graph, reader, moved, depth - 1):
                return False
        elif (layer := layer_of(reader)) is None or layer.axis != axis:
            return False
    return bool(node.users)


def _into_later(
    graph: Graph, old: Node, new: Node, axis: int, scale: Factor, shift: Factor
) -> dict[Node, Node]:
    """Make the layers that read `old` read `new`, which lacks the scale and shift."""
    swaps = {}
    for reader, moved in list(_readers(graph, old, axis)):
        with graph.owned_by(reader):
            if layer := layer_of(reader):
                swaps[reader] = replace(layer, x=new).after(scale, shift).emit(graph)
            else:
                assert moved is not None
                view = resized(graph, reader, new, moved, shape(old)[axis])
                swaps |= _into_later(graph, reader, view, moved, scale, shift)
    return swaps
