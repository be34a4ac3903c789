"""An editable graph with its constants.

Tensors in it have values but no promised strides: `graphlathe.pins` marks the few places where
memory order can be seen. A constant is a `get_attr` node that holds its tensor, and the body of
a `cond` is one that holds a graph.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from graphlathe.ir.marks import BODY, CONSTANT, ERASED, ORDER, OUTPUT_SPECS, OUTSIDE, SPEC
from graphlathe.ir.nodes import (
    Size,
    aten,
    constant,
    dtype,
    is_pure,
    is_static,
    is_tensor,
    known,
    op,
    operand,
    parameters,
    rank,
    shape,
    stored_bytes,
    value,
    viewed,
)
from graphlathe.support import torch_private as private

# Torch saves these with a node; converters and viewers show them.
DEBUG_KEYS = ("nn_module_stack", "stack_trace", "custom")
# Stands in for a size that depends on the data, in costs only.
UNKNOWN_SIZE = 16
# How much larger than its inputs one folded constant may be.
MOST_GROWTH = 4 * 2**20
_LARGE = 2**16

_SIZE_OPERATORS: dict[Any, Any] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: operator.pow,
    private.FloorDiv: operator.floordiv,
    private.Mod: operator.mod,
    private.PythonMod: operator.mod,
    private.Max: torch.sym_max,
    private.Min: torch.sym_min,
}


class Decline(Exception):
    """A rule matched but must not apply. The message is the reason that users read."""


class Graph:
    def __init__(self, fake_mode: private.FakeTensorMode, sizes: Mapping[sympy.Symbol, int]):
        self.fx = fx.Graph()
        self.fake_mode = fake_mode
        self.sizes = sizes
        self.created: list[Node] = []
        # By how much its constants' memory has changed, and how many hold each storage.
        self.weight_bytes = 0
        self._holders: Counter[int] = Counter()
        self._origin: dict[str, Any] = {}
        self._inferred: dict[Any, Any] = {}

    @property
    def nodes(self) -> list[Node]:
        return list(self.fx.nodes)

    @property
    def inputs(self) -> list[Node]:
        return list(self.fx.find_nodes(op="placeholder"))

    @property
    def user_inputs(self) -> list[Node]:
        return [node for node in self.inputs if node in SPEC and not SPEC[node].target]

    @property
    def output(self) -> Node:
        return self.fx.output_node()

    def is_exposed(self, given: Node) -> bool:
        """Whether the caller could see more of an input than its values being read."""
        written = {spec.target for spec in OUTPUT_SPECS[self.output]}
        return given.name in written or any(op(reader) is None for reader in given.users)

    def value_readers(self, given: Node) -> list[Node]:
        checks = aten._assert_tensor_metadata.default
        return [reader for reader in given.users if reader.target is not checks]

    def reshape_input(self, given: Node, sizes: Sequence[Any]) -> None:
        """From now on the caller passes a contiguous tensor of `sizes`."""
        with private.inferring(self.fake_mode):
            given.meta["val"], ORDER[given] = value(given).new_empty(sizes), None

    def with_bodies(self) -> Iterator["Graph"]:
        yield self
        for node in self.fx.find_nodes(op="get_attr"):
            if node in BODY:
                yield from BODY[node].with_bodies()

    def operator_count(self) -> int:
        graphs = self.with_bodies()
        return sum(node.op == "call_function" for graph in graphs for node in graph.fx.nodes)

    def tuned(self, size: Any, least: int = 0) -> int:
        """A size at the workload that is tuned for, with no symbol below `least`."""
        size = private.expression(size)
        if isinstance(size, int):
            return size
        numbers = {
            name: max(self.sizes.get(name, UNKNOWN_SIZE), least) for name in size.free_symbols
        }
        return int(size.xreplace({name: sympy.Integer(n) for name, n in numbers.items()}))

    def general(self, size: Any) -> int:
        """A size near the tuned one, at which no dynamic axis looks absent or empty."""
        return self.tuned(size, least=2)

    def elements(self, node: Node) -> int:
        return math.prod(map(self.tuned, value(node).shape))

    def bytes(self, node: Node) -> int:
        return self.elements(node) * dtype(node).itemsize

    @contextmanager
    def before(self, node: Node, origin: Node | None = None) -> Iterator[None]:
        """New nodes go just before `node`, and belong to the module of `origin` (or `node`)."""
        with self.fx.inserting_before(node), self.owned_by(origin or node):
            yield

    @contextmanager
    def owned_by(self, origin: Node) -> Iterator[None]:
        previous = self._origin
        self._origin = {key: origin.meta[key] for key in DEBUG_KEYS if key in origin.meta}
        try:
            yield
        finally:
            self._origin = previous

    def call(self, target: Any, *args: Any, val: Any = None, **kwargs: Any) -> Node:
        """Add an operator. Its shape is inferred unless `val` gives it."""
        if val is None:
            val = self._infer(target, args, kwargs)
        node = self.fx.call_function(target, args, kwargs)
        node.meta.update(self._origin, val=val)
        self.created.append(node)
        return node

    def fold(self, target: Any, *args: Any) -> Node:
        """Like `call`, but computed now if its operands are known and the result is not large."""
        node = self.call(target, *args)
        if any(known(x) is None for x in node.all_input_nodes) or not is_static(shape(node)):
            return node
        if self.bytes(node) > MOST_GROWTH + stored_bytes(node.all_input_nodes):
            return node
        return self.constant(compact(target(*map_arg(args, known)), node))

    def again(self, node: Node, /, **changes: Any) -> Node:
        """Add the operator of `node` once more, with some arguments changed by name."""
        names = list(parameters(node.target))
        args = [changes.pop(name, old) for name, old in zip(names, node.args, strict=False)]
        return self.call(node.target, *args, **{**node.kwargs, **changes})

    def constant(self, tensor: torch.Tensor, name: str = "folded") -> Node:
        node = self.fx.create_node("get_attr", name)
        CONSTANT[node], node.meta["val"] = tensor, self.fake_like(tensor)
        self.created.append(node)
        self._count(tensor, 1)
        return node

    def _count(self, tensor: torch.Tensor, change: int) -> None:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            before = self._holders[storage.data_ptr()]
            self._holders[storage.data_ptr()] += change
            self.weight_bytes += storage.nbytes() * (bool(before + change) - bool(before))

    def fake_like(self, tensor: torch.Tensor) -> torch.Tensor:
        with private.inferring(self.fake_mode):
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

    def size(self, size: Size) -> int | Node:
        """A size as an argument. It is computed from the inputs, so no tensor gains a reader."""
        if isinstance(size, int | sympy.Integer):
            return int(size)
        for given in self.inputs:
            if is_tensor(given) and size in (sizes := shape(given)):
                return self.call(aten.sym_size.int, given, sizes.index(size))
            if isinstance(value(given), torch.SymInt) and private.expression(value(given)) == size:
                return given
        combine = next((f for kind, f in _SIZE_OPERATORS.items() if isinstance(size, kind)), None)
        if combine is None:
            raise Decline(f"the dynamic size {size} cannot be computed from the inputs")
        parts: list[Any] = [self.size(part) for part in size.args]
        return reduce(lambda left, right: self.call(combine, left, right), parts)

    def reshape(self, x: Node, sizes: Sequence[Size]) -> Node:
        while op(x) is aten.reshape.default and shape(x) != list(sizes):
            x = operand(x)
        if shape(x) == list(sizes):
            return x
        dynamic = [size for size in sizes if not isinstance(size, int | sympy.Integer)]
        infer = len(dynamic) == 1 and 0 not in sizes
        given = [-1 if infer and size in dynamic else self.size(size) for size in sizes]
        return self.fold(aten.reshape.default, x, given)

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        while op(x) is aten.permute.default:
            x, order = operand(x), [operand(x, 1)[axis] for axis in order]
        if list(order) == list(range(len(order))):
            return x
        return self.fold(aten.permute.default, x, list(order))

    def move_axis(self, x: Node, source: int, destination: int) -> Node:
        order = list(range(rank(x)))
        order.insert(destination % len(order), order.pop(source))
        return self.permute(x, order)

    def slice(self, x: Node, axis: int, start: int, end: int, step: int = 1) -> Node:
        if start == 0 and step == 1 and end == shape(x)[axis]:
            return x
        return self.call(aten.slice.Tensor, x, axis, start, end, step)

    def replace(self, replacements: Mapping[Node, Node]) -> None:
        """Give each node's readers its replacement, and drop what that leaves unread."""
        for old, new in replacements.items():
            if is_tensor(old) and not self._same_type(old, new):
                raise AssertionError(f"{old.name}: {value(old)} would become {value(new)}")
            old.replace_all_uses_with(new)
        self.prune(replacements)

    def prune(self, candidates: Iterable[Node]) -> bool:
        """Erase those of `candidates` that nothing reads, and so on upstream. Were there any?"""
        pending, erased = list(candidates), False
        while pending:
            node = pending.pop()
            if not node.users and not is_erased(node) and is_pure(node):
                pending += node.all_input_nodes
                erased = True
                self.erase(node)
        return erased

    def erase(self, node: Node) -> None:
        self.fx.erase_node(node)
        if (held := CONSTANT.pop(node)) is not None:
            self._count(held, -1)
        ERASED.add(node)

    def forget_weights(self) -> None:
        """Free the constants' memory. The graph can then still be described, but not run."""
        self.created = []
        for node in self.fx.find_nodes(op="get_attr"):
            if node in CONSTANT:
                CONSTANT[node] = value(node)

    def copy(self) -> "Graph":
        twin = Graph(self.fake_mode, self.sizes)
        copies: dict[Node, Node] = {}
        for node in self.fx.nodes:
            copies[node] = copy_node(twin.fx, node, copies)
            if node in BODY:
                BODY[copies[node]] = BODY[node].copy()
        return twin

    def extract(self, nodes: Iterable[Node], results: Iterable[Node]) -> "Graph":
        """A graph of `nodes` alone. What they read from elsewhere becomes its inputs."""
        part = Graph(self.fake_mode, self.sizes)
        copies: dict[Node, Node] = {}

        def inside(node: Node) -> Node:
            if node not in copies and node.op == "get_attr":
                copies[node] = part.fx.node_copy(node)
            elif node not in copies:
                with part.fx.inserting_before(None):
                    copies[node] = part.fx.placeholder(node.name)
                copies[node].meta["val"], OUTSIDE[copies[node]] = value(node), node
            return copies[node]

        for node in sorted(nodes):
            copies[node] = part.fx.node_copy(node, inside)
        part.fx.output([inside(node) for node in results])
        return part

    def _same_type(self, old: Node, new: Node) -> bool:
        # Two spellings of one dynamic size differ as expressions, so compare their values.
        sizes = [list(map(self.tuned, shape(node))) for node in (old, new)]
        return dtype(old) == dtype(new) and sizes[0] == sizes[1]

    def _infer(self, target: Any, args: Any, kwargs: Any) -> Any:
        key = (target, repr(map_aggregate((args, kwargs), _type_of)))
        if key not in self._inferred:
            args, kwargs = map_arg((args, kwargs), value)
            with private.inferring(self.fake_mode):
                self._inferred[key] = target(*args, **kwargs)
        return self._inferred[key]


