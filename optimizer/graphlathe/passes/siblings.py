"""Turns layers that read one input into one wider layer."""

from dataclasses import replace

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Siblings
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import op
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, Trial, applying
from graphlathe.rewriting.layers import LAYERS, Layer, activation_after, layer_of

RULES = Rules()
_MOST_SIBLINGS = 64


@RULES.add(Siblings.MERGE_SIBLINGS, *LAYERS)
def siblings(graph: Graph, node: Node, context: Context) -> Trial | None:
    """[A x, B x] = split([A; B] x). Fewer calls, but the parts are no longer dense."""
    first = layer_of(node)
    if first is None or not first.plain or len(first.x.users) > _MOST_SIBLINGS:
        return None
    found = {reader: layer_of(reader) for reader in sorted(first.x.users)}
    layers = {
        n: layer for n, layer in found.items() if layer and _geometry(layer) == _geometry(first)
    }
    if len(layers) < 2 or next(iter(layers)) is not node:
        return None
    activations = {n: after for n in layers if (after := activation_after(n))}
    kinds = {(op(after), after.args[1:], str(after.kwargs)) for after in activations.values()}
    shared = len(activations) == len(layers) and len(kinds) == 1

    def merged() -> dict[Node, Node]:
        biased = any(layer.bias is not None for layer in layers.values())
        bias = torch.cat([layer.offset for layer in layers.values()]) if biased else None
        weight = torch.cat([layer.weight for layer in layers.values()])
        wide = replace(first, weight=weight, bias=bias).emit(graph)
        wide = graph.again(activations[node], self=wide) if shared else wide
        swaps, start = {}, 0
        for old, layer in layers.items():
            with graph.owned_by(old):
                part = graph.slice(wide, first.axis, start, start := start + layer.outputs)
                after = activations.get(old)
                swaps[after or old] = (
                    graph.again(after, self=part) if after and not shared else part
                )
        return swaps

    return Trial([*layers, *activations.values()], {"merged": merged}, dense=bool(first.kernel))


def _geometry(layer: Layer) -> tuple[object, ...]:
    return layer.x, layer.plain, layer.kernel, layer.stride, layer.padding, layer.dilation


merge_siblings = applying(RULES)
