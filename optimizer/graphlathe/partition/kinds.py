"""Says how each operator can take part in a generated kernel."""

import operator
from collections.abc import Callable
from enum import StrEnum
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx import Node

from graphlathe.errors import InvalidOptions
from graphlathe.ir.families import NORMS, Family
from graphlathe.ir.nodes import family, is_random, operand, tensors_in
from graphlathe.partition import names
from graphlathe.support.torch_private import OpOverload


class Kind(StrEnum):
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    REDUCTION_TO_SIZE = "reduction-to-size"
    NORMALIZATION = "normalization"
    NOT_FUSIBLE = "not-fusible"


Classifier = Callable[[Node], Kind]

# Beyond these, whatever torch tags as pointwise is elementwise.
_BY_FAMILY: dict[Family | None, Kind] = {
    Family.POINTWISE: Kind.ELEMENTWISE,
    Family.REDUCTION: Kind.REDUCTION,
    **dict.fromkeys(NORMS, Kind.NORMALIZATION),
}
_BY_NAME = {
    **dict.fromkeys(("aten.type_as", "aten.prelu"), Kind.ELEMENTWISE),
    "aten.sum_to_size": Kind.REDUCTION_TO_SIZE,
}


class FusionRules:
    """The built-in classification, with the user's rules and switches on top."""

    def __init__(self) -> None:
        self._rules: dict[str, Classifier] = {}
        self._switches: dict[str, bool] = {}

    def register(self, target: Any, rule: Kind | Classifier) -> None:
        """Give an operator, with all its overloads, a kind or a function from node to kind."""
        self._rules[_name(target)] = rule if callable(rule) else lambda node: Kind(rule)

    def disable(self, what: Any) -> None:
        """Switch off a kind or an operator."""
        self._switches[_switch(what)] = False

    def enable(self, what: Any) -> None:
        """Switch a kind or an operator on again. An operator's switch overrides its kind's."""
        self._switches[_switch(what)] = True

    def reset(self) -> None:
        self._rules.clear()
        self._switches.clear()

    def kind(self, node: Node) -> Kind:
        if node.op != "call_function":
            return Kind.NOT_FUSIBLE
        if node.target is operator.getitem:
            return self.kind(operand(node))
        name = names.name_of(node.target)
        found = Kind(self._rules.get(name, _built_in)(node))
        on = self._switches.get(name, self._switches.get(found, True))
        return found if on else Kind.NOT_FUSIBLE

    def kinds(self, graph: ExportedProgram | fx.GraphModule | fx.Graph) -> dict[Node, Kind]:
        """The kind of each operator."""
        nodes = (graph if isinstance(graph, fx.Graph) else graph.graph).nodes
        return {node: self.kind(node) for node in nodes if node.op == "call_function"}


def _name(target: Any) -> str:
    name = names.name_of(target)
    if not names.packet_of(name):
        kinds = [kind.value for kind in Kind]
        raise InvalidOptions(f"{target!r} is not an operator; {names.unknown(str(target), kinds)}")
    return name


def _switch(what: Any) -> str:
    return str(what) if what in list(Kind) else _name(what)


def _built_in(node: Node) -> Kind:
    target = node.target
    tensors = [tensor for other in (node, *node.all_input_nodes) for tensor in tensors_in(other)]
    if not isinstance(target, OpOverload) or target.namespace != "aten" or is_random(node):
        return Kind.NOT_FUSIBLE
    # Inductor generates no code for complex numbers, and a kernel runs on one device.
    if not tensors_in(node) or any(tensor.is_complex() for tensor in tensors):
        return Kind.NOT_FUSIBLE
    if len({tensor.device for tensor in tensors if tensor.dim()}) > 1:
        return Kind.NOT_FUSIBLE
    if target is torch.ops.aten.where.default:  # this overload is `nonzero`
        return Kind.NOT_FUSIBLE
    pointwise = Kind.ELEMENTWISE if torch.Tag.pointwise in target.tags else Kind.NOT_FUSIBLE
    return _BY_NAME.get(names.name_of(target)) or _BY_FAMILY.get(family(node), pointwise)


# What `optimize` uses in this process.
fusion_rules = FusionRules()
