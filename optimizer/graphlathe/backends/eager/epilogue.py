"""What follows a layer and can run inside its kernel."""

from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from graphlathe.catalog.rules import Kernels
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    dtype,
    is_tensor,
    op,
    operand,
    rank,
    shape,
    sole_reader,
)
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.layers import activation_after
from graphlathe.support.strides import Order, inverse

# oneDNN's versions turn NaN into a number, so a broken input would give a plausible answer.
_HIDE_NAN = (aten.relu.default, aten.hardtanh.default, aten.hardsigmoid.default)
# oneDNN's name for each activation.
_NAMES = {aten.silu.default: "swish"}


@dataclass
class Epilogue:
    """activation(residual + permute(layer)), where each step may be missing."""

    nodes: list[Node]
    order: Order
    residual: Node | None = None
    activation: Node | None = None

    @classmethod
    def after(cls, layer: Node, context: Context) -> "Epilogue":
        found = cls([layer], tuple(range(rank(layer))))
        steps = [layer]
        if op(reader := sole_reader(layer)) is aten.permute.default:
            assert reader is not None
            steps.append(reader)
        last, add = steps[-1], sole_reader(steps[-1])
        if add and op(add) is aten.add.Tensor and not add.kwargs:
            other: Any = next((x for x in add.args if x is not last), None)
            if is_tensor(other) and (shape(other), dtype(other)) == (shape(last), dtype(last)):
                found.residual = other
                steps.append(add)
        activation = activation_after(steps[-1])
        if op(activation) not in _HIDE_NAN or context.options.enables(Kernels.FUSED_RELU):
            found.activation = activation
        if found.residual or found.activation:
            found.nodes = [*steps, found.activation] if found.activation else steps
            found.order = tuple(operand(last, 1)) if last is not layer else found.order
        return found

    def addend(self, graph: Graph) -> Node | None:
        """The residual with its axes in the layer's own order."""
        return self.residual and graph.permute(self.residual, inverse(self.order))

    def unary(self) -> tuple[str, list[float], str]:
        """The activation as oneDNN's arguments. Torch cannot save an empty list of scalars."""
        if self.activation is None:
            return "none", [0.0], ""
        _, *settings = arguments(self.activation).values()
        target = op(self.activation)
        name = _NAMES.get(target, target.overloadpacket.__name__)
        if target is aten.gelu.default:
            return name, [0.0], settings[0]
        return name, [float(number) for number in settings] or [0.0], ""

    def activate(self, graph: Graph, x: Node) -> Node:
        if self.activation is None:
            return x
        with graph.owned_by(self.activation):
            return graph.again(self.activation, self=x)
