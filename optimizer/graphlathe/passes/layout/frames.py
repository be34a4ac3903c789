"""Relates the axes of a node's inputs to those of its results.

Every axis gets a label. A node's plan is an order of its labels, and fixes the order in memory of
each tensor that it reads or makes. Axes that share a label stay side by side.
"""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import ORDER
from graphlathe.ir.nodes import (
    arguments,
    aten,
    axes_of,
    is_static,
    is_tensor,
    op,
    operand,
    operator_name,
    rank,
    shape,
    tensors_in,
)
from graphlathe.ir.pins import pin
from graphlathe.ir.shapes import moving, reshape_groups
from graphlathe.passes.layout.handlers import ATTENTION, MATMUL, RESHAPE, Handler, handler_of
from graphlathe.support.strides import Order, channels_last

# PyTorch's attention kernels read any strides that keep the last axis last.
_EAGER_ATTENTION = Handler(inputs=["query", "key", "value"], tail=1, keeps="any")


@dataclass(eq=False)
class Port:
    """A tensor that a node reads or makes."""

    frame: "Frame"
    tensor: Node
    labels: Order
    # The argument's name, for an input that follows the layout.
    argument: str | None = None
    # Set where the plan has no say.
    fixed: Order | None = None

    def order(self, plan: Order) -> Order:
        if self.fixed is not None:
            return self.fixed
        return tuple(sorted(range(len(self.labels)), key=lambda a: plan.index(self.labels[a])))


@dataclass(eq=False)
class Frame:
    node: Node
    handler: Handler | None = None
    plan: Order = ()
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    flexible: bool = False
    must: bool = False
    # Written channels-first whatever the plan, so only those two plans will do.
    either: bool = False
    tail: int = 0

    @property
    def changed(self) -> bool:
        return list(self.plan) != sorted(self.plan)

    def plan_for(self, port: Port, order: Order) -> Order | None:
        """The plan nearest to the present one that puts `port` in `order`, if there is one."""
        if not self.flexible or port.fixed is not None:
            return None
        wanted = iter(dict.fromkeys(port.labels[axis] for axis in order))
        plan = tuple(next(wanted) if label in port.labels else label for label in self.plan)
        sizes, count = shape(port.tensor), len(plan)
        allowed = [tuple(range(count)), channels_last(count)]
        plans = sorted(allowed, key=lambda other: other != plan) if self.either else [plan]
        fitting = (p for p in plans if moving(port.order(p), sizes) == moving(order, sizes))
        if not (plan := next(fitting, ())):
            return None
        return plan if all(plan[at] == at for at in range(count - self.tail, count)) else None


def frame_of(graph: Graph, node: Node, eager: bool) -> Frame:
    handler = handler_of(node)
    items = (item for item in node.users if item.target is operator.getitem)
    results = [node] if is_tensor(node) else list(filter(is_tensor, items))
    if eager and handler is ATTENTION:
        handler = _EAGER_ATTENTION
    frame = Frame(node, handler)
    whole = is_tensor(node) or all(op(item) is operator.getitem for item in node.users)
    if handler and whole and (handler.kind != "cannot" or (eager and handler.either)):
        _label(graph, frame, handler, results, eager)
    if not frame.plan:
        frame.flexible = frame.must = False
        frame.inputs = frame.outputs = []
    own = None
    if eager and op(node) is pin:
        own = operand(node, 1)
    elif eager and node.op == "placeholder":
        own = ORDER.get(node)
    followed = {port.tensor for port in frame.inputs} | {port.tensor for port in frame.outputs}
    frame.outputs = frame.outputs + [_fixed(frame, x, own) for x in results if x not in followed]
    # Eager kernels take other operands (weights, masks, matrices) with the strides they have.
    if not eager or not (frame.plan or handler is MATMUL):
        others = [x for x in node.all_input_nodes if is_tensor(x) and x not in followed]
        if handler is MATMUL:
            frame.inputs = [_fixed(frame, x, _matrix_order(x, node)) for x in others]
        elif handler is ATTENTION and rank(key := arguments(node)["key"]) == 4:
            # Converters write its products out, and so transpose the keys.
            frame.inputs = [_fixed(frame, operand(node, at), None) for at in (0, 2)]
            frame.inputs.append(_fixed(frame, key, (0, 1, 3, 2)))
        elif tensors_in(node) and not frame.must:
            frame.inputs = frame.inputs + [_fixed(frame, x, own) for x in others]
    return frame


def _fixed(frame: Frame, tensor: Node, order: Order | None) -> Port:
    return Port(frame, tensor, (), fixed=order or tuple(range(rank(tensor))))


def _matrix_order(x: Node, product: Node) -> Order | None:
    """Converters' products of rank 2 or 3 read their second operand transposed for free."""
    count = rank(x)
    if (
        count < 4
        and x is product.args[-1]
        and op(x) is aten.permute.default
        and operand(x, 1)[-2] == count - 1
    ):
        return (*range(count - 2), count - 1, count - 2)
    return None


def _label(graph: Graph, frame: Frame, handler: Handler, results: list[Node], eager: bool) -> None:
    """Fill in the ports that follow the layout. The plan stays empty if this call cannot."""
    node, given = frame.node, arguments(frame.node)
    followers = list(_followers(handler, given))
    if not followers or (handler.either and not is_static(shape(followers[0][1])[1:2])):
        return
    if handler is RESHAPE:
        if 0 in shape(node):
            return
        before, after = reshape_groups(shape(operand(node)), shape(node), graph.general)
        frame.inputs = [Port(frame, operand(node), before, "self")]
        frame.outputs = [Port(frame, node, after)]
        frame.plan, frame.flexible = tuple(range(len({*before, *after}))), True
        return
    count = max(rank(x) for x in [*(x for _, x in followers), *results])
    together = handler.together(given) if handler.together else []
    if count < 2 or together is None:
        return
    labels = [min(together) if axis in together else axis for axis in range(count)]
    kept = labels
    if handler.drops and not given.get("keepdim"):
        gone = axes_of(given.get("dim"), count)
        kept = [label for axis, label in enumerate(labels) if axis not in gone]
    frame.either = handler.kind != "may"
    if frame.either and not _is_batched(node, count, eager):
        return
    frame.inputs = [Port(frame, x, tuple(labels[count - rank(x) :]), name) for name, x in followers]
    frame.outputs = [Port(frame, x, tuple(kept)) for x in results if rank(x) == len(kept)]
    frame.must = handler.kind == "must" and not (eager and handler.either)
    frame.flexible = not frame.must
    frame.tail = handler.tail if isinstance(handler.tail, int) else handler.tail(given)
    frame.plan = channels_last(count) if frame.must else tuple(dict.fromkeys(labels))


def _followers(handler: Handler, given: dict[str, Any]) -> Iterator[tuple[str, Node]]:
    for name in given if handler.inputs is None else handler.inputs:
        held: Any = given.get(name)
        for x in held if isinstance(held, Sequence) else [held]:
            if is_tensor(x):
                yield name, x


def _is_batched(node: Node, count: int, eager: bool) -> bool:
    """Whether axis 1 holds the channels. PyTorch has no channels-last kernels below rank 4."""
    spatial = re.search(r"(\d)d", operator_name(node))
    if spatial and count != int(spatial[1]) + 2:
        return False
    return count in (4, 5) or (count == 3 and not eager)
