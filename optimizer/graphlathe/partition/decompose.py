"""Replaces the operators that an accelerator lacks by ones that it has."""

from collections.abc import Callable

from torch.fx import Node

from graphlathe.ir.graph import Decline, Graph, is_erased
from graphlathe.ir.marks import FROZEN
from graphlathe.ir.nodes import arguments, aten, dtype, is_tensor, module_path, operand
from graphlathe.partition.names import name_of
from graphlathe.report import Decomposition
from graphlathe.rewriting.decompositions import DECOMPOSITIONS

Refusal = Callable[[Node], str | None]
_DEEPEST = 3


def decompose(graph: Graph, refusal: Refusal) -> list[Decomposition]:
    """Replace each refused node that has a spelling in accepted ones. Frozen nodes stay."""
    done = []
    for node in graph.nodes:
        graph.created = []
        refused = node.target in DECOMPOSITIONS and node not in FROZEN and refusal(node)
        if refused and _respell(graph, node, refusal, _DEEPEST):
            calls = (new for new in graph.created if new.op == "call_function")
            parts = {name_of(new.target) for new in calls if not is_erased(new)}
            done.append(
                Decomposition(
                    operator=name_of(node.target), module=module_path(node), into=sorted(parts)
                )
            )
    return done


def _respell(graph: Graph, node: Node, refusal: Refusal, depth: int) -> bool:
    if not depth or not is_tensor(node) or not dtype(node).is_floating_point:
        return False
    if any(is_tensor(x) and dtype(x) != dtype(node) for x in node.all_input_nodes):
        return False
    for spelling in DECOMPOSITIONS.get(node.target, ()):
        mark = len(graph.created)
        try:
            with graph.before(node):
                new = spelling(graph, node, *arguments(node).values())
        except Decline:
            new = None
        parts = graph.created[mark:]
        # Steps that a kernel takes in one go would each round, or overflow, in a narrow type.
        if new is not None and (dtype(node).itemsize >= 4 or len(parts) == 1):
            # The holder follows `new` if that is respelled in turn.
            with graph.fx.inserting_before(node):
                holder = graph.fx.call_function(aten.alias.default, (new,))
            if all(
                part.op == "get_attr"
                or not is_tensor(part)
                or not refusal(part)
                or _respell(graph, part, refusal, depth - 1)
                for part in parts
            ):
                node.replace_all_uses_with(operand(holder))
                graph.erase(holder)
                graph.erase(node)
                return True
            graph.erase(holder)
        for part in sorted((n for n in graph.created[mark:] if not is_erased(n)), reverse=True):
            graph.erase(part)
    return False
