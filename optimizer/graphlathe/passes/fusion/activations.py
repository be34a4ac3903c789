"""Turns spelled-out activations into the operators."""

import math
from collections.abc import Callable
from itertools import permutations
from typing import Any

from torch.fx import Node

from graphlathe.catalog.rules import Fusion
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import arguments, aten, dtype, is_tensor, op, operand, shape
from graphlathe.passes.fusion.products import PRODUCTS, near, plus, product_of
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules

RULES = Rules()


@RULES.add(Fusion.ACTIVATIONS, *PRODUCTS, regroups=True)
def gated(graph: Graph, node: Node, context: Context) -> Node | None:
    """c * x * gate(x), for each gate that an operator has."""
    if not dtype(node).is_floating_point:
        return None
    if op(node) is aten.div.Tensor and _is_one_plus_exp_of_minus(*node.args[::-1]):
        return graph.call(aten.silu.default, operand(node))
    coefficient, factors = product_of(node)
    if len(factors) != 2 or not all(map(is_tensor, factors)):
        return None
    for x, gate in permutations(factors):
        if (shape(x), dtype(x)) != (shape(node), dtype(node)):
            continue
        for matches, height, target, settings in _GATES:
            if matches(gate, x):
                whole, rest = graph.call(target, x, **settings), coefficient * height
                return whole if near(rest, 1) else graph.call(aten.mul.Tensor, whole, rest)
    return None


def _one_plus(gate: Any, function: Any) -> Node | None:
    inner, number = plus(gate) or (None, None)
    return operand(inner) if inner and number == 1 and op(inner) is function else None


def _is_one_plus_exp_of_minus(denominator: Any, x: Any) -> bool:
    power = _one_plus(denominator, aten.exp.default)
    same_type = power is not None and is_tensor(x) and dtype(x) == dtype(denominator)
    return same_type and op(power) is aten.neg.default and operand(power) is x  # type: ignore[arg-type]


def _is_erf_gate(gate: Node, x: Node) -> bool:
    if (inner := _one_plus(gate, aten.erf.default)) is None:
        return False
    coefficient, factors = product_of(inner, stop=x)
    return factors == [x] and near(coefficient, math.sqrt(0.5))


def _is_tanh_gate(gate: Node, x: Node) -> bool:
    inner = _one_plus(gate, aten.tanh.default)
    found = (_polynomial(inner, x) if inner else None) or {}
    slope = math.sqrt(2 / math.pi)
    return set(found) == {1, 3} and near(found[1], slope) and near(found[3], 0.044715 * slope)


def _polynomial(node: Any, x: Node, depth: int = 8) -> dict[int, float] | None:
    """`node` as coefficients by power of `x`."""
    if node is x:
        return {1: 1}
    if isinstance(node, int | float):
        return {0: node}
    if op(node) is aten.pow.Tensor_Scalar and operand(node) is x and operand(node, 1) in (2, 3):
        return {int(operand(node, 1)): 1}
    if op(node) not in (aten.add.Tensor, aten.mul.Tensor) or node.kwargs or not depth:
        return None
    left, right = (_polynomial(side, x, depth - 1) for side in node.args)
    if left is None or right is None:
        return None
    terms = [*left.items(), *right.items()]
    if op(node) is aten.mul.Tensor:
        terms = [(p + q, a * b) for p, a in left.items() for q, b in right.items()]
    return {power: sum(c for p, c in terms if p == power) for power, _ in terms}


def _is_hard_gate(gate: Node, x: Node) -> bool:
    if op(gate) not in (aten.hardtanh.default, aten.clamp.default):
        return False
    shifted, *limits = arguments(gate).values()
    return limits == [0, 6] and plus(shifted) == (x, 3)


def _is(target: Any) -> Callable[[Node, Node], bool]:
    return lambda gate, x: op(gate) is target and operand(gate) is x


# The gate's test, the gate's largest value, and the operator for x * gate(x) / that value.
_GATES: list[tuple[Callable[[Node, Node], bool], int, Any, dict[str, str]]] = [
    (_is(aten.sigmoid.default), 1, aten.silu.default, {}),
    (_is(aten.hardsigmoid.default), 1, aten.hardswish.default, {}),
    (_is_hard_gate, 6, aten.hardswish.default, {}),
    (_is_erf_gate, 2, aten.gelu.default, {}),
    (_is_tanh_gate, 2, aten.gelu.default, {"approximate": "tanh"}),
]
