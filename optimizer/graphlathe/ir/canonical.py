"""Gives each operation one spelling, so that rules need to know only that one."""

import operator
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from graphlathe.ir.graph import Decline, Graph, is_erased
from graphlathe.ir.nodes import (
    arguments,
    aten,
    axes_of,
    dtype,
    is_static,
    op,
    operand,
    rank,
    shape,
    value,
)
from graphlathe.support.torch_private import inferring

Spelling = Callable[[Graph, Node], Node | dict[Node, Node] | None]
_SPELLINGS: dict[Any, Spelling] = {}


def canonicalize(graph: Graph, nodes: list[Node] | None = None) -> None:
    for node in graph.nodes if nodes is None else nodes:
        if is_erased(node) or (respell := _SPELLINGS.get(op(node))) is None:
            continue
        graph.created = []
        try:
            with graph.before(node):
                new = respell(graph, node)
        except Decline:
            new = None
        if new is not None:
            graph.replace(new if isinstance(new, dict) else {node: new})
        graph.prune(graph.created)


def _spells(*targets: Any) -> Callable[[Spelling], Spelling]:
    def register(function: Spelling) -> Spelling:
        _SPELLINGS.update(dict.fromkeys(targets, function))
        return function

    return register


@_spells(
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
    aten.contiguous.default,
    aten.lift_fresh_copy.default,
    aten.alias_copy.default,
    aten.detach_copy.default,
)
def _same_values(graph: Graph, node: Node) -> Node:
    return operand(node)


@_spells(aten._to_copy.default, aten.type_as.default)
def _cast(graph: Graph, node: Node) -> Node | None:
    x = operand(node)
    if value(x).device != value(node).device:
        return None
    if dtype(x) == dtype(node):
        return x
    node.target, node.args, node.kwargs = aten._to_copy.default, (x,), {"dtype": dtype(node)}
    return None


@_spells(aten.copy.default)
def _overwrite(graph: Graph, node: Node) -> Node | None:
    source = operand(node, 1)
    same = (shape(source), dtype(source), value(source).device)
    return source if same == (shape(node), dtype(node), value(node).device) else None


@_spells(aten._assert_tensor_metadata.default)
def _metadata_check(graph: Graph, node: Node) -> None:
    # The type of an inner value follows from the graph; only the caller can get one wrong.
    x = operand(node)
    if x.op != "placeholder":
        graph.erase(node)
        graph.prune([x])


@_spells(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.view_copy.default)
def _reshape(graph: Graph, node: Node) -> Node | None:
    x = operand(node)
    # Whether a dynamic axis is squeezed is decided anew at each call.
    squeezes = op(node) in (aten.squeeze.dim, aten.squeeze.dims) and rank(x) > 0
    if squeezes and not is_static([shape(x)[axis] for axis in axes_of(operand(node, 1), rank(x))]):
        return None
    return graph.reshape(x, shape(node))


@_spells(aten.transpose.int, aten.t.default, aten.permute.default, aten.permute_copy.default)
def _permute(graph: Graph, node: Node) -> Node | None:
    x, count = operand(node), rank(node)
    if count < 2:
        return x
    if op(node) in (aten.permute.default, aten.permute_copy.default):
        return graph.permute(x, axes_of(operand(node, 1), count))
    order = list(range(count))
    first, second = (0, 1) if op(node) is aten.t.default else (operand(node, 1), operand(node, 2))
    order[first], order[second] = order[second], order[first]
    return graph.permute(x, order)


