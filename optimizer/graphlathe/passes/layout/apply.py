"""Rewrites a graph to its solved plans.

A node that changes order is wrapped in permutes. Where neighbours agree the wrappers cancel, so
what is left is the transposes that the solver paid for.
"""

import operator
from typing import Any

import torch
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import CHANNELS_LAST, REORDERED, SITE
from graphlathe.ir.nodes import (
    arguments,
    aten,
    axes_of,
    constant,
    is_tensor,
    op,
    operand,
    rank,
    shape,
    value,
)
from graphlathe.ir.pins import dense, pin
from graphlathe.passes.layout.frames import Frame, Port
from graphlathe.passes.layout.handlers import RESHAPE
from graphlathe.passes.layout.problem import Problem
from graphlathe.support.strides import Order, channels_last, inverse


def apply_plans(graph: Graph, problem: Problem, follows_images: bool = False) -> None:
    """A converter that `follows_images` reorders by itself what comes after a convolution."""
    following = _following(problem) if follows_images else set()
    if problem.eager:
        _insert_copies(graph, problem)
    for frame in problem.frames:
        as_written = frame.changed and (
            frame in following or _stays_as_written(frame, problem.eager)
        )
        CHANNELS_LAST[frame.node] = as_written and not frame.tail
        if not frame.changed:
            continue
        with graph.before(frame.node):
            if not as_written:
                _respell(graph, frame)
            elif problem.eager:
                _store_constants_likewise(graph, frame)
                if op(frame.node) is aten.group_norm.default:
                    _centre_groups(graph, frame.node)


def _following(problem: Problem) -> set[Frame]:
    frames, images = set[Frame](), set[Node]()
    for frame in problem.frames:
        if frame.plan != channels_last(4) or frame.handler is None or frame.tail:
            continue
        given = arguments(frame.node)
        pools = op(frame.node) is aten.mean.dim and sorted(axes_of(given["dim"], 4)) == [2, 3]
        keeps = (pools or frame.handler.keeps != "none") and all(
            rank(port.tensor) == 4 for port in frame.outputs
        )
        if frame.must or (keeps and any(port.tensor in images for port in frame.inputs)):
            frames.add(frame)
            images.update(port.tensor for port in frame.outputs)
    return frames


def _stays_as_written(frame: Frame, eager: bool) -> bool:
    assert frame.handler is not None
    if frame.either:
        return True
    usual = len(frame.plan) in (4, 5) and frame.plan == channels_last(len(frame.plan))
    kept = frame.handler.keeps == "any" or (frame.handler.keeps == "channels-last" and usual)
    # Among operators that are rewritten anyway, one that is not would need wrappers of its own.
    return eager and kept and (usual or frame.tail > 0)


def _insert_copies(graph: Graph, problem: Problem) -> None:
    """In PyTorch a permute moves nothing, so a conversion has to be asked for."""
    for held in problem.values.values():
        for readers in held.conversions().values():
            readers = [
                use for use in readers if use.port.frame.handler or op(use.port.frame.node) is pin
            ]
            if not any(use.port.frame.handler for use in readers):
                continue
            with graph.before(min(use.port.frame.node for use in readers)):
                copy = dense(graph, held.node, readers[0].order())
                for use in readers:
                    node = use.port.frame.node
                    node.replace_input_with(use.port.tensor, graph.permute(copy, use.view))
            graph.prune(use.port.tensor for use in readers)


def _store_constants_likewise(graph: Graph, frame: Frame) -> None:
    """PyTorch's kernels give their result the order of their operands, weights included."""
    count = len(frame.plan)
    for x in frame.node.all_input_nodes:
        if (held := constant(x)) is not None and held.dim() == count and not frame.tail:
            moved = held.permute(frame.plan).clone(memory_format=torch.contiguous_format)
            frame.node.replace_input_with(
                x, graph.constant(moved.permute(inverse(frame.plan)), x.name)
            )
            graph.prune([x])


def _centre_groups(graph: Graph, norm: Node) -> None:
    """Subtract one of each group's own values, which changes nothing in real arithmetic.

    The channels-last kernel takes the variance as E[x x] - E[x] E[x], and without this loses
    all its digits on a group whose mean is a few hundred times its spread.
    """
    x, groups = operand(norm), operand(norm, 1)
    pixel = x
    for axis, size in enumerate(shape(x)[2:], start=2):
        middle = size // 2 if isinstance(size, int) else 0
        pixel = graph.slice(pixel, axis, middle, middle + 1)
    if (width := shape(x)[1] // groups) > 1:
        firsts = torch.arange(shape(x)[1], device=value(x).device) // width * width
        pixel = graph.call(aten.index_select.default, pixel, 1, graph.constant(firsts, "firsts"))
    norm.replace_input_with(x, graph.call(aten.sub.Tensor, x, pixel))


def _respell(graph: Graph, frame: Frame) -> None:
    node, handler = frame.node, frame.handler
    assert handler is not None
    given = arguments(node)
    whole = max((*frame.inputs, *frame.outputs), key=lambda port: len(port.labels)).order(
        frame.plan
    )
    changes: dict[str, Any] = {}
    for name in {port.argument for port in frame.inputs if port.argument}:
        if handler is RESHAPE:
            changes[name] = graph.permute(given[name], frame.inputs[0].order(frame.plan))
        elif isinstance(given[name], Node):
            changes[name] = _in_order(graph, given[name], whole)
        else:
            changes[name] = [_in_order(graph, x, whole) for x in given[name]]
    for name in handler.axes:
        if given.get(name) not in (None, [], ()):
            moved = [whole.index(axis) for axis in axes_of(given[name], len(whole))]
            changes[name] = moved[0] if isinstance(given[name], int) else moved
    for name in handler.per_axis:
        changes[name] = [given[name][axis] for axis in frame.outputs[0].order(frame.plan)]
    if handler.remap:
        changes |= handler.remap(given, whole)
    new = graph.again(node, **changes)
    REORDERED.add(new)
    if node in SITE:
        orders = {port.argument: list(whole) for port in frame.inputs if port.argument}
        SITE[new] = {**SITE[node], "orders": orders}
    graph.replace({port.tensor: _restored(graph, new, port) for port in frame.outputs})


def _in_order(graph: Graph, x: Node, order: Order) -> Node:
    """`x` to go with a tensor whose axes are in `order`; lower ranks align at the end."""
    missing = len(order) - rank(x)
    if missing and all(size == 1 for size in shape(x)):
        return x
    moved = graph.permute(x, [axis - missing for axis in order if axis >= missing])
    sizes = [shape(x)[axis - missing] if axis >= missing else 1 for axis in order]
    while len(sizes) > rank(x) and sizes[0] == 1:
        del sizes[0]
    return graph.reshape(moved, sizes)


def _restored(graph: Graph, new: Node, port: Port) -> Node:
    if not is_tensor(new):
        new = graph.call(operator.getitem, new, operand(port.tensor, 1))
    return graph.permute(new, inverse(port.order(port.frame.plan)))
