"""Rewrites chosen layers with the standard quantize and dequantize operators."""

import operator
from collections.abc import Collection

import torch
import torch.ao.quantization.fx._decomposed
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten, op, operand, value
from graphlathe.quantizing.calibrating import Plan, Quantized, result_of
from graphlathe.quantizing.ranges import Grid

standard = torch.ops.quantized_decomposed
_INT8 = (-128, 127, torch.int8)
# Beside a quantized convolution they read its 8-bit input too, so that no wider copy is kept.
_CARRIERS = (aten.add.Tensor, aten.cat.default, aten.max_pool2d.default)


def quantized(graph: Graph, plan: Plan, chosen: Collection[Node], labels: bool = False) -> Graph:
    """A copy. With `labels`, each layer of the plan has its own name for a module path."""
    result = graph.copy()
    twins = dict(zip(graph.nodes, result.nodes, strict=True))
    for node in plan.layers if labels else ():
        twins[node].meta["nn_module_stack"] = {"": (label(node), "layer")}
    # What a tensor's readers now read, and the 8-bit forms of the layers' inputs.
    current: dict[Node, Node] = {}
    inputs: dict[tuple[Node, bool], Node] = {}
    for node in sorted(chosen):
        layer, x, own = plan.layers[node], operand(node), twins[node]
        if (key := (x, layer.by_rows)) not in inputs:
            inputs[key] = _input(result, plan, node, chosen, twins, current.get(x))
        _replace_operands(result, own, inputs[key], layer)
        if not layer.by_rows and (grid := plan.result_grids.get(end := result_of(node))):
            readers = list(twins[end].users)
            with result.before(twins[end].next, origin=own):
                current[end] = _through(result, twins[end], grid)
            for reader in readers:
                reader.replace_input_with(twins[end], current[end])
    return result


def label(node: Node) -> str:
    return f"<{node.name}>"


def _input(
    graph: Graph,
    plan: Plan,
    layer: Node,
    chosen: Collection[Node],
    twins: dict[Node, Node],
    rounded: Node | None,
) -> Node:
    x, by_rows = operand(layer), plan.layers[layer].by_rows
    factors, grid = plan.factors.get(x), plan.input_grids.get(x)
    if not by_rows and (grid is None or (rounded and factors is None)):
        return rounded or twins[x]
    source = rounded or twins[x]
    with graph.before(min(source.users), origin=twins[layer]):
        made = source
        if factors is not None:
            made = graph.call(aten.mul.Tensor, made, graph.constant(1 / factors, "smoothing"))
        if by_rows:
            return _through_by_rows(graph, made)
        assert grid
        made = _through(graph, made, grid)
        others = [reader for reader in x.users if reader not in chosen]
        images = op(layer) is aten.convolution.default
        if images and others and all(op(reader) in _CARRIERS for reader in others):
            same = made
            if factors is not None:
                same = graph.call(aten.mul.Tensor, made, graph.constant(factors, "smoothing"))
            for reader in others:
                twins[reader].replace_input_with(source, same)
    return made


def _through(graph: Graph, x: Node, grid: Grid) -> Node:
    given = (grid.scale, grid.zero, *_INT8)
    codes = graph.call(standard.quantize_per_tensor.default, x, *given)
    return graph.call(standard.dequantize_per_tensor.default, codes, *given, val=value(x))


def _through_by_rows(graph: Graph, x: Node) -> Node:
    grids = graph.call(standard.choose_qparams_per_token_asymmetric.default, x, torch.int8)
    given = (*(graph.call(operator.getitem, grids, at) for at in range(2)), *_INT8)
    codes = graph.call(standard.quantize_per_token.default, x, *given)
    return graph.call(
        standard.dequantize_per_token.default, codes, *given, torch.float32, val=value(x)
    )


def _replace_operands(graph: Graph, node: Node, x: Node, layer: Quantized) -> None:
    old = node.all_input_nodes
    with graph.before(node):
        stored = (
            graph.constant(held, name)
            for held, name in (
                (layer.codes, "codes"),
                (layer.scales, "scales"),
                (torch.zeros(len(layer.scales), dtype=torch.int64), "zeros"),
            )
        )
        weight = graph.call(
            standard.dequantize_per_channel.default, *stored, 0, -127, 127, torch.int8
        )
        bias = None if layer.bias is None else graph.constant(layer.bias.float(), "bias")
    node.args = (x, weight, bias, *node.args[3:])
    graph.prune(old)
