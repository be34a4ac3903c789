"""Evens out a tensor's channels, and has the weights that read it make up for that.

One grid serves all the channels, so small ones lose their digits beside large ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten, op, operand, sole_reader
from graphlathe.rewriting.layers import Layer, layer_of

_STRENGTHS = (0.25, 0.5, 0.75)
_WORTH_IT = 0.8
# They give s f(x) for s x, if s is positive.
_HOMOGENEOUS = (aten.relu.default, aten.leaky_relu.default, aten.max_pool2d.default)


def factors_for(layers: Sequence[Layer], peaks: Tensor, squares: Tensor) -> Tensor | None:
    """What to divide each channel by, from its largest value and its mean square, if that helps."""
    # Each as [groups, outputs, channels], over the taps.
    grouped = [x.weight.float().unflatten(0, (x.groups, -1)) for x in layers]
    largest = [x.reshape(*x.shape[:3], -1).abs().amax(3) for x in grouped]
    energy = sum(x.reshape(*x.shape[:3], -1).square().sum((1, 3)).flatten() for x in grouped)
    assert isinstance(energy, Tensor)
    if not peaks.isfinite().all() or not peaks.median() > 0 or not energy.median() > 0:
        return None

    def error(factors: Tensor) -> float:
        total = ((peaks / factors).max() / 255) ** 2 * (energy * factors**2).sum()
        for layer, own in zip(layers, largest, strict=True):
            by_group = factors.view(layer.groups, 1, -1)
            steps = (own * by_group).amax(2) / 127
            inputs = (squares.view_as(by_group) / by_group**2).sum(2) * layer.weight[0, 0].numel()
            total += (steps**2 * inputs).sum()
        return float(total)

    # A channel that was quiet here may not always be.
    ratio = peaks.clamp(min=0.2 * peaks.median()) / energy.clamp(min=0.04 * energy.median()).sqrt()
    best = min(((ratio / ratio.median()) ** power for power in _STRENGTHS), key=error)
    return best if error(best) < _WORTH_IT * error(torch.ones_like(best)) else None


def folded(graph: Graph, x: Node, readers: Sequence[Node], factors: Tensor) -> bool:
    """Put the factors into the layer that makes `x` and those that read it, if that is exact."""
    maker = x
    while op(maker) in _HOMOGENEOUS and sole_reader(operand(maker)):
        maker = operand(maker)
    making, reading = layer_of(maker), [layer_of(reader) for reader in readers]
    if making is None or making.tied is not None or set(x.users) != set(readers):
        return False
    if any(
        layer is None or layer.tied is not None or layer.axis != making.axis for layer in reading
    ):
        return False
    if not making.kernel and maker is not x and op(x) is aten.max_pool2d.default:
        return False
    changed = [layer.after(factors.double(), None) for layer in reading if layer]
    for node, layer in zip(
        [maker, *readers], [making.then(1 / factors.double(), None), *changed], strict=True
    ):
        with graph.before(node):
            old = node.all_input_nodes[1:]
            node.update_arg(1, graph.constant(layer.weight.float(), "weight"))
            if layer.bias is not None:
                node.update_arg(2, graph.constant(layer.bias.float(), "bias"))
        graph.prune(old)
    return True
