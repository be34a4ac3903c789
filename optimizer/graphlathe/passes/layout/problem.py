"""A graph as a layout problem: who makes each tensor, who reads it, and in which order.

The program's own permutes are no nodes here. They only change which order a reader asks for, so
they compose, cancel and move as the plans change.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import (
    Size,
    aten,
    constant,
    is_tensor,
    op,
    operand,
    operator_name,
    rank,
    shape,
)
from graphlathe.ir.shapes import moving
from graphlathe.passes.layout.frames import Frame, Port, frame_of
from graphlathe.support.strides import Order, inverse

# Prices are bytes, scaled up to leave room for breaking ties.
_PER_BYTE, _PER_TRANSPOSE, _BEFORE_REDUCTION, RESHAPE_PRICE = 16, 64, 4, 1
_QUANTIZED_PAIR = 256
_SAME_TENSOR = (aten.contiguous.default, aten.clone.default)


@dataclass(eq=False)
class Use:
    """One end of a value: `port` sees the value's axes in the order `view`."""

    port: Port
    view: Order
    value: "Value"

    def order(self, plan: Order | None = None) -> Order:
        """The order of the value's axes in memory that this end has, or needs."""
        return tuple(self.view[axis] for axis in self.port.order(plan or self.port.frame.plan))

    def plan_for(self, order: Order) -> Order | None:
        undo = inverse(self.view)
        return self.port.frame.plan_for(self.port, tuple(undo[axis] for axis in order))


@dataclass(eq=False)
class Value:
    node: Node
    sizes: list[Size]
    price: int
    maker: Use = field(init=False)
    readers: list[Use] = field(default_factory=list)

    def conversions(self) -> dict[Order, list[Use]]:
        """The other orders that it is needed in, each with the readers that share it."""
        stored, needed = moving(self.maker.order(), self.sizes), dict[Order, list[Use]]()
        for reader in self.readers:
            if (order := moving(reader.order(), self.sizes)) != stored:
                needed.setdefault(order, []).append(reader)
        return needed


class Problem:
    def __init__(self, graph: Graph, eager: bool, counting: bool = False):
        """For `counting`, permutes that no rule may touch are seen too, and reshapes cancel."""
        self.eager = eager
        self.frames: list[Frame] = []
        self.values: dict[Node, Value] = {}
        self.uses: dict[Frame, list[Use]] = {}
        self.views: dict[Node, tuple[Node, Order]] = {}
        undone = _undone_reshapes(graph) if counting else {}
        for node in graph.fx.nodes:
            if node in undone:
                if same := undone[node]:
                    self.views[node] = self.source(same)
            elif (node.target if counting else op(node)) in (aten.permute.default, *_SAME_TENSOR):
                self._note_view(node)
            elif node.op in ("placeholder", "call_function") and not _is_item(node):
                self._add(graph, frame_of(graph, node, eager))

    def source(self, tensor: Node) -> tuple[Node, Order]:
        """The value that `tensor` is a permutation of."""
        return self.views.get(tensor) or (tensor, tuple(range(rank(tensor))))

    def read_outputs(self, graph: Graph) -> None:
        """Ask for the outputs as they are written."""
        frame = Frame(graph.output)
        tensors = filter(is_tensor, graph.output.all_input_nodes)
        frame.inputs = [Port(frame, x, (), fixed=tuple(range(rank(x)))) for x in tensors]
        self._add(graph, frame)

    def ends(self, value: Value) -> Iterator[Use]:
        yield value.maker
        yield from value.readers

    def _note_view(self, node: Node) -> None:
        root, view = self.source(operand(node))
        if node.target is aten.permute.default:
            view = tuple(view[axis] for axis in operand(node, 1))
        self.views[node] = root, view

    def _add(self, graph: Graph, frame: Frame) -> None:
        self.frames.append(frame)
        uses = self.uses[frame] = []
        for port in frame.inputs:
            root, view = self.source(port.tensor)
            # Constants are converted ahead of time, for free.
            if constant(root) is None and (value := self.values.get(root)):
                uses.append(Use(port, view, value))
                value.readers.append(uses[-1])
                if frame.handler and frame.handler.drops:
                    value.price += _BEFORE_REDUCTION
        for port in frame.outputs:
            if rank(port.tensor) < 2:
                continue
            price = _PER_BYTE * graph.bytes(port.tensor) + _PER_TRANSPOSE
            if ".quantize_per" in operator_name(frame.node):
                price *= _QUANTIZED_PAIR
            value = self.values[port.tensor] = Value(port.tensor, shape(port.tensor), price)
            value.maker = Use(port, tuple(range(rank(port.tensor))), value)
            uses.append(value.maker)


def _undone_reshapes(graph: Graph) -> dict[Node, Node | None]:
    """Those that give an earlier tensor back, each with that, and those that only lead to them."""
    found: dict[Node, Node | None] = {}
    for node in reversed(graph.fx.find_nodes(op="call_function", target=aten.reshape.default)):
        source = operand(node)
        while source.target is aten.reshape.default and shape(source) != shape(node):
            source = operand(source)
        if shape(source) == shape(node):
            found[node] = source
        elif all(x in found and found[x] is not node for x in node.users):
            found[node] = None
    return found


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem
