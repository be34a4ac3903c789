"""Folds explicit zero padding into convolutions, and drops taps that read nothing else."""

from dataclasses import replace

from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, is_static, op, operand, shape
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import layer_of

RULES = Rules()


@RULES.add(Algebra.FOLD_PADS, aten.convolution.default)
def fold_pad(graph: Graph, node: Node, context: Context) -> Node | None:
    """Uneven padding folds too, where the stride never reaches the difference."""
    given, pad = arguments(node), operand(node)
    if op(pad) is not aten.constant_pad_nd.default or given["transposed"]:
        return None
    x, sides, count = operand(pad), list(operand(pad, 1)), len(given["padding"])
    if arguments(pad)["value"] != 0 or any(sides[2 * count :]):
        raise Decline("the padding is not zeros around the image")
    if not all(isinstance(side, int) and side >= 0 for side in sides):
        raise Decline("the padding crops, or is dynamic")
    sides = (sides + [0] * 2 * count)[: 2 * count]
    before, after = sides[-2::-2], sides[::-2]
    padding = [own + more for own, more in zip(given["padding"], before, strict=True)]
    uneven = [axis + 2 for axis in range(count) if before[axis] != after[axis]]
    reach = [
        d * (k - 1) + 1 for d, k in zip(given["dilation"], shape(given["weight"])[2:], strict=True)
    ]
    for axis in uneven:
        size, at = shape(x)[axis], axis - 2
        if not isinstance(size, int) or (
            (size + 2 * padding[at] - reach[at]) // given["stride"][at] + 1 != shape(node)[axis]
        ):
            raise Decline("the padding differs between the two sides")
    return graph.again(node, input=x, padding=padding)


@RULES.add(Algebra.DEAD_TAPS, aten.convolution.default)
def dead_taps(graph: Graph, node: Node, context: Context) -> Node | None:
    """On an image smaller than a kernel's reach, the outer taps read nothing but padding."""
    layer = layer_of(node)
    if layer is None or layer.transposed or not is_static(sizes := shape(layer.x)[2:]):
        return None
    weight, padding = layer.weight, list(layer.padding)
    for axis, (size, results) in enumerate(zip(sizes, shape(node)[2:], strict=True)):
        taps, step = layer.kernel[axis], layer.dilation[axis]
        # The first tap at the last position, and the last tap at the first, come nearest.
        before = padding[axis] - (results - 1) * layer.stride[axis]
        after = (taps - 1) * step - padding[axis] - (size - 1)
        dead = min(-(-min(before, after) // step), (taps - 1) // 2, padding[axis] // step)
        if dead > 0:
            weight = weight.narrow(axis + 2, dead, taps - 2 * dead)
            padding[axis] -= dead * step
    if weight is layer.weight:
        return None
    dilation = tuple(
        d if k > 1 else 1 for d, k in zip(layer.dilation, weight.shape[2:], strict=True)
    )
    return replace(layer, weight=weight, padding=tuple(padding), dilation=dilation).emit(graph)
