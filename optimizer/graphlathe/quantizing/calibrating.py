"""Watches a graph on typical inputs, and works out how each layer would be quantized."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from graphlathe.ir.delicacy import magnifier_of
from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import aten, dtype, op, operand, operator_name, sole_reader
from graphlathe.quantizing import smoothing
from graphlathe.quantizing.ranges import Grid, Histogram
from graphlathe.quantizing.rounding import rounded
from graphlathe.quantizing.running import Runner
from graphlathe.rewriting.context import Integers
from graphlathe.rewriting.layers import Layer, layer_of

# The sums must fit 32 bits.
DEEPEST = 2**16
_SMOOTHING_CALLS = 16
# In floats, for all the layers together; and the fewest and most windows for one.
_KEPT, _WINDOWS = 2**27, (512, 4096)
_CLAMPS = (aten.relu.default, aten.hardtanh.default)


@dataclass
class Quantized:
    """A layer's 8-bit form. Its input is first divided by the plan's factors, if it has any."""

    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    # Its input has a grid for each row, a fixed one, or stays in float.
    by_rows: bool

    @property
    def weight(self) -> Tensor:
        return self.codes * self.scales.view(-1, *[1] * (self.codes.dim() - 1))


@dataclass
class Plan:
    layers: dict[Node, Quantized] = field(default_factory=dict)
    refusals: dict[Node, str] = field(default_factory=dict)
    # By a layer's input: what its channels are divided by, and the grid after that.
    factors: dict[Node, Tensor] = field(default_factory=dict)
    input_grids: dict[Node, Grid] = field(default_factory=dict)
    # For back ends that want results quantized too.
    result_grids: dict[Node, Grid] = field(default_factory=dict)
    # Some of what each layer read.
    windows: dict[Node, Tensor] = field(default_factory=dict)


def result_of(node: Node) -> Node:
    """The layer with the clamp that a quantized kernel applies itself."""
    reader = sole_reader(node)
    return reader if reader and op(reader) in _CLAMPS else node


def calibrate(
    graph: Graph, calls: Sequence[Sequence[Any]], kind: Integers, progress: Callable[[float], None]
) -> Plan:
    """Without `calls`, only what needs none. The graph may be changed into an equal one."""
    plan, readers = Plan(), defaultdict[Node, list[Node]](list)
    for node in graph.nodes:
        if (layer := layer_of(node)) and dtype(node) == torch.float32:
            if reason := _refusal(node, layer, kind, bool(calls)):
                plan.refusals[node] = reason
            else:
                readers[layer.x].append(node)
    if calls:
        _smooth(graph, plan, readers, calls[:_SMOOTHING_CALLS], kind)
        progress(0.2)
        plan.windows = _observe(graph, plan, readers, calls, kind)
    for count, (x, nodes) in enumerate(readers.items()):
        progress(0.6 + 0.4 * count / len(readers))
        for node in nodes:
            if calls and x not in plan.input_grids:
                plan.refusals[node] = "its input was all zeros, or not finite"
            else:
                by_rows = kind.scales_rows and not _layer(node).kernel
                plan.layers[node] = _quantized(node, plan, by_rows, kind.span)
    return plan


def for_span(plan: Plan, span: int) -> Plan:
    """The same, with the weights rounded again."""
    layers = {x: _quantized(x, plan, old.by_rows, span) for x, old in plan.layers.items()}
    return replace(plan, layers=layers)


def _quantized(node: Node, plan: Plan, by_rows: bool, span: int | None) -> Quantized:
    layer, seen = _smoothed(node, plan), plan.windows.get(node)
    made = Quantized(*rounded(layer, seen, span), layer.bias, by_rows)
    if seen is not None:
        in_8_bits = seen if by_rows else plan.input_grids[layer.x].rounded(seen)
        drift = _on_mean(layer, layer.weight, seen) - _on_mean(layer, made.weight, in_8_bits)
        made.bias = (layer.offset + drift).float()
    return made


def _refusal(node: Node, layer: Layer, kind: Integers, calibrated: bool) -> str | None:
    if layer.transposed or layer.weight[0].numel() > DEEPEST:
        return "it is transposed, or its sums could overflow"
    if not layer.weight.isfinite().all():
        return "its weights are not finite"
    if magnifier := magnifier_of(node):
        return f"{operator_name(magnifier)} just ahead would magnify its error"
    if kind.own_kernels and layer.groups == layer.inputs > 1:
        return "a depthwise convolution is as fast in float"
    if kind.own_kernels and layer.kernel and not calibrated:
        return "a convolution's input needs calibration data"
    return None


def _layer(node: Node) -> Layer:
    layer = layer_of(node)
    assert layer
    return layer


def _smoothed(node: Node, plan: Plan) -> Layer:
    layer = _layer(node)
    if (factors := plan.factors.get(layer.x)) is None:
        return layer
    return replace(layer, weight=layer.after(factors.flatten().double(), None).weight.float())


def _smooth(
    graph: Graph,
    plan: Plan,
    readers: dict[Node, list[Node]],
    calls: Sequence[Sequence[Any]],
    kind: Integers,
) -> None:
    axes = {x: {_layer(node).axis for node in nodes} for x, nodes in readers.items()}
    seen: dict[Node, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def watch(node: Node, x: Any) -> Any:
        if len(axes.get(node, ())) == 1 and x.numel() and x.dim() > 1:
            others = [axis for axis in range(x.dim()) if axis not in axes[node]]
            seen[node].append((x.abs().amax(others), x.square().mean(others)))
        return x

    run = Runner(graph)
    for call in calls:
        run(call, watch)
    for x, found in seen.items():
        peaks, squares = map(torch.stack, zip(*found, strict=True))
        layers = [_layer(node) for node in readers[x]]
        factors = smoothing.factors_for(layers, peaks.amax(0), squares.mean(0))
        if factors is None or smoothing.folded(graph, x, readers[x], factors):
            continue
        # A further operator between two convolutions would keep a runtime from staying in 8 bits.
        if kind.own_kernels or not layers[0].kernel:
            plan.factors[x] = factors.view(-1, *[1] * len(layers[0].kernel))


def _observe(
    graph: Graph,
    plan: Plan,
    readers: dict[Node, list[Node]],
    calls: Sequence[Sequence[Any]],
    kind: Integers,
) -> dict[Node, Tensor]:
    """Fill in the grids, and give some of the windows that each layer read."""
    layers = {node: _layer(node) for nodes in readers.values() for node in nodes}
    inputs = {x: Histogram() for x in readers}
    results = {result_of(node): Histogram() for node in layers if not kind.own_kernels}
    depth = sum(layer.inputs * math.prod(layer.kernel) for layer in layers.values())
    wanted = min(max(_KEPT // max(depth, 1), _WINDOWS[0]), _WINDOWS[1])
    random, windows = torch.Generator().manual_seed(0), defaultdict[Node, list[Tensor]](list)

    def watch(node: Node, value: Any) -> Any:
        if node in results:
            results[node].add(value)
        if node in inputs and value.numel():
            inputs[node].add(x := value / plan.factors[node] if node in plan.factors else value)
            for reader in readers[node]:
                windows[reader].append(
                    _windows(layers[reader], x, -(-wanted // len(calls)), random)
                )
        return value

    run = Runner(graph)
    for call in calls:
        run(call, watch)
    plan.input_grids = {x: grid for x, seen in inputs.items() if (grid := seen.grid())}
    plan.result_grids = {x: grid for x, seen in results.items() if (grid := seen.grid())}
    for x in plan.input_grids:
        # A runtime pools in 8 bits only if both sides have one grid.
        if op(x) is aten.max_pool2d.default and x not in plan.factors:
            plan.input_grids[x] = plan.result_grids.get(operand(x), plan.input_grids[x])
    return {node: torch.cat(windows.pop(node)) for node in [*windows]}


def _windows(layer: Layer, x: Tensor, count: int, random: torch.Generator) -> Tensor:
    """Up to `count` of them, as [count, channels, *taps]."""
    if layer.kernel:
        x = F.pad(x, [side for margin in reversed(layer.padding) for side in (margin, margin)])
        geometry = zip(layer.kernel, layer.stride, layer.dilation, strict=True)
        for axis, (taps, stride, dilation) in enumerate(geometry, start=2):
            x = x.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        x = x.movedim(1, 1 + len(layer.kernel))
    else:
        x = x.reshape(-1, x.shape[-1])
    places = x.shape[: 1 + len(layer.kernel)]
    chosen = torch.randperm(math.prod(places), generator=random)[:count]
    return x[torch.unravel_index(chosen, places)]


def _on_mean(layer: Layer, weight: Tensor, windows: Tensor) -> Tensor:
    mean = windows.mean(0).reshape(layer.groups, -1, 1)
    return (weight.float().reshape(layer.groups, -1, mean.shape[1]) @ mean).flatten()
