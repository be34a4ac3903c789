"""Lets a linear layer read its features where they lie, as a convolution does.

Where a transpose only brings runs of features together, as after attention or in merging patches,
the tensor is a channels-last image: each run is a pixel, and one column of pixels makes a row.
"""

import math
from dataclasses import replace
from itertools import groupby

from torch.fx import Node

from graphlathe.catalog.rules import Edge
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import arguments, aten, dtype, op, operand, shape, sole_reader
from graphlathe.rewriting.chains import VIEWS, factors_of, views_before
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.decompositions import normalized
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import ACTIVATIONS, is_image, layer_of

RULES = Rules()
_SHORTEST_RUN = 8


@RULES.add(Edge.READ_IN_PLACE, aten.linear.default)
def strided_features(graph: Graph, node: Node, context: Context) -> Node | None:
    if (layer := layer_of(node)) is None or layer.tied is not None:
        return None
    between = layer.x if sole_reader(layer.x) and _works_in_any_order(layer.x) else None
    flat = operand(between) if between else layer.x
    if op(flat) not in VIEWS or not sole_reader(flat):
        return None
    chain = views_before(flat)
    source = operand(chain[0])
    if is_image(source) or (factors := factors_of(chain)) is None:
        return None
    sizes, order = factors.result()
    cuts = (
        at for at in range(len(order)) if math.prod(sizes[p] for p in order[at:]) == layer.inputs
    )
    if (cut := next(cuts, None)) is None or list(order[:cut]) != sorted(order[:cut]):
        return None
    features = order[cut:]
    groups = groupby(range(len(sizes)), features.__contains__)
    runs = [math.prod(sizes[place] for place in places) for _, places in groups]
    if len(runs) not in (3, 4) or len(sizes) - 1 not in features:
        return None
    if runs[-1] < _SHORTEST_RUN:
        raise Decline(f"runs of {runs[-1]} features are too short to read one by one")

    image = graph.reshape(source, [1, *runs][-4:])
    if between:
        with graph.owned_by(between):
            image = _applied(graph, between, image)
    columns = layer.weight.unflatten(1, [sizes[place] for place in features])
    as_they_lie = columns.permute(0, *(1 + features.index(place) for place in sorted(features)))
    convolution = replace(
        layer,
        x=graph.permute(image, (0, 3, 1, 2)),
        weight=as_they_lie.reshape(layer.outputs, runs[-3], 1, runs[-1]).permute(0, 3, 1, 2),
        stride=(1, 1),
        padding=(0, 0),
        dilation=(1, 1),
    )
    return graph.reshape(graph.permute(convolution.emit(graph), (0, 2, 3, 1)), shape(node))


def _works_in_any_order(x: Node) -> bool:
    if op(x) is not aten.layer_norm.default:
        return op(x) in ACTIVATIONS
    given = arguments(x)
    bare = given["weight"] is None and given["bias"] is None
    return bare and len(given["normalized_shape"]) == 1 and dtype(x).itemsize >= 4


def _applied(graph: Graph, step: Node, image: Node) -> Node:
    if op(step) in ACTIVATIONS:
        return graph.again(step, self=image)

    def mean(x: Node) -> Node:
        return graph.call(aten.mean.dim, graph.call(aten.mean.dim, x, [3], True), [1], True)

    return normalized(graph, image, mean, arguments(step)["eps"], None, None)