@_spells(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
def _split(graph: Graph, node: Node) -> dict[Node, Node] | None:
    x = operand(node)
    axis = arguments(node)["dim"] % rank(x)
    if any(op(reader) is not operator.getitem for reader in node.users):
        return None
    if op(node) is aten.unbind.int:
        return {item: graph.call(aten.select.int, x, axis, operand(item, 1)) for item in node.users}
    lengths = [part.shape[axis] for part in value(node)]
    if not is_static(lengths):
        return None
    spans = [(end - n, end) for n, end in zip(lengths, accumulate(lengths), strict=True)]
    return {item: graph.slice(x, axis, *spans[operand(item, 1)]) for item in node.users}


@_spells(aten.slice.Tensor)
def _slice(graph: Graph, node: Node) -> Node | None:
    given = arguments(node)
    x, bounds = given["self"], (given["start"], given["end"], given["step"])
    axis = given["dim"] % rank(x)
    size = shape(x)[axis]
    if isinstance(size, int) and not any(isinstance(bound, Node) for bound in bounds):
        return graph.slice(x, axis, *slice(*bounds).indices(size))
    whole = bounds[0] in (0, None) and bounds[1] in (2**63 - 1, None) and bounds[2] == 1
    return x if whole else None


@_spells(
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv3d.default,
    aten.conv1d.padding,
    aten.conv2d.padding,
    aten.conv3d.padding,
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
    aten.convolution.default,
)
def _convolution(graph: Graph, node: Node) -> Node | None:
    given = arguments(node)
    x, weight = given["input"], given["weight"]
    kernel = shape(weight)[2:]
    if dtype(x).is_complex or not is_static(kernel):
        return None

    def per_axis(name: str) -> list[int]:
        listed = given.get(name, 0)
        listed = [listed] if isinstance(listed, int) else list(listed)
        if not is_static(listed):
            raise Decline(f"its {name} is dynamic")
        return listed * len(kernel) if len(listed) == 1 else listed

    if unbatched := rank(x) < rank(weight):
        x = graph.reshape(x, [1, *shape(x)])
    if isinstance(given["padding"], str):
        reach = [d * (k - 1) for d, k in zip(per_axis("dilation"), kernel, strict=True)]
        total = reach if given["padding"] == "same" else [0] * len(kernel)
        given["padding"] = [amount // 2 for amount in total]
        if any(amount % 2 for amount in total):
            extra = [side for amount in reversed(total) for side in (0, amount % 2)]
            x = graph.call(aten.constant_pad_nd.default, x, extra, 0)
    result = graph.call(
        aten.convolution.default,
        x,
        weight,
        given["bias"],
        per_axis("stride"),
        per_axis("padding"),
        per_axis("dilation"),
        given.get("transposed", "output_padding" in given),
        per_axis("output_padding"),
        given["groups"],
        val=None if unbatched else value(node),
    )
    return graph.reshape(result, shape(node)) if unbatched else result


@_spells(aten.mm.default, aten.bmm.default)
def _matmul(graph: Graph, node: Node) -> Node:
    return graph.call(aten.matmul.default, *node.args, val=value(node))


@_spells(aten.addmm.default)
def _addmm(graph: Graph, node: Node) -> Node | None:
    given = arguments(node)
    if given["alpha"] != 1 or given["beta"] != 1 or shape(given["self"]) != shape(node)[1:]:
        return None
    weight = graph.permute(given["mat2"], (1, 0))
    return graph.call(aten.linear.default, given["mat1"], weight, given["self"], val=value(node))


@_spells(aten.pad.default)
def _pad(graph: Graph, node: Node) -> Node | None:
    given = arguments(node)
    if given["mode"] != "constant":
        return None
    fill = given["value"] or 0
    return graph.call(aten.constant_pad_nd.default, *node.args[:2], fill, val=value(node))


@_spells(aten._softmax.default, aten._log_softmax.default)
def _softmax(graph: Graph, node: Node) -> Node | None:
    if arguments(node)["half_to_float"]:
        return None
    target = aten.softmax.int if op(node) is aten._softmax.default else aten.log_softmax.int
    return graph.call(target, *node.args[:2], val=value(node))


@_spells(aten.concat.default, aten.concatenate.default)
def _cat(graph: Graph, node: Node) -> Node:
    return graph.call(aten.cat.default, *arguments(node).values(), val=value(node))


@_spells(aten.add.Scalar, aten.sub.Scalar, aten.mul.Scalar, aten.div.Scalar)
def _scalar_arithmetic(graph: Graph, node: Node) -> Node:
    given = arguments(node)
    extra = {"alpha": given["alpha"]} if given.get("alpha", 1) != 1 else {}
    return graph.call(op(node).overloadpacket.Tensor, *node.args[:2], val=value(node), **extra)


@_spells(aten.instance_norm.default)
def _instance_norm(graph: Graph, node: Node) -> Node | None:
    given = arguments(node)
    x, channels = given["input"], shape(node)[1]
    if not given["use_input_stats"] or given["running_mean"] or not is_static([channels]):
        return None
    args = (x, channels, given["weight"], given["bias"], given["eps"])
    return graph.call(aten.group_norm.default, *args, val=value(node))


@_spells(aten.channel_shuffle.default)
def _channel_shuffle(graph: Graph, node: Node) -> Node:
    (batch, channels, *rest), groups = shape(node), operand(node, 1)
    split = graph.reshape(operand(node), [batch, groups, channels // groups, *rest])
    return graph.reshape(graph.move_axis(split, 1, 2), shape(node))


@_spells(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def _steps_first(graph: Graph, node: Node) -> dict[Node, Node] | None:
    """Every runtime transposes around one that takes the batch first."""
    given = arguments(node)
    if not given["batch_first"] or any(op(item) is not operator.getitem for item in node.users):
        return None
    x, (sequence, *states) = graph.permute(given["input"], (1, 0, 2)), value(node)
    with inferring(graph.fake_mode):
        made = (sequence.transpose(0, 1), *states)
    args = [x, *node.args[1:-1], False]
    new = graph.call(node.target, *args, val=made)
    items = {item: graph.call(operator.getitem, new, operand(item, 1)) for item in node.users}
    return {old: x if operand(old, 1) else graph.permute(x, (1, 0, 2)) for old, x in items.items()}


@_spells(aten.relu6.default)
def _relu6(graph: Graph, node: Node) -> Node:
    return graph.call(aten.hardtanh.default, operand(node), 0, 6, val=value(node))


@_spells(
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
)
def _first_result_only(graph: Graph, node: Node) -> dict[Node, Node] | None:
    if any(op(item) is not operator.getitem or operand(item, 1) for item in node.users):
        return None
    target = {
        aten.native_layer_norm.default: aten.layer_norm.default,
        aten.native_group_norm.default: aten.group_norm.default,
        aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
        aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
    }[op(node)]
    args: Any = node.args
    if target is aten.group_norm.default:
        args = (args[0], args[6], args[1], args[2], args[7])
    first: torch.Tensor = value(node)[0]
    return dict.fromkeys(node.users, graph.call(target, *args, val=first, **node.kwargs))
