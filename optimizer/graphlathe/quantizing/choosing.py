"""Which layers to quantize: those that save the most time for their error, as far as it may go."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from graphlathe.ir.graph import Graph
from graphlathe.ir.nodes import operand
from graphlathe.quantizing.calibrating import Plan
from graphlathe.quantizing.emitting import standard
from graphlathe.quantizing.running import Runner

log = logging.getLogger("graphlathe")


def errors_of(graph: Graph, plan: Plan, calls: Sequence[Sequence[Any]]) -> dict[Node, float]:
    """For each layer, the squared relative error of the outputs if it alone were quantized.

    One backward pass from a random direction gives it for all the layers at once, to first order.
    """
    totals, run, random = Counter[Node](), Runner(graph), torch.Generator().manual_seed(0)
    wanted = {operand(node) for node in plan.layers}
    inputs: dict[Node, Tensor] = {}
    changes: dict[Node, tuple[Tensor, Tensor]] = {}

    def watch(node: Node, value: Any) -> Any:
        if node in plan.layers:
            with torch.no_grad():
                change = _in_8_bits(node, plan, inputs[operand(node)]) - value
            changes[node] = change, torch.zeros_like(value, requires_grad=True)
            value = value + changes[node][1]
        if node in wanted:
            inputs[node] = value
        return value

    for call in calls:
        with torch.enable_grad():
            outputs = [x for x in run(call, watch) if isinstance(x, Tensor) and x.requires_grad]
            try:
                probe: Any = sum(_probe(x, random) for x in outputs)
                leaves = [leaf for _, leaf in changes.values()]
                slopes: Any = torch.autograd.grad(probe, leaves, allow_unused=True)
            except (RuntimeError, TypeError):  # An operator has no derivative.
                log.debug("judging layers by their own error", exc_info=True)
                slopes = (None,) * len(changes)
        for (node, (change, _)), slope in zip(changes.items(), slopes, strict=True):
            if slope is None:
                error = change.square().mean() / inputs[operand(node)].detach().square().mean()
            else:
                # The first takes the errors as independent, and the second is right but noisy.
                error = ((slope * change).square().sum() + (slope * change).sum() ** 2) / 2
            totals[node] += float(error.nan_to_num(1).clamp(max=1)) / len(calls)  # type: ignore[assignment]
    return dict(totals)


def _probe(output: Tensor, random: torch.Generator) -> Tensor:
    ordinary = output.where(output.abs() < 1e9, 0)
    direction = torch.randn(output.shape, generator=random)
    return (ordinary * direction).sum() / ordinary.detach().norm().clamp(min=1e-30)


def _in_8_bits(node: Node, plan: Plan, x: Tensor) -> Tensor:
    layer, source = plan.layers[node], operand(node)
    x = x / plan.factors[source] if source in plan.factors else x
    if layer.by_rows:
        given = (
            *standard.choose_qparams_per_token_asymmetric(x, torch.int8),
            -128,
            127,
            torch.int8,
        )
        x = standard.dequantize_per_token(standard.quantize_per_token(x, *given), *given, x.dtype)
    elif grid := plan.input_grids.get(source):
        x = grid.rounded(x)
    result: Tensor = node.target(x, layer.weight, layer.bias, *node.args[3:])  # type: ignore[operator]
    return result


def ranked(errors: Mapping[Node, float], savings: Mapping[Node, float]) -> list[Node]:
    """Those that save time, the best bargain first."""
    return sorted((x for x in errors if savings[x] > 0), key=lambda x: errors[x] / savings[x])


def longest_allowed(order: Sequence[Node], allows: Callable[[Sequence[Node]], bool]) -> int:
    """How many of the first layers, by bisection."""
    low, high, count = 0, len(order), len(order)
    while low < high:
        low, high = (count, high) if allows(order[:count]) else (low, count - 1)
        count = (low + high + 1) // 2
    return low
