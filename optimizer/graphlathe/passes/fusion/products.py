"""Reads a tree of multiplications as a number times its other factors."""

import math
from typing import Any

from torch.fx import Node

from graphlathe.ir.nodes import aten, dtype, is_tensor, op, operand, rank, scalar

PRODUCTS = (aten.mul.Tensor, aten.div.Tensor)
_MOST_FACTORS = 6


def product_of(node: Node, stop: Node | None = None) -> tuple[float, list[Node]]:
    """Products that something else reads, and `stop`, stay whole."""
    coefficient, factors, pending = 1.0, [], [node]
    for _ in range(2 * _MOST_FACTORS):
        if not pending:
            break
        x: Any = pending.pop()
        inner = x is node or (isinstance(x, Node) and len(x.users) == 1)
        if (number := number_in(x)) is not None:
            coefficient *= number
        elif x is stop or not inner or not is_tensor(x) or dtype(x) != dtype(node):
            factors.append(x)
        elif op(x) is aten.mul.Tensor:
            pending += x.args[::-1]
        elif op(x) is aten.div.Tensor and (number := number_in(operand(x, 1))):
            coefficient /= number
            pending.append(operand(x))
        else:
            factors.append(x)
    return coefficient, factors + pending


def number_in(given: Any) -> float | None:
    """A number that cannot add axes to the tensor that it meets."""
    return None if is_tensor(given) and rank(given) > 0 else scalar(given)


def plus(node: Any) -> tuple[Node, float] | None:
    """`node` as a tensor plus a number."""
    if op(node) is not aten.add.Tensor or node.kwargs:
        return None
    for x, other in (node.args, node.args[::-1]):
        if (number := number_in(other)) is not None and is_tensor(x):
            return x, number
    return None


def near(found: float, wanted: float) -> bool:
    """As close as float32 can write it."""
    return math.isclose(found, wanted, rel_tol=2e-7)
