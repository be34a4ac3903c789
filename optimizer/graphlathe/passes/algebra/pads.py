"""Folds explicit zero padding into convolutions."""

from torch.fx import Node

from graphlathe.graph import Decline, Graph
from graphlathe.nodes import arguments, aten, op, operand, shape
from graphlathe.rewrite import Context, Rules

RULES = Rules()


@RULES.add("fold-pads", aten.convolution.default)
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
