"""Removes work that changes nothing, is done twice, or can be done ahead of time."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from graphlathe.catalog.rules import Simplify
from graphlathe.ir.delicacy import magnifier_of
from graphlathe.ir.graph import MOST_GROWTH, Decline, Graph, compact, is_erased
from graphlathe.ir.nodes import (
    arguments,
    aten,
    constant,
    dtype,
    is_pure,
    is_static,
    is_tensor,
    known,
    op,
    operand,
    operator_name,
    rank,
    shape,
    stored_bytes,
    tensors_in,
    value,
)
from graphlathe.ir.pins import pin
from graphlathe.ir.shapes import moves_data
from graphlathe.rewriting.context import Context
from graphlathe.rewriting.driver import Rules, apply_rules
from graphlathe.support.torch_private import OpOverload, expression

RULES = Rules()
# How much larger than their inputs all folded constants together may be.
MOST_TOTAL_GROWTH = 64 * 2**20
_READ_ONLY_A_SHAPE = {aten.ones_like, aten.zeros_like, aten.full_like, aten.new_ones}
_READ_ONLY_A_SHAPE |= {aten.new_zeros, aten.new_full}


def simplify(graph: Graph, context: Context) -> None:
    if context.allows(Simplify.DEAD_CODE):
        for node in reversed(graph.nodes):
            if not is_erased(node) and graph.prune([node]):
                context.record(Simplify.DEAD_CODE, node, node.name)
    if context.allows(Simplify.CONSTANT_FOLDING):
        _fold_constants(graph, context)
    apply_rules(graph, context, RULES)
    if context.allows(Simplify.COMMON_SUBEXPRESSIONS):
        _share(graph, context)


def _share(graph: Graph, context: Context) -> None:
    first: dict[Any, Node] = {}
    for node in graph.nodes:
        if is_erased(node) or op(node) in (None, pin) or not is_pure(node):
            continue
        # By their text: 1, 1.0 and True are equal, yet give results of other types.
        key = (node.target, repr(map_aggregate((node.args, node.kwargs), _identity)))
        if (earlier := first.setdefault(key, node)) is not node and not is_erased(earlier):
            context.record(Simplify.COMMON_SUBEXPRESSIONS, node)
            graph.replace({node: earlier})


def _identity(given: Any) -> Any:
    if not isinstance(given, Node):
        return given
    held = constant(given)
    if held is None:
        return given.name
    if held.numel() == 1:
        return f"{held.item()} {held.dtype} {held.shape} {held.device}"
    return f"{held.data_ptr()} {held.dtype} {held.shape} {held.stride()}"


def _fold_constants(graph: Graph, context: Context) -> None:
    allowance = MOST_TOTAL_GROWTH
    # Converters and compilers need quantized weights. PyTorch would widen them at every call.
    widen = context.traits.runs_whole and not context.options.portable
    for node in graph.nodes:
        if is_erased(node) or not _foldable(node, widen):
            continue
        results = tensors_in(node)
        read = stored_bytes(node.all_input_nodes)
        growth = sum(result.numel() * result.itemsize for result in results) - read
        if growth > min(MOST_GROWTH, allowance):
            context.refuse(
                Simplify.CONSTANT_FOLDING, node, f"it would add {growth / 2**20:.0f} MiB"
            )
            continue
        try:
            folded = op(node)(*map_arg(node.args, _value), **map_arg(node.kwargs, _value))
        except (RuntimeError, IndexError):
            continue  # In a branch that is never taken, an operator may well fail.
        allowance -= max(growth, 0)
        items = (
            {node: folded} if is_tensor(node) else {i: folded[operand(i, 1)] for i in node.users}
        )
        context.record(Simplify.CONSTANT_FOLDING, node)
        held = graph.weight_bytes
        with graph.before(node):
            graph.replace({old: graph.constant(compact(new, node)) for old, new in items.items()})
        context.growth[Simplify.CONSTANT_FOLDING] += graph.weight_bytes - held


def _foldable(node: Node, widen: bool) -> bool:
    target, name = op(node), operator_name(node)
    # An expand is free, so it is folded only as part of what reads it.
    if not isinstance(target, OpOverload) or target is aten.expand.default or not is_pure(node):
        return False
    plain = target.namespace == "aten" and "quantize" not in name
    if not plain and not (widen and name.startswith("quantized_decomposed.dequantize")):
        return False
    results = tensors_in(node)
    if not results or not all(is_static(list(map(expression, r.shape))) for r in results):
        return False
    if any(result.layout != torch.strided for result in results):
        return False
    if not is_tensor(node) and any(op(item) is not operator.getitem for item in node.users):
        return False
    if target.overloadpacket in _READ_ONLY_A_SHAPE:
        return node.all_input_nodes == [operand(node)] and is_static(shape(operand(node)))
    return all(known(x) is not None for x in node.all_input_nodes)


def _value(node: Node) -> torch.Tensor:
    """What is not known is read only for its shape."""
    if (held := known(node)) is not None:
        return held
    return torch.zeros((), dtype=dtype(node), device=value(node).device).expand(shape(node))


def _unchanged(node: Node, x: Any) -> Node | None:
    same = is_tensor(x) and shape(x) == shape(node) and dtype(x) == dtype(node)
    return x if same and value(x).device == value(node).device else None


def _is_all(given: Any, number: int) -> bool:
    held = constant(given)
    if held is None:
        return not isinstance(given, Node) and bool(given == number)
    return (
        held.numel() > 0
        and bool(held[(0,) * held.dim()] == number)
        and bool((held == number).all())
    )


@RULES.add(Simplify.NO_OPS, aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
def neutral_operand(graph: Graph, node: Node, context: Context) -> Node | None:
    """x + 0, x - 0, x * 1 and x / 1, where they change neither shape nor type."""
    neutral = int(op(node) in (aten.mul.Tensor, aten.div.Tensor))
    left, right = node.args[:2]
    # -0.0 + 0 is 0.0, and a pole tells the two apart.
    if (
        op(node) is aten.add.Tensor
        and (_is_all(left, 0) or _is_all(right, 0))
        and magnifier_of(node)
    ):
        raise Decline("the sign of a zero matters just ahead")
    if _is_all(right, neutral):
        return _unchanged(node, left)
    commutes = op(node) in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs
    return _unchanged(node, right) if commutes and _is_all(left, neutral) else None


@RULES.add(Simplify.NO_OPS, aten.expand.default, aten.repeat.default)
def same_shape(graph: Graph, node: Node, context: Context) -> Node | None:
    return _unchanged(node, operand(node))


@RULES.add(Simplify.NO_OPS, aten.constant_pad_nd.default)
def no_padding(graph: Graph, node: Node, context: Context) -> Node | None:
    return operand(node) if all(side == 0 for side in operand(node, 1)) else None


@RULES.add(Simplify.NO_OPS, aten.upsample_bilinear2d.vec, aten.upsample_nearest2d.vec)
def same_size(graph: Graph, node: Node, context: Context) -> Node | None:
    factors = arguments(node)["scale_factors"] or ()
    return _unchanged(node, operand(node)) if all(factor == 1 for factor in factors) else None


@RULES.add(Simplify.NO_OPS, aten.cat.default)
def single_part(graph: Graph, node: Node, context: Context) -> Node | None:
    parts = [part for part in operand(node) if 0 not in shape(part)]
    if len(parts) == 1:
        return _unchanged(node, parts[0])
    if 0 < len(parts) < len(operand(node)) and all(dtype(p) == dtype(node) for p in parts):
        return graph.again(node, tensors=parts)
    return None


@RULES.add(Simplify.NO_OPS, aten.relu.default, aten.abs.default)
def idempotent(graph: Graph, node: Node, context: Context) -> Node | None:
    return operand(node) if op(operand(node)) is op(node) else None


@RULES.add(Simplify.NO_OPS, aten.masked_fill.Scalar)
def nothing_masked(graph: Graph, node: Node, context: Context) -> Node | None:
    mask = known(operand(node, 1))
    return _unchanged(node, operand(node)) if mask is not None and not mask.any() else None


@RULES.add(Simplify.MERGE_VIEWS, aten.permute.default)
def merge_permutes(graph: Graph, node: Node, context: Context) -> Node | None:
    """Permutes compose, and one that moves only size-1 axes is a reshape."""
    x, order = operand(node), operand(node, 1)
    if op(x) is aten.permute.default:
        return graph.permute(x, order)
    return None if moves_data(order, shape(x)) else graph.reshape(x, shape(node))


@RULES.add(Simplify.MERGE_VIEWS, aten.reshape.default)
def merge_reshapes(graph: Graph, node: Node, context: Context) -> Node | None:
    x = operand(node)
    if shape(x) == shape(node):
        return x
    return graph.again(node, self=operand(x)) if op(x) is aten.reshape.default else None


@RULES.add(Simplify.MERGE_VIEWS, aten.slice.Tensor)
def merge_slices(graph: Graph, node: Node, context: Context) -> Node | None:
    outer, x = arguments(node), operand(node)
    if op(x) is not aten.slice.Tensor or (inner := arguments(x))["dim"] != outer["dim"]:
        return None
    axis = outer["dim"] % rank(x)
    if (
        not is_static([shape(operand(x))[axis]])
        or len(x.all_input_nodes + node.all_input_nodes) > 2
    ):
        return None
    kept = range(shape(operand(x))[axis])
    for given in (inner, outer):
        kept = kept[given["start"] : given["end"] : given["step"]]
    return graph.slice(operand(x), axis, kept.start, kept.stop, kept.step)
