"""Keeps a converter from mistaking what is left of an `nn.Linear` for one."""

from collections import defaultdict

from torch.fx import Node

from graphlathe.catalog.rules import TIDY
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten
from graphlathe.rewriting.context import Context, Pass

_LINEAR, _REWRITTEN = "torch.nn.modules.linear.Linear", "graphlathe.rewritten.Linear"


def _rename_classes(graph: Graph, context: Context) -> None:
    """ExecuTorch turns all the operators of a module of that class into one linear layer."""
    owned: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        stack = node.meta.get("nn_module_stack")
        if stack and (innermost := next(reversed(stack.values())))[1] == _LINEAR:
            owned[innermost[0]].append(node)
    for path, nodes in owned.items():
        layers = [node for node in nodes if node.target is aten.linear.default]
        for node in {*nodes} - ({*layers} if len(layers) == 1 else set()):
            stack = node.meta["nn_module_stack"]
            node.meta["nn_module_stack"] = {**stack, next(reversed(stack)): (path, _REWRITTEN)}


OWNERS = Pass("owners", _rename_classes, after=TIDY)
