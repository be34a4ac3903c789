"""Moves an activation ahead of a concatenation, where the layers can apply it as they write."""

from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import aten, op, operand, sole_reader
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import joined_layers

RULES = Rules()
_ACTIVATIONS = (aten.relu, aten.leaky_relu, aten.hardtanh, aten.hardswish, aten.silu, aten.gelu)


@RULES.add(Algebra.EARLY_ACTIVATIONS, *(each.default for each in _ACTIVATIONS))
def before_parts(graph: Graph, node: Node, context: Context) -> Node | None:
    cat = operand(node)
    wanted = context.traits.own_kernels or context.forces(Algebra.EARLY_ACTIVATIONS)
    if not wanted or op(cat) is not aten.cat.default or not joined_layers(cat):
        return None
    if not sole_reader(cat):
        raise Decline("the concatenation has another reader")
    return graph.again(cat, tensors=[graph.again(node, self=part) for part in operand(cat)])
