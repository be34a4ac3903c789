"""Folds channel shuffles into the weights of the layers that end up reading the channels.

Slices, concatenations and shuffles only say which channel goes where. They are followed on paper,
and a layer then reads the same channels in the order in which they were made.
"""

from dataclasses import replace
from itertools import groupby

import torch
from torch.fx import Node

from graphlathe.catalog.rules import ChannelShuffle
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import arguments, aten, dtype, op, operand, rank, shape, sole_reader
from graphlathe.rewriting.chains import factors_of, views_before
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.layers import ACTIVATIONS, layer_of

# For each channel, the tensor that holds it and its index there.
Channels = list[tuple[Node, int]]
_RULE = ChannelShuffle.CHANNEL_SHUFFLE


def fold_channel_shuffles(graph: Graph, context: Context) -> None:
    shuffles = {node: found for node in graph.nodes if (found := _shuffle(node))}
    if not shuffles:
        return
    starts = {chain[0]: node for node, (chain, _) in shuffles.items()}
    absorbed: set[Node] = set()
    for node in reversed(graph.nodes):
        if all(_takes_any_order(starts.get(r, r), absorbed, r in starts) for r in node.users):
            absorbed.add(node)
    paper: dict[Node, Channels] = {}
    swaps: dict[Node, Node] = {}

    def channels(x: Node) -> Channels:
        if x in paper:
            return paper[x]
        if _joins(x) and sole_reader(x):
            return [channel for part in operand(x) for channel in channels(part)]
        return [(x, index) for index in range(shape(x)[1])]

    for node in graph.nodes:
        with graph.before(node):
            if node in shuffles and node in absorbed:
                chain, order = shuffles[node]
                source = channels(operand(chain[0]))
                paper[node] = [source[index] for index in order]
                context.record(_RULE, node)
            elif node in shuffles:
                if new := _into_earlier(graph, *shuffles[node]):
                    swaps[node] = new
                    context.record(_RULE, node)
                else:
                    context.refuse(_RULE, node, "a reader needs the channels in this order")
            elif node in starts or not any(x in paper for x in node.all_input_nodes):
                continue
            elif _joins(node):
                paper[node] = [channel for part in operand(node) for channel in channels(part)]
            elif op(node) is aten.slice.Tensor:
                given = arguments(node)
                paper[node] = paper[operand(node)][given["start"] : given["end"] : given["step"]]
            else:
                _read(graph, node, paper, swaps)
    graph.replace(swaps)


def _shuffle(node: Node) -> tuple[list[Node], list[int]] | None:
    """A chain of views that only reorders channels, and the source of each of its channels."""
    if op(node) is not aten.reshape.default or rank(node) < 3:
        return None
    whole = views_before(node)
    chain = next(
        (whole[at:] for at, v in enumerate(whole) if shape(operand(v)) == shape(node)), None
    )
    factors = factors_of(chain) if chain else None
    if not chain or factors is None or factors.sole_axis() != 1:
        return None
    sizes, order = factors.result(axis=1)
    if not all(isinstance(size, int) for size in sizes):
        return None
    return chain, torch.arange(shape(node)[1]).reshape(sizes).permute(order).flatten().tolist()


def _joins(node: Node) -> bool:
    if op(node) is not aten.cat.default or arguments(node)["dim"] % rank(node) != 1:
        return False
    alike = all((rank(x), dtype(x)) == (rank(node), dtype(node)) for x in operand(node))
    return alike and isinstance(shape(node)[1], int)


def _takes_any_order(reader: Node, absorbed: set[Node], is_shuffle: bool) -> bool:
    layer = layer_of(reader)
    if layer and layer.kernel and layer.plain:
        return True
    passes_on = (
        is_shuffle
        or _joins(reader)
        or (op(reader) in ACTIVATIONS and len(reader.all_input_nodes) == 1)
        or (
            layer is not None
            and layer.groups == layer.inputs == layer.outputs
            and bool(layer.kernel)
        )
        or (
            op(reader) is aten.slice.Tensor
            and arguments(reader)["dim"] == 1
            and len(reader.all_input_nodes) == 1
            and shape(reader)[1] != 0
        )
    )
    return passes_on and reader in absorbed and bool(reader.users)


def _read(graph: Graph, node: Node, paper: dict[Node, Channels], swaps: dict[Node, Node]) -> None:
    """Compute `node` on its input's channels in the order in which they are stored."""
    wanted = paper[operand(node)]
    order = sorted(range(len(wanted)), key=wanted.__getitem__)
    x = _gather(graph, [wanted[index] for index in order])
    layer = layer_of(node)
    if layer and layer.plain:
        swaps[node] = replace(layer, x=x, weight=layer.weight[:, order]).emit(graph)
        return
    new = replace(layer.rows(order), x=x).emit(graph) if layer else graph.again(node, self=x)
    place = {old: index for index, old in enumerate(order)}
    paper[node] = [(new, place[index]) for index in range(len(order))]


def _gather(graph: Graph, channels: Channels) -> Node:
    parts = []
    for _, run in groupby(enumerate(channels), lambda at: (at[1][0], at[1][1] - at[0])):
        (source, first), *rest = (channel for _, channel in run)
        parts.append(graph.slice(source, 1, first, first + len(rest) + 1))
    return parts[0] if len(parts) == 1 else graph.call(aten.cat.default, parts, 1)


def _into_earlier(graph: Graph, chain: list[Node], order: list[int]) -> Node | None:
    """The convolution before the shuffle can make its channels in the shuffled order."""
    x = operand(chain[0])
    activation = x if op(x) in ACTIVATIONS and sole_reader(x) else None
    source = operand(x) if activation else x
    layer = layer_of(source) if sole_reader(source) else None
    if layer is None or not layer.plain or not layer.kernel:
        return None
    with graph.owned_by(source):
        made = layer.rows(order).emit(graph)
    return graph.again(activation, self=made) if activation else made