def is_tied(weight: Node) -> bool:
    """Whether a large constant is also a lookup table, so that any other form is a second copy."""
    held = constant(weight)
    if held is None or held.nbytes < _LARGE:
        return False
    tables = weight.graph.find_nodes(op="call_function", target=aten.embedding.default)
    stored = (constant(operand(lookup)) for lookup in tables)
    return any(table is not None and table.data_ptr() == held.data_ptr() for table in stored)


def compact(folded: torch.Tensor, node: Node) -> torch.Tensor:
    """What `node` gave, with its elements in order, unless that is a view of a tied weight."""
    return folded if viewed(node) and is_tied(operand(node)) else folded.contiguous()


def named_input(graph: fx.Graph, name: str) -> Node:
    """fx would rename `input` and its like, but guards and users know an input by its name."""
    node = graph.placeholder(name)
    node.name = name
    return node


def copy_node(graph: fx.Graph, node: Node, copies: Mapping[Node, Node]) -> Node:
    if node.op != "placeholder":
        return graph.node_copy(node, copies.__getitem__)
    new = named_input(graph, node.name)
    new.meta = dict(node.meta)
    return new


def editable(source: fx.GraphModule) -> fx.GraphModule:
    """A copy whose inputs keep their names."""
    module = fx.GraphModule(source, deepcopy(source.graph))
    for old, new in zip(source.graph.nodes, module.graph.nodes, strict=True):
        if old.op == "placeholder":
            new.name = old.name
    return module


def is_erased(node: Node) -> bool:
    return node in ERASED


def _type_of(given: Any) -> Any:
    if not isinstance(given, Node):
        return given
    if is_tensor(given):
        return f"{shape(given)} {dtype(given)} {value(given).device}"
    return f"<{value(given)}>"
