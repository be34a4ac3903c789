"""Adds nodes to a graph by running a function that is written in ordinary torch."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import value
from graphlathe.support import torch_private as private


def graph_of(module: GraphModule) -> Graph:
    """A view of the module's own nodes. It can take no new constants."""
    graph = Graph(private.fake_mode_of([value(node) for node in module.graph.nodes]), {})
    graph.fx = module.graph
    return graph


def trace(graph: Graph, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function gets tensors for nodes. Its result comes back with nodes for tensors."""
    recorder = _Recorder(graph)
    with private.inferring(graph.fake_mode):
        args, kwargs = map_arg((args, kwargs), recorder.stand_in)
        with recorder:
            result = function(*args, **kwargs)
    return map_aggregate(result, recorder.node_of)


class _Recorder(private.TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        # Each value is held, so that its id stays its own.
        self._nodes: dict[int, tuple[Node, Any]] = {}
        self._numbers: dict[Any, Node] = {}

    def stand_in(self, node: Node) -> Any:
        held = value(node)
        if isinstance(held, torch.Tensor):
            held = held.detach()  # Nodes may share one value.
            self._nodes[id(held)] = node, held
        else:
            self._numbers[private.expression(held)] = node
        return held

    def node_of(self, given: Any) -> Any:
        if isinstance(given, torch.SymInt | torch.SymFloat):
            size = private.expression(given)
            return self._numbers.get(size) or self._graph.size(size)
        if isinstance(given, torch.Tensor) and id(given) not in self._nodes:
            return given.item()  # Torch has wrapped a Python number.
        return self._nodes[id(given)][0] if isinstance(given, torch.Tensor) else given

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor | tuple | list):
            return result
        nodes, named = map_aggregate((args, kwargs or {}), self.node_of)
        node = self._graph.call(func, *nodes, val=result, **named)
        if isinstance(result, torch.Tensor):
            self._nodes[id(result)] = node, result
        for index, item in enumerate(result) if isinstance(result, tuple | list) else ():
            self._nodes[id(item)] = self._graph.call(operator.getitem, node, index, val=item), item
        return result
