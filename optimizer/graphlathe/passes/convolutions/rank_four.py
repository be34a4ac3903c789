"""Gives 1D operators an axis of size one, since only images are kept channels-last."""

from dataclasses import replace

from torch.fx import Node

from graphlathe.catalog.rules import Convolutions
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten, operand, rank, shape
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import activation_after, layer_of

RULES = Rules()


@RULES.add(Convolutions.RANK_FOUR, aten.convolution.default, aten.group_norm.default)
def rank_four(graph: Graph, node: Node, context: Context) -> dict[Node, Node] | None:
    layer, x = layer_of(node), operand(node)
    is_norm = node.target is aten.group_norm.default
    if not context.traits.wants_layout or rank(node) != 3 or not (layer or is_norm):
        return None
    image = graph.reshape(x, [*shape(x)[:2], 1, shape(x)[2]])
    if layer:
        new = replace(
            layer,
            x=image,
            weight=layer.weight.unsqueeze(2),
            stride=(1, *layer.stride),
            padding=(0, *layer.padding),
            dilation=(1, *layer.dilation),
            output_padding=(0, *layer.output_padding),
        ).emit(graph)
    else:
        new = graph.again(node, input=image)
    # Beside the layer, the activation can still be fused into it.
    if activation := activation_after(node):
        node, new = activation, graph.again(activation, self=new)
    return {node: graph.reshape(new, shape(node))}
