"""Space-to-depth: a strided convolution on few channels, as a stride-1 one on more."""

from torch.fx import Node

from graphlathe.catalog.rules import Convolutions
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, Trial
from graphlathe.rewriting.layers import layer_of, with_activation
from graphlathe.rewriting.space_depth import on_shuffled, shuffle, shuffle_plan

RULES = Rules()
# With this many channels a matrix unit is already full.
_ENOUGH_CHANNELS = 32


@RULES.add(Convolutions.CONV_SHUFFLE, aten.convolution.default)
def conv_shuffle(graph: Graph, node: Node, context: Context) -> Trial | None:
    layer = layer_of(node)
    if layer is None or layer.transposed or max(layer.stride) == 1:
        return None
    if layer.inputs >= _ENOUGH_CHANNELS:
        return None
    padding = shuffle_plan(layer, node)
    nodes, finish = with_activation(graph, node)

    def shuffled() -> dict[Node, Node]:
        return finish(
            on_shuffled(layer, shuffle(graph, layer.x, layer.stride, padding)).emit(graph)
        )

    return Trial(nodes, {"shuffled": shuffled})
