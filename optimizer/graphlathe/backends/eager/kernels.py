"""Kernels for convolutions and linear layers: oneDNN with fused epilogues, and matrix products."""

import math
import platform
from collections.abc import Callable
from functools import partial

import torch
from torch.fx import Node

from graphlathe.backends.eager.epilogue import Epilogue
from graphlathe.catalog.rules import Kernels
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import CHANNELS_LAST, WINDOWS, Flag
from graphlathe.ir.nodes import arguments, aten, dtype, is_static, op, rank, shape, value
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Replacement, Rules, Trial
from graphlathe.rewriting.layers import Layer, layer_of
from graphlathe.support.strides import channels_last, inverse

RULES = Rules()
_CHOSEN = Flag("chosen")
mkldnn = torch.ops.mkldnn
Version = Callable[[], Node]
# Below this many multiply-adds, preparing a oneDNN call takes longer than the arithmetic.
_WORTH_A_CALL = 200_000
# Smaller weights are always read fastest transposed.
_LARGE_WEIGHT = 2**19


@RULES.add(Kernels.LINEAR_KERNEL, aten.linear.default)
def linear_kernel(graph: Graph, node: Node, context: Context) -> Trial | None:
    if (layer := layer_of(node)) is None or node in _CHOSEN or rank(node) < 2:
        return None
    epilogue = Epilogue.after(node, context)

    def product(fused: bool, transposed: bool) -> Node:
        build = _fused_product if fused else _plain_product
        return build(
            graph,
            layer.x,
            _matrix(layer.weight, transposed),
            layer.bias,
            epilogue.addend(graph),
            epilogue,
        )

    versions: dict[str, Version] = {"ATen, weight transposed": partial(product, False, True)}
    if _has_onednn(graph, node, layer, context):
        versions["oneDNN, weight transposed"] = partial(product, True, True)
        versions["oneDNN"] = partial(product, True, False)
    if layer.tied is not None:  # Another order would be a second copy.
        as_stored = {name: build for name, build in versions.items() if "transposed" not in name}
        return _trial(graph, node, epilogue, as_stored, "oneDNN") if as_stored else None
    return _trial(graph, node, epilogue, versions, "oneDNN, weight transposed")


@RULES.add(Kernels.CONV_KERNEL, aten.convolution.default)
def conv_kernel(graph: Graph, node: Node, context: Context) -> Trial | None:
    layer = layer_of(node)
    if layer is None or layer.transposed or not CHANNELS_LAST.get(node):
        return None
    epilogue = Epilogue.after(node, context)
    fused = _has_onednn(graph, node, layer, context)
    versions: dict[str, Version] = {}
    if fused:
        versions["oneDNN"] = partial(_fused_convolution, graph, node, epilogue)
    if _suits_a_product(graph, node, layer):
        as_product = partial(_convolution_as_product, graph, node, layer, epilogue)
        if fused:
            versions["oneDNN matrix product"] = partial(as_product, _fused_product, True)
            if layer.weight.nbytes > _LARGE_WEIGHT:
                versions["oneDNN matrix product by rows"] = partial(
                    as_product, _fused_product, False
                )
        if graph.elements(node) == layer.outputs or not fused:
            versions["ATen matrix product"] = partial(as_product, _plain_product, False)
    expected = "oneDNN matrix product" if layer.pointwise else "oneDNN"
    return _trial(graph, node, epilogue, versions, expected) if versions else None


def _has_onednn(graph: Graph, node: Node, layer: Layer, context: Context) -> bool:
    if context.options.portable or not torch.backends.mkldnn.is_available():
        return False
    work = graph.elements(node) * layer.weight[0].numel()
    return (
        platform.machine() in ("x86_64", "AMD64")
        and dtype(node) in (torch.float32, torch.bfloat16)
        and dtype(node) == layer.weight.dtype
        and work > 0
        and (context.tuner is not None or work >= _WORTH_A_CALL or bool(context.options.enable))
    )


