"""Spells convolutions and pools over volumes as ones over planes, which have faster kernels."""

from functools import partial, reduce
from typing import Any

from torch.fx import Node

from graphlathe.backends.native.lowering.codes import CODES
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import arguments, aten, constant, is_static, operand, rank, shape

# With fewer, Winograd's kernel would not take it.
_LEAST_CHANNELS = 16


def flatten_volumes(graph: Graph) -> None:
    for node in graph.nodes:
        spell = _SPELLINGS.get(node.target)
        if spell and rank(node) == 5 and is_static(shape(operand(node))) and 0 not in shape(node):
            with graph.before(node):
                if new := spell(graph, node):
                    graph.replace({node: new})


def _by_frame(graph: Graph, x: Node, target: Any, *settings: Any) -> Node:
    batch, channels, frames, *plane = shape(x)
    images = graph.reshape(graph.move_axis(x, 2, 1), [batch * frames, channels, *plane])
    done = graph.call(target, images, *settings)
    return graph.move_axis(graph.reshape(done, [batch, frames, *shape(done)[1:]]), 1, 2)


def _along_frames(graph: Graph, x: Node, target: Any, *settings: Any) -> Node:
    *outer, height, width = shape(x)
    done = graph.call(target, graph.reshape(x, [*outer, height * width]), *settings)
    return graph.reshape(done, [*shape(done)[:3], height, width])


def _three(given: Any) -> list[int]:
    return [given] * 3 if isinstance(given, int) else [*given] * (3 // len(given))


def _max_pool(graph: Graph, node: Node) -> Node:
    """The largest of a box is the largest of its frames' largest."""
    given = arguments(node)
    given = given | {"stride": given["stride"] or given["kernel_size"]}
    sizes = [_three(given[name]) for name in ("kernel_size", "stride", "padding", "dilation")]
    pool, up = aten.max_pool2d.default, given["ceil_mode"]
    x = _by_frame(graph, operand(node), pool, *(each[1:] for each in sizes), up)
    first = [[each[0], neutral] for each, neutral in zip(sizes, (1, 1, 0, 1), strict=True)]
    return x if first[0] == first[1] == [1, 1] else _along_frames(graph, x, pool, *first, up)


def _convolution(graph: Graph, node: Node) -> Node | None:
    given, x, weight = arguments(node), operand(node), constant(operand(node, 1))
    if weight is None or given["transposed"] or CODES.get(operand(node, 1)):
        return None
    sizes = [_three(given[name]) for name in ("stride", "padding", "dilation")]
    (step, *stride), (margin, *padding), (spread, *_) = sizes

    def settings(planar: Any, geometry: Any, biased: bool = True) -> tuple[Any, ...]:
        held, bias = graph.constant(planar, "weight"), given["bias"] if biased else None
        return node.target, held, bias, *geometry, False, [0, 0], given["groups"]

    if weight.shape[3:] == (1, 1):
        if stride != [1, 1] or any(padding) or weight.shape[2] == 1:
            return None
        return _along_frames(graph, x, *settings(weight[..., 0], ([n[0], n[1]] for n in sizes)))
    taps, frames = weight.shape[2], shape(node)[2]
    grouped, plane = given["groups"] > 1, [each[1:] for each in sizes]
    if taps > 1 and not grouped and (stride != [1, 1] or shape(x)[1] < _LEAST_CHANNELS):
        return None
    if margin:
        x = graph.call(aten.constant_pad_nd.default, x, [0, 0, 0, 0, margin, margin], 0)
    starts = range(0, taps * spread, spread)
    read = [graph.slice(x, 2, at, at + (frames - 1) * step + 1, step) for at in starts]
    if grouped or taps == 1:
        terms = (
            _by_frame(graph, x, *settings(weight[:, :, at], plane, not at))
            for at, x in enumerate(read)
        )
        return reduce(partial(graph.call, aten.add.Tensor), terms)
    # The frames that a result reads become its channels.
    x, planar = graph.call(aten.cat.default, read, 1), weight.transpose(1, 2).flatten(1, 2)
    return _by_frame(graph, x, *settings(planar, plane))


_SPELLINGS: dict[Any, Any] = {
    aten.max_pool3d.default: _max_pool,
    aten.convolution.default: _convolution,
}
