"""Exact spellings of an operator in simpler ones, for runtimes and devices that lack it."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import CONSTANT
from graphlathe.ir.nodes import aten, is_static, is_tensor, rank, shape, value

# Takes the graph and the node, then the operator's arguments in order.
Decomposer = Callable[..., Node | None]
DECOMPOSITIONS: dict[Any, list[Decomposer]] = defaultdict(list)


def _spells(*targets: Any) -> Callable[[Decomposer], Decomposer]:
    def register(spelling: Decomposer) -> Decomposer:
        for target in targets:
            DECOMPOSITIONS[target].append(spelling)
        return spelling

    return register


def _times(graph: Graph, first: Node, *factors: Any) -> Node:
    for factor in factors:
        first = first if factor is None else graph.call(aten.mul.Tensor, first, factor)
    return first


def _plus(graph: Graph, x: Node, other: Any) -> Node:
    return x if other is None else graph.call(aten.add.Tensor, x, other)


@_spells(aten.convolution.default)
def _convolution_by_rank(graph: Graph, node: Node, *given: Any) -> Node:
    *common, dilation, transposed, output_padding, groups = given
    rest = (output_padding, groups, dilation) if transposed else (dilation, groups)
    packet = getattr(aten, f"conv{'_transpose' * transposed}{rank(node) - 2}d")
    target = packet.input if "input" in packet.overloads() else packet.default
    return graph.call(target, *common, *rest, val=value(node))


@_spells(aten.matmul.default)
def _product_by_rank(graph: Graph, node: Node, left: Node, right: Node) -> Node | None:
    if rank(left) >= 2 and rank(right) == 2:
        rows = graph.reshape(left, [math.prod(shape(left)[:-1]), shape(left)[-1]])
        return graph.reshape(graph.call(aten.mm.default, rows, right), shape(node))
    if rank(left) < 3 or shape(left)[:-2] != shape(right)[:-2]:
        return None
    batch = math.prod(shape(left)[:-2])
    stacks = [graph.reshape(x, [batch, *shape(x)[-2:]]) for x in (left, right)]
    return graph.reshape(graph.call(aten.bmm.default, *stacks), shape(node))


@_spells(aten.linear.default)
def _linear_as_addmm(graph: Graph, node: Node, x: Node, weight: Node, bias: Any) -> Node | None:
    if bias is None or rank(weight) != 2:
        return None
    rows = graph.reshape(x, [math.prod(shape(x)[:-1]), shape(x)[-1]])
    product = graph.call(aten.addmm.default, bias, rows, _transposed(graph, weight))
    return graph.reshape(product, shape(node))


@_spells(aten.linear.default)
def _linear_as_product(graph: Graph, node: Node, x: Node, weight: Node, bias: Any) -> Node | None:
    if rank(weight) != 2:
        return None
    return _plus(graph, graph.call(aten.matmul.default, x, _transposed(graph, weight)), bias)


def _transposed(graph: Graph, matrix: Node) -> Node:
    if matrix in CONSTANT:
        return graph.constant(CONSTANT[matrix].T, matrix.name)
    return graph.permute(matrix, (1, 0))


@_spells(aten.contiguous.default)
def _contiguous(graph: Graph, node: Node, x: Node, memory_format: Any) -> Node | None:
    return (
        graph.call(aten.clone.default, x, **node.kwargs, val=value(node)) if node.kwargs else None
    )


@_spells(aten.relu.default)
def _relu(graph: Graph, node: Node, x: Node) -> Node:
    return graph.call(aten.clamp.default, x, 0)


@_spells(aten.hardtanh.default)
def _relu6(graph: Graph, node: Node, x: Node, low: Any, high: Any) -> Node | None:
    return graph.call(aten.relu6.default, x) if (low, high) == (0, 6) else None


@_spells(aten.hardtanh.default)
def _hardtanh(graph: Graph, node: Node, x: Node, low: Any, high: Any) -> Node:
    return graph.call(aten.clamp.default, x, low, high)


@_spells(aten.hardsigmoid.default)
def _hardsigmoid(graph: Graph, node: Node, x: Node) -> Node:
    return _times(graph, graph.call(aten.hardtanh.default, _plus(graph, x, 3), 0, 6), 1 / 6)


@_spells(aten.hardswish.default)
def _hardswish(graph: Graph, node: Node, x: Node) -> Node:
    return _times(graph, x, graph.call(aten.hardsigmoid.default, x))


@_spells(aten.silu.default)
def _silu(graph: Graph, node: Node, x: Node) -> Node:
    return _times(graph, x, graph.call(aten.sigmoid.default, x))


@_spells(aten.mish.default)
def _mish(graph: Graph, node: Node, x: Node) -> Node:
    return _times(graph, x, graph.call(aten.tanh.default, graph.call(aten.softplus.default, x)))


@_spells(aten.leaky_relu.default)
def _leaky_relu(graph: Graph, node: Node, x: Node, slope: float) -> Node | None:
    if not slope:
        return None
    below = graph.call(aten.relu.default, _times(graph, x, -1))
    return _plus(graph, graph.call(aten.relu.default, x), _times(graph, below, -slope))


@_spells(aten.gelu.default)
def _gelu(graph: Graph, node: Node, x: Node, approximate: str) -> Node:
    if approximate == "none":
        gate = graph.call(aten.erf.default, _times(graph, x, math.sqrt(0.5)))
    else:
        cubic = _plus(graph, x, _times(graph, x, x, x, 0.044715))
        gate = graph.call(aten.tanh.default, _times(graph, cubic, math.sqrt(2 / math.pi)))
    return _times(graph, x, 0.5, _plus(graph, gate, 1))


@_spells(aten.neg.default)
def _neg(graph: Graph, node: Node, x: Node) -> Node:
    return _times(graph, x, -1)


@_spells(aten.sub.Tensor)
def _sub(graph: Graph, node: Node, x: Any, other: Any, alpha: Any) -> Node | None:
    if isinstance(other, Node):
        return _plus(graph, _times(graph, other, -alpha), x) if is_tensor(other) else None
    return _plus(graph, x, -alpha * other)


@_spells(aten.square.default, aten.pow.Tensor_Scalar)
def _square(graph: Graph, node: Node, x: Node, exponent: Any = 2) -> Node | None:
    return _times(graph, x, x) if exponent == 2 else None


@_spells(aten.rsqrt.default)
def _rsqrt(graph: Graph, node: Node, x: Node) -> Node:
    return graph.call(aten.pow.Tensor_Scalar, x, -0.5)


@_spells(aten.softmax.int)
def _softmax(graph: Graph, node: Node, x: Node, axis: int, cast: Any) -> Node | None:
    if not rank(x) or not is_static([shape(x)[axis]]) or not shape(x)[axis]:
        return None
    shifted = graph.call(aten.sub.Tensor, x, graph.call(aten.amax.default, x, [axis], True))
    raised = graph.call(aten.exp.default, shifted)
    return graph.call(
        aten.div.Tensor, raised, graph.call(aten.sum.dim_IntList, raised, [axis], True)
    )


@_spells(aten.layer_norm.default)
def _layer_norm(graph: Graph, node: Node, x: Node, sizes: Any, weight: Any, *rest: Any) -> Node:
    bias, eps, _ = rest
    axes = list(range(-len(sizes), 0))
    return normalized(
        graph, x, lambda y: graph.call(aten.mean.dim, y, axes, True), eps, weight, bias
    )


def normalized(
    graph: Graph,
    x: Node,
    mean: Callable[[Node], Node],
    eps: float,
    weight: Any,
    bias: Any,
    *,
    centres: bool = True,
) -> Node:
    """The weight meets the scale first if that has its shape, which saves a pass over `x`."""
    centred = graph.call(aten.sub.Tensor, x, mean(x)) if centres else x
    variance = mean(_times(graph, centred, centred))
    scale = graph.call(aten.rsqrt.default, _plus(graph, variance, eps))
    if weight is not None and rank(weight) == rank(x):
        scale, weight = _times(graph, scale, weight), None
    return _plus(graph, _times(graph, centred, scale, weight), bias)


def per_channel(graph: Graph, vector: Node | None, x: Node) -> Node | None:
    return vector and graph.fold(aten.reshape.default, vector, [1, -1, *[1] * (rank(x) - 2)])


# Each with its number of spatial axes.
ADAPTIVE_POOLS: dict[Any, int] = {
    aten.adaptive_avg_pool1d.default: 1,
    aten.adaptive_avg_pool2d.default: 2,
    aten.adaptive_avg_pool3d.default: 3,
    aten._adaptive_avg_pool2d.default: 2,
}


@_spells(*ADAPTIVE_POOLS)
def global_pool(graph: Graph, node: Node, x: Node, sizes: Any) -> Node | None:
    axes = list(range(rank(x) - ADAPTIVE_POOLS[node.target], rank(x)))
    return graph.call(aten.mean.dim, x, axes, True) if all(n == 1 for n in sizes) else None
