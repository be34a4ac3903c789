"""Turns parallel branches that are summed into one convolution."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch.fx import Node

from graphlathe.catalog.rules import Algebra
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import aten, dtype, is_tensor, op, shape, sole_reader
from graphlathe.passes.algebra.affine import Affine, affine_of
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules
from graphlathe.rewriting.layers import Layer, layer_of

RULES = Rules()
_MOST_TERMS = 12


@RULES.add(Algebra.MERGE_BRANCHES, aten.add.Tensor, regroups=True)
def merge_branches(graph: Graph, node: Node, context: Context) -> Node | None:
    """conv(x, A) + conv(x, B) = conv(x, A + B), with the kernels centred on each other.

    A per-channel scale, and `x` itself, are 1x1 kernels with a group for each channel.
    """
    terms = _terms(node)
    by_input: dict[Node, dict[int, Layer | Affine]] = defaultdict(dict)
    for place, term in enumerate(terms):
        if branch := sole_reader(term) and (layer_of(term) or affine_of(term)):
            by_input[branch.x][place] = branch
        by_input[term][place] = Affine(term)
    for branches in by_input.values():
        layers = [branch for branch in branches.values() if isinstance(branch, Layer)]
        if len(branches) < 2 or not layers:
            continue
        merged = _sum([_as_layer(branch, layers[0]) for branch in branches.values()])
        with graph.owned_by(terms[next(p for p, b in branches.items() if b is layers[0])]):
            parts = [merged.emit(graph)]
        parts += [term for place, term in enumerate(terms) if place not in branches]
        return reduce(lambda left, right: graph.call(aten.add.Tensor, left, right), parts)
    return None


def _terms(node: Node) -> list[Node]:
    def adds(x: Any) -> bool:
        alike = (is_tensor(a) and (shape(a), dtype(a)) == (shape(x), dtype(x)) for a in x.args)
        return (
            op(x) is aten.add.Tensor and not x.kwargs and all(alike) and x.args[0] is not x.args[1]
        )

    terms: list[Node] = []
    pending = [node]
    while pending:
        x = pending.pop()
        if (x is node or sole_reader(x)) and len(terms) + len(pending) < _MOST_TERMS and adds(x):
            pending += reversed(x.all_input_nodes)
        else:
            terms.append(x)
    return terms


def _as_layer(branch: Layer | Affine, like: Layer) -> Layer:
    if isinstance(branch, Layer):
        return branch
    if (factors := branch.along(like.axis)) is None or like.inputs != like.outputs:
        raise Decline("a branch is not the same at every position")
    ones = (1,) * len(like.kernel)
    weight = like.weight.new_ones(like.inputs, 1, *ones)
    return Layer(like.x, weight, None, ones, (0,) * len(ones), ones, like.inputs).then(*factors)


def _sum(layers: list[Layer]) -> Layer:
    widest = max(layers, key=lambda layer: math.prod(layer.kernel))
    groups = min(layer.groups for layer in layers)
    if any(
        layer.transposed or layer.stride != widest.stride or layer.groups % groups
        for layer in layers
    ):
        raise Decline("the branches differ in stride or grouping")
    kernel = [max(sizes) for sizes in zip(*(layer.kernel for layer in layers), strict=True)]
    padding = [max(sizes) for sizes in zip(*(layer.padding for layer in layers), strict=True)]
    sizes = (widest.outputs, widest.inputs // groups, *kernel)
    if math.prod(sizes) > sum(layer.weight.numel() for layer in layers):
        raise Decline("one kernel that covers all branches would be more work")
    weight = widest.weight.new_zeros(sizes, dtype=torch.float64)
    for layer in layers:
        window = [slice(None)] * 2
        for axis, step in enumerate(widest.dilation):
            own, margin = layer.kernel[axis], padding[axis] - layer.padding[axis]
            centred = (kernel[axis] - own) * step == 2 * margin and margin % step == 0
            if not centred or (own > 1 and layer.dilation[axis] != step):
                raise Decline("the branches' kernels do not share a centre and a dilation")
            window.append(slice(margin // step, margin // step + own))
        weight[tuple(window)] += _regrouped(layer, groups)
    bias = torch.stack([layer.offset for layer in layers]).sum(0)
    return replace(widest, weight=weight, bias=bias, padding=tuple(padding), groups=groups)


def _regrouped(layer: Layer, groups: int) -> torch.Tensor:
    """The layer's weight for fewer groups: block diagonal within each."""
    blocks = layer.groups // groups
    own = layer.weight.double().unflatten(0, (groups, blocks, -1))
    spread = own.new_zeros(*own.shape[:3], blocks, *own.shape[3:])
    spread.diagonal(dim1=1, dim2=3).copy_(own.movedim(1, -1))
    return spread.flatten(3, 4).flatten(0, 2)
