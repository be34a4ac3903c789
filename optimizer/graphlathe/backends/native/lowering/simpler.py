"""Spells operators that have no lowering in ones that do, by PyTorch's own decompositions."""

import logging
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from graphlathe.backends.native.lowering.codes import simplify_codes
from graphlathe.backends.native.lowering.planes import flatten_volumes
from graphlathe.ir.canonical import canonicalize
from graphlathe.ir.graph import Graph, is_erased
from graphlathe.ir.nodes import aten, is_pure, is_tensor, operand, short_name, tensors_in
from graphlathe.ir.tracing import trace
from graphlathe.support.torch_private import OpOverload, decomposition_of

log = logging.getLogger("graphlathe")
_DEEPEST = 4
# What would take more, such as a recurrence without a kernel, is better left whole.
_MOST_NODES = 2000


def simplify_for(graph: Graph, refusal: Callable[[Node], str | None]) -> None:
    _free_of_strides(graph)
    simplify_codes(graph)
    # A copy that asks for a memory order may be there for an operator that reads strides.
    canonicalize(graph, [node for node in graph.nodes if "memory_format" not in node.kwargs])
    flatten_volumes(graph)
    for node in graph.nodes:
        if not is_erased(node) and node.op == "call_function" and refusal(node):
            graph.created = []
            _decomposed(graph, node, refusal, _DEEPEST)
    _free_of_strides(graph)


def _free_of_strides(graph: Graph) -> None:
    """A view that is left to PyTorch may be handed a tensor in another order."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default


def _decomposed(
    graph: Graph, node: Node, refusal: Callable[[Node], str | None], depth: int
) -> bool:
    """A node's parts are simplified in turn, and it stays unless all of them can be."""
    target = node.target
    function = (
        decomposition_of(target) if isinstance(target, OpOverload) and is_pure(node) else None
    )
    if function is None or not depth or short_name(node).startswith("as_strided"):
        return False
    before, olds = node.prev, [node] if is_tensor(node) else list(node.users)
    if any(old is not node and old.target is not operator.getitem for old in olds):
        return False
    holder = None
    try:
        with graph.before(node):
            made: Any = trace(graph, function, *node.args, **node.kwargs)
            # It follows the results through their own respelling.
            holder = graph.fx.call_function(
                print, tuple(made if old is node else made[operand(old, 1)] for old in olds)
            )
        canonicalize(graph, _between(before, holder))
        parts = _between(before, holder)
        # A kernel for integers rounds otherwise than its spelling in floats.
        detour = not _has_floats([node, *node.all_input_nodes]) and _has_floats(parts)
        simple = (
            not detour
            and len(parts) <= _MOST_NODES
            and all(
                is_erased(part) or not refusal(part) or _decomposed(graph, part, refusal, depth - 1)
                for part in parts
                if part.op == "call_function" and tensors_in(part)
            )
        )
    except Exception:  # Decompositions raise every kind for what they do not handle.
        log.debug("%s cannot be decomposed", target, exc_info=True)
        simple = False
    if simple and holder:
        swaps = dict(zip(olds, holder.args, strict=True))
        for old, new in swaps.items():
            old.replace_all_uses_with(new)  # type: ignore[arg-type]
        graph.erase(holder)
        for old in dict.fromkeys([*olds, node]):
            graph.erase(old)
        return True
    for part in reversed(_between(before, node)):
        graph.erase(part)
    return False


def _has_floats(nodes: list[Node]) -> bool:
    return any(tensor.is_floating_point() for node in nodes for tensor in tensors_in(node))


def _between(first: Node, last: Node) -> list[Node]:
    found = []
    while (first := first.next) is not last:
        found.append(first)
    return found
