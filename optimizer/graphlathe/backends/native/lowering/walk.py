"""Lowers a graph node by node, and decides which tensors are stored, and where."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from graphlathe.backends.native.code.targets import InstructionSet
from graphlathe.backends.native.code.values import F32, Value
from graphlathe.backends.native.kernels.general import is_slow
from graphlathe.backends.native.kernels.step import Sink, Step
from graphlathe.backends.native.kernels.writer import Writer
from graphlathe.backends.native.lowering import (
    convolutions,
    images,
    layers,
    lookups,
    pointwise,
    recurrences,
    reductions,
    sampling,
    views,
)
from graphlathe.backends.native.lowering.codes import rounded_by_rows
from graphlathe.backends.native.lowering.epilogues import can_end, can_follow, epilogues, followed
from graphlathe.backends.native.lowering.gaps import gap_for
from graphlathe.backends.native.lowering.state import LOWERINGS, TYPES, Pending, State
from graphlathe.backends.native.tensors.expressions import Buffer
from graphlathe.backends.native.tensors.indices import Counter, stride_of, tuned
from graphlathe.backends.native.tensors.tensor import Indices, Place, Tensor
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    dtype,
    is_pointwise,
    is_random,
    is_tensor,
    module_path,
    operand,
    operator_name,
    rank,
    short_name,
    tensors_in,
    value,
)
from graphlathe.support.strides import axis_order, is_dense

# They register their lowerings.
__all__ = [
    "convolutions",
    "images",
    "layers",
    "lookups",
    "pointwise",
    "recurrences",
    "reductions",
    "sampling",
]
_DEEPEST = 24
# A concatenation of more parts is always stored.
_MOST_CHOSEN_PARTS = 3


@dataclass
class Routine:
    """A graph as steps. Its inputs and then its outputs are the tensors of a call."""

    steps: list[Step]
    sites: dict[str, list[str]]


def order_of(node: Node) -> Sequence[int]:
    """How an input or an output lies in memory."""
    return axis_order(value(node)) if is_dense(value(node)) else range(rank(node))


def lower(
    graph: Graph,
    isa: InstructionSet,
    symbols: Sequence[sympy.Symbol],
    choices: Mapping[str, int],
    in_place: Mapping[int, int],
) -> Routine:
    walk = _Walk(graph, isa, symbols, choices, in_place=in_place)
    for node in graph.nodes:
        walk.node, walk.site = node, None
        walk.visit(node)
    return Routine(walk.steps, walk.sites)


def refusal(
    graph: Graph, node: Node, isa: InstructionSet, symbols: Sequence[sympy.Symbol]
) -> str | None:
    """Why the node has no kernel, found by lowering it on inputs that stand in for its own."""
    name = operator_name(node)
    if node.target is operator.getitem or name == "aten._assert_async":
        return None
    known = name.startswith(("aten.", "quantized_decomposed.")) or node.target is rounded_by_rows
    if not known or is_random(node) or not tensors_in(node):
        return f"{name} has no kernel"
    for x in (node, *node.all_input_nodes):
        lone = (held := constant(x)) is not None and held.dim() == 0 and held.dtype == torch.float64
        if odd := next((t.dtype for t in tensors_in(x) if t.dtype not in TYPES and not lone), None):
            return f"it has a tensor of {odd}"
    if short_name(node) not in LOWERINGS and node.target is not aten.cat.default:
        return f"{name} has no kernel"
    try:
        walk = _Walk(graph, isa, symbols, {}, plans=False)
        for x in filter(is_tensor, node.all_input_nodes):
            walk.values[x] = (
                walk.known(x)
                or walk.allocate(walk.shape(x), TYPES[dtype(x)], range(rank(x))).tensor
            )
        for tensor in tensors_in(node):
            list(map(walk.size, tensor.shape))
        found = walk.lowered(node)
        assert not isinstance(found, Tensor) or found.sample
    except Decline as reason:
        return f"{name} has no kernel where {reason}"
    return None


class _Walk(State):
    def __init__(
        self, graph: Graph, *settings: Any, plans: bool = True, in_place: Mapping[int, int] = {}
    ) -> None:
        super().__init__(graph, *settings)
        self.values: dict[Node, Any] = {}
        # Where nodes have been stored, and where they had best be.
        self._places: dict[Node, Place] = {}
        self._wanted: dict[Node, Place] = {}
        self._epilogues = epilogues(graph.nodes) if plans else {}
        # By the node that ends its epilogue: a kernel's node, its result, and that epilogue.
        self._waiting: dict[Node, tuple[Node, Pending, list[Node]]] = {}
        self._fused: set[Node] = set()
        self._outputs: list[Place] = []
        given = [node for node in graph.inputs if is_tensor(node)] if plans else []
        inputs: dict[Node, Place] = {}
        for place, node in enumerate([*given, *(operand(graph.output) if plans else ())]):
            sizes, home = self.shape(node), "input" if place < len(given) else "output"
            buffer = Buffer(node.name, TYPES[dtype(node)], math.prod(sizes), home, place)
            dense = Place.dense(buffer, sizes, order_of(node))
            if home == "input":
                self.values[node], inputs[node] = dense.tensor, dense
            elif len(self._outputs) in in_place:
                self.overwrites[node] = inputs[operand(node)]
                self._outputs.append(self.overwrites[node])
            else:
                self._outputs.append(dense)
                self._want_as_output(node, dense, tuple(order_of(node)))

    def _want_as_output(self, node: Node, place: Place, order: Sequence[int]) -> None:
        """Through views, so that the kernel before them writes the output itself."""
        if self._wanted.setdefault(node, place) is not place or node.op != "call_function":
            return
        if node.target is aten.permute.default:
            order = [operand(node, 1)[axis] for axis in order]
        elif node.target is aten.reshape.default and list(order) == sorted(order):
            order = range(rank(operand(node)))
        elif node.target not in (aten.contiguous.default, aten.clone.default):
            return
        self._want_as_output(
            operand(node), Place.dense(place.buffer, self.shape(operand(node)), order), order
        )

    def wanted_fastest(self, node: Node) -> int | None:
        place = self._wanted.get(node)
        return place.tensor.order[-1] if place and place.shape else None

    def visit(self, node: Node) -> None:
        if node.op == "output":
            for result, place in zip(operand(node), self._outputs, strict=True):
                self.node, tensor = result, self._value(result)
                if (
                    tensor[[each.index for each in tensor.counters]]
                    is not place.tensor[[each.index for each in tensor.counters]]
                ):
                    self.compute(tensor, place)
        elif node.op == "call_function" and tensors_in(node):
            found = self.lowered(node)
            if isinstance(found, Tensor) and node not in self._fused and found.sample.reduces:
                found = self._without_repeated_reductions(node, found)
            self.values[node] = self._settled(node, found)

    def _value(self, node: Node) -> Any:
        if node not in self.values:
            number = value(node)
            if isinstance(number, torch.SymFloat | torch.SymBool):
                raise Decline("it reads a fraction of a size")
            self.values[node] = self.known(node) if is_tensor(node) else self.formula(number)
        return self.values[node]

    def lowered(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self.values[operand(node)][operand(node, 1)]
        listed = node.args if node.target is rounded_by_rows else arguments(node).values()
        given: Any = map_arg(list(listed), self._value)
        if node.target is aten.cat.default:
            return self._concatenated(node, given[1] % rank(node))
        return LOWERINGS[short_name(node)](self, node, *given)

    def _without_repeated_reductions(self, node: Node, found: Tensor) -> Tensor:
        """A reduction stays in an expression only while a whole row of the result shares it."""
        reductions = [each for each in found.sample.walk() if each.kind == "reduce"]
        row = found.counters[found.order[-1]] if found.shape else None
        if all(
            row not in each.counters and [c.extent for c in each.parts[2]] == [row and row.extent]
            for each in reductions
        ):
            return found
        if lazy := [
            x
            for x in node.all_input_nodes
            if isinstance(self.values.get(x), Tensor) and self.values[x].sample.reduces
        ]:
            self.values.update({x: self._store(x, self.values[x]) for x in lazy})
            found = self.lowered(node)
        return self._store(node, found) if found.sample.reduces else found

    def _settled(self, node: Node, found: Any) -> Any:
        if isinstance(found, Pending):
            tensor = Place.dense(
                Buffer("pending", F32, 0, "pending"), found.shape, found.order
            ).tensor
            followers = self._usable(found, tensor, self._epilogues.get(node, []))
            self._waiting[followers[-1] if followers else node] = node, found, followers
            self._fused.update([node, *followers])
            found = tensor
        if node in self._waiting:
            return self._finish_kernel(node, found)
        if not isinstance(found, Tensor) or node in self._fused or found.is_stored:
            return found
        if found in self.codes:
            return found
        shared = len(node.users) > 1 and found.sample.loads()
        return self._store(node, found) if shared or found.sample.depth > _DEEPEST else found

    def _usable(self, pending: Pending, tensor: Tensor, followers: list[Node]) -> list[Node]:
        """Those after which the kernel's vectors still lie along one axis."""
        at: Indices = [counter.index for counter in tensor.counters]
        lanes, count = tensor.counters[pending.axis], 0
        for place, node in enumerate(followers):
            if not can_follow(node):
                break
            at = followed(self, [node], at)
            strides = [stride_of(index, lanes) for index in at]
            if (
                None in strides
                or sum(stride != 0 for stride in strides) > 1
                or set(strides) - {0, 1}
            ):
                break
            count = place + 1 if can_end(node) else count
        return followers[:count]

    def _finish_kernel(self, last: Node, result: Tensor) -> Tensor:
        head, pending, followers = self._waiting.pop(last)
        place = self._place_for(last, result)

        def sink(code: Writer, at: Indices, computed: Value) -> None:
            at, code.pending = followed(self, followers, at), computed
            code.write(place.buffer, place.offset(at), code.evaluate(result[at]))

        step = pending.build(Sink(sink, is_slow(result.sample)))
        step.module = module_path(head)
        at = [Counter(size).index if size != 1 else 0 for size in pending.shape]
        own = Place.dense(place.buffer, pending.shape, pending.order)
        in_order = place.offset(followed(self, followers, at)) == own.offset(at)
        if step.pitch and in_order and place.buffer.home == "arena" and result.type == F32:
            row = pending.shape[pending.axis]
            if place.buffer.count * row == result.count * (row + place.buffer.gap):
                step.fills = place.buffer
                step.pitch += step.pitch // tuned(row) * place.buffer.gap
        for buffer, _ in result.sample.loads():
            step.reads.pop(buffer, None)
        self.add(step)
        return place.tensor

    def _store(self, node: Node, tensor: Tensor) -> Tensor:
        return self.compute(tensor, self._place_for(node, tensor))

    def _place_for(self, node: Node, tensor: Tensor, order: Sequence[int] | None = None) -> Place:
        """In an output or a concatenation, if that has the tensor's own fastest axis."""
        order = tensor.order if order is None else order
        wanted = self._wanted.get(node)
        readers = [r for r in node.users if r.target is aten.cat.default and self._is_laid_out(r)]
        if (
            wanted is None
            and readers
            and dtype(whole := max(readers, key=lambda r: tuned(math.prod(self.shape(r)))))
            == dtype(node)
        ):
            if whole not in self._places:
                self._place_for(
                    whole, Tensor(self.shape(whole), tensor.type, tensor.__getitem__), order
                )
            wanted = self._part(whole, self._places[whole], operand(whole).index(node))
        fastest = next((axis for axis in reversed(order) if tensor.shape[axis] != 1), None)
        if wanted is None or (fastest is not None and wanted.strides[fastest] != 1):
            gap = gap_for(node, tensor, order[-1]) if order else 0
            wanted = self.allocate(tensor.shape, tensor.type, order, gap)
        self._places[node] = wanted
        return wanted

    def _is_laid_out(self, cat: Node) -> bool:
        """Whether it gets memory. Elementwise operators can as well choose among a few parts."""
        parts, readers = operand(cat), list(cat.users)
        chosen = len(parts) <= _MOST_CHOSEN_PARTS and len(readers) == 1 and is_pointwise(readers[0])
        return all(rank(part) == rank(cat) for part in parts) and not (
            chosen
            and readers[0] not in self._fused
            and not any(part in self._epilogues or part in self._fused for part in parts)
        )

    def _part(self, cat: Node, whole: Place, number: int) -> Place:
        axis, parts = arguments(cat)["dim"] % rank(cat), operand(cat)
        start = sum(self.shape(part)[axis] for part in parts[:number])
        return whole.part(axis, start, self.shape(parts[number]))

    def _concatenated(self, node: Node, axis: int) -> Tensor:
        kind, shape = TYPES[dtype(node)], self.shape(node)
        parts = [x for x in operand(node) if rank(x) == len(shape)]
        if len(parts) < len(operand(node)):
            raise Decline("an empty part has another rank")
        tensors = [self._value(x).cast(kind) for x in parts]
        if node not in self._places and not self._is_laid_out(node):
            return views.joined(
                [self.stored(x) if x.sample.reduces else x for x in tensors], axis, shape
            )
        # An earlier, shorter concatenation lies at the start of a later one.
        first = self._places.get(parts[0])
        whole = self._places.get(node) or (first and replace(first, shape=tuple(shape)))
        if whole is None or (
            node not in self._places
            and any(self._places.get(x) != self._part(node, whole, n) for n, x in enumerate(parts))
        ):
            largest = max(tensors, key=lambda x: (self.value_of(x) is None, tuned(x.count)))
            whole = self._place_for(node, Tensor(shape, kind, largest.__getitem__), largest.order)
        self._places[node] = whole
        for number, (part, tensor) in enumerate(zip(parts, tensors, strict=True)):
            if self._places.get(part) != (place := self._part(node, whole, number)):
                self.compute(tensor, place)
        return whole.tensor