def _trial(
    graph: Graph, node: Node, epilogue: Epilogue, versions: dict[str, Version], expected: str
) -> Trial:
    last = epilogue.nodes[-1]

    def placed(version: Version) -> Replacement:
        # The residual may be computed after the layer.
        with graph.before(last, origin=node):
            return {last: graph.permute(version(), epilogue.order)}

    builders = {name: partial(placed, version) for name, version in versions.items()}
    safe = expected in versions and dtype(node) == torch.float32
    return Trial(epilogue.nodes, builders, expected if safe else None)


def _matrix(weight: torch.Tensor, transposed: bool) -> torch.Tensor:
    return weight.t().contiguous().t() if transposed else weight.contiguous()


def _plain_product(
    graph: Graph,
    x: Node,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    addend: Node | None,
    epilogue: Epilogue,
) -> Node:
    result = graph.call(aten.linear.default, x, *_constants(graph, weight, bias))
    _CHOSEN.add(result)
    if addend:
        result = graph.call(aten.add.Tensor, result, addend)
    return epilogue.activate(graph, result)


def _fused_product(
    graph: Graph,
    x: Node,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    addend: Node | None,
    epilogue: Epilogue,
) -> Node:
    operands = _constants(graph, weight, bias)
    like = value(graph.call(aten.linear.default, x, *operands))
    if addend is None:
        return graph.call(
            mkldnn._linear_pointwise.default, x, *operands, *epilogue.unary(), val=like
        )
    result = graph.call(mkldnn._linear_pointwise.binary, x, addend, *operands, "add", val=like)
    return epilogue.activate(graph, result)


def _constants(
    graph: Graph, weight: torch.Tensor, bias: torch.Tensor | None
) -> tuple[Node, Node | None]:
    whole = None if bias is None else graph.constant(bias.expand(len(weight)).contiguous(), "bias")
    return graph.constant(weight, "weight"), whole


def _fused_convolution(graph: Graph, node: Node, epilogue: Epilogue) -> Node:
    given, addend = arguments(node), epilogue.addend(graph)
    rest = [given[name] for name in ("weight", "bias", "padding", "stride", "dilation", "groups")]
    call = partial(graph.call, val=value(node))
    if addend is None:
        return call(mkldnn._convolution_pointwise.default, given["input"], *rest, *epilogue.unary())
    # After an add, oneDNN's binding takes no activation but ReLU.
    relu = op(epilogue.activation) is aten.relu.default
    steps = ("add", 1.0, "relu" if relu else None, [0.0], None)
    result = call(mkldnn._convolution_pointwise.binary, given["input"], addend, *rest, *steps)
    return result if relu else epilogue.activate(graph, result)


def _suits_a_product(graph: Graph, node: Node, layer: Layer) -> bool:
    """oneDNN repacks a convolution's weight at every call, but reads a matrix as it is.

    Gathering the windows instead pays only if they are smaller than that weight, or do not overlap.
    """
    if layer.groups != 1 or set(layer.dilation) != {1}:
        return False
    if layer.pointwise:
        return True
    positions = graph.elements(node) // layer.outputs
    disjoint = math.prod(layer.kernel) <= math.prod(layer.stride)
    return is_static(shape(node)[1:]) and (disjoint or positions <= 2 * layer.outputs)


def _convolution_as_product(
    graph: Graph,
    node: Node,
    layer: Layer,
    epilogue: Epilogue,
    build: Callable[..., Node],
    transposed: bool,
) -> Node:
    order, count = channels_last(rank(node)), len(layer.kernel)
    x = graph.permute(layer.x, order)
    if not layer.pointwise:
        if any(layer.padding):
            sides = [
                0,
                0,
                *(side for amount in reversed(layer.padding) for side in (amount, amount)),
            ]
            x = graph.call(aten.constant_pad_nd.default, x, sides, 0)
        for axis, (size, step) in enumerate(zip(layer.kernel, layer.stride, strict=True), start=1):
            x = graph.call(aten.unfold.default, x, axis, size, step)
        WINDOWS.add(x)
        x = graph.move_axis(x, count + 1, -1)
        x = graph.reshape(x, [*shape(x)[: count + 1], layer.weight[0].numel()])
    weight = _matrix(layer.weight.permute(order).flatten(1), transposed)
    addend = epilogue.addend(graph)
    result = build(graph, x, weight, layer.bias, addend and graph.permute(addend, order), epilogue)
    return graph.permute(result, inverse(order))
