"""Convolutions and linear layers with constant weights, as one kind of thing."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from graphlathe.ir.graph import Decline, Graph, is_tied
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    dtype,
    is_elementwise,
    is_spatial,
    op,
    operand,
    rank,
    sole_reader,
)

LAYERS = (aten.convolution.default, aten.linear.default)
_FARTHEST = 6
ACTIVATIONS = (
    aten.relu.default,
    aten.gelu.default,
    aten.silu.default,
    aten.hardswish.default,
    aten.hardsigmoid.default,
    aten.hardtanh.default,
    aten.leaky_relu.default,
    aten.sigmoid.default,
    aten.tanh.default,
)


@dataclass(frozen=True)
class Layer:
    """A linear layer is a convolution with no spatial axes and its channels last.

    Methods that change weights work in float64; `emit` rounds once.
    """

    x: Node
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    output_padding: tuple[int, ...] = ()
    # The weight as it is stored, if it is also a lookup table.
    tied: torch.Tensor | None = None

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def axis(self) -> int:
        return 1 if self.kernel else rank(self.x) - 1

    @property
    def inputs(self) -> int:
        return self.weight.shape[0] if self.transposed else self.weight.shape[1] * self.groups

    @property
    def outputs(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    @property
    def plain(self) -> bool:
        return self.groups == 1 and not self.transposed

    @property
    def pointwise(self) -> bool:
        """Whether it applies one matrix at every position, and keeps the positions."""
        return self.plain and math.prod(self.kernel + self.stride) == 1 and not any(self.padding)

    @property
    def matrix(self) -> torch.Tensor:
        return self.weight.flatten(1).double()

    @property
    def offset(self) -> torch.Tensor:
        zero = self.weight.new_zeros(self.outputs)
        return (zero if self.bias is None else self.bias.expand_as(zero)).double()

    def then(self, scale: torch.Tensor | None, shift: torch.Tensor | None) -> "Layer":
        """scale * layer(x) + shift, for one number per output channel."""
        weight, bias = self.weight, self.bias
        if scale is not None:
            weight = self._scaled(scale, first=not self.transposed)
            bias = None if bias is None else bias.double() * scale
        if shift is not None:
            bias = shift if bias is None else bias.double() + shift
        return replace(self, weight=weight, bias=bias)

    def after(self, scale: torch.Tensor | None, shift: torch.Tensor | None) -> "Layer":
        """layer(scale * x + shift), for one number per input channel."""
        weight, bias = self.weight, self.bias
        if shift is not None:
            if self.transposed or any(self.padding):
                raise Decline("the shift would also reach the zero padding")
            terms = self._scaled(shift, first=False).flatten(1)
            if cancels(terms.norm(dim=1), self.x):
                raise Decline("the shift is so large that it would cancel digits in the sums")
            bias = self.offset + terms.sum(1)
        if scale is not None:
            weight = self._scaled(scale, first=self.transposed)
        return replace(self, weight=weight, bias=bias)

    def rows(self, index: Any) -> "Layer":
        """Some of the output channels of a plain layer."""
        bias = None if self.bias is None else self.bias.expand(self.outputs)[index]
        return replace(self, weight=self.weight[index], bias=bias)

    def emit(self, graph: Graph) -> Node:
        if (
            self.tied is not None
            and self.weight is not self.tied
            and 10 * self.weight.numel() > self.tied.numel()
        ):
            raise Decline("its weight is tied to a lookup table, and would be stored twice")
        weight = stored(graph, self.weight, self.x, "weight")
        bias = None if self.bias is None else stored(graph, self.bias, self.x, "bias")
        if not self.kernel:
            return graph.call(aten.linear.default, self.x, weight, bias)
        geometry = map(list, (self.stride, self.padding, self.dilation))
        extra = list(self.output_padding or [0] * len(self.kernel))
        return graph.call(
            aten.convolution.default,
            self.x,
            weight,
            bias,
            *geometry,
            self.transposed,
            extra,
            self.groups,
        )

    def _scaled(self, factors: torch.Tensor, first: bool) -> torch.Tensor:
        """The weight times factors along its first axis, or along its second within each group."""
        grouped = self.weight.double().unflatten(0, (self.groups, -1))
        sizes = (self.groups, -1, 1) if first else (self.groups, 1, -1)
        return (grouped * factors.reshape(*sizes, *[1] * len(self.kernel))).flatten(0, 1)


def cancels(offset: torch.Tensor, like: Node) -> bool:
    """Whether values of ordinary size would lose digits if they were rounded beside `offset`."""
    return bool(offset.abs().max() > (32 if dtype(like).itemsize >= 4 else 4))


def layer_of(node: Any) -> Layer | None:
    if op(node) not in LAYERS or not dtype(node).is_floating_point:
        return None
    given = arguments(node)
    x, weight, bias = given["input"], constant(given["weight"]), constant(given["bias"])
    if weight is None or (bias is None and given["bias"] is not None) or constant(x) is not None:
        return None
    if weight.dim() < 2 or not weight.numel() or (bias is not None and bias.shape[1:]):
        return None
    if op(node) is aten.linear.default:
        return Layer(x, weight, bias, tied=weight if is_tied(given["weight"]) else None)
    stride, padding, dilation, extra = (
        tuple(given[name]) for name in ("stride", "padding", "dilation", "output_padding")
    )
    if not all(isinstance(number, int) for number in stride + padding + dilation + extra):
        return None
    groups, transposed = given["groups"], given["transposed"]
    return Layer(x, weight, bias, stride, padding, dilation, groups, transposed, extra)


def activation_after(node: Node) -> Node | None:
    reader = sole_reader(node)
    return (
        reader
        if reader and op(reader) in ACTIVATIONS and len(reader.all_input_nodes) == 1
        else None
    )


def stored(graph: Graph, tensor: torch.Tensor, like: Node, name: str = "folded") -> Node:
    """A constant in the type and on the device of `like`."""
    narrow = tensor.to(like.meta["val"].device, dtype(like)).contiguous()
    if tensor.dtype != narrow.dtype and not narrow.sum(dtype=torch.float64).isfinite():
        raise Decline(f"the folded weights are not finite in {narrow.dtype}")
    if (
        tensor.dtype != narrow.dtype
        and 0 < tensor.abs().max() < 16 * torch.finfo(narrow.dtype).tiny
    ):
        raise Decline(f"the folded weights are too small for {narrow.dtype}")
    return graph.constant(narrow, name)


def with_activation(
    graph: Graph, node: Node
) -> tuple[list[Node], Callable[[Node], dict[Node, Node]]]:
    """A layer with the activation that its kernel could fuse, and how to replace the two."""
    if (activation := activation_after(node)) is None:
        return [node], lambda new: {node: new}
    return [node, activation], lambda new: {activation: graph.again(activation, self=new)}


def is_image(x: Node) -> bool:
    """Whether a convolution or the like made `x`, so that it will be channels-last."""
    for _ in range(_FARTHEST):
        if not is_elementwise(x) or rank(x.all_input_nodes[0]) != rank(x):
            break
        x = x.all_input_nodes[0]
    return is_spatial(x) and rank(x) > 2


def joined_layers(cat: Node) -> list[Layer]:
    """If a concatenation joins nothing but the channels of layers that it alone reads, those."""
    parts = operand(cat)
    layers = [
        layer
        for x in set(parts)
        if sole_reader(x) and dtype(x) == dtype(cat) and (layer := layer_of(x))
    ]
    whole = len(layers) == len(parts) and all(rank(x) == rank(cat) for x in parts)
    axis = arguments(cat)["dim"] % rank(cat)
    return layers if whole and all(layer.axis == axis for layer in layers) else []
