"""Runs an editable graph on real inputs, and shows each value to a watcher."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import BODY, CONSTANT, MODULE

# It gives the value that the graph goes on with.
Watcher = Callable[[Node, Any], Any]


class Runner:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.seconds: Counter[Node] = Counter()
        self._last_readers = {x: node for node in graph.nodes for x in node.all_input_nodes}
        # Dequantized weights are kept from one call to the next.
        self._fixed: dict[Node, Any] = {}
        for node in graph.nodes:
            if node in BODY:
                self._fixed[node] = lambda *given, body=BODY[node]: Runner(body)(given)
            elif node.op == "get_attr":
                self._fixed[node] = CONSTANT[node] if node in CONSTANT else MODULE[node]

    def __call__(self, inputs: Sequence[Any], watch: Watcher = lambda node, x: x) -> list[Any]:
        values = self._fixed | dict(zip(self._graph.inputs, inputs, strict=True))
        for node in self._graph.nodes:
            if node.op == "output":
                break
            if node not in values:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                began = time.perf_counter()
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
                self.seconds[node] += time.perf_counter() - began  # type: ignore[assignment]
                if "dequantize" in str(node.target) and node.args[0] in self._fixed:
                    self._fixed[node] = values[node]
            values[node] = watch(node, values[node])
            for x in node.all_input_nodes:
                if self._last_readers[x] is node:
                    del values[x]
        return list(map_arg(node.args[0], values.__getitem__))  # type: ignore[arg-type]
