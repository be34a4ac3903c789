"""Keeps memory order and aliasing wherever they can be seen, so that passes may ignore both.

A pin promises its readers a tensor whose axes lie in memory in the upload's order. Outputs,
random draws, unknown operators and operators that read strides all get one. Where order alone
says too little (a slice, two outputs that share memory), the upload's own chain of views is
frozen and the tensor at its base is pinned.
"""

from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import FROZEN, KEPT, UNKNOWN, VOUCHED
from graphlathe.ir.nodes import (
    aten,
    is_foreign,
    is_pure,
    is_random,
    is_tensor,
    operand,
    rank,
    value,
    viewed,
)
from graphlathe.support.strides import Order, channels_last, inverse, memory_order
from graphlathe.support.torch_private import OpOverload, inferring

_READ_STORAGE = {
    aten.as_strided,
    aten.as_strided_copy,
    aten.as_strided_scatter,
    aten._reshape_alias,
    aten.resize,
    aten.resize_as,
    aten.set,
    aten.sym_stride,
    aten.sym_storage_offset,
    aten.view_as_complex,
    aten.view_as_complex_copy,
}
NEED_STRIDES = {aten.view.default, aten._unsafe_view.default}
_REINTERPRET = {aten.view.dtype, aten.view_copy.dtype}
WHOLE_VIEWS = {aten.reshape.default, aten.permute.default, aten.contiguous.default}


def pin(x: torch.Tensor, order: Order, owner: bool) -> torch.Tensor:
    """`x`, dense in `order`. An owner shares its memory with no input, weight or other owner."""
    return x.permute(order).contiguous().permute(inverse(order))


def insert_pins(graph: Graph) -> None:
    """Call while the recorded strides are still the upload's."""
    pins: dict[tuple[Node, bool], Node] = {}
    anchored: dict[Node, Node] = {}

    def pinned(x: Node, owner: bool) -> Node:
        if (x, owner) not in pins:
            order = memory_order(value(x)) or tuple(range(rank(x)))
            with graph.before(x.next, origin=x):
                pins[x, owner] = graph.call(pin, x, order, owner, val=value(x))
        return pins[x, owner]

    def anchor(x: Node) -> Node:
        """A frozen twin of the views that lead to `x`, over its pinned base."""
        chain = []
        while x not in anchored and (source := viewed(x)):
            chain.append(x)
            x = source
        if x not in anchored:
            anchored[x] = pinned(x, owner=True) if x.op == "call_function" else x
        for view in reversed(chain):
            with graph.before(view):
                twin = graph.call(
                    view.target, anchored[x], *view.args[1:], val=value(view), **view.kwargs
                )
            FROZEN.add(twin)
            anchored[view], x = twin, view
        return anchored[x]

    for node in graph.nodes:
        reads_storage = _reads_storage(node)
        if reads_storage or is_random(node) or is_foreign(node):
            if is_foreign(node) and node not in FROZEN:
                UNKNOWN.add(node)
            FROZEN.add(node)
            for x in filter(is_tensor, node.all_input_nodes):
                if reads_storage or memory_order(value(x)) is None:
                    node.replace_input_with(x, anchor(x))
                elif x.op == "call_function":
                    node.replace_input_with(x, pinned(x, owner=False))

    results = list(filter(is_tensor, graph.output.all_input_nodes))
    sharers = Counter(map(_base, results))
    for x in results:
        base = _base(x)
        alone = sharers[base] == 1 and base.op == "call_function" and base.target is not pin
        simple = alone and memory_order(value(x)) is not None
        graph.output.replace_input_with(x, pinned(x, owner=True) if simple else anchor(x))


def pin_outputs(region: Graph, order_for_rank: Callable[[int], Iterable[int]]) -> None:
    for x in region.output.all_input_nodes:
        with region.before(region.output):
            pinned = region.call(pin, x, tuple(order_for_rank(rank(x))), False, val=value(x))
        region.output.replace_input_with(x, pinned)


def release(graph: Graph, node: Node) -> None:
    """Let an unknown operator be rewritten after all, now that a user has vouched for it."""
    FROZEN.pop(node)
    UNKNOWN.pop(node)
    VOUCHED.add(node)
    for x in node.all_input_nodes:
        if x.target is pin:
            node.replace_input_with(x, operand(x))
            graph.prune([x])


def lower_pins(graph: Graph) -> None:
    """Turn each pin into ATen, copying only where the tensor would otherwise be shared."""
    owned: set[Node] = set()
    for node in graph.nodes:
        if node.target is not pin:
            continue
        x, order, owner = (operand(node, index) for index in range(3))
        base, whole = x, True
        while source := viewed(base):
            base, whole = source, whole and (base.target in WHOLE_VIEWS or not is_pure(base))
        copy = owner and (not whole or base.op != "call_function" or base in owned)
        with graph.before(node):
            lowered = dense(graph, x, order, copy)
        # Other runtimes take the outputs' strides from here.
        with inferring(graph.fake_mode):
            lowered.meta["val"] = pin(value(node), order, owner)
        if owner:
            owned.add(lowered if copy else base)
            owned.add(_base(lowered))
        graph.replace({node: lowered})


def dense(graph: Graph, x: Node, order: Order, copy: bool = False) -> Node:
    """`x` with its axes in memory in `order`. Without `copy` this is free if they already are."""
    named = {
        tuple(range(len(order))): torch.contiguous_format,
        channels_last(4): torch.channels_last,
        channels_last(5): torch.channels_last_3d,
    }
    if order not in named:
        inner = dense(graph, graph.permute(x, order), tuple(range(len(order))), copy)
        return graph.permute(inner, inverse(order))
    target = aten.clone.default if copy else aten.contiguous.default
    return graph.call(target, x, memory_format=named[order], val=value(x))


def _reads_storage(node: Node) -> bool:
    target = node.target
    if not isinstance(target, OpOverload):
        return False
    kept_view = node in KEPT and target in NEED_STRIDES
    return kept_view or target.overloadpacket in _READ_STORAGE or target in _REINTERPRET


def _base(node: Node) -> Node:
    while source := viewed(node):
        node = source
    return node
