"""Saves eager PyTorch allocations and copies. The graph writes in place from here on."""

from collections import defaultdict
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Memory
from graphlathe.ir.families import LAYER_FAMILIES, NORMS, SPATIAL
from graphlathe.ir.graph import Graph, is_erased
from graphlathe.ir.marks import CHANNELS_LAST, FROZEN, SITE
from graphlathe.ir.nodes import (
    arguments,
    aten,
    dtype,
    family,
    is_elementwise,
    is_static,
    is_tensor,
    op,
    operand,
    operator_name,
    parameters,
    rank,
    shape,
    value,
    viewed,
)
from graphlathe.ir.pins import WHOLE_VIEWS, pin
from graphlathe.rewriting.context import Context
from graphlathe.support.strides import channels_last, inverse
from graphlathe.support.torch_private import OpOverload

# These always return new memory. Other operators may hand back a view without declaring it.
_ALLOCATE = {*LAYER_FAMILIES, *SPATIAL, *NORMS}
_ALSO_ALLOCATE = ("aten.cat", "aten.mean", "aten.embedding")


def reuse_memory(graph: Graph, context: Context) -> None:
    if context.allows(Memory.DENSE_BLOCKS):
        _grow_in_one_buffer(graph, context)
    if context.allows(Memory.IN_PLACE):
        _write_in_place(graph, context)


def refuse_gradients(graph: Graph, context: Context) -> None:
    """oneDNN's fused operators drop gradients in silence, so make a backward pass raise.

    An operator with no derivative, applied in place to none of an output's elements, does that.
    """
    nodes = (node for part in graph.with_bodies() for node in part.fx.nodes)
    if not any(operator_name(node).startswith("mkldnn.") for node in nodes):
        return
    for node in graph.fx.find_nodes(op="call_function", target=pin):
        if operand(node, 2) and dtype(node).is_floating_point:
            with graph.before(node.next, origin=node):
                nothing = graph.call(aten.as_strided.default, node, [0], [1])
                graph.call(aten.floor_divide_.Scalar, nothing, 1, val=value(nothing))


def _write_in_place(graph: Graph, context: Context) -> None:
    base: dict[Node, Node] = {}
    whole: set[Node] = set()
    last_reader: dict[Node, Node] = {}
    unsafe: set[Node] = set()
    for node in graph.nodes:
        source = viewed(node)
        base[node] = base[source] if source else node
        if _allocates(node) or (source in whole and op(node) in WHOLE_VIEWS):
            whole.add(node)
        for x in node.all_input_nodes:
            last_reader[base[x]] = node
            if not source and not _allocates(node):
                unsafe.add(base[x])
    for node in graph.nodes:
        for target, args in _in_place_forms(node):
            x = args[0]
            if x not in whole or base[x] in unsafe or last_reader[base[x]] is not node:
                continue
            if (shape(x), dtype(x)) != (shape(node), dtype(node)):
                continue
            if sum(isinstance(arg, Node) and base[arg] is base[x] for arg in args) == 1:
                node.target, node.args = target, args
                context.record(Memory.IN_PLACE, node)
                break


def _allocates(node: Node) -> bool:
    if op(node) is None or viewed(node) or not is_tensor(node):
        return False
    return (
        is_elementwise(node) or family(node) in _ALLOCATE or operator_name(node) in _ALSO_ALLOCATE
    )


def _in_place_forms(node: Node) -> list[tuple[Any, tuple[Any, ...]]]:
    """The operator's in-place twin, with each order of arguments that it could take."""
    target, args = op(node), node.args
    if operator_name(node) == "mkldnn._convolution_pointwise" and target.__name__.endswith(
        "binary"
    ):
        return [(torch.ops.mkldnn._convolution_pointwise_.binary, (args[1], args[0], *args[2:]))]
    if not is_elementwise(node) or node in SITE or (twin := _twin(target)) is None:
        return []
    commutes = target in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs
    return [(twin, args), (twin, args[::-1])] if commutes else [(twin, args)]


@cache
def _twin(target: OpOverload) -> Any:
    name, _, overload = target.__name__.partition(".")
    twin = getattr(getattr(aten, name + "_", None), overload, None)
    return twin if twin and parameters(twin) == parameters(target) else None


def _grow_in_one_buffer(graph: Graph, context: Context) -> None:
    """cat(a, b), cat(a, b, c), ...: copy each part once, and read ever longer slices."""
    families: dict[tuple[Node, int], list[Node]] = defaultdict(list)
    flat: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if op(node) is not aten.cat.default:
            continue
        axis, (first, *rest) = _axis(node), operand(node)
        parts = [*(flat[first] if first in flat and _axis(first) == axis else [first]), *rest]
        if any((rank(x), dtype(x)) != (rank(node), dtype(node)) for x in parts):
            continue
        family = families[parts[0], axis]
        grows = not family or parts[: len(flat[family[-1]])] == flat[family[-1]]
        if grows and is_static([shape(x)[axis] for x in parts]):
            flat[node] = parts
            family.append(node)
    swaps: dict[Node, Node] = {}
    for (_, axis), cats in families.items():
        # Any other reader would first make a dense copy of its slice.
        readers = [r for cat in cats[:-1] for r in cat.users if r not in flat]
        if len(cats) > 2 and all(map(is_elementwise, readers)) and _can_size(graph, cats[-1]):
            swaps |= _fill(graph, axis, cats, flat)
            context.record(Memory.DENSE_BLOCKS, cats[-1], f"{len(cats)} concatenations")
    graph.replace(swaps)


def _axis(cat: Node) -> int:
    return int(arguments(cat)["dim"] % rank(cat))


def _can_size(graph: Graph, node: Node) -> bool:
    return not is_erased(node) and not any(reader in FROZEN for reader in node.users)


def _fill(
    graph: Graph, axis: int, cats: list[Node], flat: dict[Node, list[Node]]
) -> dict[Node, Node]:
    final, parts = cats[-1], flat[cats[-1]]
    ends = [0, *accumulate(shape(part)[axis] for part in parts)]
    order = channels_last(rank(final)) if CHANNELS_LAST.get(final) else tuple(range(rank(final)))
    with graph.before(cats[0]):
        sizes = [
            size
            if isinstance(size := shape(final)[at], int)
            else graph.call(aten.sym_size.int, parts[0], at)
            for at in order
        ]
        buffer = graph.permute(graph.call(aten.new_empty.default, parts[0], sizes), inverse(order))
    swaps, filled = {}, 0
    for cat in cats:
        with graph.before(cat):
            for index in range(filled, filled := len(flat[cat])):
                place = graph.slice(buffer, axis, ends[index], ends[index + 1])
                graph.call(aten.copy_.default, place, parts[index], val=value(place))
            swaps[cat] = graph.slice(buffer, axis, 0, ends[filled])
    return swaps
