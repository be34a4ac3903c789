"""The arithmetic of a graph, in floating-point operations of its matrix products."""

import math

from torch.fx import Node

from graphlathe.ir.families import Family
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import arguments, family, is_tensor, operand, operator_name, shape


def flops(graph: Graph, node: Node) -> int:
    """Two for each multiply-add of a convolution, linear layer, matrix product or attention."""
    name = operator_name(node).rpartition(".")[2]
    if node.op != "call_function" or not is_tensor(node):
        return 0

    def sizes(x: Node) -> list[int]:
        return list(map(graph.tuned, shape(x)))

    if family(node) is Family.CONVOLUTION:
        given = arguments(node)
        x, weight = given.get("X") or operand(node), given.get("W") or given["weight"]
        spread = given.get("transposed") or "transpose" in name
        return 2 * graph.elements(x if spread else node) * math.prod(sizes(weight)[1:])
    if family(node) is Family.PRODUCT:
        return 2 * graph.elements(node) * sizes(operand(node, int("add" in name)))[-1]
    if name == "scaled_dot_product_attention":
        query, key = operand(node), operand(node, 1)
        return 2 * sizes(key)[-2] * (graph.elements(query) + graph.elements(node))
    return 0


def total_flops(graph: Graph) -> int:
    return sum(flops(part, node) for part in graph.with_bodies() for node in part.fx.nodes)
