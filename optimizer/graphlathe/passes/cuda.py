"""Rules for NVIDIA GPUs."""

import math
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from graphlathe.catalog.rules import Cuda
from graphlathe.ir.graph import Decline, Graph
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    dtype,
    is_tensor,
    op,
    operand,
    rank,
    shape,
    sole_reader,
    value,
)
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, Trial, applying
from graphlathe.support.torch_private import has_own_kernel

RULES = Rules()
_SHAPES = torch.library.Library("aten", "IMPL", "Meta")

# Tensor cores load 16 bytes of channels at a time.
_ALIGNMENT_BYTES = 16
_ON_TENSOR_CORES = (torch.float32, torch.float16, torch.bfloat16)


@RULES.add(Cuda.CHANNEL_PADDING, aten.convolution.default, aten.linear.default)
def pad_channels(graph: Graph, node: Node, context: Context) -> Trial | None:
    """Zero input channels meet zero weights, and the added output channels are sliced off."""
    given = arguments(node)
    x, weight, bias = given["input"], constant(given["weight"]), constant(given["bias"])
    if weight is None or weight.dim() < 2 or dtype(node) not in _ON_TENSOR_CORES:
        return None
    multiple = _ALIGNMENT_BYTES // weight.itemsize
    more_out, more_in = (-size % multiple for size in weight.shape[:2])
    if not (more_out or more_in) or given.get("groups", 1) != 1 or given.get("transposed"):
        return None
    if given["bias"] is not None and (bias is None or bias.shape != weight.shape[:1]):
        raise Decline("its bias is not a constant for each channel")
    spatial = [0, 0] * (weight.dim() - 2)

    def padded() -> Node:
        changes: dict[str, Any] = {
            "weight": graph.constant(F.pad(weight, [*spatial, 0, more_in, 0, more_out]))
        }
        if more_in:
            changes["input"] = graph.call(
                aten.constant_pad_nd.default, x, [*spatial, 0, more_in], 0
            )
        if bias is not None:
            changes["bias"] = graph.constant(F.pad(bias, [0, more_out]))
        axis = 1 if spatial else rank(node) - 1
        return graph.slice(graph.again(node, **changes), axis, 0, len(weight))

    return Trial([node], {"padded": padded})


@RULES.add(Cuda.CUDNN_FUSION, aten.relu.default)
def fuse_with_cudnn(graph: Graph, node: Node, context: Context) -> Trial | None:
    """relu(conv(x)) and relu(conv(x) + z) are one kernel each."""
    if not context.traits.eager or context.options.portable or dtype(node) not in _ON_TENSOR_CORES:
        return None
    source = operand(node)
    pairs: list[tuple[Any, Any]] = [(source, None)]
    if op(source) is aten.add.Tensor and sole_reader(source) and arguments(source)["alpha"] == 1:
        pairs = [source.args[:2], source.args[1::-1]]
    for conv, other in pairs:
        if op(conv) is not aten.convolution.default or not sole_reader(conv) or conv is other:
            continue
        given = arguments(conv)
        if given["transposed"] or rank(conv) not in (4, 5):
            continue
        if other is None or (is_tensor(other) and _alike(other, conv)):
            break
    else:
        return None

    if _hides_nan(value(node).device, dtype(node)):
        raise Decline("cuDNN's ReLU turns NaN into a number here")

    def fused() -> Node:
        target, residual = aten.cudnn_convolution_relu.default, []
        if other is not None:
            target, residual = aten.cudnn_convolution_add_relu.default, [other, 1]
        settings = [given[name] for name in ("bias", "stride", "padding", "dilation", "groups")]
        with graph.before(node, origin=conv):
            return graph.call(
                target, given["input"], given["weight"], *residual, *settings, val=value(node)
            )

    return Trial(list(dict.fromkeys([conv, source, node])), {"cudnn": fused})


@cache
def _hides_nan(device: torch.device, kind: torch.dtype) -> bool:
    x, weight = (torch.ones(8, 8, n, n, dtype=kind, device=device) for n in (8, 3))
    x *= math.nan
    settings = None, [1, 1], [1, 1], [1, 1], 1
    plain = aten.cudnn_convolution_relu.default(x, weight, *settings)
    summed = aten.cudnn_convolution_add_relu.default(x, weight, x, 1, *settings)
    return not (plain.isnan().all() and summed.isnan().all())


def _fused_shape(x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    *_, stride, padding, dilation, groups = rest
    return torch.convolution(
        x, weight, None, stride, padding, dilation, False, [0] * len(stride), groups
    )


# Without these, a program that holds the two operators cannot be traced again.
for _fused in (aten.cudnn_convolution_relu.default, aten.cudnn_convolution_add_relu.default):
    if not has_own_kernel(_fused, "Meta"):
        _SHAPES.impl(_fused, _fused_shape)


def _alike(first: Node, second: Node) -> bool:
    return (shape(first), dtype(first)) == (shape(second), dtype(second))


cuda_rules = applying(RULES)
