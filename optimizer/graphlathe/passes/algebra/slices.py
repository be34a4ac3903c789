"""Moves slices upstream, so that nothing is computed only to be dropped."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import SITE
from graphlathe.ir.nodes import (
    arguments,
    aten,
    is_elementwise,
    is_pure,
    is_tensor,
    op,
    operand,
    rank,
    shape,
)
from graphlathe.rewriting.chains import LONGEST_CHAIN, VIEWS, axis_across, resized
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import LAYERS, layer_of

RULES = Rules()
_ATTENTION = aten.scaled_dot_product_attention.default
_ALONG_ONE_AXIS = (aten.softmax.int, aten.log_softmax.int, aten.cat.default)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
Window = tuple[int, int | None, int | None, int]


@RULES.add(Algebra.EARLY_SLICES, aten.slice.Tensor, aten.select.int)
def slice_earlier(graph: Graph, node: Node, context: Context) -> dict[Node, Node] | None:
    """When all readers of a value take the same part of it, compute only that part."""
    x, window = operand(node), _window(node)
    if window is None or not _computes(graph, x, window[0]):
        return None
    if any(_window(reader) != window for reader in x.users):
        return None
    readers, (axis, *bounds) = list(x.users), window

    def cut(source: Any, at: int) -> Any:
        """`source`, whose axis `at` is the sliced one unless it is broadcast."""
        if not is_tensor(source) or at < 0 or shape(source)[at] == 1 != shape(x)[axis]:
            return source
        return graph.fold(aten.slice.Tensor, source, at, *bounds)

    with graph.before(min(readers), origin=x):
        part = _sliced(graph, x, axis, slice(*bounds), cut)
        return {reader: graph.reshape(part, shape(reader)) for reader in readers} if part else None


def _window(node: Node) -> Window | None:
    if op(node) not in (aten.slice.Tensor, aten.select.int) or len(node.all_input_nodes) > 1:
        return None
    given = arguments(node)
    axis = given["dim"] % rank(operand(node))
    size = shape(operand(node))[axis]
    if op(node) is aten.select.int:
        index = given["index"] % size if isinstance(size, int) else given["index"]
        return None if size == 1 else (axis, index, index + 1 or None, 1)
    kept = shape(node)[axis]
    bounds = given["start"], given["end"], given["step"]
    return (axis, *bounds) if isinstance(kept, int) and 0 < kept != size else None


def _computes(graph: Graph, x: Node, axis: int) -> bool:
    """Whether there is arithmetic to save, behind any views."""
    for _ in range(LONGEST_CHAIN):
        if op(x) not in VIEWS:
            break
        if (before := axis_across(graph, x, axis)) is None or len(operand(x).users) > 1:
            return False
        x, axis = operand(x), before
    known = op(x) in (*LAYERS, *_NORMS, *_ALONG_ONE_AXIS, _ATTENTION, aten.matmul.default)
    return (known or is_elementwise(x)) and is_pure(x) and x not in SITE


def _sliced(
    graph: Graph, x: Node, axis: int, part: slice, cut: Callable[[Any, int], Any]
) -> Node | None:
    """`x` computed from sliced operands."""
    target, given, count = op(x), arguments(x), rank(x)

    def aligned(source: Any) -> Any:
        return cut(source, axis - count + rank(source)) if is_tensor(source) else source

    if target in VIEWS:
        before = axis_across(graph, x, axis)
        assert before is not None
        source = cut(operand(x), before)
        return resized(graph, x, source, axis, shape(source)[before])
    if is_elementwise(x):
        return graph.again(x, **{name: aligned(g) for name, g in given.items() if is_tensor(g)})
    if (layer := layer_of(x)) and layer.axis == axis:
        return layer.rows(part).emit(graph) if layer.plain else None
    if layer and layer.kernel:
        return replace(layer, x=cut(layer.x, axis)).emit(graph) if layer.pointwise else None
    if target in (aten.linear.default, *_NORMS):
        inner = len(given.get("normalized_shape", [0]))
        per_row = rank(given["input"]) == count and (target in _NORMS or layer)
        return (
            graph.again(x, input=aligned(given["input"]))
            if per_row and axis < count - inner
            else None
        )
    if target is aten.matmul.default and min(rank(given["self"]), rank(given["other"])) > 1:
        sides = {count - 1: ["other"], count - 2: ["self"]}.get(axis, ["self", "other"])
        return graph.again(x, **{name: aligned(given[name]) for name in sides})
    if target is _ATTENTION and axis == count - 2 and not given["is_causal"]:
        return graph.again(x, query=aligned(given["query"]), attn_mask=aligned(given["attn_mask"]))
    if target in _ALONG_ONE_AXIS and given["dim"] % count != axis:
        if target is not aten.cat.default:
            return graph.again(x, self=aligned(given["self"]))
        if all(rank(source) == count for source in given["tensors"]):
            return graph.again(x, tensors=list(map(aligned, given["tensors"])))
    return None
