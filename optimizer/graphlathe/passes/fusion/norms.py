"""Turns spelled-out layer norm and RMS norm into the operators."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from graphlathe.catalog.rules import Fusion
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    axes_of,
    dtype,
    is_static,
    is_tensor,
    op,
    operand,
    rank,
    shape,
)
from graphlathe.passes.fusion.products import PRODUCTS, plus
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.support.strides import inverse

RULES = Rules()


@RULES.add(Fusion.LAYER_NORM, *PRODUCTS, regroups=True)
def layer_norm(graph: Graph, node: Node, context: Context) -> Node | None:
    """(x - mean(x)) / sqrt(var(x) + eps), with both moments over the same axes."""
    if (found := _normalized(node)) is None:
        return None
    centred, spread, eps = found
    if op(centred) is not aten.sub.Tensor or centred.kwargs:
        return None
    x, axes = _mean(operand(centred, 1)) or (None, None)
    if x is None or x is not operand(centred) or axes is None:
        return None
    if _variance(spread) != (x, axes) and _mean_square(spread) != (centred, axes):
        return None
    return _over(
        graph,
        x,
        axes,
        lambda y, sizes: graph.call(aten.layer_norm.default, y, sizes, None, None, eps),
    )


@RULES.add(Fusion.RMS_NORM, *PRODUCTS, regroups=True)
def rms_norm(graph: Graph, node: Node, context: Context) -> Node | None:
    """x / sqrt(mean(x * x) + eps)."""
    if (found := _normalized(node)) is None:
        return None
    x, spread, eps = found
    squared, axes = _mean_square(spread) or (None, None)
    if squared is not x or axes is None:
        return None
    return _over(
        graph, x, axes, lambda y, sizes: graph.call(aten.rms_norm.default, y, sizes, None, eps)
    )


def _normalized(node: Node) -> tuple[Node, Node, float] | None:
    """`node` as x / sqrt(spread + eps)."""
    divides = op(node) is aten.div.Tensor
    for x, root in [node.args] if divides else [node.args, node.args[::-1]]:
        power = {aten.sqrt.default: 0.5, aten.rsqrt.default: -0.5}.get(op(root))
        if op(root) is aten.pow.Tensor_Scalar:
            power = operand(root, 1)  # type: ignore[arg-type]
        if power != (0.5 if divides else -0.5) or not is_tensor(x):
            continue
        if (found := plus(operand(root))) and dtype(x) == dtype(node) == dtype(found[0]):  # type: ignore[arg-type]
            return x, *found  # type: ignore[return-value]
    return None


def _reduced(node: Any) -> tuple[Node, list[int]] | None:
    given = arguments(node)
    x = given["self"]
    if not given["keepdim"] or dtype(x) != dtype(node) or not dtype(x).is_floating_point:
        return None
    return x, sorted(axes_of(given["dim"], rank(x)))


def _mean(node: Any) -> tuple[Node, list[int]] | None:
    return _reduced(node) if op(node) is aten.mean.dim else None


def _variance(node: Node) -> tuple[Node, list[int]] | None:
    if op(node) not in (aten.var.dim, aten.var.correction):
        return None
    given = arguments(node)
    return _reduced(node) if given.get("correction", given.get("unbiased")) == 0 else None


def _mean_square(node: Node) -> tuple[Node, list[int]] | None:
    if (found := _mean(node)) is None:
        return None
    square, axes = found
    is_square = (
        op(square) is aten.square.default
        or (op(square) is aten.pow.Tensor_Scalar and operand(square, 1) == 2)
        or (op(square) is aten.mul.Tensor and operand(square) is operand(square, 1))
    )
    return (operand(square), axes) if is_square else None


def _over(graph: Graph, x: Node, axes: list[int], norm: Callable[[Node, list[int]], Node]) -> Node:
    """The operators normalize trailing axes, so move these there and back."""
    sizes = [shape(x)[axis] for axis in axes] if rank(x) else []
    if not sizes or not is_static(sizes):
        raise Decline("the normalized sizes are dynamic")
    if len(axes) > 1 and rank(x) > 3 and 1 not in axes:
        raise Decline("it normalizes over an image's positions, which would force a transpose")
    order = [*(axis for axis in range(rank(x)) if axis not in axes), *axes]
    return graph.permute(norm(graph.permute(x, order), sizes), inverse(order))
