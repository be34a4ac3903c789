"""OpenVINO holds 4D tensors in a layout of its own, and copies where an operator cannot take it."""

import math

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Openvino
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    dtype,
    is_elementwise,
    is_spatial,
    is_static,
    is_tensor,
    op,
    operand,
    rank,
    shape,
    value,
)
from graphlathe.ir.pins import pin
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.decompositions import normalized, per_channel
from graphlathe.rewriting.driver import Rules, Trial
from graphlathe.rewriting.layers import Layer, activation_after

RULES = Rules()
_FARTHEST = 6


@RULES.add(Openvino.NORM_ROWS, aten.layer_norm.default, aten.linear.default)
def on_rows(graph: Graph, node: Node, context: Context) -> Trial | None:
    """OpenVINO takes a 4D layer norm apart, and gives a 4D linear layer a slower kernel."""
    x, activation = operand(node), activation_after(node)
    if rank(x) != 4 or rank(node) != 4 or len(arguments(node).get("normalized_shape", [0])) != 1:
        return None
    batch, *middle, features = shape(x)

    def rows() -> dict[Node, Node]:
        y = graph.again(node, input=graph.reshape(x, [batch, math.prod(middle), features]))
        y = graph.again(activation, self=y) if activation else y
        return {activation or node: graph.reshape(y, shape(node))}

    return Trial([node, activation] if activation else [node], {"rows": rows}, expected="rows")


@RULES.add(Openvino.STAY_CHANNELS_LAST, aten.permute.default)
def stay_channels_last(graph: Graph, node: Node, context: Context) -> Trial | None:
    """Turning rows into an image is free only before a convolution, so add one that copies.

    Otherwise the operators that follow run channels-first, and each convolution transposes back.
    """
    if not _is_from_rows(node) or dtype(node) != torch.float32 or not is_static(shape(node)[1:2]):
        return None
    if not any(_takes_the_layout(reader, node) for reader in node.users):
        return None
    ones = torch.ones(shape(node)[1], 1, 1, 1)

    def copied() -> Node:
        image = graph.again(node)
        return Layer(image, ones, None, (1, 1), (0, 0), (1, 1), len(ones)).emit(graph)

    return Trial([node], {"copied": copied}, expected="copied")


def _is_from_rows(x: Node) -> bool:
    return op(x) is aten.permute.default and list(operand(x, 1)) == [0, 3, 1, 2]


def _takes_the_layout(reader: Node, image: Node) -> bool:
    """Whether `reader` would follow `image` into channels-first, with a way back to come."""
    alike = [x for x in reader.all_input_nodes if is_tensor(x) and shape(x) == shape(image)]
    if is_elementwise(reader) and not all(map(_is_from_rows, alike)):
        return False
    # A concatenation takes the layout of its readers, if they have one.
    joins = op(reader) is aten.cat.default
    if _wants_channels_last(reader) or (joins and all(map(_wants_channels_last, reader.users))):
        return False
    pending = {reader}
    for _ in range(_FARTHEST):
        pending = {after for x in filter(_keeps_the_layout, pending) for after in x.users}
        if any(map(_wants_channels_last, pending)):
            return True
    return False


def _wants_channels_last(x: Node) -> bool:
    to_rows = op(x) is aten.permute.default and list(operand(x, 1)) == [0, 2, 3, 1]
    return to_rows or op(x) is aten.convolution.default


def _keeps_the_layout(x: Node) -> bool:
    moves = op(x) in (aten.cat.default, aten.pixel_shuffle.default)
    return moves or is_elementwise(x) or is_spatial(x)


@RULES.add(Openvino.NORM_BY_CHANNEL, aten.group_norm.default)
def normalize_by_channel(graph: Graph, node: Node, context: Context) -> Trial | None:
    """A group's mean is the mean of its channels' means, so the image is never reshaped."""
    given = arguments(node)
    x, groups = given["input"], given["num_groups"]
    weight, bias = constant(given["weight"]), constant(given["bias"])
    if rank(x) != 4 or dtype(x) != torch.float32 or weight is None or bias is None:
        return None
    size = len(weight) // groups

    def by_channel() -> Node:
        average = graph.constant(weight.new_full((len(weight), size, 1, 1), 1 / size))

        def group_mean(y: Node) -> Node:
            means = graph.call(aten.mean.dim, y, [2, 3], True)
            settings = ([1, 1], [0, 0], [1, 1], False, [0, 0], groups)
            return graph.call(aten.convolution.default, means, average, None, *settings)

        factors = (per_channel(graph, given[name], x) for name in ("weight", "bias"))
        return normalized(graph, x, group_mean, given["eps"], *factors)

    return Trial([node], {"by channel": by_channel}, expected="by channel")


@RULES.add(Openvino.PLANAR_RESIZE, aten.upsample_bilinear2d.vec, regroups=True)
def resize_plane_by_plane(graph: Graph, node: Node, context: Context) -> Trial | None:
    """An enlarged output, blended from rows, leaves the runtime's layout while it is small."""
    given = arguments(node)
    x = given["input"]
    (batch, channels, *old), new = shape(x), shape(node)[2:]
    if any(op(reader) is not pin for reader in node.users) or not is_static([*old, *new]):
        return None
    if given["align_corners"] or dtype(x) != torch.float32 or new[0] < 2 * old[0]:
        return None
    # Positions follow the given factors, which the rounded sizes need not match.
    if any(
        size * by != to
        for size, by, to in zip(old, given["scale_factors"] or (), new, strict=False)
    ):
        return None

    def planar() -> Node:
        planes = graph.reshape(x, [batch * channels, *old])
        return graph.reshape(
            _blend(graph, _blend(graph, planes, 2, new[1]), 1, new[0]), shape(node)
        )

    return Trial([node], {"planar": planar}, expected="planar")


def _blend(graph: Graph, planes: Node, axis: int, size: int) -> Node:
    """Resize one axis. Rows that blend the same two neighbours share them by broadcasting."""
    sizes, device = shape(planes), value(planes).device
    places = torch.arange(size, dtype=torch.float64, device=device)
    places = ((places + 0.5) * sizes[axis] / size - 0.5).clamp(min=0)
    lower = places.long()
    share = (places - lower).float()
    run = math.gcd(size, *(lower.diff().nonzero().flatten() + 1).tolist()) if axis == 1 else 1
    terms = []
    for index, weight in ((lower, 1 - share), ((lower + 1).clamp(max=sizes[axis] - 1), share)):
        picked = graph.call(
            aten.index_select.default, planes, axis, graph.constant(index[::run].clone())
        )
        if axis == 1:
            picked = graph.reshape(picked, [sizes[0], size // run, 1, sizes[2]])
            weight = weight.reshape(-1, run, 1)
        terms.append(graph.call(aten.mul.Tensor, picked, graph.constant(weight)))
    return graph.call(aten.add.Tensor, *terms)
