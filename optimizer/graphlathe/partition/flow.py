"""Who needs what in a graph, and which nodes can never be parted."""

import heapq
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import sympy
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import SPARSE
from graphlathe.ir.nodes import aten, is_foreign, is_random, is_tensor, operand, tensors_in, value
from graphlathe.partition.stages import Net, assign_stages
from graphlathe.support.torch_private import expression

SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def is_number(node: Node) -> bool:
    return isinstance(value(node), _NUMBERS)


def symbols_in(node: Node) -> set[sympy.Symbol]:
    held = value(node)
    if isinstance(held, torch.Tensor):
        sizes: Iterable[Any] = held.shape
    else:
        sizes = [held] if is_number(node) else (n for x in tensors_in(node) for n in x.shape)
    found = (expression(size) for size in sizes if not isinstance(size, int | float))
    return {name for size in found for name in getattr(size, "free_symbols", ())}


class Flow:
    """A functional graph as the partitioner sees it.

    Arithmetic on sizes belongs to no partition: each one that reads a size computes it again.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sizes: set[Node] = set()
        self.operators: list[Node] = []
        # What an operator or a size reads, apart from constants and by way of any sizes.
        self.reads: dict[Node, list[Node]] = {}
        for node in graph.fx.nodes:
            if node.op != "call_function":
                continue
            sources = [x for x in node.all_input_nodes if x.op != "get_attr"]
            if self._is_size(node, sources):
                self.sizes.add(node)
                sources = [x for x in sources if x.op != "placeholder"]
            else:
                self.operators.append(node)
            self.reads[node] = [*dict.fromkeys(x for s in sources for x in self._behind(s))]
        self.before = {
            node: [x for x in self.reads[node] if x.op != "placeholder"] for node in self.operators
        }
        # Random draws and unknown operators have effects that no edge shows.
        ordered = [node for node in self.operators if is_random(node) or is_foreign(node)]
        for first, second in pairwise(ordered):
            self.before[second].append(first)

    def _behind(self, source: Node) -> list[Node]:
        if source in self.sizes:
            return self.reads[source]
        return [] if source.op == "placeholder" and is_number(source) else [source]

    def _is_size(self, node: Node, sources: list[Node]) -> bool:
        if not is_number(node):
            return False
        if node.target in SIZE_QUERIES:
            return symbols_in(node) <= self.input_symbols
        return len(sources) == len(node.all_input_nodes) and all(
            x in self.sizes or (x.op == "placeholder" and is_number(x)) for x in sources
        )

    @cached_property
    def input_symbols(self) -> set[sympy.Symbol]:
        return set().union(*map(symbols_in, self.graph.inputs))

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """For each tensor, the operators that need it."""
        found = defaultdict(list)
        for node in self.operators:
            for source in filter(is_tensor, self.reads[node]):
                found[source].append(node)
        return dict(found)

    @cached_property
    def bytes(self) -> dict[Node, int]:
        tensors = filter(is_tensor, (*self.graph.inputs, *self.operators))
        return {node: self.graph.bytes(node) for node in tensors}

    @cached_property
    def bound(self) -> list[list[Node]]:
        """Sets of operators that share a value which cannot cross: a tuple, a sparse tensor, or a
        number or size that depends on the data. Nothing outside a set lies on a path through it."""
        members = defaultdict(list)
        for place, node in enumerate(self.operators):
            for key in self._data_dependent(node):
                members[key].append(place)
            for source in self.reads[node]:
                for key in self._data_dependent(source):
                    members[key].append(place)
        spans: list[set[int]] = []
        end = -1
        for places in sorted(members.values(), key=min):
            if min(places) > end:
                spans.append(set())
            spans[-1].update(places)
            end = max(end, *places)
        items = [node for node in self.operators if node.target is operator.getitem]
        return [*map(self._closed, spans), *([operand(item), item] for item in items)]

    def _data_dependent(self, node: Node) -> list[Any]:
        opaque = is_number(node) or node in SPARSE
        return [*(symbols_in(node) - self.input_symbols), *([node] if opaque else [])]

    def _closed(self, places: set[int]) -> list[Node]:
        between = self.operators[min(places) : max(places) + 1]
        below, above = ({self.operators[place] for place in places} for _ in range(2))
        for node in between:
            if not below.isdisjoint(self.before[node]):
                below.add(node)
        for node in reversed(between):
            if node in above:
                above.update(self.before[node])
        return [node for node in between if node in below and node in above]

    def stages(
        self, accelerated: Callable[[Node], bool], together: Iterable[Iterable[Node]] = ()
    ) -> list[list[Node]]:
        """The operators of each stage, in order. Odd stages are accelerated, and any may be empty.

        Nodes that are `bound` or `together` share a stage, and must agree on their side.
        """
        units = self._in_order(components(self.operators, [*self.bound, *together]))
        unit_of = {node: index for index, unit in enumerate(units) for node in unit}
        sides = [accelerated(unit[0]) for unit in units]
        before = [
            sorted({unit_of[x] for node in unit for x in self.before[node]} - {index})
            for index, unit in enumerate(units)
        ]
        nets = []
        for tensor, readers in self.readers.items():
            users = {unit_of[node] for node in (tensor, *readers) if node in unit_of}
            nets.append(Net(self.bytes[tensor], sorted(unit for unit in users if sides[unit])))
        assigned = assign_stages(sides, before, nets)
        stages: list[list[Node]] = [[] for _ in range(max(assigned, default=0) + 1)]
        for node in self.operators:
            stages[assigned[unit_of[node]]].append(node)
        return stages

    def _in_order(self, units: list[list[Node]]) -> list[list[Node]]:
        unit_of = {node: index for index, unit in enumerate(units) for node in unit}
        after: list[list[int]] = [[] for _ in units]
        blockers = [0] * len(units)
        for node, index in unit_of.items():
            for source in self.before[node]:
                if unit_of[source] != index:
                    after[unit_of[source]].append(index)
                    blockers[index] += 1
        ready, ordered = [index for index, count in enumerate(blockers) if not count], []
        while ready:
            ordered.append(units[index := heapq.heappop(ready)])
            for reader in after[index]:
                blockers[reader] -= 1
                if not blockers[reader]:
                    heapq.heappush(ready, reader)
        assert len(ordered) == len(units), "nodes that share a stage form a cycle"
        return ordered

    def links(self, nodes: Iterable[Node]) -> list[tuple[Node, Node]]:
        """The edges among `nodes`."""
        inside = dict.fromkeys(nodes)
        return [(x, node) for node in inside for x in self.before[node] if x in inside]


def components(nodes: list[Node], joined: Iterable[Iterable[Node]]) -> list[list[Node]]:
    """`nodes` in the groups that `joined` connects, in their own order."""
    index = {node: place for place, node in enumerate(nodes)}
    pairs = [(index[a], index[b]) for group in joined for a, b in pairwise(group)]
    ends = np.array(pairs, np.int32).reshape(-1, 2).T
    links = coo_array((np.ones(len(pairs)), (ends[0], ends[1])), shape=(len(nodes), len(nodes)))
    found = defaultdict(list)
    for node, label in zip(
        nodes, connected_components(links, directed=False)[1].tolist(), strict=True
    ):
        found[label].append(node)
    return list(found.values())
