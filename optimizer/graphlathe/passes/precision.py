"""Computes in bfloat16 or float16, on request. Inputs and outputs keep their types.

Convolutions, products and attention are the layers that gain. An operator that reads only their
results follows them, so that values are not cast up and down again in between.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from graphlathe.catalog.rules import Precision
from graphlathe.errors import InvalidOptions, VerificationFailed
from graphlathe.ir.cost import flops
from graphlathe.ir.graph import Graph
from graphlathe.ir.marks import SITE
from graphlathe.ir.nodes import aten, constant, dtype, is_random, is_tensor, op, operator_name
from graphlathe.report import Verification
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.layers import LAYERS

RULE = Precision.LOWER_PRECISION
Check = Callable[[Graph], Verification]

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LAYERS = (*LAYERS, aten.matmul.default, aten.scaled_dot_product_attention.default)
_FOLLOWERS = {
    *("reshape", "permute", "slice", "select", "expand", "cat", "constant_pad_nd"),
    *("pixel_shuffle", "pixel_unshuffle", "upsample_nearest2d", "upsample_bilinear2d"),
    *("relu", "hardtanh", "leaky_relu", "gelu", "silu", "hardswish", "hardsigmoid", "sigmoid"),
    *("tanh", "add", "mul", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "softmax"),
    *("layer_norm", "group_norm"),
}
# Later passes pick other kernels, which round differently, and users bring other inputs.
_SHARE_OF_BUDGET = 0.7
_MOST_CHECKS = 40


def lower_precision(graph: Graph, context: Context) -> None:
    precision = context.options.precision
    if precision == "tf32" and not context.traits.on_gpu:
        raise InvalidOptions("precision 'tf32' needs target 'cuda'; on a CPU, use 'bf16'")
    if precision == "tf32":  # That is a setting of the runtime.
        context.precision = precision
    if precision == "tf32" or context.traits.lowers_precision or not context.allows(RULE):
        return
    layers = [node for node in graph.nodes if op(node) in _LAYERS and _can_lower(node)]
    assert context.check is not None
    chosen = _within_budget(graph, layers, _DTYPES[precision], context.check)
    for layer in layers:
        if layer in chosen:
            context.record(RULE, layer)
        else:
            context.refuse(RULE, layer, f"{precision} here would break the error budget")
    _lower(graph, chosen, _DTYPES[precision])
    context.precision = precision if chosen else context.precision


def _within_budget(graph: Graph, layers: list[Node], low: torch.dtype, check: Check) -> set[Node]:
    """Try all the layers, and halve each group that fails. The costliest get the budget first."""
    chosen: set[Node] = set()
    pending = [sorted(layers, key=lambda layer: -flops(graph, layer))] if layers else []
    for _ in range(_MOST_CHECKS):
        if not pending:
            break
        group, trial = pending.pop(0), graph.copy()
        twins = dict(zip(graph.nodes, trial.nodes, strict=True))
        _lower(trial, {twins[layer] for layer in (*chosen, *group)}, low)
        if _holds(trial, check):
            chosen.update(group)
        elif half := len(group) // 2:
            pending += [group[:half], group[half:]]
    return chosen


def _holds(graph: Graph, check: Check) -> bool:
    try:
        found = check(graph)
    except VerificationFailed:
        return False
    return found.max_error <= _SHARE_OF_BUDGET * found.bound


def _lower(graph: Graph, layers: Collection[Node], low: torch.dtype) -> None:
    """Each lowered node is cast back for its readers. Lowered readers look through that cast."""
    narrow: dict[Node, Node] = {}
    widened: set[Node] = set()

    def narrowed(x: Node) -> Node:
        if x not in narrow and _is_float32(x):
            held = constant(x)
            narrow[x] = (
                graph.call(aten._to_copy.default, x, dtype=low)
                if held is None
                else graph.constant(_rounded(held, low), x.name)
            )
        return narrow.get(x, x)

    for node in graph.nodes:
        if node in layers or _follows(node, widened):
            with graph.before(node):
                args, kwargs = map_arg((node.args, node.kwargs), narrowed)
                lowered = graph.call(node.target, *args, **kwargs)
                wide = graph.call(aten._to_copy.default, lowered, dtype=torch.float32)
            narrow[wide] = lowered
            widened.add(wide)
            graph.replace({node: wide})


def _rounded(tensor: torch.Tensor, low: torch.dtype) -> torch.Tensor:
    """A mask's huge values must not turn infinite: a fully masked row would then give NaN."""
    limit = torch.finfo(low).max
    return torch.where(tensor.isfinite(), tensor.clamp(-limit, limit), tensor).to(low)


def _follows(node: Node, widened: set[Node]) -> bool:
    name = operator_name(node)
    if op(node) is None or name.removeprefix("aten.") not in _FOLLOWERS or not _can_lower(node):
        return False
    varying = [x for x in node.all_input_nodes if is_tensor(x) and constant(x) is None]
    return bool(varying) and widened.issuperset(varying) and node.kwargs.get("dtype") is None


def _can_lower(node: Node) -> bool:
    return _is_float32(node) and not is_random(node) and node not in SITE


def _is_float32(node: Any) -> bool:
    return is_tensor(node) and dtype(node) == torch.float32
